"""eval.csv: a row for each evaluation."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distreplay.files import replace_file

COLUMNS = ("env_steps", "updates", "seconds", "eval_return", "eval_success", "eval_length")


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, [*COLUMNS, *(name for name in row if name not in COLUMNS)], lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)


def keep_rows(path: Path, count: int) -> None:
    """Drop the rows that were written after a checkpoint, as their steps will be taken again."""
    if path.exists():
        lines = path.read_bytes().splitlines(keepends=True)
        kept = [line for line in lines[: count + 1] if line.endswith(b"\n")]
        if kept != lines:
            replace_file(path, b"".join(kept))
