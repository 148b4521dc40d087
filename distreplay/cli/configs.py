"""Commands that help to write a config."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from distreplay.core.errors import InputError
from distreplay.core.files import make_folder

SCHEMA_FILE = "distreplay.schema.json"


def presets() -> None:
    """List the configs that come with distreplay."""
    from distreplay.config.presets import describe, presets

    for name in presets():
        print(f"{name:18}  {describe(name)}")


def init(
    env: Annotated[str, Argument(metavar="ENV", help="A Gymnasium id, module:Name-v0 or module:Class.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Such as workers.envs=1024, or any setting of env."),
    ] = None,
    out: Annotated[Path, Option(help="The file to write.")] = Path("config.yaml"),
) -> None:
    """Write a commented config that suits an env and its number, and beside it a schema for editors."""
    if os.path.lexists(out):
        raise InputError(f"{out} exists. Remove it, or choose another --out.")
    from distreplay.config.reference import json_schema
    from distreplay.runtime.starter import starter_config

    text = starter_config(env, overrides or ())
    (make_folder(out.parent) / SCHEMA_FILE).write_text(json.dumps(json_schema()), encoding="utf-8")
    out.write_text(f"# yaml-language-server: $schema={SCHEMA_FILE}\n{text}", encoding="utf-8")
    print(f"Wrote {out}. Train with: distreplay train {shlex.quote(str(out))}")


def schema() -> None:
    """Print the JSON Schema of a config."""
    from distreplay.config.reference import json_schema

    print(json.dumps(json_schema(), indent=1))
