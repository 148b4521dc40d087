"""The `env` section of a config."""

from dataclasses import dataclass, field
from typing import Any, Literal

from distreplay.checks import number, one_of
from distreplay.errors import InputError
from distreplay.imports import Plugin


@dataclass(frozen=True, kw_only=True)
class EnvSettings:
    # A Gymnasium id. `module:Name-v0` imports the module first, and `module:name` is an env's class or factory.
    id: str
    # Arguments for the env's constructor.
    kwargs: dict[str, Any] = field(default_factory=dict)
    # Each `module:name`, or a `name` with `args`. It takes the env and returns one, before the options below.
    wrappers: tuple[str | Plugin, ...] = ()
    # In place of the env's: `module:name` of a function of (obs, action, next_obs, reward, info), or `name` and `args`.
    reward: str | Plugin | None = None
    # Truncate after this many of the agent's steps, in place of the registered limit.
    max_episode_steps: int | None = None
    # Whether success is read at an episode's last step or at any.
    success: Literal["last", "any"] = "last"
    # Observe rendered frames. A goal env keeps its goal keys.
    pixels: bool = False
    # The height and width to which each image is resized.
    resize: tuple[int, int] | None = None
    # Turn each colour image into a grey one with no channel axis.
    grayscale: bool = False
    # Take each action this many times, and sum the rewards.
    action_repeat: int = 1
    # Observe this many frames along a new first axis, oldest first.
    frame_stack: int = 1
    # The standard Atari preprocessing: no-op starts, 4 frames an action, 84 × 84 grey. Rewards stay raw.
    atari: bool = False

    def __post_init__(self) -> None:
        if not self.id.strip():
            raise InputError("id is empty. Name a Gymnasium env, such as CartPole-v1.")
        for name in ("max_episode_steps", "action_repeat", "frame_stack"):
            number(name, getattr(self, name), least=1, optional=True)
        one_of("success", self.success, "last", "any")
        if self.resize is not None and (len(self.resize) != 2 or min(self.resize) < 1):
            raise InputError(f"resize must be [height, width], each at least 1, not {list(self.resize)}.")
        if self.pixels and (mode := self.kwargs.get("render_mode", "rgb_array")) != "rgb_array":
            raise InputError(f"kwargs.render_mode is {mode!r}, but pixels needs rgb_array. Remove it.")
        if self.atari:
            self._check_atari()

    def _check_atari(self) -> None:
        if self.pixels:
            raise InputError("pixels cannot be combined with atari, which observes the screen. Remove one.")
        if self.action_repeat != 1:
            raise InputError(f"action_repeat is {self.action_repeat}, but atari takes each action 4 times. Remove one.")
        if (skip := self.kwargs.get("frameskip", 1)) != 1:
            raise InputError(f"kwargs.frameskip is {skip}, but atari does its own frame skipping. Remove one.")
