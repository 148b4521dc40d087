"""Describes and sizes the network that an agent's settings give, without building it. Loads no torch."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from distreplay.agents.algorithms.recurrent_settings import CoreSettings
from distreplay.agents.augment.spec import plan
from distreplay.agents.critic_only import paths_under
from distreplay.agents.networks.settings import MAX_PARAMETERS, MLPShape
from distreplay.agents.preprocessing.images import Image, find_images
from distreplay.agents.settings import AgentSettings, OwnAgentSettings
from distreplay.agents.towers import Tower, plan_towers
from distreplay.core.actions import ActionParts, seen
from distreplay.core.errors import InputError
from distreplay.core.machine import format_bytes
from distreplay.core.spaces import Leaf, Space

MAX_BATCH_BYTES = 10**12
BYTES_PER_PARAMETER = 16  # the weight, Adam's two moments, and a gradient or a target's copy
SMALLER_NETWORK = "Lower agent.hidden, or the sizes of agent.encoder or of the ensemble."
SMALLER_BATCH = "Lower learner.batch_size, the agent's views or the network's sizes."


@dataclass(frozen=True)
class NetworkSummary:
    name: str
    parts: tuple[str, ...]  # a line for each leaf of the observation, and one for the layers after them
    images: dict[str, Image]
    parameters: int  # that are trained; a user's modules count only once they have been built
    batch_bytes: int  # the least that one update's inputs and activations take

    def __str__(self) -> str:
        return "\n  ".join([f"Network: {self.name}, with {self.parameters:,} parameters", *self.parts])

    def check_limits(self) -> None:
        if self.parameters > MAX_PARAMETERS:
            raise InputError(
                f"The agent would have {self.parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
                f"{SMALLER_NETWORK}\n{self}"
            )
        if self.batch_bytes > MAX_BATCH_BYTES:
            raise InputError(
                f"One update would take {format_bytes(self.batch_bytes)} for its batch, and the limit is "
                f"{format_bytes(MAX_BATCH_BYTES)}. {SMALLER_BATCH}"
            )

    def check_memory(self, free: int, on_gpu: bool) -> None:
        """Raise InputError if training cannot fit in `free` bytes. On a GPU, only the saved state takes any."""
        weights = self.parameters * BYTES_PER_PARAMETER
        batch = 0 if on_gpu else self.batch_bytes
        if weights + batch > free:
            raise InputError(
                f"The agent needs at least {format_bytes(weights)} for its {self.parameters:,} parameters and "
                f"{format_bytes(batch)} for a batch, but {format_bytes(free)} of memory is free. "
                f"{SMALLER_NETWORK if weights > batch else SMALLER_BATCH}"
            )


def summarize(settings: AgentSettings, obs: Space, action: Space, batch_size: int) -> NetworkSummary:
    """Summarize the agent for spaces that `settings.check` has accepted."""
    obs = seen(obs, action)
    values = sum(leaf.low.size for leaf in obs.leaves.values())
    images = find_images(obs, settings.image_layout, settings.images)
    hidden = paths_under(settings.critic_only, obs)
    labels = {path: _label(path, leaf, path in hidden) for path, leaf in obs.leaves.items()}
    if isinstance(settings, OwnAgentSettings):
        lines = tuple(f"{label}: as it is stored" for label in labels.values())
        return NetworkSummary(settings.name, lines, images, 0, 2 * values * batch_size)

    images = plan(settings.augment, obs, images)[1]
    leaves = {path: leaf for path, leaf in obs.leaves.items() if path not in hidden}
    shared = _encoded(settings, leaves, images)
    built_in = replace(settings, encoder=replace(settings.encoder, name=None, args={}))
    apart = _encoded(built_in, {path: obs.leaves[path] for path in hidden}, images)
    features = _OWN_SIZE.features if settings.encoder.name else shared.features
    mlps = settings.mlp_shapes(features, ActionParts(action), apart.features)
    parameters = shared.parameters + apart.parameters + sum(mlp.parameters for mlp in mlps)
    activations = shared.activations + apart.activations + max(mlp.activations for mlp in mlps) + settings.loss_terms
    parts = shared.parts | apart.parts
    lines = tuple(f"{label}: {parts[path]}" for path, label in labels.items())
    torso = "" if settings.torso == "mlp" else f"{settings.torso} "
    core = f"{settings.cell} cells of {settings.cell_width}, and " if isinstance(settings, CoreSettings) else ""
    lines += (f"then {core}{torso}hidden layers of {list(settings.hidden)}",)
    if action_mask := action.action_mask:
        place = "info" if action_mask.from_info else "obs"
        lines += (f"with the action mask in {place}[{action_mask.key!r}]",)
    return NetworkSummary(settings.name, lines, images, parameters, 4 * activations * settings.views * batch_size)


class _Size(NamedTuple):
    features: int
    parameters: int  # that are trained
    activations: int  # for one row


_OWN_SIZE = _Size(1, 0, 0)  # that of a user's encoder is unknown, so the least possible stands in for it


class _Encoded(NamedTuple):
    """The sizes of one encoder, and a description of each of its leaves."""

    parts: dict[str, str]
    features: int
    parameters: int
    activations: int


def _encoded(settings: AgentSettings, leaves: dict[str, Leaf], images: dict[str, Image]) -> _Encoded:
    images = {path: image for path, image in images.items() if path in leaves}
    parts = {path: _describe_vector(leaf, settings) for path, leaf in leaves.items() if path not in images}
    features = sum(_vector_width(leaves[path]) for path in parts)
    parameters = 0
    activations = features
    for tower in plan_towers(images, settings.encoder, settings.encoders):
        parts |= {path: _describe_image(path, tower) for path in tower.images}
        size = _OWN_SIZE if tower.settings.name else _size_of(tower)
        features += size.features
        parameters += size.parameters
        activations += size.activations + tower.depth * math.prod(tower.size)
    return _Encoded(parts, features, parameters, activations)


def _label(path: str, leaf: Leaf, critic_only: bool) -> str:
    return f"{path} {leaf.shape} {leaf.dtype}{', only for critics' * critic_only}"


def _vector_width(leaf: Leaf) -> int:
    return int((leaf.high - leaf.low + 1).sum()) if "discrete" in leaf.kind else leaf.low.size


def _describe_vector(leaf: Leaf, settings: AgentSettings) -> str:
    kind = "one-hot " if "discrete" in leaf.kind else "normalized " * (settings.normalize and leaf.kind == "box")
    return f"a {kind}vector of {_vector_width(leaf):,}, into {settings.encoder.name or 'the MLP'}"


def _size_of(tower: Tower) -> _Size:
    """Of a built-in encoder."""
    settings = tower.settings.for_size(tower.size)
    parameters = 0
    activations = 0
    if settings.is_pretrained:
        flat = tower.frozen_width
        tokens = tower.pictures * (1 + math.prod(tower.grid))
        activations = 2 * tokens * (settings.vit.width + settings.vit.hidden)  # of one block, as none are kept
    else:
        flat = settings.flat_width(tower.depth, tower.size)
        depth = settings.input_depth(tower.depth)
        for conv in settings.convolutions(tower.size):
            parameters += (depth * conv.kernel**2 + 1) * conv.channels
            depth = conv.channels
            activations += depth * math.prod(conv.size)
    if settings.latent:
        parameters += MLPShape((flat, settings.latent), layer_norm=settings.layer_norm).parameters
    return _Size(settings.latent or flat, parameters, activations)


def _describe_image(path: str, tower: Tower) -> str:
    image = tower.images[path]
    others = [other for other in tower.images if other != path]
    scale = " on a log scale" if image.scaling and image.scaling.logarithmic else ""
    joined = f", joined with {', '.join(others)}" if others else ""
    start = f"an image {(image.depth, *image.size)} in 0..1{scale}{joined}, into"
    if tower.settings.name:
        return f"{start} {tower.settings.name}"
    encoder = tower.settings.for_size(image.size)
    latent = f" and a latent of {encoder.latent}" if encoder.latent else ""
    if encoder.is_pretrained:
        height, width = (count * encoder.vit.patch for count in tower.grid)
        return f"{start} {encoder.model} at {height}×{width} ({encoder.vit.parameters:,} frozen parameters){latent}"
    if encoder.kind == "residual":
        return f"{start} residual stages of {list(encoder.channels)}{latent}"
    convs = [f"{c.channels} of {c.kernel}×{c.kernel} by {c.stride}" for c in encoder.convolutions(image.size)]
    pooled = "pooled " if encoder.kind == "pooled" else ""
    return f"{start} {pooled}convolutions ({', '.join(convs)}){latent}"
