"""What a run and its outside actors agree on. docs/actors.md describes it for clients in other languages."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from distreplay.core.errors import InputError
from distreplay.core.spaces import ActionMask, Space

VERSION = 1
TOKEN_VARIABLE = "DISTREPLAY_TOKEN"
EPSILON_HEADER = "Distreplay-Epsilon"  # of a policy: the chance of a uniform action in the place of its own
RUN_HEADER = "Distreplay-Run"  # of a request: the id of the run that it is meant for
CLIENT_HEADER = "Distreplay-Client"  # of a request: the name under which it counts toward the rate
FROZEN_HEADER = "Distreplay-Frozen"  # names a policy's frozen part, which the actor has and the answer leaves out
CHECKSUM_HEADER = "Distreplay-Checksum"
MAX_EPISODES = 256  # in one message
NO_ID = "no-id"  # stands for a run that a spool knows only from before runs had ids


@dataclass(frozen=True)
class RunDescription:
    """The answer to `GET /v1/run`."""

    obs: Space  # the leaves that the replay stores
    action: Space
    info: dict[str, tuple[int, ...]]  # the shape of each entry that the replay stores
    track: tuple[str, ...]  # the entries that become curves
    memory_size: int  # 0, unless the agent is recurrent
    piece_steps: int | None  # after which an episode is cut into pieces; None: the run takes only whole episodes
    history: int  # steps that a piece repeats before its own
    lookahead: int  # and after them
    success: str  # whether that is read at an episode's `last` step, or at `any`
    max_message_bytes: int  # in one request
    id: str = NO_ID
    began_without_id: bool = False  # whether a spool that names no run may be this one's
    max_episode_steps: int | None = None  # of a whole episode, where `piece_steps` is None
    storage: dict[str, str] = field(default_factory=dict)  # by tensor, the dtype of each leaf that is stored in another
    stacks: tuple[str, ...] = ()  # the tensors that are frame stacks
    may_lack_masks: bool = False  # whether the run was not told if there is an action mask in the info
    takes_compressed: bool = False  # whether a message may be in the form of compression.py
    critic_only: tuple[str, ...] = ()  # the paths of the leaves that are stored, but that the policy does not take

    def to_json(self) -> dict[str, Any]:
        mask = asdict(self.action.action_mask) if self.action.action_mask else None
        return {**vars(self), "obs": self.obs.tree, "action": self.action.tree, "action_mask": mask}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        mask = ActionMask(**data["action_mask"]) if data["action_mask"] else None
        fields = {name: data[name] for name in cls.__dataclass_fields__ if name in data}
        fields["obs"] = Space(data["obs"])
        fields["action"] = Space(data["action"], "action", mask)
        fields["info"] = {name: tuple(shape) for name, shape in data["info"].items()}
        fields["track"] = tuple(data["track"])
        fields["stacks"] = tuple(data.get("stacks", ()))
        fields["critic_only"] = tuple(data.get("critic_only", ()))
        run = cls(**fields)
        if not re.fullmatch(r"[0-9a-z-]{1,32}", run.id):  # it becomes part of a path
            raise ValueError(f"{run.id!r} is not a run's id.")
        return run

    def require_critic_only(self, has: Callable[[str], bool]) -> None:
        """Refuse an actor's observation unless it `has` each path that only critics see. Nothing stands in for one."""
        if missing := [path for path in self.critic_only if not has(path)]:
            drops = ", ".join(f"{json.dumps(path)}: drop" for path in missing)
            raise InputError(
                f"The observation has no {', '.join(map(repr, missing))}. The policy acts without that, but the run's "
                "critics learn from it, so each recorded step needs it. If this actor cannot measure it, start a run "
                f"with replay.storage={{{drops}}} and without it in agent.critic_only. run.init_from keeps the policy."
            )

    def has_spaces_of(self, other: "RunDescription") -> bool:
        return self.obs.matches(other.obs) and self.action.matches(other.action)

    def continues(self, other: "RunDescription") -> bool:
        """Whether this is the run that `other` described, so that its steps and its policy belong here."""
        if other.id != NO_ID:
            return self.id == other.id
        if self.id != NO_ID and not self.began_without_id:
            return False
        stores_no_more = self.memory_size == other.memory_size and self.info.items() <= other.info.items()
        return stores_no_more and self.has_spaces_of(other)


def tensor_name(space: Space, path: str) -> str:
    """A leaf's name in a message: `obs` or `action` for a plain space, and otherwise such as `obs/camera`."""
    return f"{space.root}/{path}" if "items" in space.tree else space.root


def request_checksum(body_crc: int, target: str) -> str:
    """The CRC-32 of a request's body, followed by its target, such as `/v1/actors/arm/steps?first=0`."""
    return f"{zlib.crc32(target.encode(errors='replace'), body_crc):08x}"


def answer_checksum(body_crc: int, headers: Iterable[tuple[str, str]]) -> str:
    """The CRC-32 of an answer's body, followed by a line `name:value` for each of the run's own headers, sorted."""
    lines = [
        f"{name.lower()}:{value.strip()}\n"
        for name, value in headers
        if name.lower().startswith("distreplay-") and name.lower() != CHECKSUM_HEADER.lower()
    ]
    return f"{zlib.crc32(''.join(sorted(lines)).encode(errors='replace'), body_crc):08x}"
