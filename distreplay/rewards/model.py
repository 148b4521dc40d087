"""A fitted reward as plain data, its file, and its formulas. Loads no torch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.files import exists, make_folder, replace_file
from distreplay.core.weights import pack_weights, read_weights

META_KEY = "distreplay.reward"
_WEIGHTS = "encoder."


@dataclass(frozen=True, eq=False)
class RewardModel:
    objective: str  # tcc or classifier; or frozen, where the encoder is named in the config and not in the file
    size: tuple[int, int]
    goal: np.ndarray  # (D,) the mean embedding of the videos' last frames
    scale: float  # 1 / the mean distance of their first frames from it
    subgoals: np.ndarray  # (K, D) unit vectors, in order
    radii: np.ndarray  # (K,) within which each is reached
    weights: dict[str, np.ndarray]

    def distance_reward(self, embeddings: np.ndarray, scale: float | None = None) -> np.ndarray:
        return -(self.scale if scale is None else scale) * np.linalg.norm(embeddings - self.goal, axis=-1)

    def subgoal_step(self, embedding: np.ndarray, index: int, radius: float | None = None) -> tuple[float, int]:
        """Return a frame's reward under subgoal `index`, and the next index: one past the last subgoal reached."""
        distances = np.linalg.norm(unit(embedding) - self.subgoals, axis=-1)
        reached = np.flatnonzero(distances <= (self.radii if radius is None else radius))
        return -float(distances[index]), min(max(index, reached.max(initial=-1) + 1), len(distances) - 1)


def classifier_reward(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits[..., 0] / 2)  # the sigmoid, with no overflow


def unit(embeddings: np.ndarray) -> np.ndarray:
    return embeddings / np.maximum(np.linalg.norm(embeddings, axis=-1, keepdims=True), 1e-12)


def write_model(path: Path, model: RewardModel) -> None:
    arrays = {name: np.ascontiguousarray(getattr(model, name)) for name in ("goal", "subgoals", "radii")}
    arrays |= {_WEIGHTS + name: np.ascontiguousarray(array) for name, array in model.weights.items()}
    about = {"objective": model.objective, "size": model.size, "scale": model.scale}
    replace_file(make_folder(path.parent) / path.name, pack_weights(arrays, about, META_KEY))


def read_model(path: Path) -> RewardModel:
    if not exists(Path(path)) or Path(path).is_dir():
        raise InputError(f"There is no reward model at {path}. Make one with `distreplay fit-reward` or `make data`.")
    arrays, about = read_weights(Path(path), META_KEY)
    weights = {name.removeprefix(_WEIGHTS): array for name, array in arrays.items() if name.startswith(_WEIGHTS)}
    parts = arrays["goal"], about["scale"], arrays["subgoals"], arrays["radii"]
    return RewardModel(about["objective"], tuple(about["size"]), *parts, weights)
