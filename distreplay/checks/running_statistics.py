"""Finding wrappers that keep running statistics, which no other env, checkpoint or exported policy would share.

Each wrapper is shown the same steps after two different pasts. One that keeps statistics then gives other results.
"""

import contextlib
import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from distreplay.acting.exploration import UniformActor
from distreplay.collecting.env_loop import EnvLoop
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import Space
from distreplay.core.values import from_torch
from distreplay.envs.description import EnvDescription
from distreplay.envs.games.vector import vector_layers
from distreplay.envs.games.watchers import team_layers
from distreplay.envs.opening import open_envs
from distreplay.envs.randomness import GlobalRandom, seed_globals
from distreplay.envs.stepper import Stepper
from distreplay.envs.vector.base import CheckedVectorEnv, Layer
from distreplay.envs.vector.copies import Copies
from distreplay.envs.vector.native import Native
from distreplay.envs.vector.teams import Teams
from distreplay.envs.wrappers import before_options, has_own_wrappers, wrap

WHERE = "a trial of its wrappers"
NO_OPTIONS = {
    "reward": None,
    "max_episode_steps": None,
    "pixels": False,
    "resize": None,
    "grayscale": False,
    "action_repeat": 1,
    "frame_stack": 1,
}
EPISODE_STEPS = 10
# A trial's rounds of that many steps. In the middle ones, a wrapper that remembers only a few steps forgets the past.
ROUNDS = "past", "past", "past", "middle", "middle", "compared"
BONUS = 3.0  # on every reward, as the env's are often all 0 under random actions

NOT_SHARED = (
    "by what it saw in earlier episodes, as running statistics do. Each env would keep its own, and none is saved"
)
PROBLEMS = (
    f"changes observations {NOT_SHARED}, so evaluations and exported policies would not match training. "
    "Remove it, and set agent.normalize=true, whose statistics are shared, saved and exported with the policy.",
    f"changes rewards {NOT_SHARED}, so the replay would mix rewards of several scales. Remove it. Scale rewards by a "
    "fixed factor, or set replay.reward_clip; or use xqc, whose agent.reward_scale is shared and saved.",
)


def find_running_statistics(description: EnvDescription, envs: Stepper, may_step: bool) -> str | None:
    """Say which wrapper around `envs` keeps any, and what to do. With `may_step`, spare envs are tried."""
    for layer in _layers(envs.env):
        if vars(layer).get("_update_running_mean"):  # as Gymnasium's have
            return _problem(layer, int(hasattr(layer, "return_rms")))
    if not may_step or not description.may_hide_scores:
        return None
    factory = description.factory.with_options(**NO_OPTIONS)
    spare = partial(open_envs, factory, WHERE, 1, is_team=description.is_team)
    openers: list[Callable[[], Stepper]] = [spare] if len(_layers(envs.env)) > 1 else []
    if makers := getattr(_layers(envs.env)[0], "env_fns", None):  # the copies of a SyncVectorEnv or an AsyncVectorEnv
        openers.append(lambda: Stepper(Copies(lambda _: wrap(makers[0](), factory.settings), 1, ()), "", WHERE))
    for opener in openers:
        # A wrapper may fail on made-up values, and a real fault is the run's to report.
        with GlobalRandom(0), contextlib.suppress(Exception):
            if found := _compare_pasts(partial(_play, partial(EnvDescription.of, factory), opener)):
                return found
    return None


class _Spy:
    """Notes what a layer returns, and passes on what it returned in the first trial, which is the `tape`.

    So each wrapper gets the same steps in every trial, whatever noise the layers inside it add.
    """

    def __init__(self, layer: Any, tape: list[tuple] | None, other_past: bool) -> None:
        self.layer = layer
        self.tape = [] if tape is None else tape
        self.round = ROUNDS[0]
        self.compared: tuple[list, list] = [], []  # observations and rewards
        self._replayed = None if tape is None else iter(tape)
        self._other_past = other_past
        layer.reset = partial(self._call, layer.reset)
        layer.step = partial(self._call, layer.step)

    def _call(self, method: Callable[..., tuple], *args: Any, **kwargs: Any) -> tuple:
        *values, info = method(*args, **kwargs)
        if self.round == "compared":
            for kept, value in zip(self.compared, values, strict=False):
                kept.append(_mapped(lambda leaf: np.array(from_torch(leaf)), value))
        if self._replayed is None:
            values[1:2] = [_mapped(lambda reward: reward + BONUS, reward) for reward in values[1:2]]
            self.tape.append(copy.deepcopy(tuple(values)))
            return *values, info
        values = list(copy.deepcopy(next(self._replayed)))
        if self._other_past and self.round == "past":
            values[:2] = [_mapped(_other, value) for value in values[:2]]
        return *values, info


class _Trial(NamedTuple):
    spies: list[_Spy]  # from the inside out

    def differences(self, other: "_Trial") -> set[tuple[int, int]]:
        """The depth of each wrapper whose results differ, with 0 for its observations and 1 for its rewards."""
        return {
            (depth, part)
            for depth in range(1, len(self.spies))
            for part in (0, 1)
            if not data_equivalence(self.spies[depth].compared[part], other.spies[depth].compared[part], exact=True)
        }


def _compare_pasts(play: Callable[..., _Trial]) -> str | None:
    first = play()
    second = play(first, other_past=True)
    found = first.differences(second)
    if found:  # what also differs after the same past is noise
        found -= first.differences(play(first))
        found -= second.differences(play(first, other_past=True))
    if not found:
        return None
    depth, part = min(found)
    return _problem(first.spies[depth].layer, part)


def _play(
    describe: Callable[[Stepper], EnvDescription],
    opener: Callable[[], Stepper],
    taped: _Trial | None = None,
    other_past: bool = False,
) -> _Trial:
    """Take the same seeded steps in a new env."""
    seed_globals(0)
    with contextlib.closing(opener()) as envs:
        if isinstance(envs.env, Copies) and not isinstance(envs.env, Teams) and not has_own_wrappers(envs.env.first):
            return _Trial([])
        layers = _layers(envs.env)
        spies = [
            _Spy(layer, taped.spies[depth].tape if taped else None, other_past and layer is not layers[-1])
            for depth, layer in enumerate(layers)
        ]
        description = describe(envs)
        actor = UniformActor(ActionParts(description.action), np.random.default_rng(0))
        nothing = Space({"kind": "dict", "items": []})
        loop = EnvLoop(description=description, envs=envs, actor=actor, explore=True, watched=nothing)
        for seed, name in enumerate(ROUNDS):
            for spy in spies:
                spy.round = name
            loop.reset([seed])
            for _ in range(EPISODE_STEPS):
                loop.step()
    return _Trial(spies)


def _layers(env: CheckedVectorEnv) -> list[Any]:
    """List the user's env and then its wrappers."""
    while isinstance(env, Layer):
        env = env.env
    if isinstance(env, Native):
        return vector_layers(env.env)
    if isinstance(env, Teams):
        return [layer for layer in team_layers(env.games[0].env) if not hasattr(type(layer), "agent_iter")]
    return before_options(env.first)


def _problem(layer: Any, part: int) -> str:
    return f"The wrapper {type(layer).__name__} {PROBLEMS[part]}"


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(function, part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_mapped(function, part) for part in value)
    return function(value)


def _other(leaf: Any) -> Any:
    """Another value of the same type, which most bounds still hold."""
    kind = np.asarray(from_torch(leaf)).dtype.kind
    if kind == "f":
        return leaf / 2 + 0.125
    return leaf // 2 if kind in "iu" else leaf
