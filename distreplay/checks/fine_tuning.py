"""`run.init_from`: choosing which of an earlier policy's weights start a run."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from distreplay.agents.plan import AgentPlan
from distreplay.agents.settings import AgentSettings, OwnAgentSettings
from distreplay.checkpoint.mirrored import readable
from distreplay.checkpoint.policies import read_policy
from distreplay.checks.same_policy import Earlier, check_same_policy, has_other_privileges
from distreplay.core.errors import InputError
from distreplay.core.schedule import Schedule
from distreplay.core.snapshot import Arrays
from distreplay.core.weights import read_agent

NAMES_SHOWN = 8
FIRST_VALUES = ("agent.temperature", "agent.prior.mixing", "agent.noise")  # settings from which weights start


@dataclass(frozen=True)
class FirstWeights:
    arrays: Arrays
    note: str  # for the user: which were used, and which were not


def pretrained_only(plan: AgentPlan) -> FirstWeights:
    """Read the weights of the pretrained encoders, for a run that has no earlier policy."""
    from distreplay.agents.build import make_agent
    from distreplay.agents.pretrained import pretrained_weights
    from distreplay.agents.random_stream import TorchStream

    return FirstWeights(pretrained_weights(make_agent(plan, TorchStream(0))), _pretrained_note(plan.settings))


def _pretrained_note(settings: AgentSettings) -> str:
    return f"The frozen weights are those of {' and '.join(dict.fromkeys(one.model for one in settings.pretrained))}."


def first_weights(source: str, plan: AgentPlan, anew: Sequence[str], named: Collection[str] = ()) -> FirstWeights:
    """Read a policy's file, or a run's best policy, and keep the weights whose names and shapes the agent has.

    The parts named in `anew` keep their random weights. `named` are the keys of the settings that the user wrote.
    Raises OtherPolicy if the weights would not mean what they did.
    """
    from distreplay.agents.base import LEARNER
    from distreplay.agents.build import make_agent
    from distreplay.agents.pretrained import pretrained_weights
    from distreplay.agents.random_stream import TorchStream
    from distreplay.checkpoint.load_policy import plan_of

    try:
        if os.path.isfile(source):
            saved, about = read_agent(Path(source))
        else:
            with readable(source) as folder:
                saved, about = read_policy(folder, "best", source)
        earlier = Earlier(source, plan_of(about, source), saved)
    except InputError as error:
        raise InputError(f"run.init_from: {error}") from None
    agent = make_agent(plan, TorchStream(0))
    if pretrained := pretrained_weights(agent):  # the config's model holds, so the policy must act as it did with that
        agent.start_from(pretrained)
    wanted = agent.weights(without=pretrained)
    saved = {name: x for name, x in saved.items() if name not in pretrained}
    # Target networks start as copies of the others.
    saved, wanted = (
        {name: x for name, x in one.items() if not name.startswith((LEARNER, "target_"))} for one in (saved, wanted)
    )
    total, parts = len(wanted), dict.fromkeys(map(_part, wanted))
    if unknown := [part for part in anew if part not in parts]:
        raise InputError(f"run.init_except: the agent has no part {unknown[0]!r}. It has {', '.join(parts)}.")
    saved, wanted = ({name: x for name, x in one.items() if _part(name) not in anew} for one in (saved, wanted))
    held = _set_by_config(plan.settings, about["agent"], named)
    by_args = _set_by_arguments(plan, earlier)
    by_config = [name for name in wanted if name.startswith(held) or name.endswith(held) or name in by_args]
    stale = list(filter(_reads_privileged, wanted | saved)) if has_other_privileges(earlier.plan, plan) else []
    new = [*by_config, *stale]
    saved, wanted = ({name: x for name, x in one.items() if name not in new} for one in (saved, wanted))
    used = {name: x for name, x in saved.items() if name in wanted and wanted[name].shape == x.shape}
    check_same_policy(earlier, plan, agent, used, anew, [*new, *pretrained])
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
    if stale:
        lines.append("  New, as what only they see differs from that policy's: the critics.")
    if resized := [
        f"{name} {x.shape} for {wanted[name].shape}" for name, x in saved.items() if name in wanted.keys() - used.keys()
    ]:
        lines.append(f"  Not used, as their shapes differ: {_some(resized)}.")
    if extra := [name for name in saved if name not in wanted]:
        lines.append(f"  Not used, as this agent lacks them: {_some(extra)}.")
    if missing := [name for name in wanted if name not in saved]:
        lines.append(f"  New, as that policy lacks them: {_some(missing)}.")
    if pretrained:
        lines.append(f"  {_pretrained_note(plan.settings)}")
    return FirstWeights(used | pretrained, "\n".join(lines))


def _set_by_config(settings: AgentSettings, source: Mapping[str, Any], named: Collection[str]) -> tuple[str, ...]:
    """Return how the names of the weights begin or end whose first values the config gives, and not the source.

    That is so where the user wrote a setting such as `temperature`, or it is not what the source began with, or it
    is never learned.
    """
    ours = asdict(settings)
    names: tuple[str, ...] = ()
    if "temperature" in ours:
        is_set = "agent.temperature" in named or ours["temperature"] != source.get("temperature")
        if is_set or _is_zero(settings.temperature_lr):  # type: ignore[attr-defined]
            names += ("log_temperature",)
    if (prior := getattr(settings, "prior", None)) and (before := source.get("prior")):
        is_set = "agent.prior.mixing" in named or prior.mixing != before["mixing"]
        if is_set or _is_zero(prior.lr) or list(prior.hidden) != list(before["hidden"]):
            names += ("mixture.logit.",)
    if "noise" in ours and ("agent.noise" in named or ours["noise"] != source.get("noise")):
        names += (".weight_std", ".bias_std")
    return names


def _is_zero(rate: float | Schedule | None) -> bool:
    return (rate.peak if isinstance(rate, Schedule) else rate) == 0


def _set_by_arguments(plan: AgentPlan, earlier: Earlier) -> list[str]:
    """The weights of a user's own agent whose first values follow from `agent.args` alone, where those changed."""
    from distreplay.agents.build import make_agent
    from distreplay.agents.random_stream import TorchStream

    ours, theirs = plan.settings, earlier.plan.settings
    if not isinstance(ours, OwnAgentSettings) or not isinstance(theirs, OwnAgentSettings):
        return []
    if ours.name != theirs.name or ours.args == theirs.args:
        return []
    try:
        before = make_agent(replace(plan, settings=replace(ours, args=theirs.args)), TorchStream(0)).weights()
    except InputError:  # the class no longer takes them
        return []
    now, again = (make_agent(plan, TorchStream(seed)).weights() for seed in (0, 1))
    fixed = [name for name in now if name in before and np.array_equal(now[name], again[name])]
    return [name for name in fixed if not np.array_equal(now[name], before[name])]


def _reads_privileged(name: str) -> bool:
    """Whether the weight is of the critics, or of what prepares the leaves that only they see."""
    return _part(name) == "critic" or ".critic_only." in name


def _part(name: str) -> str:
    return name.partition(".")[0]


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + f" and {len(names) - NAMES_SHOWN} more" * (len(names) > NAMES_SHOWN)
