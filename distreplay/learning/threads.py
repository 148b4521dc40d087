"""Finding out whether more threads make the learner faster, on cores that it shares with the rest of the run."""

import time

import torch

TRIAL_SECONDS = 0.2
HOLD_SECONDS = 1.0, 30.0  # between trials: the first, and the most after trials that changed nothing
LOSS_SECONDS = 0.02  # that a trial may fall behind, before it is cut short
GAIN = 1.1  # more threads must be this much faster, since they take their cores from others
SLOWED = 1.5  # updates that take this much longer than at the last trial bring the next one forward


class ThreadChoice:
    """Times updates on the present number of threads, tries the other number now and then, and keeps the faster.

    Threads wait for each other many times in an update, so with a busy core among them they are far slower than one.
    `with_draws` is for a shard in this process, whose batches the same threads gather.

    Inside `with`, torch has the chosen number, whatever a worker or an env in this process has set for itself.
    """

    def __init__(self, few: int, many: int, with_draws: bool = False) -> None:
        self._few = few
        self._many = many
        self._chosen = few
        self._of_others: int | None = None  # their number, if it differs
        self._with_draws = with_draws
        self._hold = HOLD_SECONDS[0]
        self._trial_at = time.monotonic() + self._hold
        self._trying = False
        self._pace = 0.0  # seconds an update, of the chosen number at the last trial
        self._seconds = 0.0
        self._updates = 0

    def __enter__(self) -> None:
        found = torch.get_num_threads()
        self._of_others = None if found == self._chosen else found
        if self._of_others:
            torch.set_num_threads(self._chosen)

    def __exit__(self, *_: object) -> None:
        if self._of_others:
            torch.set_num_threads(self._of_others)

    def timed(self, seconds: float, draw_seconds: float = 0.0) -> None:
        """Count one update, and the draw before it."""
        if self._with_draws:
            seconds += draw_seconds
        self._updates += 1
        self._seconds += seconds if self._updates > 0 else 0.0
        lost = self._trying and self._updates > 2 and self._seconds > self._updates * self._pace + LOSS_SECONDS
        if (self._seconds < TRIAL_SECONDS and not lost) or self._few == self._many:
            return
        pace = self._seconds / self._updates
        many = torch.get_num_threads() == self._many
        now = time.monotonic()
        self._seconds = 0.0
        self._updates = 0
        if not self._trying:
            if now >= self._trial_at or (many and pace > SLOWED * self._pace):
                self._trying = True
                self._pace = pace
                self._use(not many)
            return
        if pace * GAIN < self._pace if many else pace < self._pace * GAIN:
            self._pace = pace
            self._hold = HOLD_SECONDS[0]
        else:
            self._hold = min(2 * self._hold, HOLD_SECONDS[1])
            self._use(not many)
        self._trying = False
        self._trial_at = now + self._hold

    def make_room(self) -> None:
        """Use the few threads until the next trial, which is put off."""
        self._trying = False
        self._hold = HOLD_SECONDS[0]
        self._trial_at = time.monotonic() + self._hold
        self._use(False)

    def _use(self, many: bool) -> None:
        self._chosen = self._many if many else self._few
        torch.set_num_threads(self._chosen)
        self._seconds = 0.0
        self._updates = -1  # the first update starts the threads, and is not counted
