"""The thread that does a run's disk work, so that the driver's loop goes on meanwhile."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from distreplay.core.rpc import T


class DiskThread:
    """Jobs run one at a time, so no save removes a chunk that a restore is reading.

    It calls `wake` as each job ends. A serial run has none.
    """

    def __init__(self, wake: Callable[[], None] | None) -> None:
        self._thread, self._wake = ThreadPoolExecutor(1, "disk"), wake
        self._jobs: deque[tuple[Future, Callable[[Future], None]]] = deque()

    def run(self, job: Callable[[], T], then: Callable[[Future[T]], None], calls_actors: bool = True) -> None:
        """Queue a job. A serial run waits for one that `calls_actors`, or its timing would shape the run."""
        future: Future[Any] = self._thread.submit(job)
        self._jobs.append((future, then))
        if wake := self._wake:
            future.add_done_callback(lambda _: wake())
        elif calls_actors:
            future.exception()

    def finish(self) -> None:
        """If the oldest job has ended, run its callback in the caller's thread."""
        if self._jobs and self._jobs[0][0].done():
            future, then = self._jobs.popleft()
            then(future)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
