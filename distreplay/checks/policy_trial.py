"""Running an earlier policy and one that starts from its weights on the same random observations."""

import numpy as np
import torch
from torch import Tensor

from distreplay.acting.carry import as_tensors, carry_of
from distreplay.agents.algorithms.q_agent import QAgent
from distreplay.agents.base import Agent
from distreplay.agents.build import for_acting, make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.core.imports import described
from distreplay.core.snapshot import Arrays
from distreplay.core.steps import Leaves

ROWS = 32
STEPS = 3  # so that a memory shows too
TOLERANCE = 1e-4


@torch.no_grad()
def other_behaviour(earlier: AgentPlan, arrays: Arrays, plan: AgentPlan, agent: Agent) -> str | None:
    """Say how `agent` differs from the earlier one with these `arrays`, or return None."""
    named_modules = {name.partition(":")[0] for name in plan.settings.foreign_code()}
    for name in earlier.settings.foreign_networks():
        if name.partition(":")[0] not in named_modules:  # a file must not choose what code runs
            return f"they are those of {name}, from a module that this config does not name."
    try:
        old = make_agent(earlier, TorchStream(0))
        old.load_weights(arrays)
    except Exception as error:
        return f"its agent cannot be built: {described(error).rstrip('.')}."

    rng = np.random.default_rng(0)
    steps = [_random_obs([earlier, plan], rng) for _ in range(STEPS)]
    pairs = (earlier, for_acting(old)), (plan, for_acting(agent))
    if isinstance(old, QAgent) and isinstance(agent, QAgent):
        features = [one.encoder(one.inputs.clean(_typed(of, steps[0]))) for of, one in ((earlier, old), (plan, agent))]
        if not _close(*features):
            return "they would get other features from the same observation, as from images that are scaled otherwise."
    if not _close(*(_actions(of, one, steps) for of, one in pairs)):
        return "they would take other actions for the same observations."
    return None


def _actions(plan: AgentPlan, agent: Agent, steps: list[Leaves]) -> Tensor:
    carry = carry_of(agent, plan, explores=False)
    state = torch.zeros(ROWS, carry.size)
    actions = []
    with TorchStream(0):
        for obs in steps:
            action, state = carry.choose(_typed(plan, obs), state, False)
            actions.append(torch.as_tensor(action))
            state = carry.after(state, actions[-1])
    return torch.stack(actions)


def _random_obs(plans: list[AgentPlan], rng: np.random.Generator) -> Leaves:
    """Observations by path, within the last plan's bounds, and with masks that allow everything."""
    obs = {}
    for plan in plans:
        for path, leaf in plan.actor_obs.leaves.items():
            low = np.where(leaf.low > -1e6, leaf.low, np.minimum(leaf.high, 1) - 2)
            high = np.where(leaf.high < 1e6, leaf.high, np.maximum(low, -1) + 2)
            values = rng.uniform(low, high, (ROWS, *leaf.shape))
            is_float = all(one.actor_obs.leaves.get(path, leaf).dtype.kind == "f" for one in plans)
            obs[path] = values if is_float else np.rint(values)
    for plan in plans:
        for path in plan.action.action_mask.widths if plan.action.action_mask else ():
            obs[path] = np.ones_like(obs[path])
    return obs


def _typed(plan: AgentPlan, obs: Leaves) -> dict[str, Tensor]:
    space = plan.actor_obs
    return as_tensors(space, {path: obs[path].astype(leaf.dtype) for path, leaf in space.leaves.items()})


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), TOLERANCE, TOLERANCE)
