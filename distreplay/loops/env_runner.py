"""Stepping one env: it tracks the episode's score, checks what the env returns, and names the env in errors."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from distreplay.envs.build import EnvFactory
from distreplay.envs.probe import probe
from distreplay.errors import InputError, RunError
from distreplay.loops.messages import Outcome
from distreplay.spaces import Space


class EnvRunner:
    def __init__(self, factory: EnvFactory, where: str, render: bool = False) -> None:
        self.name = f"{factory.spec.id} ({where})"
        self._any_success = factory.settings.success == "any"
        self.length = 0
        self.env = self.call("while it was built", factory, render)
        self._space = Space.of(self.env.observation_space)

    def reset(self, seed: int | None = None) -> Any:
        self.length, self._score = 0, 0.0
        self._success: bool | None = None
        self.obs, _ = self.call("in reset", lambda: self.env.reset(seed=seed))
        self._check_obs()
        return self.obs

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.length += 1
        self.obs, reward, terminated, truncated, info = self.call("in step", self.env.step, action)
        reward = reward.item() if isinstance(reward, np.ndarray) and reward.size == 1 else float(reward)
        if not math.isfinite(reward):
            raise RunError(f"{self.name} returned a reward of {reward} at step {self.length} of an episode.")
        self._check_obs()
        self._score += reward
        reported = info.get("is_success", info.get("success"))
        if reported is not None or self._success is not None:
            self._success = bool(reported) or bool(self._any_success and self._success)
        return self.obs, reward, bool(terminated), bool(truncated), info

    def outcome(self) -> Outcome:
        return Outcome(self._score, self.length, self._success)

    def _check_obs(self) -> None:
        for path, value in self._space.flatten(self.obs).items():
            leaf, array = self._space.leaves[path], np.asarray(value)
            if array.shape != leaf.shape:
                found = f"shape {array.shape}, where its space has {leaf.shape},"
            elif array.dtype.kind == "f" and not np.isfinite(array).all():
                found = str(array[~np.isfinite(array)][0]).replace("nan", "NaN")
            else:
                continue
            field = "obs" if path == "obs" else f"obs[{path!r}]"
            raise RunError(f"{self.name} returned {found} in {field} at step {self.length} of an episode.")

    def call(self, when: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`, and turn any error but an InputError into a RunError that names this env and `when`."""
        try:
            return function(*args)
        except InputError:
            raise
        except Exception:
            raise RunError(f"{self.name} failed {when}:\n\n{traceback.format_exc()}") from None


@contextmanager
def trial_runner(factory: EnvFactory, render: bool = False) -> Iterator[EnvRunner]:
    """Build an env for the start-up checks, check that it keeps to Gymnasium's interface, and close it afterwards."""
    runner = EnvRunner(factory, "start-up check", render)
    with runner.env as env:
        runner.call("in its first step", probe, env, factory.settings)
        yield runner


def random_actions(space: Space, count: int, rng: np.random.Generator) -> np.ndarray:
    leaf = space.leaves[space.root]
    if leaf.kind == "box":
        return rng.uniform(leaf.low, leaf.high, (count, *leaf.shape)).astype(leaf.dtype)
    return rng.integers(leaf.low.astype(int), leaf.high.astype(int) + 1, (count, *leaf.shape)).astype(leaf.dtype)
