"""A list of augmentations, run on whole observations."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from distreplay.agents.augment.ops import OPS, Op, PluginOp
from distreplay.agents.augment.spec import AugmentSettings, Step, plan
from distreplay.agents.base import Obs
from distreplay.agents.preprocessing.images import ImageLayout, find_images
from distreplay.agents.preprocessing.pixels import planes, rescaled, stored
from distreplay.core.spaces import Space

Batch = TypeVar("Batch", Tensor, Obs)


class Augment:
    """Augments batches of a space: an `Obs` dict, or a bare tensor where the space is plain.

    Results have the layout of the input, which is never changed.
    """

    def __init__(
        self,
        entries: Sequence[AugmentSettings],
        space: Any,
        image_layout: ImageLayout = "auto",
        images: Sequence[str] | None = None,
    ) -> None:
        self.space = Space.of(space)
        self.steps, self.images = plan(entries, self.space, find_images(self.space, image_layout, images))

    def __call__(self, batch: Batch) -> Batch:
        """Return one randomly augmented view of the batch."""
        if isinstance(batch, Tensor):
            return self({self.space.root: batch})[self.space.root]
        return self.together([batch])[0]

    def views(self, batch: Batch, count: int, clean: bool = False) -> list[Batch]:
        """`count` independent views, after the clean one if that is asked for."""
        return ([self.clean(batch)] if clean else []) + [self(batch) for _ in range(count)]

    def clean(self, batch: Batch) -> Batch:
        """The batch with no randomness, at the size of a view: crops and translations are centred."""
        if isinstance(batch, Tensor):
            return self.clean({self.space.root: batch})[self.space.root]
        obs = self._rescaled(batch)
        for step, op in self._built_in:
            for key, image in step.images.items():
                if key in obs:  # an actor is not given what only critics see
                    obs[key] = stored(op.clean(planes(obs[key], image)), image)
        return obs

    def together(self, moments: Sequence[Obs]) -> list[Obs]:
        """Augment several observations of the same rows, such as obs and next_obs.

        A `shared` entry makes one draw for all of them; any other makes one for each.
        """
        results = [self._rescaled(obs) for obs in moments]
        for step, keys, op in self._work:
            draw = None
            for obs in results:
                parts = _take(obs, step, keys)
                if draw is None or not step.shared:
                    draw = op.draw(parts[0])
                _put(obs, step, keys, [op.apply(part, draw) for part in parts])
        return results

    def _rescaled(self, obs: Obs) -> Obs:
        return {path: rescaled(x, self.images[path]) if path in self.images else x for path, x in obs.items()}

    @cached_property
    def _built_in(self) -> list[tuple[Step, Op]]:
        return [(s, OPS[s.entry.name](**s.entry.args)) for s in self.steps if s.entry.name in OPS]

    @cached_property
    def _work(self) -> list[tuple[Step, list[str], Op]]:
        """Each step's groups of leaves with their op. It is lazy, so that acting never imports kornia."""
        return [(step, keys, _op(step, keys)) for step in self.steps for keys in step.groups]


def _op(step: Step, keys: list[str]) -> Op:
    if step.entry.name in OPS:
        return OPS[step.entry.name](**step.entry.args)
    if ":" in step.entry.name:
        return PluginOp(step.entry, bool(step.images))
    from distreplay.agents.augment.kornia_op import Kornia

    return Kornia(step.entry.name, step.entry.args, min(step.images[key].colours for key in keys))


def _take(obs: Obs, step: Step, keys: list[str]) -> list[Tensor]:
    if step.images:
        return [planes(obs[key], step.images[key]) for key in keys]
    # States are joined, so that a row's factor, or its chance of noise, covers all of them.
    return [torch.cat([obs[key].reshape(len(obs[key]), -1) for key in keys], 1)]


def _put(obs: Obs, step: Step, keys: list[str], parts: list[Tensor]) -> None:
    if step.images:
        for key, part in zip(keys, parts, strict=True):
            obs[key] = stored(part, step.images[key])
    else:
        widths = [math.prod(obs[key].shape[1:]) for key in keys]
        for key, part in zip(keys, parts[0].split(widths, 1), strict=True):
            obs[key] = part.reshape(obs[key].shape)
