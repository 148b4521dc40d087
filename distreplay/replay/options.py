"""The options of a buffer: priorities, hindsight, reward clipping, bootstrap masks, sequences, derived entries."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Annotated, Any

from distreplay.core.applies import Needs
from distreplay.core.errors import InputError
from distreplay.core.validation import number, one_of, whole

STRATEGIES = ("future", "final", "episode", "random")
MAX_SEQUENCE = 2**20  # steps


@dataclass(frozen=True)
class Prioritized:
    """Step i is drawn with probability pᵢ^α / Σp^α, where p = |δ| + eps.

    Importance weights are divided by the largest in the `batch`, or in the whole `buffer`.
    """

    alpha: float = 0.6
    eps: float = 1e-5
    normalize: str = "batch"

    def __post_init__(self) -> None:
        number("alpha", self.alpha, least=0)
        number("eps", self.eps, least=0)
        one_of("normalize", self.normalize, "batch", "buffer")

    @cached_property
    def largest(self) -> float:
        """The largest priority for which a sum over any buffer stays finite."""
        return 1e280 ** (1 / max(self.alpha, 1))


@dataclass(frozen=True)
class GoalMix:
    """The shares of drawn rows that keep the rollout's goal, get one from the env, or get an achieved one."""

    rollout: float = 0.0  # the share that keeps its goal
    env: float = 0.0  # the share that gets one from the env's sample_goals
    achieved: float = 0.0  # the share that gets an achieved one

    def __post_init__(self) -> None:
        for name in ("rollout", "env", "achieved"):
            number(name, getattr(self, name), least=0, most=1)
        total = self.rollout + self.env + self.achieved
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise InputError(
                f"The shares of a goal mix must add up to 1, but rollout {self.rollout:g} + env {self.env:g} "
                f"+ achieved {self.achieved:g} is {total:g}."
            )


@dataclass(frozen=True)
class Hindsight:
    """Replace goals when rows are drawn, and recompute all that depends on them.

    Give `compute_reward(achieved, desired, info)` or `compute_rewards(actions, next_obs)`.
    `compute_terminated` takes the same arguments as the one given. `sample_goals(n)` returns n goals, or a
    dict of them by desired key. `further_keys` maps more desired keys to their achieved keys.
    With `residual`, a relabelled step's reward is r − f(achieved, old goal) + f(achieved, new goal).
    """

    compute_reward: Callable[..., Any] | None = None
    strategy: str = "future"
    fraction: float = 0.8
    compute_terminated: Callable[..., Any] | None = None
    _: KW_ONLY
    compute_rewards: Callable[..., Any] | None = None
    mix: GoalMix | None = None  # in place of `fraction`
    sample_goals: Callable[[int], Any] | None = None
    achieved_key: str = "achieved_goal"
    desired_key: str = "desired_goal"
    further_keys: Mapping[str, str] = field(default_factory=dict)
    internal_keys: Sequence[str] = ()  # stored for the functions, and left out of batches
    recompute: bool = False  # also the rewards of rows that keep their goal
    residual: bool = False  # a relabelled step keeps the part of its reward that the function does not explain
    action_mask_key: str | None = None  # of the observation; no relabelled step goes on past an end that allows nothing

    def __post_init__(self) -> None:
        one_of("strategy", self.strategy, *STRATEGIES)
        number("fraction", self.fraction, least=0, most=1)
        if (self.compute_reward is None) == (self.compute_rewards is None):
            raise InputError("Hindsight needs one of compute_reward and compute_rewards.")
        for name in ("compute_reward", "compute_rewards", "compute_terminated", "sample_goals"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise InputError(f"{name} must be a function, not {function!r}.")
        if self.mix is not None and not isinstance(self.mix, GoalMix):
            raise InputError(f"mix must be a GoalMix, not {self.mix!r}.")
        if self.mix is not None and self.fraction != Hindsight.fraction:
            raise InputError("fraction and mix both say how many goals are replaced. Give one of them.")
        check_reward_source(self.recompute, self.residual)
        if self.shares.env and self.sample_goals is None:
            raise InputError(f"mix asks for {self.shares.env:g} env-drawn goals, but there is no sample_goals.")
        if isinstance(self.internal_keys, str):
            raise InputError(f"internal_keys must be a list of keys, not the text {self.internal_keys!r}.")
        if self.desired_key in self.further_keys:
            raise InputError(f"further_keys repeats the desired key, {self.desired_key!r}.")

    @property
    def shares(self) -> GoalMix:
        return self.mix or GoalMix(rollout=1 - self.fraction, achieved=self.fraction)

    @property
    def goal_keys(self) -> dict[str, str]:
        """Each desired key with its achieved key, the main pair first."""
        return {self.desired_key: self.achieved_key, **self.further_keys}


def check_reward_source(recompute: bool, residual: bool) -> None:
    if recompute and residual:
        raise InputError(
            "residual keeps the part of a reward that the reward function does not explain, and recompute drops it. "
            "Turn one off."
        )


@dataclass(frozen=True)
class RewardClip:
    """Bounds for the reward of each `step`, or for the n-step `sum`. Stored rewards stay as they were."""

    low: float = -1.0  # the least reward
    high: float = 1.0  # the largest
    on: Annotated[str, Needs.SEVERAL_STEPS] = "step"  # step, or sum

    def __post_init__(self) -> None:
        number("low", self.low)
        number("high", self.high, least=self.low)
        one_of("on", self.on, "step", "sum")


@dataclass(frozen=True)
class Masks:
    """A Bernoulli bit for each member of an ensemble, drawn at insert, with at least one set."""

    members: int = 5
    rate: float = 0.5

    def __post_init__(self) -> None:
        whole("members", self.members)
        number("rate", self.rate, above=0, most=1)


@dataclass(frozen=True)
class SequenceSpec:
    """How episodes are cut into the sequences that a recurrent agent learns from.

    One starts at every `stride`-th step of an episode, and trains on `length` steps or the rest of the episode. Up to
    `burn_in` steps come before those, and `n_step - 1` after them for the targets.
    """

    length: int
    burn_in: int = 0
    stride: int | None = None  # None: length
    state: str | None = None  # the extra field that holds the agent's state from before each step

    def __post_init__(self) -> None:
        whole("length", self.length, most=MAX_SEQUENCE)
        whole("burn_in", self.burn_in, least=0, most=MAX_SEQUENCE)
        whole("stride", self.stride, optional=True)
        if self.every > self.length:
            raise InputError(
                f"stride is {self.stride}, above the length of {self.length}, so some steps would never be trained on. "
                "Lower it."
            )

    @property
    def every(self) -> int:
        """The steps between the starts of two sequences."""
        return self.stride or self.length


@dataclass(frozen=True)
class Derived:
    """Entries of `batch.extra` that are computed when rows are drawn, and take no memory."""

    return_to_go: bool = False  # with `final_discount` and `batch.final_obs`, to bootstrap a truncated episode
    past_actions: int = 0  # the last h actions, oldest first; zeros before the episode's start
    steps: bool = False  # m, the number of steps in the window
    one_hot: bool = False  # of a Discrete action

    def __post_init__(self) -> None:
        whole("past_actions", self.past_actions, least=0)
