"""`python worker_launcher.py SETUP_SCRIPT WORKER_SCRIPT ARGUMENT...` starts a worker process of a local cluster.

Ray's own setup script imports all of Ray, only to set a runtime env's variables and run its Python. This does the same
at once. It leaves a runtime env that asks for anything more to that script.
"""

import json
import os
import shlex
import sys

CONTEXT = "--serialized-runtime-env-context="
LANGUAGE = "--language="

if __name__ == "__main__":
    words = sys.argv[2:]
    context = json.loads(next((word.removeprefix(CONTEXT) for word in words if word.startswith(CONTEXT)), "{}"))
    variables = context.pop("env_vars", {})
    python = context.pop("py_executable", shlex.quote(sys.executable))
    if any(context.values()) or "$" in "".join([python, *variables.values()]):
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    line = [*shlex.split(python), *(word for word in words if not word.startswith((CONTEXT, LANGUAGE)))]
    os.execvpe(line[0], line, os.environ | variables)
