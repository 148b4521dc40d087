"""One env that the start-up checks try, through the loop that will train on it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from distreplay.acting.exploration import UniformActor
from distreplay.collecting.env_loop import EnvLoop
from distreplay.core.actions import ActionParts
from distreplay.core.adder import Adder
from distreplay.core.spaces import Space
from distreplay.envs.action_mask import DEFAULT_KEY
from distreplay.envs.build import EnvFactory
from distreplay.envs.description import EnvDescription, gives_masks, may_have_masks
from distreplay.envs.probe import probe
from distreplay.envs.stepper import Stepper, open_envs
from distreplay.envs.vector.info import of_env
from distreplay.replay.spec import Column

WHERE = "start-up check"
NOTHING = Space({"kind": "dict", "items": []})

log = logging.getLogger(__name__)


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

    If it may take `steps`, it first checks that the env keeps to Gymnasium's interface, and warns of wrappers that
    would mislead.
    """
    with closing(open_envs(factory, WHERE, 1, rendered=int(render), info=None)) as envs:
        if steps:
            envs.call("in its first step", probe, envs.env.first, factory.settings)
            for warning in envs.call("in a trial of its wrappers", factory.warnings):
                log.warning("%s", warning)
        description = EnvDescription.of(factory, envs)
        if not (find_masks and may_have_masks(factory, description.action) and gives_masks(envs, resets)):
            yield Trial(description, envs)
            return
    masked = factory.with_action_mask(DEFAULT_KEY)
    with closing(open_envs(masked, WHERE, 1, rendered=int(render), info=None)) as envs:
        yield Trial(EnvDescription.of(masked, envs), envs)
