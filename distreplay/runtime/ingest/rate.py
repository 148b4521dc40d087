"""Sharing the run's rate of requests fairly."""

from collections import Counter
from collections.abc import Hashable

MAX_WAIT_SECONDS = 5.0


class FairRate:
    """While the rate is not used up, any client may take what is left. After that each has an equal share.

    A request within its client's share waits for its turn, so one that takes ever new names delays the others only
    by as many requests as it has open.
    """

    def __init__(self, per_second: float, now: float) -> None:
        self._rate = per_second
        self._allowance = per_second  # below 0, requests are waiting
        self._asked = now
        self._second_began = now
        self._admitted: Counter[Hashable] = Counter()  # in this second, by client
        self._earlier: set[Hashable] = set()  # the clients of the second before that have not been seen in this one

    def admit(self, client: Hashable, now: float) -> float | None:
        """Return how many seconds a request must wait, or None if it is refused."""
        self._allowance = min(self._allowance + (now - self._asked) * self._rate, self._rate)
        self._asked = now
        if now - self._second_began >= 1:
            self._earlier = set(self._admitted)
            self._admitted = Counter()
            self._second_began = now
        wait = max(1 - self._allowance, 0) / self._rate
        clients = len(self._admitted) + len(self._earlier) + 1  # with one that is yet to come
        if wait > MAX_WAIT_SECONDS or (wait and self._admitted[client] >= self._rate / clients):
            return None
        self._allowance -= 1
        self._admitted[client] += 1
        self._earlier.discard(client)
        return wait
