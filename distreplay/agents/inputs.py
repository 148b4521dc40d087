"""Turning stored observations into an encoder's inputs."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from distreplay.agents.augment.pipeline import Augment
from distreplay.agents.base import Obs, Transitions
from distreplay.agents.preprocessing.images import by_size
from distreplay.agents.preprocessing.pixels import as_float, planes, stacked
from distreplay.agents.preprocessing.vectors import Vectors
from distreplay.agents.settings import AgentSettings
from distreplay.agents.towers import plan_towers

# Float32: one (B, k·C, H, W) for each tower, or the features (B, width) that its frozen network makes of that, and then
# one (B, width) if there are other leaves.
# The same follows for any leaves that only critics see.
Packed = list[Tensor]

PREVIEW_FRAMES = 16


class Inputs(nn.Module):
    """Augments observations, and packs their leaves into float tensors.

    It packs the leaves at `paths`, by default all. `critic_only` packs the rest, where an observation has them.
    """

    def __init__(self, augment: Augment, settings: AgentSettings, paths: Collection[str] | None = None) -> None:
        super().__init__()
        self.augment = augment
        leaves = {path: leaf for path, leaf in augment.space.leaves.items() if paths is None or path in paths}
        self.paths = list(leaves)
        self.critic_only: Inputs | None = None
        self.images = {path: image for path, image in augment.images.items() if path in leaves}
        self.towers = plan_towers(self.images, settings.encoder, settings.encoders)
        self.frozen = nn.ModuleDict()  # by the index of their towers
        others = {path: leaf for path, leaf in leaves.items() if path not in self.images}
        self.vectors = Vectors(others, settings.normalize) if others else None
        self.width = self.vectors.width if self.vectors else 0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one row of each packed tensor, before any frozen network."""
        images = {f"image_shape_{i}": (tower.depth, *tower.size) for i, tower in enumerate(self.towers)}
        return {**images, **({"vector_shape": (self.width,)} if self.width else {})}

    def clean(self, obs: Obs) -> Packed:
        """Pack observations with no random augmentation, as they are for acting."""
        return self.pack([self.augment.clean(obs)])

    def augmented(self, batch: Transitions, views: int = 1, next_views: int = 1) -> tuple[Packed, Packed]:
        """Augmented obs and next_obs, one view after another along the batch. Updates the normaliser."""
        now = []
        later = []
        for view in range(max(views, next_views)):
            moments = [batch.obs] * (view < views) + [batch.next_obs] * (view < next_views)
            results = self.augment.together(moments)
            if view < views:
                now.append(results[0])
            if view < next_views:
                later.append(results[-1])
        return self.pack(now, observe=True), self.pack(later)

    def pack(self, batches: Sequence[Obs], observe: bool = False) -> Packed:
        """Concatenate batches of observations and pack them. With `observe`, update the normaliser's statistics."""
        obs = batches[0] if len(batches) == 1 else {p: torch.cat([b[p] for b in batches]) for p in batches[0]}
        packed = self._pack_images(obs) if self.towers else []
        if (vectors := self.vectors) is not None:
            packed.append(vectors(obs, observe))
        if (critic_only := self.critic_only) is not None and critic_only.paths[0] in obs:
            packed += critic_only.pack([obs], observe)
        return packed

    def preview(self, obs: Obs) -> np.ndarray | None:
        """The newest picture of each image of the first size, augmented, for a few rows: (N, H, W, 3)."""
        if not self.towers:
            return self.critic_only.preview(obs) if self.critic_only else None
        paths = by_size(self.images)[self.towers[0].size]
        first = obs[paths[0]]
        # Logging must not change the course of a seeded run.
        with torch.random.fork_rng(devices=[first.device] if first.is_cuda else []):
            view = self.augment({path: x[:PREVIEW_FRAMES] for path, x in obs.items()})
        pictures = [
            as_float(self._stack(view, path)[:, -self.images[path].colours :]).expand(-1, 3, -1, -1) for path in paths
        ]
        frames = torch.stack(pictures, 1).flatten(0, 1)[:PREVIEW_FRAMES].permute(0, 2, 3, 1)
        return (frames * 255).round_().clamp_(0, 255).to(torch.uint8).contiguous().cpu().numpy()

    def _pack_images(self, obs: Obs) -> Packed:
        packed = [self._join(obs, list(tower.images)) for tower in self.towers]
        for index, network in self.frozen.items():
            with torch.no_grad():
                packed[int(index)] = network(packed[int(index)])
        return packed

    def _stack(self, obs: Obs, path: str) -> Tensor:
        return stacked(planes(obs[path], self.images[path]))

    def _join(self, obs: Obs, paths: list[str]) -> Tensor:
        parts = [self._stack(obs, path) for path in paths]
        if any(part.dtype != torch.uint8 for part in parts):
            parts = [as_float(part) for part in parts]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        # Convolutions are faster channels last, and bytes are cheaper to reorder than floats.
        return as_float(joined.contiguous(memory_format=torch.channels_last))
