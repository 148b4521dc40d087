"""Stepping one env, for the start-up checks and `collect`. It tracks the score, and names the env in errors."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from distreplay.core.actions import ActionParts
from distreplay.core.errors import InputError, RunError
from distreplay.core.scorer import Outcome
from distreplay.core.spaces import Space
from distreplay.core.values import BadValue, all_true, as_number, from_torch, saturating
from distreplay.envs.action_mask import as_flags, mask_in
from distreplay.envs.build import EnvFactory
from distreplay.envs.checked import bad_value_behind
from distreplay.envs.probe import probe

log = logging.getLogger(__name__)


class EnvRunner:
    """`obs` is the newest observation, in the shapes and dtypes of its space. `length` counts the episode's steps."""

    def __init__(self, factory: EnvFactory, where: str, render: bool = False) -> None:
        self.name = f"{factory.spec.id} ({where})"
        self._any_success = factory.settings.success == "any"
        self.length, self._stack = 0, factory.settings.frame_stack
        self.env = self.call("while it was built", factory, render)
        self._space, self._mask_key = Space.of(self.env.observation_space), factory.settings.action_mask
        self.parts = ActionParts(Space.of(self.env.action_space, "action"))
        self._rng = np.random.default_rng(0)

    def reset(self, seed: int | None = None) -> Any:
        self.length, self._score = 0, 0.0
        self._success: bool | None = None
        obs, self.info = self.call("in reset", lambda: self.env.reset(seed=seed))
        self.obs = self.call("in reset", self._space.convert, obs)
        return self.obs

    @property
    def mask(self) -> Any:
        """The action mask that came with `obs`, as the env gave it, or None."""
        return mask_in(self._mask_key, self.obs, self.info) if self.parts.choices else None

    def allowed(self, action: np.ndarray) -> Any:
        """Turn a joined action into one for `step`, with a legal choice in the place of each illegal one."""
        action = np.array([action])
        if (mask := self.mask) is not None:
            with suppress(BadValue):  # the start-up checks report that, where masks are in use
                action = self.parts.made_legal(action, self.flags(mask)[None] != 0, self._rng)
        return self.parts.for_env(action[0])

    def flags(self, mask: Any) -> np.ndarray:
        """Return a mask as flags. Of a frame stack, they are the newest frame's."""
        stacked = isinstance(mask, np.ndarray) and mask.shape == (self._stack, self.parts.choices)
        return as_flags("The action mask", mask[-1] if stacked else mask, self.parts)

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
        self.obs, self.info = self._space.convert(obs), info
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
def trial_runner(factory: EnvFactory, render: bool = False, steps: bool = True) -> Iterator[EnvRunner]:
    """Build an env for the start-up checks, and close it afterwards.

    If it may take `steps`, it first checks that the env keeps to Gymnasium's interface, and warns of wrappers that
    would mislead.
    """
    runner = EnvRunner(factory, "start-up check", render)
    with runner.env as env, ExitStack() as undo:
        undo.callback(saturating.reset, saturating.set(True))
        if steps:
            runner.call("in its first step", probe, env, factory.settings)
            for warning in factory.warnings():
                log.warning("%s", warning)
        yield runner


def env_actions(parts: ActionParts, chosen: Any, updates: int) -> np.ndarray:
    """Convert the result of an agent's `act` to actions that the env takes. `updates` names the policy in an error."""
    actions = from_torch(chosen)
    if not all_true(np.isfinite(actions)):
        raise RunError(f"The policy of update {updates:,} gave a NaN action. Lower agent.lr.")
    return parts.leaf.as_actions(actions)
