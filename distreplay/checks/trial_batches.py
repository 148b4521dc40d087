"""Made-up batches of the kinds that an agent declares, on which to try it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distreplay.agents.base import AnyBatch, Obs, SequenceBatch, Transitions, Windows
from distreplay.agents.batch_specs import BatchSpec, OfSequences, OfSteps, OfWindows
from distreplay.agents.plan import AgentPlan
from distreplay.core.actions import ActionParts
from distreplay.replay.spec import Column

ROWS = 7  # a size that no layer is likely to have
STEPS = 3  # of each sequence
DISCOUNT = 0.9


class TrialBatches:
    """Batches of `ROWS` rows with random actions and no rewards. Each observation is a copy of `obs`, by path."""

    def __init__(self, plan: AgentPlan, obs: Mapping[str, Any], info: Mapping[str, Column]) -> None:
        self._plan = plan
        self._obs = obs
        self._info = {name: torch.from_numpy(np.zeros((ROWS, *shape), dtype)) for name, (shape, dtype) in info.items()}
        self.actions = torch.from_numpy(ActionParts(plan.action).random(ROWS, np.random.default_rng(0)))

    def obs(self, rows: int = ROWS) -> Obs:
        leaves = self._plan.obs.leaves.items()
        return {path: torch.from_numpy(np.array([self._obs[path]] * rows, leaf.dtype)) for path, leaf in leaves}

    def batch(self, spec: BatchSpec, memory_size: int) -> AnyBatch:
        match spec:
            case OfSteps():
                return self._transitions(spec)
            case OfWindows(length=length):
                return self._windows(length)
            case OfSequences():
                windows = self._windows(STEPS)
                return SequenceBatch(**vars(windows), trained=windows.mask, memory=torch.zeros(ROWS, memory_size))
        raise NotImplementedError(f"There is no trial batch for {spec}.")

    def _transitions(self, spec: OfSteps) -> Transitions:
        extra = {}
        if spec.return_to_go:
            extra["return_to_go"] = torch.ones(ROWS)
            extra["final_discount"] = torch.zeros(ROWS)
        if spec.running_return:
            extra["running_return"] = torch.ones(ROWS)
        if spec.bootstrap_mask:
            extra["mask"] = torch.ones(ROWS, spec.bootstrap_mask.members, dtype=torch.bool)
        if self._plan.prior:
            extra["past_actions"] = _repeated(self.actions, self._plan.prior.history)
        return Transitions(
            obs=self.obs(),
            action=self.actions,
            reward=torch.zeros(ROWS),
            next_obs=self.obs(),
            discount=torch.full((ROWS,), DISCOUNT),
            weight=torch.ones(ROWS),
            extra=extra,
            final_obs=self.obs() if spec.return_to_go else None,
            info=self._info,
        )

    def _windows(self, length: int) -> Windows:
        return Windows(
            obs={path: _repeated(x, length + 1) for path, x in self.obs().items()},
            action=_repeated(self.actions, length),
            reward=torch.zeros(ROWS, length),
            discount=torch.full((ROWS, length), DISCOUNT),
            mask=torch.ones(ROWS, length, dtype=torch.bool),
            weight=torch.ones(ROWS),
            info={name: _repeated(x, length) for name, x in self._info.items()},
        )


def _repeated(x: Tensor, steps: int) -> Tensor:
    """(B, ...) as (B, steps, ...)."""
    return x.unsqueeze(1).repeat_interleave(steps, 1)
