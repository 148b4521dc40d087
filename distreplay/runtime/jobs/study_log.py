"""A search's study.log: Optuna's journal, with a checksum in each line."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from distreplay.core.files import exists, read_bytes, replace_file

CHECKSUM = "checksum"  # a key that Optuna passes over

Record = dict[str, Any]


@dataclass
class Lines:
    checked: list[Record] = field(default_factory=list)
    unchecked: list[Record] = field(default_factory=list)  # as version 0.3.0 wrote them
    torn: list[int] = field(default_factory=list)  # the numbers of the other lines


class StudyLog(BaseJournalBackend):
    """Replaces the file by `records`, and then adds to it. Only the search that holds the folder's lock writes it."""

    def __init__(self, path: Path, records: Iterable[Record]) -> None:
        self._path = path
        self._records = list(records)
        replace_file(path, b"".join(map(_line, self._records)))

    def read_logs(self, log_number_from: int) -> list[Record]:
        return self._records[log_number_from:]

    def append_logs(self, logs: list[Record]) -> None:
        records = json.loads(json.dumps(logs))
        with self._path.open("ab") as file:
            file.writelines(map(_line, records))
            file.flush()
            os.fsync(file.fileno())
        self._records += records


def read_lines(path: Path) -> Lines:
    lines = Lines()
    for number, line in enumerate(read_bytes(path).splitlines() if exists(path) else (), 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            lines.torn.append(number)
        elif CHECKSUM not in record:
            lines.unchecked.append(record)
        elif record.pop(CHECKSUM) == _checksum(record):
            lines.checked.append(record)
        else:
            lines.torn.append(number)
    return lines


def _line(record: Record) -> bytes:
    return f"{json.dumps({**record, CHECKSUM: _checksum(record)}, separators=(',', ':'))}\n".encode()


def _checksum(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]
