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
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper

from distreplay.core.values import as_number
from distreplay.envs.action_mask import MaskKey, legal_sample, mask_in
from distreplay.envs.checked import layers
from distreplay.envs.randomness import GlobalRandom, seed_globals
from distreplay.envs.wrappers import OwnReward

EPISODES, STEPS = 4, 10  # of each short trial
LONG_STEPS, STEPS_WITH_LIVES = 100, 5000  # that a wrapper gets to end an episode; a life can last long
TRIAL_REWARDS = (5.0, -7.0, 0.25, 300.0)  # in place of the env's, which are often all 0 under random actions

Build = Callable[[], gymnasium.Env]

RUNNING_STATISTICS = (
    "changes observations by what it saw in earlier episodes, as running statistics do. "
    "Each env has its own and none is saved, so evaluations, `eval` and `load_policy` will not match training. "
    "Remove it, and set agent.normalize=true, whose statistics are saved with the policy."
)
LIMIT_REWARDS = "To limit rewards in training alone, remove it and set replay.reward_clip."


def vector_wrapper_warnings(env: VectorEnv) -> list[str]:
    """Return a warning for each of Gymnasium's vector wrappers of those kinds. They are known by their classes."""
    found = []
    while isinstance(env, VectorWrapper):
        name = f"The wrapper {type(env).__name__}"
        if isinstance(env, wrappers.vector.NormalizeObservation):
            found.append(f"{name} {RUNNING_STATISTICS}")
        if isinstance(env, wrappers.vector.NormalizeReward | VectorRewardWrapper):
            found.append(f"{name} changes rewards, so the run's scores are not the env's own. {LIMIT_REWARDS}")
        env = env.env
    return found


def wrapper_warnings(build: Build, mask_key: MaskKey = None) -> list[str]:
    """Return a warning for each wrapper of those kinds. `build` makes the env with the user's wrappers around it."""
    found = []
    for trial in (_running_statistics, _changed_rewards, _early_ends):
        # A wrapper may fail on made-up rewards, and a real fault is the run's to report.
        with GlobalRandom(0), contextlib.suppress(Exception):
            found += trial(build, mask_key)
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


@contextlib.contextmanager
def _spied(build: Build) -> Iterator[tuple[gymnasium.Env, list[_Spy]]]:
    """Build a spare env, with a spy on each layer from the inside out."""
    seed_globals(0)
    with build() as env:
        yield env, [_Spy(layer) for layer in layers(env)]


def _play(
    env: gymnasium.Env, spies: list[_Spy], mask_key: MaskKey, steps: int, episode_steps: float = math.inf
) -> Iterator[None]:
    """Take the same seeded steps at each call. It yields after each reset and step, with its results in the spies."""
    seed_globals(0)
    env.action_space.seed(0)
    seeds, length, ended = itertools.count(), 0, True
    for _ in range(steps):
        for spy in spies:
            spy.results = []
        if ended:
            obs, info = env.reset(seed=next(seeds))
            length, ended = 0, False
        else:
            length += 1
            obs, _, *ends, info = env.step(legal_sample(env.action_space, mask_in(mask_key, obs, info)))
            ended = any(ends) or length >= episode_steps
        yield


def _steps(spy: _Spy) -> list[tuple]:
    return [result for result in spy.results if len(result) == 5]


def _running_statistics(build: Build, mask_key: MaskKey) -> list[str]:
    """Show the wrappers the same observations twice. One that remembers earlier episodes gives other results."""

    def observe(env: gymnasium.Env, spies: list[_Spy], tape: list[tuple] | None = None) -> list[list[tuple]]:
        if tape is not None:  # so that an env which does not repeat itself can be tested too
            results = iter(copy.deepcopy(tape))
            spies[0].replace = lambda real: (*next(results)[:-1], real[-1])
        seen: list[list[tuple]] = [[] for _ in spies]
        for _ in _play(env, spies, mask_key, EPISODES * STEPS, STEPS):
            for kept, spy in zip(seen, spies, strict=True):
                kept += [(*result[:-1], None) for result in spy.results]
        return seen

    def same(first: list[tuple], second: list[tuple]) -> bool:
        return data_equivalence([result[0] for result in first], [result[0] for result in second], exact=True)

    with _spied(build) as (env, spies):
        first = observe(env, spies)
        second = observe(env, spies, first[0])
    changed = [i for i in range(1, len(spies)) if not same(first[i], second[i])]
    if not changed or not same(first[0], second[0]):
        return []
    with _spied(build) as (env, others):
        if not same(first[changed[0]], observe(env, others, first[0])[changed[0]]):
            return []  # it differs in a new env too, so that is noise
    return [f"{spies[changed[0]].name} {RUNNING_STATISTICS}"]


def _changed_rewards(build: Build, mask_key: MaskKey) -> list[str]:
    """Compare each wrapper's reward with the sum of those that it was given during the step."""
    rewards, found = itertools.cycle(TRIAL_REWARDS), dict[str, str]()
    with _spied(build) as (env, spies):
        spies[0].replace = lambda real: (real[0], next(rewards), *real[2:]) if len(real) == 5 else real
        for _ in _play(env, spies, mask_key, EPISODES * STEPS, STEPS):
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


def _early_ends(build: Build, mask_key: MaskKey) -> list[str]:
    """Look for a wrapper that terminates an episode while the env inside it goes on."""
    with _spied(build) as (env, spies):
        has_lives = any(hasattr(layer, "lives") for layer in layers(env)) or "lives" in env.reset(seed=0)[1]
        for count, _ in enumerate(_play(env, spies, mask_key, STEPS_WITH_LIVES)):
            has_lives = has_lives or any("lives" in (step[4] or {}) for step in _steps(spies[0]))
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
