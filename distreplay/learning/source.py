"""Where a learner's batches come from, and where their priorities go."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from distreplay.agents.base import AnyBatch
from distreplay.agents.batch_specs import BatchSpec, OfSequences, OfWindows
from distreplay.agents.plan import AgentPlan
from distreplay.core.actions import ActionParts
from distreplay.core.rpc import ActorHandle
from distreplay.learning.batches import sequences, transitions, windows
from distreplay.replay.batch import ImageMaker, decode_images
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.routing.prefetch import Batches, Starved
from distreplay.replay.spec import MAIN
from distreplay.replay.storage.drawing import Totals
from distreplay.replay.storage.shard import Shard

PATIENCE_SECONDS = 0.5  # the longest that a draw waits for remote shards


class Drawn(NamedTuple):
    """One batch, with what the learner needs to answer it."""

    tensors: AnyBatch
    keys: np.ndarray
    is_prioritized: bool  # or else it was drawn uniformly, and gets no new priorities
    weight_scale: float  # the (N·P)^-β that its importance weights were divided by
    probability: np.ndarray  # with which each row was drawn
    totals: list[Totals]  # of each shard that the source has a place for, as it drew


class BatchSource(Protocol):
    """Gives the batches that an agent declares."""

    @property
    def names(self) -> list[str]:
        """The names of the batches, in the order that `draw` gives them."""

    def draw(self, beta: float, seconds: float) -> dict[str, Drawn] | Starved:
        """Return the batches of one update, or why there are none. It waits for no longer than `seconds` for each."""

    def take_back(self) -> None:
        """The last draw was not used. Where results follow from the seed, the next must give the same batches."""

    def set_priorities(self, name: str, keys: np.ndarray, values: np.ndarray) -> None:
        """Set the priorities of some rows of the batch `name`."""

    def settle(self) -> None:
        """Return once all the priorities that were set have arrived."""

    def set_shard(self, shard: int, handle: ActorHandle[Shard] | None) -> None:
        """Take a shard's new handle, or with None draw from the others."""

    def state(self) -> dict[str, Any]:
        """Return its random state, as JSON values."""

    def load_state(self, state: dict[str, Any]) -> None: ...


class _Stream(NamedTuple):
    batches: Batches
    to_tensors: Callable[[Any], AnyBatch]
    is_prioritized: bool


class ReplaySource:
    """A `BatchSource` that draws from a buffer, and fetches ahead from remote shards.

    The observations from a shard with a mirror are on its device, and other shards' images are where `images` makes
    them. All other tensors are on the CPU.
    """

    def __init__(
        self,
        *,
        replay: ReplayBuffer,
        agent: AgentPlan,
        memory_size: int,
        batch_size: int,
        max_staleness: int,
        images: ImageMaker = decode_images,
        can_take_back: bool = False,
    ) -> None:
        self._replay = replay
        self._agent = agent
        self._memory_size = memory_size
        self._beta = 0.0
        self._batches = partial(
            replay.batches,
            batch_size,
            lambda: self._beta,
            max_staleness=max_staleness,
            decode=False,
            on_device=True,
            images=images,
        )
        specs = agent.settings.batch_specs
        # The main batch comes last, so that none is drawn in vain while there is no window yet.
        self.names = [*(name for name in specs if name != MAIN), MAIN]
        self._streams = {name: self._open(name, specs[name]) for name in self.names}
        self._sampler = self._streams[MAIN].batches.sampler
        self._can_take_back = can_take_back

    def draw(self, beta: float, seconds: float) -> dict[str, Drawn] | Starved:
        self._beta = beta
        patience = min(seconds, PATIENCE_SECONDS) if self._replay.router.remote else 0.0
        if self._can_take_back:
            self._sampler.mark()
        drawn = {}
        for name, stream in self._streams.items():
            batch = stream.batches.get(patience)
            if batch is None:
                return stream.batches.starved()
            tensors = stream.to_tensors(batch)
            totals = stream.batches.totals
            drawn[name] = Drawn(
                tensors, batch.key, stream.is_prioritized, batch.weight_scale, batch.probability, totals
            )
        return drawn

    def take_back(self) -> None:
        if self._can_take_back:
            self._sampler.take_back()

    def set_priorities(self, name: str, keys: np.ndarray, values: np.ndarray) -> None:
        self._replay.update_priorities(keys, values, by=name)

    def settle(self) -> None:
        len(self._replay)  # each shard answers this after the priorities that were sent before it

    def set_shard(self, shard: int, handle: ActorHandle[Shard] | None) -> None:
        self._replay.router.set_shard(shard, handle)

    def state(self) -> dict[str, Any]:
        return self._replay.state()

    def load_state(self, state: dict[str, Any]) -> None:
        self._replay.load_state(state)

    def _open(self, name: str, spec: BatchSpec) -> _Stream:
        is_prioritized = name in self._replay.spec.priorities
        batches = partial(self._batches, by=name if is_prioritized else None, uniform=not is_prioritized)
        obs = self._agent.obs
        parts = ActionParts(self._agent.action)
        match spec:
            case OfWindows(length=length):
                return _Stream(batches(length=length), partial(windows, space=obs, parts=parts), is_prioritized)
            case OfSequences():
                n_step = self._replay.spec.n_step
                to_tensors = partial(sequences, space=obs, parts=parts, memory_size=self._memory_size, n_step=n_step)
                return _Stream(batches(sequences=True), to_tensors, is_prioritized)
            case _:
                return _Stream(batches(), partial(transitions, space=obs, parts=parts), is_prioritized)
