"""What all encoders share: the split of their features into those that the actor reads and those of critics alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class FeatureEncoder(nn.Module):
    """Packed observations to features (B, width): first the actor's, then any of `agent.critic_only`.

    A subclass sets `width` and implements `encode`. It never gets a leaf that only critics see: those have an encoder
    of their own. An observation without such leaves, as one has for acting, gives just the actor's features.
    """

    width: int

    def __init__(self) -> None:
        super().__init__()
        self.critic_only: FeatureEncoder | None = None
        self._actor_parts: int | None = None  # of a packed observation; None: all

    def encode(self, packed: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def add_critic_only(self, encoder: "FeatureEncoder", actor_parts: int) -> None:
        """Have `encoder` take the packed tensors after the first `actor_parts`."""
        self.critic_only = encoder
        self._actor_parts = actor_parts
        self.width += encoder.width

    @property
    def actor_width(self) -> int:
        return self.width - (self.critic_only.width if self.critic_only else 0)

    def forward(self, packed: Sequence[Tensor]) -> Tensor:
        features = self.actor_features(packed)
        if self._actor_parts in (None, len(packed)):
            return features
        assert self.critic_only
        return torch.cat([features, self.critic_only(packed[self._actor_parts :])], 1)

    def actor_features(self, packed: Sequence[Tensor]) -> Tensor:
        """Encode only what the actor reads, as (B, actor_width)."""
        return self.encode(packed[: self._actor_parts])

    def for_actor(self, features: Tensor) -> Tensor:
        """The part (..., actor_width) of some features that the actor reads."""
        return features if self._actor_parts is None else features[..., : self.actor_width]
