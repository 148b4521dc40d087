"""What every actor is: a process that is told to create one object, and then passes calls on to it."""

from __future__ import annotations

import importlib
import os
import signal
import socket
from pathlib import Path
from typing import Any

from distreplay.imports import look_in

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")

# By name, so that the driver, which refers to them, need not import torch.
CLASSES = {
    "shard": "distreplay.replay.storage.shard:Shard",
    "worker": "distreplay.loops.rollout:RolloutWorker",
    "labeller": "distreplay.loops.labelling:PoolLabeller",
    "learner": "distreplay.loops.learn:Learner",
    "evaluator": "distreplay.loops.evaluate:Evaluator",
}


class Host:
    def __init__(self, role: str, own_process: bool = True, code: Path | None = None) -> None:
        self._role, self._own_process = role, own_process
        if own_process:
            look_in(code)
        self.target: Any = None
        if own_process and signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
            # An embedded Ray's processes inherit these blocked. An env's subprocess must not inherit that.
            for number in STOP_SIGNALS:
                signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self if method in ("locate", "create") else self.target, method)(*args)

    def locate(self) -> dict[str, Any]:
        """Also imports the role's code, so that all actors do that at the same time."""
        self._class()
        place = {"host": socket.gethostname(), "pid": os.getpid()}
        if not self._own_process:
            return place
        import ray

        return {**place, "node": ray.get_runtime_context().get_node_id(), "ip": ray.util.get_node_ip_address()}

    def create(self, *args: Any) -> None:
        self.target = self._class()(*args)

    def _class(self) -> Any:
        module, _, name = CLASSES[self._role].partition(":")
        return getattr(importlib.import_module(module), name)
