"""Learned rewards in a run: where a worker's frames are labelled."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from distreplay.core.errors import ActorLost
from distreplay.core.rpc import ActorHandle, LocalHandle, Reply
from distreplay.core.steps import Steps
from distreplay.core.values import as_dtype
from distreplay.recording.rows import Rows
from distreplay.recording.subgoals import LEARNED
from distreplay.replay.spec import Column
from distreplay.rewards.labeller import Labeller
from distreplay.rewards.plan import ENV_REWARD, RewardPlan
from distreplay.rewards.videos import resized

MAX_WAITING = 2  # batches that one worker has at the labellers; with that many it takes no more steps


class PoolLabeller(Labeller):
    """A `Labeller` that runs as an actor of its own, on one thread."""

    def __init__(self, plan: RewardPlan) -> None:
        torch.set_num_threads(1)
        super().__init__(plan.settings, plan.model)


@dataclass
class _Waiting:
    rows: np.ndarray
    notes: np.ndarray  # of the rows that have a step
    reply: Reply | None = None

    def labelled(self, rewards: np.ndarray) -> np.ndarray:
        """Return the rows with the learned rewards, and the env's own as an extra field."""
        self.rows[f"extra/{ENV_REWARD}"] = self.rows["reward"]
        self.rows["reward"][self.rows["ahead"] > 0] = as_dtype("The learned reward", rewards, np.dtype(np.float32))
        return self.rows


def labelling_info(plan: RewardPlan | None) -> dict[str, Column]:
    """The entries of each step's info that a `LabelQueue` reads."""
    return {LEARNED: ((), "float64")} if plan and plan.settings.kind == "subgoal" else {}


class LabelQueue:
    """Holds a worker's episodes until they have learned rewards, from its own labeller or the pool's in turn.

    `render` gives the present frame of each of some envs. It is not called if the frames are in the observation.
    """

    def __init__(
        self,
        plan: RewardPlan,
        pool: Sequence[ActorHandle],
        turn: int,
        render: Callable[[np.ndarray], list[np.ndarray]],
    ) -> None:
        self._size = plan.settings.size or plan.model.size
        self._by_env = bool(labelling_info(plan))
        self._image = plan.image
        self._turn = turn
        self._render = render
        self._waiting: deque[_Waiting] = deque()
        self.handles = list(pool)
        if not pool and not self._by_env:
            self.handles = [LocalHandle(Labeller(replace(plan.settings, device="cpu"), plan.model))]

    def __len__(self) -> int:
        return len(self._waiting)

    def notes(self, steps: Steps) -> np.ndarray:
        """What the steps just taken must carry until they are labelled: their frames, or their rewards themselves."""
        if self._by_env:
            return steps.info[LEARNED]
        frames = self._image.frames(steps.next_obs[self._image.path]) if self._image else self._render(steps.envs)
        return np.array([resized(frame, self._size) for frame in frames])

    def put(self, complete: Rows) -> None:
        assert complete.notes is not None
        self._waiting.append(_Waiting(complete.rows, complete.notes[complete.rows["ahead"] > 0]))

    def take(self, timeout: float = 0.0) -> list[np.ndarray]:
        """Return the blocks of rows that are labelled, in order. One sent to a labeller that died goes to the next."""
        deadline = time.monotonic() + timeout
        done = []
        while self._by_env and self._waiting:
            waiting = self._waiting.popleft()
            done.append(waiting.labelled(waiting.notes))
        for waiting in self._waiting:
            if waiting.reply is None:
                self._turn += 1
                waiting.reply = self.handles[self._turn % len(self.handles)].call(Labeller.rewards, waiting.notes)
        while self._waiting and (reply := self._waiting[0].reply) and reply.wait(max(deadline - time.monotonic(), 0)):
            try:
                rewards = np.array(reply.result())
            except ActorLost:
                self._waiting[0].reply = None
                time.sleep(min(timeout, 0.1))
                break
            done.append(self._waiting.popleft().labelled(rewards))
        return done
