"""A worked example of a frozen encoder: `distreplay.rewards.dinov2:encoder`. It needs the dinov2 extra."""

from typing import Any

import torch
from torch import Tensor, nn

from distreplay.core.errors import InputError
from distreplay.core.imports import first_line, require_extra

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, which DINOv2 was trained with


class _ClassToken(nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, frames: Tensor) -> Tensor:
        mean, deviation = (frames.new_tensor(values)[:, None, None] for values in (_MEAN, _DEVIATION))
        return self.backbone(pixel_values=(frames - mean) / deviation).pooler_output


def encoder(model: str = "facebook/dinov2-small") -> nn.Module:
    """Load DINOv2 by its Hugging Face name or from a local folder. Frame sides should be multiples of 14."""
    require_extra("transformers", "dinov2", "DINOv2")
    from transformers import Dinov2Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        return _ClassToken(Dinov2Model.from_pretrained(model, use_safetensors=True, dtype=torch.float32))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the DINOv2 model {model!r}: {first_line(error)}") from None
