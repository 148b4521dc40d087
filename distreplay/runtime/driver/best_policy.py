"""A run's best policy, and the spare copy from which a torn one is restored."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from distreplay.checkpoint.folder import RunFolder
from distreplay.core.errors import CorruptError
from distreplay.core.files import exists, make_synced_folder, move_aside, read_bytes, replace_file
from distreplay.core.weights import read_weights

Row = dict[str, Any]  # of eval.csv

log = logging.getLogger(__name__)


class BestPolicy:
    """Making one mends what earlier starts left: a file that is torn or missing is restored from the other."""

    def __init__(self, folder: RunFolder, metric: str) -> None:
        self._folder = folder
        self._metric = metric
        self._row = self._row_in(folder.best)
        spare = self._row_in(folder.spare_best)
        if spare and (self._row is None or self._rank(spare) > self._rank(self._row)):
            if self._row:
                move_aside(folder.best, folder.aside)
            replace_file(folder.best, read_bytes(folder.spare_best))
            log.warning("%s is restored from its spare copy.", folder.best)
            self._row = spare
        elif self._row != spare:
            with contextlib.suppress(OSError):
                self._write_spare(read_bytes(folder.best))
        self._file = read_bytes(folder.best) if self._row else None
        self._saved = True

    def yields_to(self, row: Row) -> bool:
        """Whether a policy with this row is at least as good."""
        return self._row is None or self._rank(row) >= self._rank(self._row)

    def take(self, row: Row, file: bytes) -> None:
        """Make this the best policy, for the next `save` to write."""
        self._row = row
        self._file = file
        self._saved = False

    def save(self) -> None:
        """Write a new best policy, and a copy that has been removed, alone or with the run's folder."""
        if self._file is None:
            return
        if not self._saved or not self._folder.best.exists():
            replace_file(self._folder.best, self._file)
            self._folder.hold_files()
        if not self._saved or not self._folder.spare_best.exists():
            self._write_spare(self._file)
        self._saved = True

    def _write_spare(self, file: bytes) -> None:
        make_synced_folder(self._folder.checkpoints)
        replace_file(self._folder.spare_best, file)

    def _row_in(self, path: Path) -> Row | None:
        """Return the row of a policy's file, or None if that is missing. A torn one is moved aside."""
        if not exists(path):
            return None
        try:
            return read_weights(path)[1]["score"]
        except CorruptError as error:
            log.warning("%s It is kept as %s.", error, move_aside(path, self._folder.aside))
            return None

    def _rank(self, row: Row) -> tuple[float, float]:
        return row[f"eval_{self._metric}"] or 0.0, row["eval_return"]
