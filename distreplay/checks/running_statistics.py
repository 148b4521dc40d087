"""Finding wrappers that keep running statistics, which no other env, checkpoint or exported policy would share.

Each wrapper is shown the same steps after two pasts that differ a little. One that keeps statistics then gives other
results. A curriculum that moves on at some threshold does not.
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

Past = Callable[[Any], Any]  # of one leaf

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
# A trial's rounds of that many steps. The first has large values, which set any running maximum. In the middle ones, a
# wrapper that remembers only a few steps forgets the past.
ROUNDS = "large past", "past", "past", "middle", "middle", "compared"
REPEATS = 5  # of both trials before a refusal, so that a wrapper's coin tosses are not taken for statistics
BONUS = 3.0  # on every reward, as the env's are often all 0 under random actions

NOT_SHARED = (
    "by what it saw in earlier episodes, as running statistics do. Each env would keep its own, and none is saved"
)
PROBLEMS = (
    f"changes observations {NOT_SHARED}, so evaluations and exported policies would not match training. "
    "Remove it, and set agent.normalize=true, whose statistics are shared, saved and exported with the policy. "
    "If it is a filter or a buffer, clear it in its reset.",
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

    With a `past`, that function changes the observations and rewards of the past rounds.

    So each wrapper gets the same steps in every trial, whatever noise the layers inside it add.
    """

    def __init__(self, layer: Any, tape: list[tuple] | None, past: Past | None) -> None:
        self.layer = layer
        self.tape = [] if tape is None else tape
        self.round = ROUNDS[0]
        self.compared: tuple[list, list] = [], []  # observations and rewards
        self._replayed = None if tape is None else iter(tape)
        self._past = past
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
        if self._past and self.round == "large past":
            values[:2] = _mapped(_large, values[:2])
        if self._past and self.round in ("large past", "past"):
            values[:2] = _mapped(self._past, values[:2])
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
    taped = play()
    trials = {past: play(taped, past) for past in (_same, _other)}
    found = trials[_same].differences(trials[_other])
    for past in [_same, _other] * REPEATS:
        if found:  # what also differs after the same past is noise
            found -= trials[past].differences(play(taped, past))
    if not found:
        return None
    depth, part = min(found)
    return _problem(taped.spies[depth].layer, part)


def _play(
    describe: Callable[[Stepper], EnvDescription],
    opener: Callable[[], Stepper],
    taped: _Trial | None = None,
    past: Past | None = None,
) -> _Trial:
    """Take the same seeded steps in a new env."""
    seed_globals(0)
    with contextlib.closing(opener()) as envs:
        if isinstance(envs.env, Copies) and not isinstance(envs.env, Teams) and not has_own_wrappers(envs.env.first):
            return _Trial([])
        layers = _layers(envs.env)
        spies = [
            _Spy(layer, taped.spies[depth].tape if taped else None, None if layer is layers[-1] else past)
            for depth, layer in enumerate(layers)
        ]
        description = describe(envs)
        actor = UniformActor(ActionParts(description.action), np.random.default_rng(0))
        nothing = Space({"kind": "dict", "items": []})
        loop = EnvLoop(description=description, envs=envs, actor=actor, explore=True, watched=nothing)
        for seed, name in enumerate(ROUNDS):
            for spy in spies:
                spy.round = name
            loop.reset([seed], seed_globals)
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


def _large(leaf: Any) -> Any:
    return 4 * leaf + 1 if _kind(leaf) == "f" else leaf


def _same(leaf: Any) -> Any:
    return leaf


def _other(leaf: Any) -> Any:
    if _kind(leaf) == "f":
        return 1.01 * leaf + 0.01
    return leaf // 2 if _kind(leaf) in "iu" else leaf


def _kind(leaf: Any) -> str:
    return np.asarray(from_torch(leaf)).dtype.kind
