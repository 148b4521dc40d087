"""Passing a run's curves to W&B or MLflow. Each logger has a thread, so that it holds up nothing."""

import logging
import re
import threading
import time
from collections.abc import Iterable, Mapping

from distreplay.metrics.backlog import Backlog, Point
from distreplay.metrics.services import SERVICES, LoggedRun, Service

__all__ = ["SERVICES", "LoggedRun", "Logger", "send_unsent"]

RETRY_SECONDS = 30.0
CLOSE_SECONDS = 30.0  # that a run's end waits for a logger that sends nothing
CLOSE_ROUNDS = 10  # such waits at most, for one that is still catching up
POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


class Logger:
    """Passes points to a service. While that is down it keeps them, and tries again now and then.

    A value that the service refuses holds up no other. Points that are unsent at the end wait for a resume.
    """

    def __init__(self, name: str, run: LoggedRun) -> None:
        self._name = name
        self._run = run
        self._backlog = Backlog(run.folder, name)
        self._refused: list[Point] = []  # each with one value
        self._sent = 0
        self._failed = False
        self._warned = False
        self._closing = threading.Event()
        self._abandoned = threading.Event()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        self._backlog.add(step, values)

    def close(self, failed: bool) -> None:
        self._failed = failed
        self._closing.set()
        if len(self._backlog) > 1:  # a scheduler may kill the run while it waits
            self._backlog.save()
        for _ in range(CLOSE_ROUNDS):
            sent = self._sent
            self._thread.join(CLOSE_SECONDS)
            if not self._thread.is_alive() or self._sent == sent:
                break
        self._abandoned.set()
        self._report_unsent()

    def _report_unsent(self) -> None:
        saved = self._backlog.save()
        if self._backlog:
            fate = f"They are in {self._backlog.path}, and a resume sends them" if saved else "They cannot be saved"
            log.warning("The logger %s has not sent %d points. %s.", self._name, len(self._backlog), fate)
        elif self._thread.is_alive():
            log.warning("The logger %s did not finish in time. TensorBoard has all the curves.", self._name)
        if curves := sorted({name for _, values in self._refused for name in values}):
            log.warning("The logger %s refused values of %s. TensorBoard has them.", self._name, ", ".join(curves))

    def _work(self) -> None:
        service = None
        while True:
            last_try = self._closing.is_set()
            try:
                service = service or SERVICES[self._name](self._run)
                self._send_until_closed(service)
                self._retry_refused(service)
                service.finish(self._failed)
                return
            except Exception as error:
                self._warn(error)
                if last_try or self._abandoned.is_set():
                    return
                self._backlog.save()
                self._closing.wait(RETRY_SECONDS)

    def _send_until_closed(self, service: Service) -> None:
        while not self._abandoned.is_set():
            closing = self._closing.is_set()
            if self._backlog:
                self._send_first(service)
            elif closing:
                return
            else:
                time.sleep(POLL_SECONDS)

    def _retry_refused(self, service: Service) -> None:
        """Give each refused value a second try, as the cause may have passed."""
        refused, self._refused = self._refused, []
        for point in refused:
            self._backlog.add(*point)
        self._send_until_closed(service)

    def _send_first(self, service: Service) -> None:
        """Send the oldest point. One that is refused is halved, until the value at fault is alone."""
        step, values = self._backlog.first()
        halves: list[Point] = []
        try:
            service.log(step, values)
            self._sent += 1
        except Exception as error:
            self._warn(error)
            service.log(step, {})  # raises if the service is down, and the point stays
            items = list(values.items())
            middle = len(items) // 2
            if middle:
                halves = [(step, dict(items[:middle])), (step, dict(items[middle:]))]
            else:
                self._refused.append((step, values))
        if not self._abandoned.is_set():
            self._backlog.replace_first(*halves)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            cause = _without_passwords(f"{type(error).__name__}: {error}")
            log.warning("The logger %s fails (%s). Training goes on, and it is tried again.", self._name, cause)
        self._warned = True


def send_unsent(names: Iterable[str], run: LoggedRun) -> None:
    """Send the points that these loggers of a finished run have left in its folder."""
    for name in names:
        if Backlog(run.folder, name):
            Logger(name, run).close(failed=False)


def _without_passwords(message: str) -> str:
    """Remove the user and password from each URI in a message, as a tracking server's may hold them."""
    return re.sub(r"://[^/\s]*@", "://", message)
