"""All that describes a buffer apart from its size and its functions, as data that JSON can hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.core.validation import number, one_of, suggestion, whole
from distreplay.replay.frames.codecs import CODECS
from distreplay.replay.options import Derived, Hindsight, Masks, Prioritized, RewardClip, SequenceSpec

MAIN = "main"  # the name of the priority that `priority=` sets
DERIVED_NAMES = ("return_to_go", "final_discount", "past_actions", "steps", "one_hot")
MAX_STEPS = 2**31 - 1  # of an episode, since a row holds its index in 32 bits, and so of anything within one
MAX_MEMBERS = 2**16  # of bootstrap masks

Column = tuple[tuple[int, ...], str]  # the shape and dtype of one step's value


@dataclass(frozen=True)
class Spec:
    obs: Space
    action: Space
    n_step: int = 1
    gamma: float = 0.99
    priorities: dict[str, Prioritized] = field(default_factory=dict)
    storage: dict[str, str] = field(default_factory=dict)
    frame_stack: dict[str, int] = field(default_factory=dict)
    extra: dict[str, Column] = field(default_factory=dict)
    info: dict[str, Column] = field(default_factory=dict)
    masks: Masks | None = None
    derived: Derived = field(default_factory=Derived)
    reward_clip: RewardClip | None = None
    window: int = 1
    whole_episodes: bool = False
    demo_share: float = 0.0
    compress: str | None = "auto"  # None: images lie within their rows, as in version 1 of the format
    sequences: SequenceSpec | None = None
    running_return: bool = False  # a drawn transition has that entry of `extra`

    def __post_init__(self) -> None:
        whole("n_step", self.n_step, most=MAX_STEPS)
        whole("window", self.window, most=MAX_STEPS)
        whole("frame_stack", *self.frame_stack.values(), most=MAX_STEPS)
        number("gamma", self.gamma, least=0, most=1)
        number("demo_share", self.demo_share, least=0, most=1)
        if self.compress is not None:
            one_of("compress", self.compress, "auto", "none", *CODECS)
        kinds: list[tuple[str, Any, Any]] = [("priority", p, Prioritized) for p in self.priorities.values()]
        kinds += [("masks", self.masks, Masks), ("reward_clip", self.reward_clip, RewardClip)]
        kinds += [("derived", self.derived, Derived), ("sequences", self.sequences, SequenceSpec)]
        for name, value, kind in kinds:
            if value is not None and not isinstance(value, kind):
                raise InputError(f"{name} must be a {kind.__name__}(...), not {value!r}.")
        whole("past_actions", self.derived.past_actions, least=0, most=MAX_STEPS)
        whole("The members of masks", self.masks and self.masks.members, most=MAX_MEMBERS, optional=True)
        for name in self.extra:
            if (name == "mask" and self.masks) or name in self._derived_names():
                raise InputError(f"The extra field {name!r} has the name of one that the buffer makes.")
        if self.sequences and (state := self.sequences.state) is not None and state not in self.extra:
            raise InputError(f"sequences names the state {state!r}. Declare it with extra={{name: (shape, dtype)}}.")
        action = self.action.leaves.get("action")
        if self.derived.one_hot and (action is None or action.kind != "discrete"):
            raise InputError(f"one_hot needs a Discrete action, but the action is {self.action}.")
        if self.derived.past_actions and action is None:
            raise InputError(f"past_actions needs an action that is one array, but it is {self.action}.")

    @classmethod
    def of(
        cls,
        observation_space: Any,
        action_space: Any,
        *,
        priority: Prioritized | None = None,
        further_priorities: Mapping[str, Prioritized] | None = None,
        storage: Mapping[str, Any] | None = None,
        frame_stack: int | Mapping[str, int] | None = None,
        extra: Mapping[str, Any] | None = None,
        info: Mapping[str, Any] | None = None,
        derived: Derived | None = None,
        compress: str | None = "auto",
        **plain: Any,
    ) -> Spec:
        """Make a spec from the arguments of a buffer."""
        obs = Space.of(observation_space)
        if MAIN in (further_priorities or {}):
            raise InputError(f"further_priorities cannot hold {MAIN!r}: `priority` has that name.")
        for name in plain:
            if name not in cls.__dataclass_fields__ or name in ("obs", "action", "priorities"):
                hint = suggestion(name, ["priority", "further_priorities", *cls.__dataclass_fields__])
                raise InputError(f"{name} is not an option of a buffer.{hint}")
        return cls(
            obs,
            Space.of(action_space, "action"),
            priorities={**({} if priority is None else {MAIN: priority}), **(further_priorities or {})},
            storage={key: _storage_name(how) for key, how in (storage or {}).items()},
            frame_stack=_stacks(obs, frame_stack),
            extra={name: _column(name, value) for name, value in (extra or {}).items()},
            info={name: _column(name, value) for name, value in (info or {}).items()},
            derived=derived or Derived(),
            compress="none" if compress is None else compress,
            **plain,
        )

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "obs": self.obs.storable().tree, "action": self.action.storable().tree}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Spec:
        rebuilt: dict[str, Any] = {
            "obs": Space(data["obs"]),
            "action": Space(data["action"], "action"),
            "priorities": {name: Prioritized(**p) for name, p in data["priorities"].items()},
            "extra": {name: (tuple(shape), dtype) for name, (shape, dtype) in data["extra"].items()},
            "info": {name: (tuple(shape), dtype) for name, (shape, dtype) in data["info"].items()},
            "masks": data["masks"] and Masks(**data["masks"]),
            "derived": Derived(**data["derived"]),
            "reward_clip": data["reward_clip"] and RewardClip(**data["reward_clip"]),
            "sequences": data.get("sequences") and SequenceSpec(**data["sequences"]),
        }
        return cls(**{"compress": None, **data, **rebuilt})

    @cached_property
    def history(self) -> int:
        """How many rows before a step its frame stack or its past actions reach, from the start of any burn-in."""
        burn_in = self.sequences.burn_in if self.sequences else 0
        return burn_in + max([self.derived.past_actions, *(k - 1 for k in self.frame_stack.values())])

    @property
    def lookahead(self) -> int:
        """How many steps after a step its windows and sequences reach."""
        return max(self.n_step + (self.sequences.length - 1 if self.sequences else 0), self.window) - 1

    @property
    def sequence_steps(self) -> int:
        """The steps of a drawn sequence: its burn-in, its trained steps, and the rest of the last one's n."""
        if self.sequences is None:
            raise InputError("This buffer draws no sequences. Make it with sequences=SequenceSpec(length).")
        return self.sequences.burn_in + self.sequences.length + self.n_step - 1

    @property
    def step_bounds(self) -> tuple[float, float]:
        """What each step's reward is clipped to before it is summed."""
        clip = self.reward_clip
        return (float(clip.low), float(clip.high)) if clip and clip.on != "sum" else (-np.inf, np.inf)

    @cached_property
    def stored(self) -> Space:
        """The observation space, less the dropped keys."""
        return self.obs.without([key for key, how in self.storage.items() if how == "drop"])

    def visible(self, hindsight: Hindsight | None) -> Space:
        """Return the space of a batch's observations."""
        return self.stored.without(hindsight.internal_keys if hindsight else ())

    def needs_whole(self, hindsight: Hindsight | None) -> str | None:
        """Return the name of the option that forbids cutting episodes into pieces, if there is one."""
        if hindsight:
            return "hindsight"
        if self.derived.return_to_go:
            return "return_to_go"
        return "whole_episodes" if self.whole_episodes else None

    def priority_name(self, by: str | None = None, uniform: bool = False) -> str | None:
        """Return the priority that a draw with these arguments follows, or None for a uniform draw."""
        if by is not None and (uniform or by not in self.priorities):
            known = "the draw is uniform" if uniform else f"the buffer has {list(self.priorities)}"
            raise InputError(f"The priority {by!r} was named, but {known}.")
        return None if uniform else by or (MAIN if MAIN in self.priorities else None)

    def _derived_names(self) -> list[str]:
        return [n for n in DERIVED_NAMES if getattr(self.derived, n, self.derived.return_to_go)]


def _storage_name(how: Any) -> str:
    try:
        return how if isinstance(how, str) else np.dtype(how).name
    except TypeError:
        return repr(how)


def _stacks(obs: Space, frame_stack: int | Mapping[str, int] | None) -> dict[str, int]:
    """Return the frames by key. One number applies to a plain observation, or to each image with that first axis."""
    if frame_stack is None or isinstance(frame_stack, Mapping):
        return dict(frame_stack or {})
    whole("frame_stack", frame_stack, most=MAX_STEPS)
    if frame_stack == 1:
        return {}
    if "items" not in obs.tree:
        return {obs.root: frame_stack}
    stacks = {p: frame_stack for p, leaf in obs.leaves.items() if len(leaf.shape) > 2 and leaf.shape[0] == frame_stack}
    if not stacks:
        raise InputError(f"frame_stack={frame_stack}, but no image in {obs} is a stack of that many frames.")
    return stacks


def _column(name: str, value: Any) -> Column:
    """Read a field's shape and dtype from a Gymnasium space, a dtype, or (shape, dtype)."""
    try:
        if hasattr(value, "contains"):
            shape, dtype = value.shape, np.dtype(value.dtype)
        elif isinstance(value, tuple | list):
            shape, dtype = value[0], np.dtype(value[1])
        else:
            shape, dtype = (), np.dtype(value)
        shape = tuple(shape) if np.ndim(shape) else None if shape is None else (shape,)
    except (TypeError, ValueError, IndexError):
        shape = None
    if shape is None or dtype.kind not in "biuf" or not isinstance(name, str):
        raise InputError(
            f"The field {name!r} is declared as {value!r}. Give it a name in text, and a Gymnasium space, a "
            "numeric dtype, or (shape, dtype)."
        )
    whole(f"Each size in the shape of the field {name!r}", *shape, least=0, most=MAX_STEPS)
    return tuple(map(int, shape)), dtype.name
