"""The `workers` and `eval` sections of a config."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

from distreplay.core.applies import Needs, Unless
from distreplay.core.errors import InputError
from distreplay.core.schedule import Schedule, check_rate
from distreplay.core.validation import number, whole
from distreplay.learning.settings import MAX_THREADS

MAX_WORKERS = 4096
MANY_ENVS = 32  # of one worker, from which their first time-outs are staggered
MAX_EVAL_EPISODES = 1_000_000
CONFIRM_EPISODES = 30, 100  # the fewest and the most, by default
START_SECONDS = 600.0  # that envs may take to start, by default
START_SECONDS_EACH = 10.0  # and more for each env


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    count: int = 1  # up to 4,096; 0: only outside actors collect, or with no `ingest` it trains offline from `demos`
    envs: Annotated[int, Needs.WORKERS] = 1  # in each worker, up to 4,096, stepped with one forward pass
    # Shorten the envs' first episodes, so that they do not all reset together. None: from 32 envs, where it can.
    stagger: Annotated[bool | None, Needs.WORKERS] = None
    # each learner runs one of the workers in its own process, on its device and with its live weights
    on_learner: bool = False
    # cpu, cuda or cuda:N: where a worker with a process of its own acts. With cuda, evaluators get a GPU too.
    device: Annotated[str, Needs.WORKERS] = "cpu"
    threads: Annotated[int, Needs.WORKERS] = 1  # of each worker, up to 4,096
    # First steps with uniform actions. None: replay.min_size, or 0 with a prior or run.init_from.
    random_steps: Annotated[int | None, Needs.NEW_STEPS] = None
    # The highest of the envs' rates of random actions, or one schedule for them all. None: the agent's default.
    epsilon: Annotated[float | Schedule | None, Needs.NEW_STEPS, Needs.CHOSEN_EPSILON] = None
    # a lone env's rate of random actions starts at this; an epsilon that you set takes the place of both defaults
    epsilon_start: Annotated[float, Needs.NEW_STEPS, Needs.FALLING_EPSILON, Unless("epsilon_steps", 0)] = 1.0
    epsilon_final: Annotated[float, Needs.NEW_STEPS, Needs.FALLING_EPSILON] = 0.05  # and falls to this
    # over this many steps; None: a fifth of the first budget
    epsilon_steps: Annotated[int | None, Needs.NEW_STEPS, Needs.FALLING_EPSILON] = None
    # send |δ| with new steps; False: they get the present maximum
    first_priorities: Annotated[bool, Needs.WORKERS, Unless("replay.priority", None), Needs.NO_MEMORY] = True
    # the most steps in a piece of an episode; workers cut shorter ones where the lag asks for it
    piece_steps: Annotated[int, Needs.NEW_STEPS, Needs.PIECES] = 200
    hang_seconds: Annotated[float, Needs.RAY] = 120.0  # an actor that is silent this long is replaced
    # a worker or evaluator has this long to build its envs and first step them; None: 10 minutes, and 10 s for each env
    start_seconds: Annotated[float | None, Needs.RAY] = None

    def __post_init__(self) -> None:
        whole("count", self.count, least=0, most=MAX_WORKERS)
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise InputError(f"device must be cpu, cuda or cuda:N, not {self.device!r}.")
        whole("envs", self.envs, most=MAX_WORKERS)
        whole("threads", self.threads, most=MAX_THREADS)
        whole("piece_steps", self.piece_steps)
        for name in ("random_steps", "epsilon_steps"):
            whole(name, getattr(self, name), least=0, optional=True)
        check_rate("epsilon", self.epsilon, least=0, most=1, optional=True)
        for name in ("epsilon_start", "epsilon_final"):
            number(name, getattr(self, name) or 0, least=0, most=1)
        number("hang_seconds", self.hang_seconds, least=1)
        if self.start_seconds is not None:
            number("start_seconds", self.start_seconds, least=1)

    def start_limit(self, envs: int) -> float:
        """The seconds that this many envs may take to start. By default it is never less than `hang_seconds`."""
        return self.start_seconds or max(START_SECONDS, self.hang_seconds) + START_SECONDS_EACH * envs

    @property
    def staggers(self) -> bool:
        return self.envs >= MANY_ENVS if self.stagger is None else self.stagger

    @property
    def has_lone_rate(self) -> bool:
        """Whether there is at most one env, and `epsilon` is a number above 0."""
        return self.count * self.envs <= 1 and bool(self.epsilon) and not isinstance(self.epsilon, Schedule)

    def lone_rates(self, given: Collection[str]) -> dict[str, float]:
        """Return the ends of a lone env's rate, under an `epsilon` that the user chose along with the `given` keys.

        It stays at `epsilon`, unless a key asks for a fall. An end that is not given is never above it.
        """
        assert isinstance(self.epsilon, float | int)
        falls = any(f"workers.epsilon_{name}" in given for name in ("start", "final", "steps"))
        rates = {
            "epsilon_start": self.epsilon,
            "epsilon_final": min(self.epsilon, self.epsilon_final) if falls else self.epsilon,
        }
        return {name: rate for name, rate in rates.items() if f"workers.{name}" not in given}


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    every_steps: int = 5000  # steps between evaluations
    episodes: int = 10  # in each evaluation, up to 1,000,000
    # Fresh episodes that must also reach run.stop_at; as many again test the best policy. Up to 1,000,000; 0: neither.
    # None: ten evaluations' worth within 30 to 100, or 30 from outside actors, and no fewer than eval.episodes.
    confirm_episodes: int | None = None
    # evaluators, up to 4,096, which each score one snapshot at a time
    workers: Annotated[int, Needs.ENV_LOOP, Needs.RAY] = 1
    # how many of the episodes run side by side, up to 4,096
    envs: Annotated[int, Needs.ENV_LOOP, Needs.SPARE_EPISODES] = 5
    max_steps: Annotated[int, Needs.ENV_LOOP] = 30_000  # an episode is cut off here
    video: Annotated[bool | None, Needs.ENV_LOOP] = None  # a clip in TensorBoard; None: where the agent sees images
    video_every: Annotated[int, Needs.ENV_LOOP, Needs.VIDEO] = 5  # evaluations between clips
    # Settings of `env` that differ for evaluation, such as `kwargs`, or in `schedule` one level for an attribute.
    env: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("every_steps", "max_steps", "video_every"):
            whole(name, getattr(self, name))
        whole("episodes", self.episodes, most=MAX_EVAL_EPISODES)
        whole("confirm_episodes", self.confirm_episodes, least=0, most=MAX_EVAL_EPISODES, optional=True)
        for name in ("workers", "envs"):
            whole(name, getattr(self, name), most=MAX_WORKERS)

    @property
    def side_by_side(self) -> int:
        """The episodes that an evaluator plays at once."""
        return min(self.envs, self.episodes)
