"""`agent.critic_only`: which leaves of an observation only the critics see. Loads no torch."""

from collections.abc import Collection

from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.core.validation import suggestion

USUAL_KEYS = ("privileged_state", "critic")  # as MuJoCo Playground and Isaac Lab name them


def has_usual_name(key: str) -> bool:
    return key.rpartition("/")[2] in USUAL_KEYS


def find_keys(obs: Space) -> tuple[str, ...]:
    """The keys of the observation, at any depth, that have one of the usual names for privileged information."""
    usual = list(filter(has_usual_name, _keys(obs)))
    return tuple(key for key in usual if not any(key.startswith(f"{other}/") for other in usual))


def paths_under(keys: Collection[str] | None, obs: Space) -> tuple[str, ...]:
    """The paths of the leaves that these keys stand for. A key names one leaf, or a branch with all its leaves."""
    branches = tuple(f"{key}/" for key in keys or ())
    return tuple(path for path in obs.leaves if f"{path}/".startswith(branches))


def check_keys(keys: Collection[str], obs: Space, action: Space) -> None:
    """Raise InputError unless the observation has each key, and an actor can do without them."""
    known = _keys(obs)
    for key in keys:
        if key not in known:
            raise InputError(
                f"agent.critic_only names {key!r}, which is not a key of the observation {obs}. Name keys of a Dict "
                f"that are neither dropped nor internal, or set agent.critic_only=[].{suggestion(key, known)}"
            )
    hidden = paths_under(keys, obs)
    action_mask = action.action_mask
    masks = action_mask.widths.keys() if action_mask else set()
    if action_mask and masks & set(hidden):
        raise InputError(
            f"agent.critic_only covers the action mask {action_mask.key!r}, but the actor needs that to choose a "
            "legal action. Name only other keys."
        )
    if not any(leaf.low.size for path, leaf in obs.leaves.items() if path not in {*hidden, *masks}):
        raise InputError(
            f"With {', '.join(keys)} only for critics, the actor would see nothing of the observation {obs}. "
            "Name fewer keys in agent.critic_only, or set it to [] to let the actor see them all."
        )


def _keys(obs: Space) -> list[str]:
    """The path of each branch and each leaf."""
    routes = (path.split("/") for path in obs.leaves)
    return list(dict.fromkeys("/".join(route[: depth + 1]) for route in routes for depth in range(len(route))))
