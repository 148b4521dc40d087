"""What a run and its outside actors agree on. docs/actors.md describes it for clients in other languages."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from distreplay.spaces import ActionMask, Space

VERSION = 1
TOKEN_VARIABLE = "DISTREPLAY_TOKEN"
EPSILON_HEADER = "Distreplay-Epsilon"  # of a policy: the chance of a uniform action in the place of its own
MAX_EPISODES = 256  # in one message


@dataclass(frozen=True)
class RunDescription:
    """The answer to `GET /v1/run`."""

    obs: Space  # the leaves that the replay stores
    action: Space
    info: dict[str, tuple[int, ...]]  # the shape of each entry that the replay stores
    track: tuple[str, ...]  # the entries that become curves
    memory_size: int  # 0, unless the agent is recurrent
    piece_steps: int | None  # after which an episode is cut; None: it must come whole
    history: int  # steps that a piece repeats before its own
    lookahead: int  # and after them
    success: str  # whether that is read at an episode's `last` step, or at `any`
    max_message_bytes: int

    def to_json(self) -> dict[str, Any]:
        mask = self.action.mask and asdict(self.action.mask)
        return {**vars(self), "obs": self.obs.tree, "action": self.action.tree, "action_mask": mask}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        mask = data["action_mask"] and ActionMask(**data["action_mask"])
        rebuilt: dict[str, Any] = {
            "obs": Space(data["obs"]),
            "action": Space(data["action"], "action", mask),
            "info": {name: tuple(shape) for name, shape in data["info"].items()},
            "track": tuple(data["track"]),
        }
        return cls(**{name: data[name] for name in cls.__dataclass_fields__} | rebuilt)

    def takes_steps_of(self, other: "RunDescription") -> bool:
        """Whether steps that were recorded for `other` have all that this run stores."""
        spaces = self.obs.matches(other.obs) and self.action.matches(other.action)
        return spaces and self.memory_size == other.memory_size and self.info.items() <= other.info.items()


def tensor_name(space: Space, path: str) -> str:
    """A leaf's name in a message: `obs` or `action` for a plain space, and otherwise such as `obs/camera`."""
    return f"{space.root}/{path}" if "items" in space.tree else space.root
