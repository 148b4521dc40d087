"""Finding the wrappers that make a run's scores or saved policy mislead, by trying them on spare envs.

Three kinds are common in training code: running statistics of observations, changed rewards, and an episode's end
at each lost life.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorRewardWrapper, VectorWrapper

from distreplay.acting.exploration import UniformActor
from distreplay.collecting.env_loop import EnvLoop
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.core.values import as_number
from distreplay.envs.description import EnvDescription
from distreplay.envs.opening import open_envs
from distreplay.envs.randomness import GlobalRandom, seed_globals
from distreplay.envs.stepper import Stepper
from distreplay.envs.vector.base import CheckedVectorEnv
from distreplay.envs.wrappers import OwnReward, before_options

# Of each short trial.
EPISODES = 4
STEPS = 10
# The steps that a wrapper gets to end an episode. A life can last long.
LONG_STEPS = 100
STEPS_WITH_LIVES = 5000
TRIAL_REWARDS = (5.0, -7.0, 0.25, 300.0)  # in place of the env's, which are often all 0 under random actions
NO_OPTIONS = {"pixels": False, "resize": None, "grayscale": False, "action_repeat": 1, "frame_stack": 1}

RUNNING_STATISTICS = (
    "changes observations by what it saw in earlier episodes, as running statistics do. "
    "Each env has its own and none is saved, so evaluations, `eval` and `load_policy` will not match training. "
    "Remove it, and set agent.normalize=true, whose statistics are saved with the policy."
)
LIMIT_REWARDS = "To limit rewards in training alone, remove it and set replay.reward_clip."


def wrapper_warnings(description: EnvDescription, envs: Stepper) -> list[str]:
    """Return a warning for each wrapper of those kinds around `envs`, which are not stepped."""
    if description.factory.is_native:
        return _vector_warnings(envs.env)
    if not description.has_wrappers:
        return []
    found = []
    for trial in (_running_statistics, _changed_rewards, _early_ends):
        # A wrapper may fail on made-up rewards, and a real fault is the run's to report.
        with GlobalRandom(0), contextlib.suppress(Exception):
            found += trial(description)
    return found


def _vector_warnings(env: Any) -> list[str]:
    """Gymnasium's vector wrappers of those kinds are known by their classes."""
    while isinstance(env, CheckedVectorEnv):
        env = env.env  # type: ignore[attr-defined]
    found = []
    while isinstance(env, VectorWrapper):
        name = f"The wrapper {type(env).__name__}"
        if isinstance(env, wrappers.vector.NormalizeObservation):
            found.append(f"{name} {RUNNING_STATISTICS}")
        if isinstance(env, wrappers.vector.NormalizeReward | VectorRewardWrapper):
            found.append(f"{name} changes rewards, so the run's scores are not the env's own. {LIMIT_REWARDS}")
        env = env.env
    return found


@dataclass
class _Spy:
    """Keeps a copy of what a layer's `reset` and `step` return. `replace` may put another result in its place."""

    layer: gymnasium.Env
    replace: Callable[[tuple], tuple] = tuple
    results: list[tuple] = field(default_factory=list)

    def __post_init__(self) -> None:
        for method in ("reset", "step"):
            setattr(self.layer, method, self._watched(getattr(self.layer, method)))

    @property
    def name(self) -> str:
        return f"The wrapper {type(self.layer).__name__}"

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = self.replace(method(*args, **kwargs))
            self.results.append((copy.deepcopy(result[0]), *result[1:]))
            return result

        return call


class _Spare:
    """A spare env, with a spy on each of the user's layers from the inside out. Close it after use."""

    def __init__(self, description: EnvDescription) -> None:
        seed_globals(0)
        factory = description.factory.with_options(max_episode_steps=None, **NO_OPTIONS)
        self._envs = open_envs(factory, "a trial of its wrappers", 1)
        self._description = EnvDescription.of(factory, self._envs)
        self.spies = [_Spy(layer) for layer in before_options(self._envs.env.first)]

    def play(self, steps: int, episode_steps: float = math.inf) -> Iterator[None]:
        """Take the same seeded steps at each call. It yields after each reset and step that the spies saw."""
        seed_globals(0)
        actor = UniformActor(ActionParts(self._description.action), np.random.default_rng(0))
        nothing = Space({"kind": "dict", "items": []})
        loop = EnvLoop(description=self._description, envs=self._envs, actor=actor, explore=True, watched=nothing)
        seeds = itertools.count()
        ended = True
        for _ in range(steps):
            for spy in self.spies:
                spy.results = []
            if ended:
                loop.reset([next(seeds)])
                ended = False
            else:
                ended = bool(loop.step().ended[0]) or loop.scorer.lengths[0] >= episode_steps
            yield

    def close(self) -> None:
        self._envs.close()


def _steps(spy: _Spy) -> list[tuple]:
    return [result for result in spy.results if len(result) == 5]


def _running_statistics(description: EnvDescription) -> list[str]:
    """Show the wrappers the same observations twice. One that remembers earlier episodes gives other results."""

    def observe(spare: _Spare, tape: list[tuple] | None = None) -> list[list[tuple]]:
        spies = spare.spies
        if tape is not None:  # so that an env which does not repeat itself can be tested too
            results = iter(copy.deepcopy(tape))
            spies[0].replace = lambda real: (*next(results)[:-1], real[-1])
        seen: list[list[tuple]] = [[] for _ in spies]
        for _ in spare.play(EPISODES * STEPS, STEPS):
            for kept, spy in zip(seen, spies, strict=True):
                kept += [(*result[:-1], None) for result in spy.results]
        return seen

    def same(first: list[tuple], second: list[tuple]) -> bool:
        return data_equivalence([result[0] for result in first], [result[0] for result in second], exact=True)

    with contextlib.closing(_Spare(description)) as spare:
        first = observe(spare)
        second = observe(spare, first[0])
    changed = [i for i in range(1, len(first)) if not same(first[i], second[i])]
    if not changed or not same(first[0], second[0]):
        return []
    with contextlib.closing(_Spare(description)) as other:
        if not same(first[changed[0]], observe(other, first[0])[changed[0]]):
            return []  # it differs in a new env too, so that is noise
    return [f"{spare.spies[changed[0]].name} {RUNNING_STATISTICS}"]


def _changed_rewards(description: EnvDescription) -> list[str]:
    """Compare each wrapper's reward with the sum of those that it was given during the step."""
    rewards = itertools.cycle(TRIAL_REWARDS)
    found: dict[str, str] = {}
    with contextlib.closing(_Spare(description)) as spare:
        spies = spare.spies
        spies[0].replace = lambda real: (real[0], next(rewards), *real[2:]) if len(real) == 5 else real
        for _ in spare.play(EPISODES * STEPS, STEPS):
            if not _steps(spies[-1]):
                continue
            for inner, outer in itertools.pairwise(spies):
                # These two are the documented ways to give a task another reward.
                if isinstance(outer.layer, OwnReward) or hasattr(type(outer.layer), "compute_reward"):
                    continue
                given, paid = (sum(as_number("reward", step[1]) for step in _steps(spy)) for spy in (inner, outer))
                if not math.isclose(given, paid, rel_tol=1e-6, abs_tol=1e-6):
                    found.setdefault(
                        outer.name,
                        f"{outer.name} changes rewards (in a trial, {given:g} became {paid:g}), so the run's scores "
                        f"are not the env's own. {LIMIT_REWARDS} To give the task another reward, use env.reward.",
                    )
    return list(found.values())


def _early_ends(description: EnvDescription) -> list[str]:
    """Look for a wrapper that terminates an episode while the env inside it goes on."""
    with contextlib.closing(_Spare(description)) as spare:
        spies = spare.spies
        has_lives = any(hasattr(spy.layer, "lives") for spy in spies)
        for count, _ in enumerate(spare.play(STEPS_WITH_LIVES)):
            has_lives = has_lives or any("lives" in (result[-1] or {}) for spy in spies for result in spy.results)
            if count >= LONG_STEPS and not has_lives:
                break
            ended = [any(any(step[2:4]) for step in _steps(spy)) for spy in spies]
            for spy, inner_ended in zip(spies[1:], ended, strict=False):
                if not inner_ended and any(step[2] for step in _steps(spy)) and _steps(spies[-1]):
                    return [
                        f"{spy.name} ends episodes before the env does, as at each lost life, so the run's scores "
                        "cover only part of the env's own episode. Remove it to score whole episodes. For Atari, "
                        "env.atari=true and replay.reward_clip take the place of the usual wrappers."
                    ]
            if has_lives and any(step[2] for step in _steps(spies[0])):  # every life was lost
                break
    return []
