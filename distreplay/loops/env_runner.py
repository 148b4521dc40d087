"""Stepping one env, for the start-up checks and `collect`. It tracks the score, and names the env in errors."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from distreplay.envs.build import EnvFactory
from distreplay.envs.checked import bad_value_behind
from distreplay.envs.probe import probe
from distreplay.errors import InputError, RunError
from distreplay.loops.messages import Outcome
from distreplay.spaces import Space
from distreplay.values import BadValue, all_true, as_number, from_torch

_LARGEST_DRAW = 2.0**62  # the bounds of an int64 Box, as floats, can round out of its range

log = logging.getLogger(__name__)


class EnvRunner:
    """`obs` is the newest observation, in the shapes and dtypes of its space. `length` counts the episode's steps."""

    def __init__(self, factory: EnvFactory, where: str, render: bool = False) -> None:
        self.name = f"{factory.spec.id} ({where})"
        self._any_success = factory.settings.success == "any"
        self.length = 0
        self.env = self.call("while it was built", factory, render)
        self._space = Space.of(self.env.observation_space)

    def reset(self, seed: int | None = None) -> Any:
        self.length, self._score = 0, 0.0
        self._success: bool | None = None
        self.obs = self.call("in reset", lambda: self._space.convert(self.env.reset(seed=seed)[0]))
        return self.obs

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.length += 1
        return self.call("in step", self._step, action)

    def outcome(self) -> Outcome:
        return Outcome(self._score, self.length, self._success)

    def call(self, when: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`. A bad value, or any error but an InputError, becomes a RunError naming this env and step."""
        try:
            return function(*args)
        except Exception as error:
            raise env_error(self.name, when, self.length, error) from None

    def _step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)  # `Checked` has converted all but obs
        self.obs = self._space.convert(obs)
        self._score += reward
        key = "is_success" if "is_success" in info else "success"
        reported = None if info.get(key) is None else as_number(f"info[{key!r}]", info[key])
        if reported is not None or self._success is not None:
            self._success = bool(reported) or bool(self._any_success and self._success)
        return self.obs, reward, terminated, truncated, info


def env_error(name: str, when: str, step: int | None, error: BaseException) -> Exception:
    """Return the error to raise when an env fails at a `step` of an episode, which may be unknown."""
    if isinstance(error, BadValue):
        at = when if step is None else f"at step {step} of an episode" if step else f"{when}, at step 0 of an episode"
        return RunError(
            f"{name} returned {error.summary} {at}." if error.summary else f"{name} returned a bad value {at}: {error}"
        )
    if isinstance(error, InputError):
        return error
    at = f", at step {step} of an episode" if step else ""
    cause = f" a wrapper was given a bad value: {bad}" if (bad := bad_value_behind(error)) else ""
    return RunError(f"{name} failed {when}{at}:{cause}\n\n{''.join(traceback.format_exception(error))}")


@contextmanager
def trial_runner(factory: EnvFactory, render: bool = False) -> Iterator[EnvRunner]:
    """Build an env for the start-up checks, and close it afterwards.

    First it checks that the env keeps to Gymnasium's interface, and warns of wrappers that would mislead.
    """
    runner = EnvRunner(factory, "start-up check", render)
    with runner.env as env:
        runner.call("in its first step", probe, env, factory.settings)
        for warning in factory.warnings():
            log.warning("%s", warning)
        yield runner


def random_actions(space: Space, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` uniform actions. Where actions are whole numbers, both bounds are as likely as any other value."""
    leaf = space.leaves[space.root]
    if leaf.dtype.kind == "f":
        return rng.uniform(leaf.low, leaf.high, (count, *leaf.shape)).astype(leaf.dtype)
    if leaf.kind == "discrete":
        return rng.integers(int(leaf.low), int(leaf.high) + 1, count).astype(leaf.dtype)
    low, high = np.clip([leaf.low, leaf.high], -_LARGEST_DRAW, _LARGEST_DRAW).astype(int)
    return rng.integers(low, high + 1, (count, *leaf.shape)).astype(leaf.dtype)


def env_actions(space: Space, chosen: Any, updates: int) -> np.ndarray:
    """Convert the result of an agent's `act` to actions that the env takes. `updates` names the policy in an error."""
    actions = from_torch(chosen)
    if not all_true(np.isfinite(actions)):
        raise RunError(f"The policy of update {updates:,} gave a NaN action. Lower agent.lr.")
    return space.leaves[space.root].as_actions(actions)
