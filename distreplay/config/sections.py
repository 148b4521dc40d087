"""The `run`, `replay`, `demos`, `ingest`, `checkpoint` and `runtime` sections of a config."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from distreplay.core.applies import Needs, Only, Unless
from distreplay.core.errors import InputError
from distreplay.core.imports import Plugin
from distreplay.core.validation import number, whole
from distreplay.replay.options import GoalMix, Prioritized, RewardClip, check_reward_source
from distreplay.replay.spec import MAX_STEPS

MAX_COUNT = 10**20  # of steps, batches or checkpoints: a number that is meant as "never" fits
MAX_RESOURCE = 10**14  # Ray's own limit

Strategy = Literal["future", "final", "episode", "random"]


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    dir: str | None = None  # a folder or a bucket's URI; None: runs/<the config's name>, numbered if that is taken
    code: Path | None = None  # the folder of your code and its files; None: the config's or the working folder
    include: tuple[str, ...] = ()  # files, folders or globs in run.code to send to a cluster, though they are ignored
    seed: int = 0  # of the networks, envs and draws
    env_steps: int = 100_000  # the budget, up to 10^20; offline, every setting in steps counts updates
    stop_at: float | None = None  # stop once an evaluation reaches this, and eval.confirm_episodes confirm it
    stop_metric: Literal["return", "success"] = "return"  # also what picks the best policy
    max_seconds: float | None = None  # after running this long, a start or a resume saves, tests and exits with 75
    # of one actor in quick succession, up to 10^20; one more death ends the run
    max_restarts: Annotated[int, Needs.RAY] = 5
    log_seconds: float = 2.0  # between points in TensorBoard
    init_from: str | None = None  # a run's folder or URI, or a policy's file, whose weights start this run
    # parts of the agent, such as actor or critic, that start anew all the same
    init_except: Annotated[tuple[str, ...], Unless("init_from", None)] = ()
    track: Annotated[tuple[str, ...], Needs.NEW_STEPS] = ()  # entries of each step's info to log as curves
    loggers: tuple[Literal["wandb", "mlflow"], ...] = ()  # that get the curves and the config, beside TensorBoard

    def __post_init__(self) -> None:
        whole("seed", self.seed, least=0)
        whole("env_steps", self.env_steps, most=MAX_COUNT)
        whole("max_restarts", self.max_restarts, least=0, most=MAX_COUNT)
        number("log_seconds", self.log_seconds, above=0)
        if self.max_seconds is not None:
            number("max_seconds", self.max_seconds, above=0)
        if self.stop_at is not None:
            number("stop_at", self.stop_at)


@dataclass(frozen=True, kw_only=True)
class PrioritySettings:
    alpha: float = 0.6  # steps are drawn by p^α
    eps: Annotated[float, Unless("alpha", 0)] = 1e-5  # p = |δ| + eps
    # whose largest weight the weights are divided by
    normalize: Annotated[Literal["batch", "buffer"], Unless("alpha", 0), Needs.WEIGHTS] = "batch"
    beta: Annotated[float, Unless("alpha", 0), Unless("beta_steps", 0)] = 0.4  # β in the weight (N·P)^-β, at the start
    beta_final: Annotated[float, Unless("alpha", 0)] = 1.0  # β at the end
    # steps from beta to beta_final, up to 10^20; None: the first budget
    beta_steps: Annotated[int | None, Unless("alpha", 0), Needs.CHANGING_BETA] = None

    def __post_init__(self) -> None:
        self.options()
        for name in ("beta", "beta_final"):
            number(name, getattr(self, name), least=0, most=1)
        whole("beta_steps", self.beta_steps, least=0, most=MAX_COUNT, optional=True)

    def options(self) -> Prioritized:
        return Prioritized(self.alpha, self.eps, self.normalize)


@dataclass(frozen=True, kw_only=True)
class HindsightSettings:
    # which achieved goals a step can get
    strategy: Annotated[Strategy, Unless("fraction", 0), Unless("mix.achieved", 0)] = "future"
    fraction: float = 0.8  # of rows that get an achieved goal
    mix: GoalMix | None = None  # in place of fraction: the shares of rollout, env and achieved goals
    # `module:name` of a function of (achieved, desired, info), or `name` and `args`. None: the env's method.
    compute_reward: str | Plugin | None = None
    compute_terminated: str | Plugin | None = None  # likewise; None: the env's method, if it has one
    achieved_key: str = "achieved_goal"  # the observation's key for what was reached
    desired_key: str = "desired_goal"  # the observation's key for the goal
    further_keys: dict[str, str] = field(default_factory=dict)  # more desired keys, each with its achieved key
    internal_keys: tuple[str, ...] = ()  # stored for the reward function, and hidden from the agent
    recompute: bool = False  # take every row's reward from the reward function
    residual: bool = False  # a relabelled step keeps the part of its reward that the function does not explain

    def __post_init__(self) -> None:
        check_reward_source(self.recompute, self.residual)
        number("fraction", self.fraction, least=0, most=1)
        if self.mix is not None and self.fraction != HindsightSettings.fraction:
            raise InputError("fraction and mix both say how many goals are replaced. Remove one.")


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    capacity: int = 1_000_000  # observations, over all shards; up to 2^38 a shard, and what fits in memory or on disk
    shards: Annotated[int, Unless("on_learner", True)] = 1  # actors that hold the replay, up to 255
    on_learner: bool = False  # each learner holds one shard in its own process, with the observations on its device
    n_step: int = 1  # the most steps in a transition's return, below 2^31
    gamma: float = 0.99  # the discount
    min_size: Annotated[int, Needs.NEW_STEPS] = 1000  # steps before learning starts, up to 10^20
    priority: PrioritySettings | None = None  # None: uniform
    hindsight: HindsightSettings | None = None  # None: goals are not replaced
    reward_clip: RewardClip | None = None  # None: rewards are not clipped
    # By observation key: float32, float16, uint8 (for floats in 0..1) or drop.
    storage: dict[str, Literal["float32", "float16", "uint8", "drop"]] = field(default_factory=dict)
    # Lossless. auto: images, with LZ4. A codec's name: every observation of 128 values or more.
    compress: Annotated[Literal["auto", "none", "lz4", "zstd"], Needs.FRAMES] = "auto"
    # a folder on each shard's node that holds the frames; None: they are in memory
    disk: Annotated[str | None, Needs.FRAMES] = None
    info: tuple[str, ...] = ()  # entries of each step's info to store
    journal: bool = True  # write steps to run.dir within about a second; with false, only checkpoints do
    # batches, at most, until an add or update shows in the learner's draws; up to 10^20
    max_staleness: Annotated[int, Needs.RAY, Needs.SHARD_PROCESS] = 256

    def __post_init__(self) -> None:
        for name in ("capacity", "shards", "min_size"):  # the replay's plan has the tighter limits of the first two
            whole(name, getattr(self, name), most=MAX_COUNT)
        whole("n_step", self.n_step, most=MAX_STEPS)
        number("gamma", self.gamma, least=0, most=1)
        whole("max_staleness", self.max_staleness, least=0, most=MAX_COUNT)
        if self.disk and self.disk.lower() in ("true", "false", "none", "yes", "no", "on", "off"):
            raise InputError(f"disk must be a folder, such as ./frames, or null for memory, not {self.disk}.")


@dataclass(frozen=True, kw_only=True)
class DemoSettings:
    path: Path | str  # a Minari dataset, a saved buffer, or a run's folder or URI
    share: float = 0.5  # of each batch, for ever; 0: they only fill the buffer at the start
    # Actions out of the env's bounds, or declared with others: check refuses them, rescale maps the range, clip clips.
    actions: Literal["check", "rescale", "clip"] = "check"
    # Likewise for observations far out of bounds; keep takes them as they are.
    obs: Literal["check", "rescale", "keep"] = "check"
    # auto: the dataset's, checked and put through any env.reward; env: a goal env's functions'; dataset: as stored.
    reward: Literal["auto", "env", "dataset"] = "auto"
    # `module:name` of a function that takes an Episode and returns one, or None to leave it out; or `name` and `args`.
    map: str | Plugin | None = None
    split: bool = False  # end an episode at each terminated or truncated flag inside it
    same_task: bool = False  # your word that its steps are this env's, though its wrappers or repeats may differ

    def __post_init__(self) -> None:
        number("share", self.share, least=0, most=1)


@dataclass(frozen=True, kw_only=True)
class InfoEntry:
    """An entry of `replay.info`, as outside actors give it."""

    shape: tuple[int, ...] = ()  # (): one number
    dtype: Literal["float64", "float32", "int64", "bool"] = "float64"  # as it is stored

    def __post_init__(self) -> None:
        for length in self.shape:
            whole("shape", length, most=MAX_COUNT)


@dataclass(frozen=True, kw_only=True)
class IngestSettings:
    port: int  # where outside actors connect; 0: any that is free
    host: str = "127.0.0.1"  # the address to listen on; 0.0.0.0: all of this machine's
    tls: bool | Literal["auto"] = "auto"  # auto: on beyond loopback, or with a certificate
    certificate: Path | None = None  # a PEM file; None: the run makes one, which actors verify by the token
    key: Path | None = None  # its private key; None: the certificate's file has it
    # of each batch, from steps where a person took over; with `demos`, its share holds
    demo_share: Annotated[float, Only("demos.share", None, 0)] = 0.5
    # First steps of the run in which an actor takes uniform actions. workers: as workers.random_steps says.
    random_steps: int | Literal["workers"] | None = None  # None: workers if you set that, and otherwise 0
    # An actor's rate of uniform actions. workers: as workers.epsilon and its schedule say.
    epsilon: float | Literal["workers"] | None = None  # None: workers if you set that, and otherwise 0
    # With no workers, the entries of replay.info that are not one float each, such as {contacts: {shape: [4]}}.
    info: Annotated[dict[str, InfoEntry], Only("workers.count", 0)] = field(default_factory=dict)
    max_message_bytes: int = 64_000_000  # in one request, from 10,000 to 2,000,000,000; a larger message goes in parts
    max_requests_per_second: float = 200.0  # from all actors together, who share it fairly

    def __post_init__(self) -> None:
        whole("port", self.port, least=0, most=65535)
        number("demo_share", self.demo_share, least=0, most=1)
        if self.random_steps != "workers":
            whole("random_steps", self.random_steps, least=0, optional=True)
        if self.epsilon != "workers":
            number("epsilon", self.epsilon, least=0, most=1, optional=True)
        whole("max_message_bytes", self.max_message_bytes, least=10_000, most=2_000_000_000)
        number("max_requests_per_second", self.max_requests_per_second, least=1)
        if not self.host.strip():
            raise InputError("host is empty. Write 127.0.0.1, or 0.0.0.0 for all of this machine's addresses.")
        if self.key and not self.certificate:
            raise InputError("key is set, but ingest.certificate is not. Set both.")
        if self.certificate and self.tls is False:
            raise InputError("tls is false, but ingest.certificate is set. Remove one of them.")


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    every_seconds: float = 300.0  # between checkpoints
    keep: int = 3  # how many of the newest are kept, up to 10^20

    def __post_init__(self) -> None:
        number("every_seconds", self.every_seconds, above=0)
        whole("keep", self.keep, most=MAX_COUNT)


@dataclass(frozen=True, kw_only=True)
class RoleResources:
    """What each actor of a role reserves on a cluster."""

    cpus: float | None = None  # up to 10^14, like each amount here; None: its threads
    gpus: float | None = None  # None: as learner.device, workers.device and reward.device say
    memory: int | None = None  # bytes; None: for a shard, what it takes when full
    custom: dict[str, float] = field(default_factory=dict)  # Ray's custom resources
    labels: dict[str, str] | None = None  # Ray's label selectors; None: shards and learners keep off spot nodes

    def __post_init__(self) -> None:
        for name in ("cpus", "gpus", "memory"):
            number(name, getattr(self, name), least=0, most=MAX_RESOURCE, optional=True)
        if (self.gpus or 0) > 1 and self.gpus != int(self.gpus or 0):
            raise InputError(f"gpus must be a whole number, or a share below 1, not {self.gpus:g}.")
        for name, amount in self.custom.items():
            number(f"custom.{name}", amount, least=0, most=MAX_RESOURCE)
            if name in ("CPU", "GPU", "memory"):
                raise InputError(f"custom.{name} is not a custom resource. Use cpus, gpus or memory.")
        for name, selector in (self.labels or {}).items():
            if not re.fullmatch(r"!?([\w.-]+|in\([\w.-]+(, *[\w.-]+)*\))", selector):
                raise InputError(f"labels.{name} must be written x, !x, in(x,y) or !in(x,y), not {selector!r}.")


@dataclass(frozen=True, kw_only=True)
class Resources:
    learner: RoleResources = RoleResources()
    shard: Annotated[RoleResources, Needs.SHARD_PROCESS] = RoleResources()
    worker: Annotated[RoleResources, Needs.WORKERS, Needs.WORKER_PROCESS] = RoleResources()
    evaluator: RoleResources = RoleResources()
    labeller: Annotated[RoleResources, Unless("reward.actors", None, 0)] = RoleResources()


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings:
    mode: Literal["ray", "serial"] = "ray"  # serial runs the same loops in one process
    address: str | None = None  # of a Ray cluster, as host:port or auto; None: a private Ray
    # wait for what the cluster lacks; implied where its head is labelled as autoscaling
    wait_for_nodes: Annotated[bool, Needs.RAY] = False
    # a node that is silent this long and cannot be reached is given up
    node_seconds: Annotated[float, Needs.RAY] = 10.0
    resources: Annotated[Resources, Needs.RAY] = Resources()  # by role

    def __post_init__(self) -> None:
        number("node_seconds", self.node_seconds, least=1)
        if self.mode == "serial" and self.address is not None:
            raise InputError("address names a cluster, but runtime.mode is serial. Remove one.")
