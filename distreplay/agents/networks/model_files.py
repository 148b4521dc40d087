"""Reading a DINOv2 model, as the Hugging Face hub has it, from there or from a folder. No pickle is ever read."""

import json
import os
import re
from pathlib import Path

import safetensors
from safetensors.torch import load_file

from distreplay.agents.networks.dinov2 import Dinov2
from distreplay.agents.networks.settings import MODEL_CONFIG, MODEL_WEIGHTS
from distreplay.agents.networks.vit_shape import ViTShape
from distreplay.core.errors import InputError
from distreplay.core.imports import first_line, own_file, require_extra, searched
from distreplay.core.snapshot import Arrays

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# What `config.json` may leave out.
DEFAULTS = {"mlp_ratio": 4, "use_swiglu_ffn": False, "layer_norm_eps": 1e-6, "hidden_act": "gelu", "num_channels": 3}
# The parts of `Dinov2`, by their names in the file.
PARTS = {
    "embeddings.cls_token": "class_token",
    "embeddings.position_embeddings": "positions",
    "embeddings.patch_embeddings.projection": "patches",
    "layernorm": "norm",
    "encoder.layer": "blocks",
    "norm1": "attention_norm",
    "attention.attention.": "",
    "attention.output.dense": "attention_out",
    "layer_scale1.lambda1": "attention_scale",
    "norm2": "mlp_norm",
    "mlp.fc1": "mlp_in",
    "mlp.weights_in": "mlp_in",
    "mlp.fc2": "mlp_out",
    "mlp.weights_out": "mlp_out",
    "layer_scale2.lambda1": "mlp_scale",
}


def read_shape(model: str) -> ViTShape:
    path = _file_of(model, MODEL_CONFIG)
    try:
        config = DEFAULTS | json.loads(path.read_bytes())
        found = config.get("model_type"), config["hidden_act"], config["num_channels"]
        if found != ("dinov2", "gelu", 3):
            raise ValueError(f"its model_type, hidden_act and num_channels are {found}, not ('dinov2', 'gelu', 3).")
        hidden = int(config["hidden_size"] * config["mlp_ratio"])
        return ViTShape(
            width=config["hidden_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            hidden=(int(hidden * 2 / 3) + 7) // 8 * 8 if config["use_swiglu_ffn"] else hidden,
            gated=bool(config["use_swiglu_ffn"]),
            patch=config["patch_size"],
            grid=config["image_size"] // config["patch_size"],
            eps=config["layer_norm_eps"],
        )
    except KeyError as error:
        raise InputError(f"The model {model} is not a DINOv2: {path} lacks {error}.") from None
    except (ArithmeticError, InputError, OSError, TypeError, ValueError) as error:
        raise InputError(f"The model {model} is not a DINOv2, by {path}: {first_line(error)}") from None


def read_weights(backbone: Dinov2) -> Arrays:
    """Read the weights of the backbone's model as float32, by their names in the backbone."""
    path = _file_of(backbone.model, MODEL_WEIGHTS)
    try:
        tensors = {_own_name(name): x for name, x in load_file(path).items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is cut short or corrupt: {first_line(error)}. Fetch it again.") from None
    wanted = backbone.state_dict()
    for name, x in wanted.items():
        if name not in tensors or tensors[name].shape != x.shape:
            found = tuple(tensors[name].shape) if name in tensors else "absent"
            raise InputError(f"{path} does not fit its {MODEL_CONFIG}: {name} is {found}, not {tuple(x.shape)}.")
        if not tensors[name].isfinite().all():
            raise InputError(f"{path} has NaN or infinite values in {name}. Fetch it again.")
    if extra := [name for name in tensors if name.startswith("blocks.") and name not in wanted]:
        raise InputError(f"{path} does not fit its {MODEL_CONFIG}, which has no place for {extra[0]}.")
    # Copies, as the tensors map the file, which may change while the run goes on.
    return {name: tensors[name].float().numpy().copy() for name in wanted}


def _own_name(name: str) -> str:
    name = name.removeprefix("dinov2.")  # of a model with a classifier
    for theirs, ours in PARTS.items():
        name = name.replace(theirs, ours)
    return name


def _file_of(model: str, name: str) -> Path:
    """Find one of a model's files in its folder, or else have the hub's client fetch it or find it in its cache."""
    config = own_file(f"{model}/{MODEL_CONFIG}")
    folder = config.parent if config else Path(os.path.expanduser(model))
    if folder.is_dir():
        if not (folder / name).is_file():
            raise InputError(
                f"The model's folder {folder} has no {name}. It needs {MODEL_CONFIG} and {MODEL_WEIGHTS}, as "
                "save_pretrained writes them. Pickled weights, such as pytorch_model.bin, are never read."
            )
        return folder / name
    if not HUB_NAME.fullmatch(model):
        raise InputError(
            f"The model {model} is neither a folder, seen from {searched()}, nor a name on the hub, such as "
            "facebook/dinov2-small."
        )
    require_extra("huggingface_hub", "dinov2", f"The model {model}")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # its errors, and those of its HTTP client, have no base class in common
        raise InputError(
            f"The model {model} is no folder, and the hub did not give its {name}: {first_line(error)} "
            f"Check the name, or give a folder with {MODEL_CONFIG} and {MODEL_WEIGHTS}."
        ) from None
