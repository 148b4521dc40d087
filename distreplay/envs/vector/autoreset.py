"""How a native vector env resets: what it says, and the last observations that it gives in its info."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)

from distreplay.core.spaces import Space
from distreplay.core.steps import Leaves
from distreplay.core.values import BadValue, as_numbers, as_shape, from_torch
from distreplay.envs.vector.base import convert_leaves, rows_of
from distreplay.envs.vector.info import flagged

NAME_THE_MODE = "Set its metadata['autoreset_mode'] to gymnasium.vector.AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED."


def declared_mode(env: VectorEnv) -> AutoresetMode | None:
    try:
        return AutoresetMode(env.metadata.get("autoreset_mode"))
    except ValueError:
        return None


def is_gymnasiums_next_step(env: VectorEnv) -> bool:
    """Whether it surely resets in the next step, whatever the plain envs inside put into their infos."""
    base = env.unwrapped
    is_gymnasiums = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
    return is_gymnasiums and base.autoreset_mode is declared_mode(env) is AutoresetMode.NEXT_STEP  # type: ignore[attr-defined]


def refuse_observation_wrappers(env: VectorEnv, key: str) -> None:
    """Gymnasium refuses these itself around an env that declares same-step autoreset."""
    for wrapper in _wrappers(env):
        if isinstance(wrapper, VectorObservationWrapper):
            raise BadValue(
                f"it resets in the step that ends an episode, but {type(wrapper).__name__} changes its observations "
                f"and not info[{key!r}]. Remove that wrapper."
            )


def final_obs(space: Space, obs: Any, info: Mapping[str, Any], key: str, ended: np.ndarray) -> Leaves:
    """Return the last observations of the envs that `ended`. `obs` is what the step returned.

    `info[key]` is a batch like `obs`, or a sequence of single observations. It has a row for each env, or for each
    that ended.
    """
    envs = ended.nonzero()[0]
    final = info[key]
    if not flagged(info, key, len(ended))[envs].all():
        raise BadValue(f"an episode ended, but info['_{key}'] says that its env gave no {key}.")
    firsts = space.flatten(obs)
    values: dict[str, Any] = {}
    if _is_sequence(space, final):
        rows = _rows(key, len(final), ended).tolist()
        if any(final[row] is None for row in rows):
            raise BadValue(f"an episode ended, but info[{key!r}] has None for its env.")
        each = [space.flatten(final[row]) for row in rows]
        for path in space.leaves:
            values[path] = [flat[path] for flat in each]
            _refuse_overwritten(key, values[path], firsts[path])
    else:
        for path, value in space.flatten(final).items():
            label = f"final_{space.label(path)}"
            shape = space.leaves[path].shape
            # Of a tensor, only the rows that ended are copied to the host.
            is_whole_tensor = hasattr(value, "detach") and value.shape == (len(ended), *shape)
            array = np.atleast_1d(as_numbers(label, value[envs] if is_whole_tensor else value))
            count = len(envs) if len(array) == len(envs) else len(ended)
            values[path] = as_shape(label, array, shape, (count,))[_rows(key, count, ended)]
            _refuse_overwritten(key, [value], firsts[path])
    with rows_of(envs):
        return convert_leaves(space, values, len(envs))


def _is_sequence(space: Space, final: Any) -> bool:
    if isinstance(final, tuple):
        return space.tree["kind"] != "tuple"
    return isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)


def _rows(key: str, count: int, ended: np.ndarray) -> np.ndarray:
    """Where the envs that ended lie among `count` last observations."""
    envs = ended.nonzero()[0]
    if count == len(ended):
        return envs
    if count == len(envs):
        return np.arange(count)
    raise BadValue(f"info[{key!r}] must have an observation for each of {len(ended)} envs, not {count}.")


def _refuse_overwritten(key: str, finals: list[Any], first: Any) -> None:
    if any(final is first or _is_part_of(final, first) for final in finals):
        raise BadValue(f"info[{key!r}] is the observation's own array, which the reset overwrote. Copy it.")


def _is_part_of(final: Any, first: Any) -> bool:
    """Tensors are compared by address, as their copies on the host would share nothing."""
    if not (hasattr(final, "detach") and hasattr(first, "detach")):
        return np.shares_memory(from_torch(final), from_torch(first))
    row_bytes = max(first.stride(0) * first.itemsize, 1)
    offset = final.data_ptr() - first.data_ptr()
    return bool(final.numel()) and offset in range(0, len(first) * row_bytes, row_bytes)


def _wrappers(env: VectorEnv) -> Iterator[VectorWrapper]:
    while isinstance(env, VectorWrapper):
        yield env
        env = env.env
