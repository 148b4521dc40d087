"""Sharing the run's rate of requests fairly."""

from collections import Counter
from collections.abc import Hashable

SHORT_WAIT_SECONDS = 2.0
LONG_WAIT_SECONDS = 5.0
MOST_SHARES = 8  # into which the rate is cut while the wait is short


class _Counts:
    """The requests that were admitted in this second, by whom. Those of the second before are still known."""

    def __init__(self) -> None:
        self.now: Counter[Hashable] = Counter()

    def next_second(self) -> None:
        self.now = Counter({key: 0 for key, count in self.now.items() if count})

    def within_share(self, key: Hashable, rate: float, most_shares: float = float("inf")) -> bool:
        """One share is kept for whoever is yet to come."""
        return self.now[key] < rate / min(len(self.now) + 1, most_shares)


class FairRate:
    """While the rate is not used up, any client may take what is left. After that each has an equal share.

    A request within its client's share waits for its turn. So one who takes ever new names gains little, and once the
    wait is long, only known clients and other addresses are let in.
    """

    def __init__(self, per_second: float, now: float) -> None:
        self._rate = per_second
        self._allowance = per_second  # below 0, requests are waiting
        self._asked = now
        self._second_began = now
        self._clients = _Counts()
        self._addresses = _Counts()

    def admit(self, address: str | None, name: str, now: float) -> float | None:
        """Return how many seconds a request must wait, or None if it is refused."""
        self._allowance = min(self._allowance + (now - self._asked) * self._rate, self._rate)
        self._asked = now
        if now - self._second_began >= 1:
            self._clients.next_second()
            self._addresses.next_second()
            self._second_began = now
        wait = max(1 - self._allowance, 0) / self._rate
        if wait and not self._may_wait(address, name, wait):
            return None
        self._allowance -= 1
        self._clients.now[address, name] += 1
        self._addresses.now[address] += 1
        return wait

    def _may_wait(self, address: str | None, name: str, seconds: float) -> bool:
        client = address, name
        if seconds <= SHORT_WAIT_SECONDS:
            return self._clients.within_share(client, self._rate, MOST_SHARES)
        if seconds > LONG_WAIT_SECONDS or not self._clients.within_share(client, self._rate):
            return False
        return client in self._clients.now or self._addresses.within_share(address, self._rate)
