"""A progress line for commands that play episodes or write videos."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from typing import TypeVar

T = TypeVar("T")
Show = Callable[[str], None]


@contextmanager
def progress_line() -> Iterator[Show]:
    """Yield a function that shows a line now and then. It goes to stderr, as stdout holds the command's result."""
    from distreplay.metrics.progress import Progress

    with redirect_stdout(sys.stderr), closing(Progress()) as progress:
        yield lambda line: progress.show(line) if progress.due else None


def counted(frames: Sequence[T], show: Show) -> Iterator[T]:
    """Yield a video's frames, and show how many have been written."""
    for number, frame in enumerate(frames):
        show(f"Writing the video: frame {number + 1:,} of {len(frames):,}")
        yield frame
