"""Checking that earlier weights mean in a new run what they meant in the old one."""

import json
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from distreplay.agents.critic_only import paths_under
from distreplay.agents.plan import AgentPlan
from distreplay.agents.preprocessing.images import picture_paths
from distreplay.agents.settings import OwnAgentSettings
from distreplay.core.actions import seen
from distreplay.core.errors import InputError
from distreplay.core.snapshot import Arrays
from distreplay.core.spaces import Leaf, Space

FEATURES = {"inputs", "encoder"}  # parts that serve any task, as a pretrained encoder does
# Settings with which weights of the same shapes compute something else. Those of the second kind matter to the policy.
OF_EVERY_NETWORK = ("torso", "activation", "dueling", "cell")
OF_THE_POLICY = ("name", "args", "hidden", "actor_hidden", "members", "cell_width", "images", "image_layout", "augment")


@dataclass(frozen=True)
class Earlier:
    source: str
    plan: AgentPlan
    arrays: Arrays


class OtherPolicy(InputError):
    """`cause` says what differs."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def same_actions(first: Space, second: Space) -> bool:
    """Whether two action spaces are equal but for the order of their keys, and dtypes such as float32 and float64."""
    if first.leaves.keys() != second.leaves.keys():
        return False
    return all(_same_values(leaf, second.leaves[path]) for path, leaf in first.leaves.items())


def has_other_privileges(before: AgentPlan, after: AgentPlan) -> bool:
    """Whether the actor has the same keys as before, while those that only critics see are read otherwise."""
    first, second = (
        [(path, _reading(plan.obs.leaves[path])) for path in paths_under(plan.settings.critic_only, plan.obs)]
        for plan in (before, after)
    )
    return first != second and before.actor_obs.leaves.keys() == after.actor_obs.leaves.keys()


def check_same_policy(
    earlier: Earlier, plan: AgentPlan, agent: Any, used: Arrays, anew: Sequence[str], new: Collection[str]
) -> None:
    """Raise OtherPolicy unless `agent`, once it has the `used` weights, acts as the earlier one did. It is given them.

    If a part that acts starts `anew`, the networks that are kept must still read and value what they did. The weights
    named in `new` start anew for other reasons, which leave the policy's actions as they are.
    """
    weights = agent.weights()
    acting = [name for name in weights if not agent.is_critic(name) and not name.startswith(("target_", "mixture."))]
    keeps_policy = not any(_part(name) in anew for name in acting)
    networks = {_part(name) for name, x in used.items() if x.ndim > 1} - {"log_temperature"}
    if not keeps_policy and networks <= FEATURES:
        return
    for cause, way_out in _differences(earlier.plan, plan, anew):
        if "encoder" in networks:
            others = ",".join(sorted({*anew, *networks} - FEATURES))
            way_out += f" To keep only its encoder, set run.init_except=[{others}]."
        raise _refusal(earlier, cause, way_out)
    if not keeps_policy:
        return

    unfilled = [name for name in acting if name not in used and name not in new]
    gone = (name for name in earlier.arrays if name not in weights and not agent.is_critic(name))
    unused = [name for name in gone if _part(name) in set(map(_part, acting))]
    if (unfilled or unused) and not isinstance(plan.settings, OwnAgentSettings):
        name = (unfilled or unused)[0]
        before, after = (one[name].shape if name in one else "absent" for one in (earlier.arrays, weights))
        cause = f"its {name} is {before}, and this run's {after}."
    else:
        from distreplay.checks.policy_trial import other_behaviour

        agent.start_from(used)
        cause = other_behaviour(earlier.plan, earlier.arrays, plan, agent) or ""
    if cause:
        parts = dict.fromkeys(_part(name) for name in unfilled or acting)
        start_anew = f"To start a new policy from its other weights, set run.init_except=[{','.join(parts)}]."
        if not networks - parts.keys():  # no other weights would be left
            start_anew = ""
        has_encoder = "encoder" in map(_part, earlier.arrays)
        restore = _as_before(
            earlier.plan, plan, [*OF_THE_POLICY, "encoder", "encoders"] if has_encoder else OF_THE_POLICY
        )
        raise _refusal(earlier, cause, f"{restore} {start_anew}".strip())


def _refusal(earlier: Earlier, cause: str, way_out: str) -> OtherPolicy:
    message = f"run.init_from: the weights of {earlier.source} would not act as they did: {cause} {way_out}".strip()
    return OtherPolicy(message, cause)


def _differences(before: AgentPlan, after: AgentPlan, anew: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each difference that changes what every network reads or gives, with its way out."""
    old, new = before.action, after.action
    if not same_actions(old, new) or list(old.leaves) != list(new.leaves):
        rescale = "To stretch its actions over the new bounds, give the env the old ones with RescaleAction."
        is_box = old.tree["kind"] == new.tree["kind"] == "box"
        way_out = rescale if is_box else "Give the env the old actions with a wrapper."
        yield f"its action is {_shown(old, new)}, and this env's is {_shown(new, old)}.", way_out

    old, new = (seen(one.actor_obs, one.action) for one in (before, after))
    readings = [[(path, _reading(leaf)) for path, leaf in space.leaves.items()] for space in (old, new)]
    if readings[0] != readings[1]:
        way_out = "Give the env the old keys, order, stack and scale, with the old `env` options or a wrapper."
        if before.obs.leaves.keys() == after.obs.leaves.keys() and old.leaves.keys() != new.leaves.keys():
            way_out = f"Set agent.critic_only={_text(before.settings.critic_only or ())}."
        yield f"it reads {old}, and this run {new}.", way_out

    names = ["normalize"] * ("inputs" not in anew)
    if not isinstance(after.settings, OwnAgentSettings):  # which may ignore these, so that only its actions tell
        names += OF_EVERY_NETWORK
    was, now = _settings(before), _settings(after)
    for name in names:
        if name in was and was[name] != now.get(name, was[name]):
            yield f"its agent.{name} is {was[name]}, and this run's is {now[name]}.", _as_before(before, after, names)
    if getattr(after.settings, "weight_norm", False) and not getattr(before.settings, "weight_norm", False):
        yield "its weights are not of length 1, as the first update would make them.", "Set agent.weight_norm=false."
    elif getattr(before.settings, "target_deviation", None) and getattr(after.settings, "scales_actor_output", False):
        yield "its last layer is not of length 1, as the first update would make it.", "Set agent.target_deviation."


def _reading(leaf: Leaf) -> tuple:
    """What decides how a network reads a leaf. The bounds of a Box of plain numbers do not, nor does its dtype."""
    if "discrete" in leaf.kind:
        return leaf.shape, leaf.low.tolist(), leaf.high.tolist()
    may_be_scaled = leaf.dtype == np.uint8 or len(leaf.shape) > 1
    return leaf.shape, bool(may_be_scaled and (leaf.low == 0).all() and (leaf.high == 255).all())


def _as_before(before: AgentPlan, after: AgentPlan, names: Sequence[str]) -> str:
    """Advise the overrides that give these settings their earlier values."""
    old, new = _settings(before), _settings(after)
    keys = [key for key in old if key.partition(".")[0] in names and old[key] != new.get(key, old[key])]
    words = [f"agent.{key}={shlex.quote(old[key]) if ' ' in old[key] else old[key]}" for key in keys]
    return f"Set {' '.join(words)}." if words else ""


def _settings(plan: AgentPlan) -> dict[str, str]:
    """An agent's settings as overrides would give them."""
    values = asdict(plan.settings)
    values |= {f"encoder.{key}": value for key, value in values.pop("encoder").items()}
    if values["images"] is None:
        values["images"] = picture_paths(plan.obs)
    return {key: _text(value) for key, value in values.items()}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ": "), default=str)


def _shown(space: Space, other: Space) -> str:
    """A space, with each element's bounds where its summary is the other's too."""
    if str(space) != str(other):
        return str(space)
    return ", ".join(f"{path} from {leaf.low.tolist()} to {leaf.high.tolist()}" for path, leaf in space.leaves.items())


def _same_values(first: Leaf, second: Leaf) -> bool:
    forms = [(leaf.kind, leaf.shape, leaf.dtype.kind == "f") for leaf in (first, second)]
    return forms[0] == forms[1] and np.allclose([first.low, first.high], [second.low, second.high], atol=0)


def _part(name: str) -> str:
    return name.partition(".")[0]
