"""Writing TensorBoard's event files, without torch."""

import io
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from distreplay.metrics.loggers import Logger

FILE_BYTES = 4_000_000  # then a new file begins, as a bucket takes each file whole

log = logging.getLogger(__name__)


class Events:
    """Writes a run's event files. With `resumed_at`, TensorBoard drops what was logged earlier past that step.

    The `loggers` get its curves too.
    """

    def __init__(self, folder: os.PathLike[str], resumed_at: int | None = None, loggers: Sequence[Logger] = ()) -> None:
        self._location = folder
        self._loggers = loggers
        self._failing = False
        self._new_file()
        self._add(step=0 if resumed_at is None else resumed_at + 1, session_log=SessionLog(status=SessionLog.START))

    @property
    def _folder(self) -> Path:
        return Path(self._location)

    @property
    def _path(self) -> Path:
        return self._folder / self._name

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        found = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items() if value is not None]
        self._add(step=step, summary=Summary(value=found))
        for logger in self._loggers:
            logger.scalars(step, values)

    def histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        counts, edges = np.histogram(values, 40, (values.min(), values.max() * (1 + 1e-6) + 1e-12))
        histogram = HistogramProto(
            min=values.min(),
            max=values.max(),
            num=len(values),
            sum=values.sum(),
            sum_squares=np.square(values).sum(),
            bucket_limit=edges[1:].tolist(),
            bucket=counts.tolist(),
        )
        self._add(step=step, summary=Summary(value=[Summary.Value(tag=tag, histo=histogram)]))

    def image(self, step: int, tag: str, encoded: bytes, shape: tuple[int, ...]) -> None:
        """Log an encoded PNG, or a GIF, which TensorBoard plays."""
        image = Summary.Image(height=shape[0], width=shape[1], colorspace=3, encoded_image_string=encoded)
        self._add(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def flush(self) -> None:
        """Append the buffered events to the file. If that fails, as on a full disk, they wait for the next call."""
        try:
            size = self._append(self._buffer.getvalue())
        except OSError as error:
            if not self._failing:
                log.warning("Cannot write TensorBoard events to %s: %s. They are kept.", self._folder, error.strerror)
            self._failing = True
            return
        self._failing = False
        self._buffer.seek(0)
        self._buffer.truncate()
        if size > FILE_BYTES:
            self._new_file()

    def _append(self, data: bytes) -> int:
        """Write all of `data` or none, as nothing after a torn record can be read. Returns the file's size."""
        with self._path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)
                raise
            return file.tell()

    def _new_file(self) -> None:
        # TensorBoard reads the files in the order of their names, and clocks differ between hosts.
        stamps = [path.name.split(".")[3] for path in self._folder.glob("events.out.tfevents.*")]
        stamp = max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdecimal())])
        self._name = f"events.out.tfevents.{stamp}.{os.getpid()}"
        self._buffer = io.BytesIO()
        self._records = RecordWriter(self._buffer)
        self._add(file_version="brain.Event:2")

    def _add(self, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **content).SerializeToString())
