"""Running the `distreplay` command without the seconds of imports that a new process costs."""

import contextlib
import io
import logging
import subprocess
import sys
import warnings

import pytest

from distreplay.cli import main


def run_cli(*args, cwd="."):
    """Run the command in this process. Returns its `returncode`, `stdout` and `stderr`, as `subprocess.run` does."""
    argv, stdout, stderr, status = ["distreplay", *map(str, args)], io.StringIO(), io.StringIO(), 0
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        warnings.catch_warnings(record=True) as warned,
    ):
        patch.setattr(sys, "argv", argv)
        patch.setattr(logging.getLogger("distreplay"), "handlers", [])  # `main` adds one at each call
        warnings.simplefilter("ignore", DeprecationWarning)  # as in a new interpreter
        try:
            main()
        except SystemExit as ending:
            status = ending.code or 0
    stderr.writelines(f"{warning.category.__name__}: {warning.message}\n" for warning in warned)
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())
