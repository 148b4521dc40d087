"""`run.init_from`: choosing which of an earlier policy's weights start a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from distreplay.agents.plan import AgentPlan
from distreplay.agents.settings import AgentSettings
from distreplay.checkpoint.mirrored import readable
from distreplay.checkpoint.policies import read_policy
from distreplay.core.errors import InputError
from distreplay.core.snapshot import Arrays
from distreplay.core.spaces import Space
from distreplay.core.weights import read_agent

NAMES_SHOWN = 8


@dataclass(frozen=True)
class FirstWeights:
    arrays: Arrays
    note: str  # for the user: which were used, and which were not


def first_weights(source: str, plan: AgentPlan, anew: Sequence[str]) -> FirstWeights:
    """Read a policy's file, or a run's best policy, and keep the weights whose names and shapes the agent has.

    The parts named in `anew` keep their random weights.
    """
    from distreplay.agents.base import LEARNER
    from distreplay.agents.build import make_agent
    from distreplay.agents.random_stream import TorchStream

    try:
        if os.path.isfile(source):
            saved, about = read_agent(Path(source))
        else:
            with readable(source) as folder:
                saved, about = read_policy(folder, "best", source)
    except InputError as error:
        raise InputError(f"run.init_from: {error}") from None
    wanted = make_agent(plan, TorchStream(0)).weights()
    # Target networks start as copies of the others.
    saved, wanted = (
        {name: x for name, x in one.items() if not name.startswith((LEARNER, "target_"))} for one in (saved, wanted)
    )
    total, parts = len(wanted), dict.fromkeys(map(_part, wanted))
    if unknown := [part for part in anew if part not in parts]:
        raise InputError(f"run.init_except: the agent has no part {unknown[0]!r}. It has {', '.join(parts)}.")
    saved, wanted = ({name: x for name, x in one.items() if _part(name) not in anew} for one in (saved, wanted))
    held = _set_by_config(plan.settings, about["agent"])
    by_config = [name for name in wanted if name.startswith(held) or name.endswith(held)]
    saved, wanted = ({name: x for name, x in one.items() if name not in by_config} for one in (saved, wanted))
    used = {name: x for name, x in saved.items() if name in wanted and wanted[name].shape == x.shape}
    if not any(x.ndim > 3 or (x.ndim > 1 and min(x.shape[-2:]) > 1) for x in used.values()):
        raise InputError(
            f"run.init_from: no network of {source}, whose agent is {about['agent']['name']}, fits this run's "
            f"{plan.settings.name}. Use the same agent and layers, on an env with the same spaces"
            f"{', and name fewer parts in run.init_except' * bool(anew)}."
        )
    lines = [f"{len(used)} of the agent's {total} weights start from {source}."]
    if anew:
        lines.append(f"  New, as run.init_except asks: {', '.join(anew)}.")
    if by_config:
        lines.append(f"  New, as the config gives their values: {_some(by_config)}.")
    if resized := [
        f"{name} {x.shape} for {wanted[name].shape}" for name, x in saved.items() if name in wanted.keys() - used.keys()
    ]:
        lines.append(f"  Not used, as their shapes differ: {_some(resized)}.")
    if extra := [name for name in saved if name not in wanted]:
        lines.append(f"  Not used, as this agent lacks them: {_some(extra)}.")
    if missing := [name for name in wanted if name not in saved]:
        lines.append(f"  New, as that policy lacks them: {_some(missing)}.")
    if list(Space(about["obs"]).leaves) != list(plan.obs.leaves):
        lines.append(
            "  Its observation has other keys, or has them in another order, so its first layers may not suit."
        )
    return FirstWeights(used, "\n".join(lines))


def _set_by_config(settings: AgentSettings, source: Mapping[str, Any]) -> tuple[str, ...]:
    """Return how the names of the weights begin or end whose first values the config gives, and not the source.

    That is so where a setting such as `temperature` is not what the source began with, or is never learned.
    """
    ours = asdict(settings)
    names: tuple[str, ...] = ()
    if "temperature" in ours and (ours["temperature"] != source.get("temperature") or ours["temperature_lr"] == 0):
        names += ("log_temperature",)
    prior = ours.get("prior")
    if prior and source.get("prior") and (prior["mixing"] != source["prior"]["mixing"] or prior["lr"] == 0):
        names += ("mixture.logit.",)
    if "noise" in ours and ours["noise"] != source.get("noise"):
        names += (".weight_std", ".bias_std")
    return names


def _part(name: str) -> str:
    return name.partition(".")[0]


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + f" and {len(names) - NAMES_SHOWN} more" * (len(names) > NAMES_SHOWN)
