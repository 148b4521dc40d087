"""Python environments that hold only what a robot would."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(name, *packages):
    """Return the interpreter of an environment with these packages. It is made once, inside this one."""
    folder = Path(sys.prefix, "peers", name)
    if not (done := folder / "done").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        line = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*line, "--constraint", ROOT / "constraints.txt", *packages], check=True)
        done.touch()
    return folder / "bin/python"


def onnxruntime_only():
    return environment("onnxruntime", "numpy", "onnxruntime")


def robot():
    """What the manual installs on a robot, and Gymnasium for the pendulum. distreplay comes from PYTHONPATH."""
    return environment("robot", "numpy", "onnxruntime", "safetensors", "gymnasium")


if __name__ == "__main__":
    print(onnxruntime_only(), robot())
