"""Trying a user's agent, encoder or augmentation on a made-up batch, before anything is started."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distreplay.agents.base import Transitions, Update
from distreplay.errors import InputError
from distreplay.imports import described, shape_of
from distreplay.loops.messages import AgentPlan
from distreplay.loops.playing import random_actions
from distreplay.loops.tensors import TorchStream, make_agent, stack_obs

ROWS = 7  # a size that no layer is likely to have


def rehearse(plan: AgentPlan, obs: Any) -> None:
    """`obs` is one real observation."""
    what, stream = ", ".join(plan.settings.foreign_code()), TorchStream(0)

    def tried(doing: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{what} failed in {doing}, with batches of {ROWS}: {described(error)}") from None

    def require(doing: str, value: Any, shape: tuple[int, ...]) -> None:
        if not isinstance(value, Tensor) or value.shape != shape:
            raise InputError(
                f"{what}: {doing} must be a tensor of shape {shape} for {ROWS} rows, not {shape_of(value)}."
            )

    agent = tried("its constructor", make_agent, plan, stream)
    rows, ones = stack_obs(plan.obs, [obs] * ROWS), torch.ones(ROWS)
    actions = torch.from_numpy(random_actions(plan.action, ROWS, np.random.default_rng(0)))
    batch = Transitions(rows, actions, ones * 0, rows, ones * 0.9, ones)
    with stream:
        with torch.no_grad():
            require("the result of act", tried("act", agent.act, rows, False), tuple(actions.shape))
            if plan.prior is None:
                require("the result of act", tried("act", agent.act, rows, True), tuple(actions.shape))
            if agent.gives_first_priorities:
                require("the result of td_error", tried("td_error", agent.td_error, batch), (ROWS,))
        if plan.settings.side or plan.settings.masks or plan.prior:  # built in, and they need more than this batch
            tried("an augmentation", agent.get_submodule("inputs").augmented, batch)
            return
        update = tried("update", agent.update, batch)
    if not isinstance(update, Update):
        raise InputError(f"{what}: update must return an Update(td_error, metrics), not {shape_of(update)}.")
    require("the td_error of an update", update.td_error, (ROWS,))
    for name, value in update.metrics.items():
        require(f"the metric {name}", value, ())
