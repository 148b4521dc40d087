"""One env that the start-up checks try, through the loop that will train on it."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from distreplay.acting.exploration import UniformActor
from distreplay.checks.interface import name_the_fault
from distreplay.collecting.env_loop import EnvLoop
from distreplay.core.action_masks import WAY_OUT
from distreplay.core.actions import ActionParts
from distreplay.core.adder import Adder
from distreplay.core.errors import InputError, RunError
from distreplay.core.spaces import Space
from distreplay.envs.action_mask import DEFAULT_KEY
from distreplay.envs.build import EnvFactory
from distreplay.envs.description import EnvDescription, gives_masks, may_have_masks
from distreplay.envs.opening import open_envs
from distreplay.envs.stepper import Stepper
from distreplay.envs.vector.info import of_env
from distreplay.replay.spec import Column

WHERE = "start-up check"
EPISODE_STEPS = 2000
NOTHING = Space({"kind": "dict", "items": []})


class Trial:
    def __init__(self, description: EnvDescription, envs: Stepper) -> None:
        self.description = description
        self.envs = envs
        self.name = envs.name

    def loop(
        self,
        adder: Adder | None = None,
        *,
        watched: Space | None = None,
        info: Mapping[str, Column] | None = None,
        holds: tuple[int, ...] = (1,),
        seed: int = 0,
    ) -> EnvLoop:
        """Return a loop of uniform actions that has been reset. The same arguments give the same steps."""
        actor = UniformActor(ActionParts(self.description.action), np.random.default_rng(0), holds)
        loop = EnvLoop(
            description=self.description,
            envs=self.envs,
            actor=actor,
            explore=True,
            adder=adder,
            watched=watched or NOTHING,
            info=info,
        )
        loop.reset([seed])
        return loop

    def first_obs(self) -> dict[str, np.ndarray]:
        """The arrays of an episode's first observation, by path."""
        row = self.envs.reset([0]).rows[0]
        return {path: leaf[row].copy() for path, leaf in self.envs.obs.items()}

    def first_info(self) -> dict[str, Any]:
        """The info of an episode's first step."""
        row = self.loop().step().envs[0]
        return of_env(self.envs.info, int(row))


@contextmanager
def open_trial(
    factory: EnvFactory, *, render: bool = False, steps: bool = True, resets: bool = True, find_masks: bool = True
) -> Iterator[Trial]:
    """Build one env and describe it. With `find_masks`, the description has any that are under the usual key.

    If it may take `steps`, it takes a first one in a user's code.
    """
    with closing(open_envs(factory, WHERE, 1, rendered=int(render), info=None)) as envs:
        description = EnvDescription.of(factory, envs)
        with _naming_the_fault(description, envs, steps):
            has_masks = may_have_masks(factory, description.action) and gives_masks(envs, resets)
        if not (has_masks and find_masks):
            trial = Trial(description, envs)
            if steps:
                _try_users_code(trial, step=not has_masks)  # an action that ignores the masks may be illegal
            if find_masks and may_have_masks(factory, description.action) and DEFAULT_KEY in envs.info:
                raise InputError(
                    f"{description.id} gives info[{DEFAULT_KEY!r}] from step, but none from reset, so no first "
                    f"action is known to be legal. Give it there too. {WAY_OUT}"
                )
            yield trial
            return
    masked = factory.with_options(action_mask=DEFAULT_KEY)
    with closing(open_envs(masked, WHERE, 1, rendered=int(render), info=None, is_team=description.is_team)) as envs:
        trial = Trial(EnvDescription.of(masked, envs), envs)
        if steps:
            _try_users_code(trial, step=True)
        yield trial


def _try_users_code(trial: Trial, step: bool) -> None:
    settings = trial.description.factory.settings
    is_own = ":" in settings.id or settings.id.startswith("python/") or settings.wrappers or settings.reward
    if step and is_own:
        with _naming_the_fault(trial.description, trial.envs, may_step=True):
            trial.loop().step()
    if step and trial.envs.env.is_in_doubt:
        _play_an_episode(trial)


def _play_an_episode(trial: Trial) -> None:
    """Step until an episode ends. A very long one is left to the workers."""
    loop = trial.loop()
    for _ in range(EPISODE_STEPS):
        if loop.step().ended.any():
            return


@contextmanager
def _naming_the_fault(env: EnvDescription, envs: Stepper, may_step: bool) -> Iterator[None]:
    """If a plain env fails inside, look for the wrapper or env that breaks Gymnasium's interface."""
    try:
        yield
    except RunError:
        if may_step and not env.factory.is_native and not env.is_team:
            envs.call("in its first step", name_the_fault, envs.env.first, env.factory.settings)
        raise
