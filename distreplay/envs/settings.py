"""The `env` section of a config."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

import numpy as np

from distreplay.core.applies import Needs, Unless
from distreplay.core.errors import CannotCombine, InputError
from distreplay.core.imports import Plugin
from distreplay.core.validation import number, one_of, whole
from distreplay.envs.schedule import by_name, ramps_of

MAX_EPISODE_STEPS, MAX_REPEAT, MAX_STACK, MAX_SIDE = 10**18, 1_000_000, 10_000, 16_384
MAX_ACTION = 1e9
ENVPOOL = "envpool:"  # before the id of one of EnvPool's tasks
# The other simulators that an id may start with, and the class of each one's adapter.
ADAPTERS = {"isaaclab": "IsaacLab", "maniskill": "ManiSkill", "playground": "Playground"}


@dataclass(frozen=True, kw_only=True)
class EnvSettings:
    # A Gymnasium id. `module:Name-v0` imports the module first, and `module:name` is an env's class or factory.
    id: str = ""
    # In place of `id`, for outside actors alone: `obs` and `action`, each such as `{shape: [3], low: -1, high: 1}`.
    spaces: dict[str, Any] | None = None
    # Build one vector env of `workers.envs`: the id's own, or a factory's that takes `num_envs`. A simulator always is.
    vector: bool = False
    # Arguments for the env's constructor.
    kwargs: dict[str, Any] = field(default_factory=dict)
    # Each `module:name`, or a `name` with `args`. It takes the env and returns one, before the options below.
    wrappers: tuple[str | Plugin, ...] = ()
    # In place of the env's: `module:name` of a function of (obs, action, next_obs, reward, info), or `name` and `args`.
    reward: Annotated[str | Plugin | None, Needs.ENV_LOOP] = None
    # Truncate after this many of the agent's steps, up to 1e18, in place of the registered limit.
    max_episode_steps: int | None = None
    # `[low, high]` of Box actions, each a number or a list, within the env's own. An unbounded Box needs them.
    action_bounds: tuple[Any, ...] | None = None
    # Whether success is read at an episode's last step or at any.
    success: Literal["last", "any"] = "last"
    # Observe rendered frames. A goal env keeps its goal keys.
    pixels: bool = False
    # The height and width to which each image is resized, each up to 16,384.
    resize: tuple[int, int] | None = None
    # Turn each colour image into a grey one with no channel axis.
    grayscale: Annotated[bool, Unless("atari", True)] = False
    # Take each action this many times, up to 1,000,000, and sum the rewards. A mask that forbids it ends that early.
    action_repeat: int = 1
    # Observe this many frames, up to 10,000, along a new first axis, oldest first. With no image, it stacks each array.
    frame_stack: int = 1
    # The standard Atari preprocessing: no-op starts, 4 frames an action, 84 × 84 grey. Rewards stay raw.
    atari: bool = False
    # The key in the observation or info, or the method, that gives legal actions. None: the usual ones; False: none.
    action_mask: str | Literal[False] | None = None
    # For attributes of the training envs, by dotted name: `{start, end, steps, shape}` over env steps, or one level.
    schedule: dict[str, Any] | None = None
    # Only one instance may exist: no spare copy, no trial step, and evaluations take turns on it.
    exclusive: bool = False

    def __post_init__(self) -> None:
        entries = {name: entry for name, entry in by_name(self.schedule or {}).items() if entry is not None}
        object.__setattr__(self, "schedule", entries or None)
        ramps_of(self.schedule)
        if self.spaces is not None:
            self._check_spaces(self.spaces)
        elif not self.id.strip():
            raise InputError("id is missing or empty. Name a Gymnasium env, such as CartPole-v1.")
        whole("max_episode_steps", self.max_episode_steps, most=MAX_EPISODE_STEPS, optional=True)
        whole("action_repeat", self.action_repeat, most=MAX_REPEAT)
        whole("frame_stack", self.frame_stack, most=MAX_STACK)
        one_of("success", self.success, "last", "any")
        if self.resize is not None and (len(self.resize) != 2 or min(self.resize) < 1):
            raise InputError(f"resize must be [height, width], each at least 1, not {list(self.resize)}.")
        whole("resize", *self.resize or (), most=MAX_SIDE)
        if self.pixels and (mode := self.kwargs.get("render_mode", "rgb_array")) != "rgb_array":
            raise InputError(f"kwargs.render_mode is {mode!r}, but pixels needs rgb_array. Remove it.")
        if str(self.action_mask).lower() in ("", "true"):
            raise InputError(f"action_mask is {self.action_mask!r}. Name a key, such as action_mask, or write false.")
        if self.action_bounds is not None:
            _check_bounds(self.action_bounds)
        if self.atari:
            self._check_atari()

    @property
    def is_envpool(self) -> bool:
        return self.id.strip().startswith(ENVPOOL)

    @property
    def is_exclusive(self) -> bool:
        """Isaac Lab is so by itself, as a process can hold only one of its envs."""
        return self.exclusive or self.id.strip().startswith("isaaclab:")

    @property
    def has_adapter(self) -> bool:
        return self.is_simulator and not self.is_envpool

    @property
    def is_simulator(self) -> bool:
        return names_simulator(self.id)

    @property
    def own_step_limit(self) -> int | None:
        """`max_episode_steps` in the env's own steps, of which `action_repeat` make one of the agent's."""
        return self.max_episode_steps and self.max_episode_steps * self.action_repeat

    def _check_spaces(self, spaces: dict[str, Any]) -> None:
        if spaces.keys() != {"obs", "action"}:
            raise InputError(f"spaces must have obs and action, not {', '.join(spaces) or 'nothing'}.")
        for item in fields(self):
            value = getattr(self, item.name)
            if value and value != item.default and item.name not in ("spaces", "success", "action_mask"):
                raise CannotCombine(f"{item.name} needs an env, but env.spaces says that there is none. Remove one.")

    def _check_atari(self) -> None:
        if self.pixels:
            raise CannotCombine("pixels cannot be combined with atari, which observes the screen. Remove one.")
        if self.action_repeat != 1:
            raise CannotCombine(
                f"action_repeat is {self.action_repeat}, but atari takes each action 4 times. Remove one."
            )
        if (skip := self.kwargs.get("frameskip", 1)) != 1:
            raise InputError(f"kwargs.frameskip is {skip}, but atari does its own frame skipping. Remove one.")


def _check_bounds(bounds: tuple[Any, ...]) -> None:
    if len(bounds) != 2:
        raise InputError(f"action_bounds must be [low, high], each a number or a list of them, not {list(bounds)}.")
    for end in bounds:
        for value in np.array(end, object).flat:
            number("action_bounds", value, least=-MAX_ACTION, most=MAX_ACTION)


def names_simulator(env_id: str) -> bool:
    """Whether an id is that of a task of EnvPool, or of one of the `ADAPTERS`."""
    return env_id.strip().startswith((ENVPOOL, *(f"{name}:" for name in ADAPTERS)))


def as_plugin(entry: str | Plugin) -> Plugin:
    return Plugin(name=entry) if isinstance(entry, str) else entry
