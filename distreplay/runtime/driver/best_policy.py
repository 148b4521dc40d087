"""A run's best policy, and the spare copy from which a torn one is restored."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from distreplay.checkpoint.folder import RunFolder
from distreplay.core.errors import CorruptError
from distreplay.core.files import exists, make_synced_folder, move_aside, read_bytes, replace_file
from distreplay.core.format_2 import without_mask_guesser
from distreplay.core.intervals import Estimate
from distreplay.core.snapshot import Weights
from distreplay.core.weights import META_KEY, pack_weights, read_weights, unpack_safetensors

Row = dict[str, Any]  # of eval.csv

log = logging.getLogger(__name__)


class BestPolicy:
    """Making one mends what earlier starts left: a file that is torn or missing is restored from the other.

    The policy's `test` is in its file, so that it can never be taken for another policy's.
    """

    def __init__(self, folder: RunFolder, metric: str, add_spare: bool = True) -> None:
        self._folder = folder
        self._metric = metric
        self.row = self._row_in(folder.best)
        spare = self._row_in(folder.spare_best)
        if spare and (self.row is None or self._rank(spare) > self._rank(self.row)):
            if self.row:
                move_aside(folder.best, folder.aside)
            replace_file(folder.best, read_bytes(folder.spare_best))
            log.warning("%s is restored from its spare copy.", folder.best)
            self.row = spare
        elif self.row != spare and add_spare:
            with contextlib.suppress(OSError):
                self._write_spare(read_bytes(folder.best))
        self._file = read_bytes(folder.best) if self.row else None
        self.test: Estimate | None = unpack_safetensors(self._file, META_KEY)[1].get("test") if self._file else None
        self._saved = True

    def weights(self) -> Weights:
        """Return the weights as they are loaded from its file."""
        assert self._file
        arrays, about = unpack_safetensors(self._file, META_KEY)
        return Weights(about["updates"], without_mask_guesser(arrays, about))

    def lacks_test(self, episodes: int) -> bool:
        """Whether there is a best policy, and it has been tested on fewer than so many episodes."""
        return self.row is not None and (self.test["episodes"] if self.test else 0) < episodes

    def add_test(self, test: Estimate) -> None:
        """Put a test into the policy's file, for the next `save` to write."""
        assert self._file
        arrays, about = unpack_safetensors(self._file, META_KEY)
        self._file = pack_weights(arrays, {**about, "test": test})
        self.test = test
        self._saved = False

    def yields_to(self, row: Row) -> bool:
        """Whether a policy with this row is at least as good."""
        return self.row is None or self._rank(row) >= self._rank(self.row)

    def take(self, row: Row, file: bytes) -> None:
        """Make this the best policy, for the next `save` to write."""
        self.row = row
        self._file = file
        self.test = None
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
