"""eval.csv: a row for each evaluation."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

COLUMNS = ("env_steps", "updates", "seconds", "eval_return", "eval_success", "eval_length")
TEAM_COLUMNS = (*COLUMNS, "eval_agent_return")


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, [*COLUMNS, *(name for name in row if name not in COLUMNS)], lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)
        file.flush()
        os.fsync(file.fileno())


def sound_rows(data: bytes) -> list[dict[str, str]]:
    """Return the rows of a table that are whole: each ends its line, and has a number in every column but success."""
    lines = data.decode("utf-8-sig", errors="replace").splitlines(keepends=True)
    rows = []
    for line in lines:
        values = line.rstrip().split(",")
        row = dict(zip(TEAM_COLUMNS, values, strict=False))
        if line.endswith("\n") and len(COLUMNS) <= len(values) <= len(TEAM_COLUMNS) and _holds_numbers(row):
            rows.append(row)
    return rows


def as_table(rows: Sequence[Mapping[str, str]]) -> bytes:
    text = io.StringIO()
    if rows:
        writer = csv.DictWriter(text, max(rows, key=len), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return text.getvalue().encode()


def _holds_numbers(row: Mapping[str, str]) -> bool:
    try:
        for name, value in row.items():
            if name in ("env_steps", "updates"):
                int(value)
            elif value or name != "eval_success":
                float(value)
    except ValueError:
        return False
    return True
