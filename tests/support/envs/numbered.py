"""The soak's env. It numbers its steps, and each process keeps its own record of episodes and acknowledgements."""

import json
import logging
import os
import secrets
import time
from pathlib import Path

import gymnasium
import numpy as np

from tests.support.soak_books import numbers_of

EPISODE_STEPS, STEP_SECONDS = 20, 0.001


class Record(logging.Handler):
    """One process's file of JSON lines. The process is a *stream*, whose steps count up from 0."""

    def __init__(self):
        super().__init__()
        self.stream, self.steps = secrets.randbits(23), 0

    def write(self, **line):
        with Path(os.environ["SOAK_RECORDS"], f"{os.getpid()}-{self.stream}.jsonl").open("a") as file:
            file.write(json.dumps({**line, "at": time.time()}) + "\n")

    def emit(self, record):
        self.write(shard=record.shard, acknowledged=numbers_of(record.rows)[record.rows["flags"] & 1 > 0].tolist())


class Numbered(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._numbers = []
        return self._obs(), {}

    def step(self, action):
        time.sleep(STEP_SECONDS)
        number = np.array([RECORD.stream, RECORD.steps], np.float32)  # each is exact, being below 2^24
        self._numbers.append(RECORD.stream << 24 | RECORD.steps)
        RECORD.steps += 1
        if ended := len(self._numbers) == EPISODE_STEPS:
            RECORD.write(episode=self._numbers)
        return self._obs(), -abs(float(action[0])), False, ended, {"number": number}

    def _obs(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)


RECORD = Record()
gymnasium.register("Numbered-v0", Numbered)
receipts = logging.getLogger("distreplay.receipts")
receipts.setLevel(logging.DEBUG)
receipts.propagate = False
receipts.addHandler(RECORD)
