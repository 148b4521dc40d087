"""What a worker in a learner's process has in the place of snapshots and acknowledgements."""

import time
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from distreplay.acting.torch_actor import TorchActor
from distreplay.agents.base import Agent
from distreplay.agents.pretrained import pretrained_names
from distreplay.core.rpc import ActorHandle
from distreplay.learning.learner import Learner
from distreplay.replay.storage.shard import Shard

MOST_UNWRITTEN_SECONDS = 2.5  # that a step may wait for the journal before the envs do
PAUSE_SECONDS = 0.005  # of envs that wait; short, as the journal's calls come through the same thread


class LiveWeights:
    """Keeps an actor's weights equal to the learner's, by copies within the device.

    The actor has an agent of its own, so that acting in `eval` mode changes nothing that an update reads.
    """

    def __init__(self, learner: ActorHandle[Learner], actor: TorchActor) -> None:
        self._learner = learner
        self._actor = actor
        self._copied: int | None = None  # the learner's updates at the last copy
        self._names = list(actor.agent.weights())
        self._pairs: dict[str, tuple[Tensor, Tensor]] = {}  # by name: the actor's tensor, and the learner's

    @torch.no_grad()
    def follow(self, critics: bool) -> None:
        """Copy the weights if an update has changed them, without the critics' unless `critics`."""
        agent, updates = self._learner.call(Learner.live).result()
        if updates == self._copied:
            return
        if not self._pairs:
            self._pairs = self._pair_with(agent, critics)
        for own, learned in self._pairs.values():
            own.copy_(learned)
        if self._actor.plan.settings.foreign_code():  # a user's code may replace its tensors
            self._pairs = {}
        elif self._copied is None:
            for name in pretrained_names(agent):
                self._pairs.pop(name, None)
        self._copied = updates
        self._actor.updates = updates

    def _pair_with(self, agent: Agent, critics: bool) -> dict[str, tuple[Tensor, Tensor]]:
        own = self._actor.agent.state_dict()
        learned = agent.state_dict()
        return {name: (own[name], learned[name]) for name in self._names if critics or not agent.is_critic(name)}


class _Push(NamedTuple):
    head: int  # of the shard, once it had these steps
    steps: int
    at: float


class UnwrittenSteps:
    """The steps in this process's shard that the journal has yet to write. They would be lost with the process."""

    def __init__(self, shard: ActorHandle[Shard]) -> None:
        self._shard = shard
        self._pushes: deque[_Push] = deque()

    @property
    def pushes(self) -> int:
        return len(self._pushes)

    @property
    def steps(self) -> int:
        return sum(push.steps for push in self._pushes)

    def add(self, steps: int) -> None:
        """Count steps that were just pushed, and forget those that have been written."""
        receipt = self._shard.call(Shard.receipt).result()
        if steps:
            self._pushes.append(_Push(receipt.head, steps, time.monotonic()))
        while self._pushes and self._pushes[0].head <= receipt.durable:
            self._pushes.popleft()

    def has_room(self) -> bool:
        """Whether the journal is keeping up. If not, it waits a moment."""
        self.add(0)
        if self._pushes and time.monotonic() - self._pushes[0].at > MOST_UNWRITTEN_SECONDS:
            time.sleep(PAUSE_SECONDS)
            return False
        return True
