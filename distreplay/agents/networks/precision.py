"""The base class of the networks that follow `learner.precision`."""

import torch
from torch import nn


class MixedPrecision(nn.Module):
    """A module that computes its inner layers in `precision`. Its weights stay float32."""

    precision = torch.float32
