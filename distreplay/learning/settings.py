"""The `learner` section of a config."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from distreplay.core.applies import Needs, Only, Unless
from distreplay.core.errors import InputError
from distreplay.core.validation import number, whole

MAX_LEARNERS = 64
MAX_THREADS = 4096
MAX_BATCH_SIZE = 2**20
MAX_UPDATES_PER_STEP = 1_000_000

Compile = Literal["auto"] | bool


@dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    count: int = 1  # learners, up to 64, which each draw their own batches and average their gradients
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: int | None = None  # up to 4,096; None: as many as prove faster, from 1 to 8
    # of inner layers; auto: the faster on this hardware
    precision: Annotated[Literal["auto", "float32", "bfloat16"], Needs.INNER_LAYERS] = "auto"
    # On a CPU, run the update as one compiled function. auto: on Ray, once it is ready; true: wait for it.
    compile: Annotated[Compile, Only("device", "auto", "cpu"), Needs.PLAIN_UPDATE] = "auto"
    # on a GPU, capture the whole update as a graph
    cuda_graph: Annotated[bool, Unless("device", "cpu"), Needs.PLAIN_UPDATE] = True
    batch_size: int = 256  # of each learner, up to 1,048,576
    updates_per_step: Annotated[float | None, Needs.NEW_STEPS] = 1.0  # up to 1,000,000; None: no rate limit
    # updates that the workers may get ahead of that rate; None: 100, more with many workers or envs
    slack: Annotated[int | None, Needs.NEW_STEPS, Unless("updates_per_step", None)] = None
    # updates, at least, between the weights that workers get
    publish_every: Annotated[int, Needs.NEW_STEPS, Needs.SNAPSHOTS] = 25

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        whole("count", self.count, most=MAX_LEARNERS)
        if self.count > 1 and ":" in self.device:
            raise InputError(f"device is {self.device}, but each of {self.count} learners needs its own. Write cuda.")
        whole("batch_size", self.batch_size, most=MAX_BATCH_SIZE)
        whole("threads", self.threads, most=MAX_THREADS, optional=True)
        whole("slack", self.slack, optional=True)
        whole("publish_every", self.publish_every)
        number("updates_per_step", self.updates_per_step, above=0, most=MAX_UPDATES_PER_STEP, optional=True)
