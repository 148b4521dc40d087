"""Commands that send a run to a cluster, and look after it there."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from distreplay.cli.runs import Address, ConfigName, Overrides, Resume, SameTask, settings_to_train
from distreplay.core.errors import InputError
from distreplay.core.files import is_uri, make_folder, new_folder

Job = Annotated[str, Argument(metavar="JOB", help="The id that submit printed.")]
Dashboard = Annotated[str, Option("--address", envvar="DISTREPLAY_ADDRESS", help="Such as http://127.0.0.1:8265.")]


def submit(
    config: ConfigName,
    address: Dashboard,
    overrides: Overrides = None,
    resume: Resume = False,
    same_task: SameTask = False,
    follow: Annotated[bool, Option(help="Stream the log until the run ends.")] = True,
    any_version: Annotated[bool, Option("--any-version", help="Allow another Ray or Python on the cluster.")] = False,
) -> None:
    """Train on a cluster, as a Ray job that goes on without this machine."""
    from distreplay.runtime.jobs.submit import submit as submit_run

    settings = settings_to_train(config, overrides or (), resume, same_task)
    if resume and not settings.run.dir:
        raise InputError("--resume needs the run.dir of the run to go on with.")
    jobs = _jobs(address)
    typed = ["distreplay", "submit", config, "--address", address, *["--any-version"] * any_version, *(overrides or ())]
    job = submit_run(jobs, settings, Path(config).stem, resume, any_version, same_task, typed if resume else ())
    print(f"Submitted {job}. Look after it with: distreplay status|stop|fetch {_arguments(job, address)}", flush=True)
    if follow or jobs.fails_to_start(job):
        _follow(jobs, job)


def status(
    address: Dashboard,
    job: Annotated[str | None, Argument(metavar="[JOB]", help="Left out: list them all.")] = None,
    follow: Annotated[bool, Option("--follow", help="Stream its log until it ends.")] = False,
) -> None:
    """Show the state of a cluster's runs, or of one with the end of its log."""
    jobs = _jobs(address)
    if job and follow:
        _follow(jobs, job)
    states = [jobs.state(job)] if job else jobs.runs()
    print("\n".join(f"{s.job}  {s.state}  {s.run_dir}" for s in states) or "No run has been submitted.")
    if job:
        print("\n".join(jobs.log(job).splitlines()[-10:]))


def stop(job: Job, address: Dashboard) -> None:
    """Have a run on a cluster save a checkpoint and end."""
    jobs = _jobs(address)
    state = jobs.stop(job)
    print(*jobs.log(job).splitlines()[-1:], sep="")
    print(f"{job} has {state.state}. Its folder is {state.run_dir}.")
    raise Exit(int(state.state == "failed"))


def fetch(
    job: Annotated[
        str, Argument(metavar="JOB", help="The id that submit printed; or a bucket's URI, with no address.")
    ],
    address: Address = None,
    out: Annotated[Path | None, Option(help="The folder to make. Left out: runs/<JOB>.")] = None,
) -> None:
    """Copy a run's results and policies here. Its replay stays where it is."""
    out = out or Path("runs", job.rstrip("/").rpartition("/")[2])
    if not (address := address or os.environ.get("DISTREPLAY_ADDRESS")) and not is_uri(job):
        raise InputError(f"Give the --address of the cluster that ran {job}.")
    jobs = None if is_uri(job) else _jobs(address or "")
    with new_folder(out) as new:
        if jobs:
            from distreplay.runtime.jobs.fetch import fetch as fetch_results

            fetch_results(jobs, job, new)
        else:
            from distreplay.checkpoint.mirrored import readable

            with readable(job) as folder:
                for name, content in folder.results():
                    make_folder((new / name).parent).joinpath(Path(name).name).write_bytes(content)
    print(f"Wrote {out}.")


def _jobs(address: str) -> Any:
    from distreplay.runtime.jobs.dashboard import Jobs

    return Jobs(address)


def _arguments(job: str, address: str) -> str:
    return shlex.join([job, "--address", address])


def _follow(jobs: Any, job: str) -> None:
    try:
        raise Exit(jobs.follow(job, lambda text: print(text, end="", flush=True)))
    except KeyboardInterrupt:
        print(f"\nThe run goes on. Stop it with: distreplay stop {_arguments(job, jobs.address)}")
        raise Exit(130) from None
