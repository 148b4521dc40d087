"""The sizes that bound what outside actors can make a run hold, and the memory that follows from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distreplay.checks.preflight import Setup

MAX_CONNECTIONS = 256
CONNECTION_BYTES = 1_000_000  # of one connection's buffers, with TLS
MAX_UPLOADS = 512  # messages that have begun to arrive, or wait for their turn
IN_MEMORY_BYTES = 2**16  # up to which such a message, or a policy that is being fetched, is not on disk
LEAST_DISK_BYTES = 2_000_000_000  # for those messages together
SMALL_BYTES = 4_000_000  # up to which a message need not wait behind larger ones
SMALL_TOGETHER_BYTES = 16_000_000
COPIES = 4  # of a message while it is stored: its bytes, its rows, their frames, and those on their way to a shard
HEADER_BYTES = 2_000_000  # of a message's list of tensors
HEADER_COPIES = 30  # which takes so many times its size once it is parsed
# A whole episode may have so many steps and bytes, unless the config says that episodes are longer.
WHOLE_STEPS = 100_000
WHOLE_BYTES = 500_000_000
MAX_BYTES = 2_000_000_000
POLICY_COPIES = 10  # of the weights: those kept for scoring, the model, and its files


@dataclass(frozen=True)
class IngestLimits:
    setup: Setup

    @property
    def row_bytes(self) -> int:
        """What the run makes of one step before it is compressed, however few bytes a message spends on it."""
        return self.setup.replay.layout.dtype.itemsize

    @cached_property
    def step_bytes(self) -> int:
        """The most that one step takes, in a message of the client or as a row."""
        spec = self.setup.replay.spec
        leaves = [leaf for space in (spec.stored, spec.action) for leaf in space.leaves.values()]
        values = sum(leaf.low.size * leaf.dtype.itemsize for leaf in leaves)
        numbers = sum(int(np.prod(shape)) for shape, _ in (*spec.info.values(), *spec.extra.values()))
        return max(values + 8 * (numbers + len(self.setup.config.run.track)) + 64, self.row_bytes)

    @property
    def piece_steps(self) -> int | None:
        spec = self.setup.replay.spec
        fitting = self.request_bytes // 2 // self.step_bytes - spec.history - spec.lookahead
        return self.setup.replay.piece_steps(min(self.setup.config.workers.piece_steps, fitting))

    @property
    def max_episode_steps(self) -> int | None:
        """Of an episode that must stay whole. None if episodes go in pieces."""
        if self.piece_steps:
            return None
        declared = self.setup.config.env.max_episode_steps or self.setup.factory.spec.max_episode_steps or 0
        by_default = min(WHOLE_STEPS, WHOLE_BYTES // self.step_bytes)
        wanted = max(declared, by_default, self.request_bytes // self.step_bytes)
        return max(min(wanted, self.setup.replay.shard_capacity - 1, MAX_BYTES // self.step_bytes), 1)

    @cached_property
    def largest(self) -> int:
        """The bytes of the largest message, once its parts are joined. Its rows may take no more either."""
        spec = self.setup.replay.spec
        steps = self.max_episode_steps or (self.piece_steps or 0) + spec.history + spec.lookahead
        return max((steps + 1) * self.step_bytes + HEADER_BYTES, self.request_bytes, SMALL_TOGETHER_BYTES)

    @property
    def disk_bytes(self) -> int:
        return max(LEAST_DISK_BYTES, 4 * self.largest)

    @property
    def memory_bytes(self) -> int:
        """The most memory that outside actors can take up together."""
        waiting = MAX_CONNECTIONS * CONNECTION_BYTES + MAX_UPLOADS * IN_MEMORY_BYTES
        storing = COPIES * (self.largest + SMALL_TOGETHER_BYTES) + 2 * HEADER_COPIES * HEADER_BYTES
        return waiting + storing + POLICY_COPIES * 4 * self.setup.network.parameters

    @property
    def request_bytes(self) -> int:
        assert self.setup.config.ingest
        return self.setup.config.ingest.max_message_bytes
