"""Learned rewards in a run: where a worker's frames are labelled, and the subgoal that its agent sees."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from distreplay.core.errors import ActorLost, InputError
from distreplay.core.rpc import ActorHandle, LocalHandle, Reply
from distreplay.core.steps import Steps
from distreplay.core.values import as_dtype
from distreplay.recording.rows import Rows
from distreplay.replay.spec import Column
from distreplay.rewards.labeller import ENV_REWARD, SUBGOAL, Labeller
from distreplay.rewards.plan import RewardPlan
from distreplay.rewards.videos import resized

LEARNED = "learned_reward"  # where `Subgoals` puts it in info
MAX_WAITING = 2  # batches that one worker has at the labellers; with that many it takes no more steps


class PoolLabeller(Labeller):
    """A `Labeller` that runs as an actor of its own, on one thread."""

    def __init__(self, plan: RewardPlan) -> None:
        torch.set_num_threads(1)
        super().__init__(plan.settings, plan.model)


class Subgoals(gymnasium.Wrapper):
    """Adds the present subgoal to the observation, and its reward to the info. The env's reward passes through."""

    def __init__(self, env: gymnasium.Env, labeller: Labeller) -> None:
        super().__init__(env)
        self._labeller, inner = labeller, env.observation_space
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"obs": inner}
        if SUBGOAL in parts or isinstance(inner, spaces.Tuple):
            raise InputError(f"The subgoal reward adds the key {SUBGOAL!r}, which cannot be added to {inner}.")
        self.observation_space = spaces.Dict({**parts, SUBGOAL: spaces.Box(-1, 1, labeller.model.goal.shape)})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._index = 0
        return self._with_subgoal(obs), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        labeller = self._labeller
        embedding = labeller.embed([np.asarray(self.env.render())])[0]
        learned, self._index = labeller.model.subgoal_step(embedding, self._index, labeller.settings.subgoal_radius)
        return self._with_subgoal(obs), reward, terminated, truncated, {**info, LEARNED: learned}

    def _with_subgoal(self, obs: Any) -> dict[str, Any]:
        return {**(obs if isinstance(obs, dict) else {"obs": obs}), SUBGOAL: self._labeller.model.subgoals[self._index]}


class SubgoalWrapping:
    """Wraps each env of an `EnvFactory` in `Subgoals`. The envs of one process share an encoder."""

    def __init__(self, plan: RewardPlan) -> None:
        self._plan = plan
        self._labeller: Labeller | None = None

    def __call__(self, env: gymnasium.Env) -> gymnasium.Env:
        self._labeller = self._labeller or Labeller(self._plan.settings, self._plan.model)
        return Subgoals(env, self._labeller)

    def __reduce__(self) -> tuple[Any, ...]:
        return SubgoalWrapping, (self._plan,)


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

    `render` gives the present frame of each of some envs.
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
        return np.array([resized(frame, self._size) for frame in self._render(steps.envs)])

    def put(self, complete: Rows) -> None:
        assert complete.notes is not None
        self._waiting.append(_Waiting(complete.rows, complete.notes[complete.rows["ahead"] > 0]))

    def take(self, timeout: float = 0.0) -> list[np.ndarray]:
        """Return the blocks of rows that are labelled, in order. One sent to a labeller that died goes to the next."""
        deadline, done = time.monotonic() + timeout, []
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
