"""A tiny DINOv2 with random weights as the real package saves it, and frozen encoders of a user's own."""

import pytest
import torch
from torch import nn

SPLIT_DOT = "env.id=tests.support.envs.camera:SplitDot-v0"


def tiny_dinov2(folder, seed=0, **options):
    """Save a model in `folder`, and return it. Unlike a new one, it has no weight that is all zeros or ones."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes | options)).eval()
        for param in model.parameters():
            param.add_(0.2 * torch.randn_like(param))
    model.save_pretrained(folder)
    return model


def backbone(shape, width=64):
    """All frozen, with random weights, and with layers that would drift in `train` mode."""
    layers = nn.Flatten(), nn.Linear(torch.Size(shape).numel(), width), nn.BatchNorm1d(width), nn.Dropout()
    return nn.Sequential(*layers).requires_grad_(False)


class Headed(nn.Module):
    """A frozen backbone and a trained head. With `creeps`, each trained pass also changes a frozen bias."""

    def __init__(self, shape, creeps=False):
        super().__init__()
        self.backbone = backbone(shape)
        self.head = nn.Linear(64, 4)
        self.creeps = creeps

    def forward(self, images):
        if self.creeps and self.training:
            self.backbone[1].bias.data += 0.01
        return self.head(self.backbone(images))
