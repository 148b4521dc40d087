"""Building the encoder of each camera, and placing it where it costs least."""

from torch import nn

from distreplay.agents.inputs import Inputs
from distreplay.agents.networks.dinov2 import Dinov2, Dinov2Camera
from distreplay.agents.networks.encoders import ConvEncoder, Encoder, OwnCamera, latent_layers
from distreplay.agents.towers import Tower


def make_encoder(inputs: Inputs, backbones: dict[str, Dinov2]) -> Encoder:
    """Build the encoder of what `inputs` packs. `backbones` gathers the pretrained models by name, each once.

    A frozen network becomes part of `inputs`, and only the latent after it part of the encoder. So it runs once for a
    batch, however many networks read that, and no optimiser or target network knows of it.
    """
    trained: list[nn.Module] = []
    width = inputs.width
    for index, tower in enumerate(inputs.towers):
        network = _network(tower, backbones)
        if isinstance(network, ConvEncoder) or any(param.requires_grad for param in network.parameters()):
            trained.append(network)
            width += network.width
        else:
            inputs.frozen[str(index)] = network
            trained.append(latent_layers(tower.settings, network.width))
            width += tower.settings.latent or network.width
    return Encoder(trained, width)


def _network(tower: Tower, backbones: dict[str, Dinov2]) -> ConvEncoder | Dinov2Camera | OwnCamera:
    settings = tower.settings
    if tower.is_own:
        return OwnCamera(settings, (tower.depth, *tower.size), tower.key)
    if not settings.is_pretrained:
        return ConvEncoder(settings.for_size(tower.size), tower.depth, tower.size)
    if settings.model not in backbones:
        backbones[settings.model] = Dinov2(settings.model, settings.vit)
    return Dinov2Camera(
        backbones[settings.model],
        pictures=tower.pictures,
        size=tower.size,
        grid=tower.grid,
        gives_patches=settings.features == "patches",
    )
