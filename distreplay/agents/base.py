"""What the loops need of an agent, and what they hand it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn

# Observations by leaf path (see `distreplay.spaces`), each (B, *leaf.shape) in the dtype it was stored in.
Obs = dict[str, Tensor]


@dataclass
class Transitions:
    """A batch on the agent's device. The target is `reward + discount * V(next_obs)`."""

    obs: Obs
    action: Tensor  # (B, *action), as the env takes it
    reward: Tensor  # (B,) float32
    next_obs: Obs
    discount: Tensor  # (B,) float32
    weight: Tensor  # (B,) float32 importance weights
    extra: dict[str, Tensor] = field(default_factory=dict)
    final_obs: Obs | None = None  # the episode's last observation, where the return-to-go is asked for


@dataclass
class Windows:
    """B windows of k steps on the agent's device."""

    obs: Obs  # (B, k+1, *obs)
    action: Tensor  # (B, k, *action)
    mask: Tensor  # (B, k) bool: False after a relabelled goal has ended the episode
    weight: Tensor  # (B,)


@dataclass
class Update:
    """What one update gives back: detached tensors, so that nothing waits for the device."""

    td_error: Tensor  # (B,) |δ| of the main batch
    metrics: dict[str, Tensor]  # scalars, by their TensorBoard name
    side_priority: Tensor | None = None  # (B,) new priorities for the side batch


class Agent(nn.Module):
    """An algorithm. The learner calls `update`, workers `act` and `td_error`, the evaluator `act`."""

    def act(self, obs: Obs, explore: bool, past_actions: Tensor | None = None) -> Tensor:
        """Actions (N, *action) as the env takes them: deterministic, or with the agent's own noise.

        `past_actions` is (N, h, *action), oldest first, for agents whose settings ask for it.
        """
        raise NotImplementedError

    def td_error(self, batch: Transitions) -> Tensor:
        """|δ| (B,) with no learning: the first priorities of new steps."""
        raise NotImplementedError

    def update(self, batch: Transitions, side: Transitions | Windows | None = None) -> Update:
        """One gradient step. `side` is the second batch, for agents whose settings ask for one."""
        raise NotImplementedError

    def weights(self) -> dict[str, np.ndarray]:
        """A copy of all that `act` and `td_error` read."""
        raise NotImplementedError

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        raise NotImplementedError

    def state(self) -> dict[str, np.ndarray]:
        """A copy of all that `update` reads: `weights()` under the same names, optimisers and counters."""
        raise NotImplementedError

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        raise NotImplementedError
