import pytest

from distreplay.config.schema import load_config
from tests.support.cli import run_cli
from tests.support.runs import command


def test_check_prints_a_config_that_can_be_run_and_its_needs(tmp_path):
    result = run_cli("check", "bitflip_her", "workers.count=3", "learner.threads=2")
    assert result.returncode == 0 and "# CPUs: 8" in result.stdout and "# Memory: " in result.stdout
    (tmp_path / "out.yaml").write_text(result.stdout)
    assert load_config(tmp_path / "out.yaml").workers.count == 3


@pytest.mark.parametrize(
    ("run", "args", "message"),
    [
        (run_cli, "train cartpole", "Did you mean cartpole_dqn"),
        (run_cli, "train cartpole_dqn agent.lr=fast", "agent.lr"),
        # The latest of these refusals gets a new process, to show that no import on its way prints anything.
        (command, "train cartpole_dqn replay.capacity=1e12", "is free"),
        (run_cli, "resume nowhere", "not a run's folder"),
        (run_cli, "eval nowhere", "not a run's folder"),
        (run_cli, "collect pendulum_sac --policy nobody --out set", "was not found"),
        (run_cli, "fit-prior nowhere --out prior", "no dataset"),
    ],
)
def test_bad_input_exits_2_with_one_message(run, args, message, tmp_path):
    result = run(*args.split(), cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_runs_without_a_folder_are_numbered(tmp_path):
    for name in ("cartpole_dqn", "cartpole_dqn-2"):
        assert run_cli("train", "cartpole_dqn", "runtime.mode=serial", "run.env_steps=9", cwd=tmp_path).returncode == 0
        assert (tmp_path / "runs" / name / "summary.json").exists()
