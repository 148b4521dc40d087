"""The `distreplay` command. Each command imports what it needs, so that help and refusals come quickly."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from typing import Annotated

import typer

from distreplay import __version__
from distreplay.cli import configs, data, jobs, runs, studies
from distreplay.core.errors import InputError, RunError
from distreplay.core.variables import values_hidden, without_values

app = typer.Typer(
    help="Off-policy reinforcement learning on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Runs": (runs.train, runs.check, runs.resume, studies.sweep, studies.plot, studies.inspect),
    "Policies": (runs.eval, runs.export_policy),
    "Configs": (configs.presets, configs.init, configs.schema),
    "Clusters": (jobs.submit, jobs.status, jobs.stop, jobs.fetch),
    "Data": (data.collect, data.export, data.fit_prior, data.fit_reward),
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


@app.callback(invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
def _options(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    if version:
        print(f"distreplay {__version__}")
        raise typer.Exit


class _ToStderr(logging.Handler):
    """Print warnings to whatever `sys.stderr` is at the time, because the live progress line replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = without_values(record.getMessage())
            print(f"{record.levelname.lower()}: {message}", file=sys.stderr, flush=True)
        except OSError:
            return


def main() -> None:
    logging.getLogger("distreplay").addHandler(_ToStderr(logging.WARNING))
    try:
        with values_hidden():
            app()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except (RunError, OSError) as error:
        print(error if isinstance(error, RunError) or error.errno else traceback.format_exc(), file=sys.stderr)
        sys.exit(1)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # the reader of a pipe has gone, which must not change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
