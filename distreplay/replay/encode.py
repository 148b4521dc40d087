"""Checking episodes, priorities and keys, and packing them for the shards. It all happens before a buffer changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.validation import whole
from distreplay.core.values import as_dtype, as_flag, as_numbers, as_shape, from_torch, require, reshape_scalars
from distreplay.replay.episode import INTERVENTION, Episode
from distreplay.replay.options import Masks, Prioritized
from distreplay.replay.spec import MAIN, Spec
from distreplay.replay.storage import kernels
from distreplay.replay.storage.block import Block, join
from distreplay.replay.storage.layout import CONTINUES, INTERVENED, PIECE, REWARD, TERMINATED, Field, Layout
from distreplay.replay.storage.store import as_words

_FLOAT = np.dtype(np.float32)
_REWARD = Field("reward", (), _FLOAT, 4 * REWARD, 4)
_MAX_STEP = 2**31 - 1


def encode(
    layout: Layout, episode: Episode, episode_id: int, rng: np.random.Generator, alone: bool = False
) -> np.ndarray:
    """Check an episode of T steps and pack it as T+1 rows of `layout.dtype`. `rng` draws the bootstrap masks.

    With `alone`, a later `start` does not make it a piece: it is like an episode whose first steps were evicted.
    """
    spec = layout.spec
    reward = as_numbers("reward", episode.reward)
    if reward.ndim > 1:
        reward = reshape_scalars(reward, (), reward.shape[:1])
    if reward.ndim != 1 or not len(reward):
        raise InputError(f"reward must have shape (T,) with T of at least 1, not {reward.shape}.")
    steps = len(reward)
    flags = _flags(layout, episode, steps, alone)
    whole("id", episode_id, least=-(2**63))
    if episode_id >= 2**63:
        raise InputError(f"id must fit in 64 bits, but it is {episode_id}.")

    rows = np.empty(steps + 1, layout.dtype)
    words = as_words(rows)
    kernels.write_headers(
        words, int(episode_id), int(episode.start), flags, int(episode.before), int(steps - episode.after)
    )

    start = episode.start
    _put(words, _REWARD, reward, steps, start)
    for path, value in spec.stored.flatten(episode.obs).items():
        field = layout.fields["obs/" + path]
        _put(words, field, _newest_frames(field, value, start) if field.stack else value, steps + 1, start)
    for path, value in spec.action.flatten(episode.action).items():
        _put(words, layout.fields["action/" + path], value, steps, start)
    values = _declared(layout, episode) if spec.extra or spec.info or episode.extra != {} or episode.info != {} else {}
    for name, value in values.items():
        _put(words, layout.fields[name], value, steps, start)
    if INTERVENTION in episode.info:
        marks = as_shape(f"info[{INTERVENTION!r}]", episode.info[INTERVENTION], (), (steps,))
        rows["flags"][np.flatnonzero(marks)] |= INTERVENED
    if spec.masks and "extra/mask" not in values:
        rows["extra/mask"][:steps] = draw_bootstrap_masks(spec.masks, steps, rng)
    return rows


def _put(words: np.ndarray, field: Field, value: Any, count: int, start: int) -> None:
    """Check one field and write it into the rows. For float32, the usual case, one pass does both."""
    plain = type(value) is np.ndarray and value.dtype == field.dtype == _FLOAT and value.shape == (count, *field.shape)
    if not field.size:
        stored_values(field, value, count, start)
    elif not (plain and value.flags.carray and kernels.write_floats(words, field.offset, value)):
        stored = np.require(stored_values(field, value, count, start), requirements=("C", "W"))
        kernels.write_field(words, field.offset, field.size, stored.reshape(-1).view(np.uint8))


def draw_bootstrap_masks(masks: Masks, steps: int, rng: np.random.Generator) -> np.ndarray:
    """Draw (steps, members) Bernoulli bits, conditioned on at least one being set in each row."""
    members = np.arange(masks.members)
    chance = (1 - masks.rate) ** members  # of each member's bit being the first that is set
    first = rng.choice(members, (steps, 1), p=chance / chance.sum())
    return (members == first) | ((members > first) & (rng.random((steps, masks.members)) < masks.rate))


def with_priorities(
    spec: Spec, packed: Sequence[np.ndarray], given: Sequence[Any], maxima: Callable[[], list[dict[str, float]]]
) -> Block:
    """Join packed episodes with their first priorities. Any not given is the largest of the shards' `maxima`."""
    blocks = []
    for rows, values in zip(packed, given, strict=True):
        named = dict(values) if isinstance(values, Mapping) else {} if values is None else {MAIN: values}
        for name in named:
            if name not in spec.priorities:
                raise InputError(
                    f"Priorities were given for {name!r}, but the buffer has {list(spec.priorities)}. "
                    "Make it with priority=Prioritized()."
                )
            named[name] = check_priorities(named[name], (len(rows) - 1,), spec.priorities[name], spare=1)
        blocks.append(Block(rows, named))
    if any(len(named) < len(spec.priorities) for _, named, _ in blocks):
        by_shard = maxima()
        for name in spec.priorities:
            largest = first_priority(name, by_shard)
            for rows, named, _ in blocks:
                named.setdefault(name, np.full(len(rows), largest))
    return join(blocks) if len(blocks) > 1 else blocks[0]


def first_priority(name: str, maxima: Sequence[Mapping[str, float]]) -> float:
    """Return the priority of a step that is given none: the largest of the shards' `maxima`, or 1 if that is 0."""
    return max(of_shard.get(name, 0.0) for of_shard in maxima) or 1.0


def check_keys(keys: Any) -> np.ndarray:
    """Return the keys as a new int64 array, since an update may be sent after the caller has changed its own."""
    array = np.asarray(from_torch(keys))
    if array.size and (array.dtype.kind not in "iu" or array.itemsize != 8):
        raise InputError(f"keys must be the int64 values of batch.key, not {array.dtype} values.")
    return array.astype(np.int64)


def check_priorities(values: Any, shape: tuple[int, ...], options: Prioritized, spare: int = 0) -> np.ndarray:
    """Check |δ| and return |δ| + eps, as a new flat float64 array that ends in `spare` zeros."""
    array = as_numbers("priorities", values)
    if array.shape != shape:
        raise InputError(f"priorities must have shape {shape}, one for each step, not {array.shape}.")
    result = np.zeros(array.size + spare)
    result[: array.size] = array = array.ravel()
    if (bad := kernels.add_eps(result[: array.size], options.largest, float(options.eps))) >= 0:
        raise InputError(f"priorities must be |δ|, from 0 to {options.largest:.0e}, but one is {array[bad]}.")
    return result


def _flags(layout: Layout, episode: Episode, steps: int, alone: bool) -> int:
    spec = layout.spec
    terminated = as_flag("terminated", episode.terminated)
    whole("start", episode.start, least=0)
    whole("before", episode.before, least=0)
    whole("after", episode.after, least=0)
    if episode.start + steps > _MAX_STEP:
        raise InputError(f"An episode can have {_MAX_STEP:,} steps, but this one has {episode.start + steps:,}.")
    if episode.before + episode.after >= steps:
        raise InputError(f"before={episode.before} and after={episode.after} leave none of {steps} steps.")
    if episode.start and episode.before < spec.history:
        raise InputError(f"A later piece needs {spec.history} steps before its own, not {episode.before}.")
    if episode.continues and episode.after < spec.lookahead:
        raise InputError(f"A piece that continues needs {spec.lookahead} steps after, not {episode.after}.")
    if episode.continues and terminated:
        raise InputError("A piece that continues cannot be terminated.")
    starts_late = bool(episode.start or episode.before)
    piece = bool(episode.after or episode.continues) or (starts_late and not alone)
    return TERMINATED * terminated | CONTINUES * bool(episode.continues) | PIECE * piece


def _declared(layout: Layout, episode: Episode) -> dict[str, Any]:
    """Return the extra and info fields by column name. Info entries that were not chosen are passed over."""
    values = {}
    for group, declared in (("extra", layout.spec.extra), ("info", layout.spec.info)):
        given = getattr(episode, group)
        if not isinstance(given, Mapping):
            raise InputError(f"{group} must be a dict of arrays with T rows, not a {type(given).__name__}.")
        for name in declared:
            if name not in given:
                raise InputError(f"The buffer stores {group}[{name!r}], but the episode has {list(given)}.")
        values.update({f"{group}/{name}": given[name] for name in declared})
    for name in episode.extra:
        if f"extra/{name}" not in layout.fields:
            raise InputError(
                f"The episode has extra[{name!r}], but the buffer stores {list(layout.spec.extra)}. "
                "Declare it with extra={name: (shape, dtype)}."
            )
        values[f"extra/{name}"] = episode.extra[name]
    return values


def _label(field: Field) -> str:
    group, _, path = field.name.partition("/")
    return group if path in ("", group) else f"{group}[{path!r}]"


def _newest_frames(field: Field, value: Any, start: int) -> np.ndarray:
    """Return the newest frame of each stack, after checking that those frames rebuild the stacks exactly."""
    value = as_numbers(_label(field), value)
    if value.shape[1:] != (field.stack, *field.shape):
        return value
    for t, stack in enumerate(value):
        if t == 0 and start:
            continue
        expected = value[t - 1, 1:] if t else stack[1:]
        if stack[:-1].tobytes() != expected.tobytes():
            raise InputError(
                f"{_label(field)} at step {start + t} is not a frame stack: each must be the one before, moved "
                "on by a frame, and the first must repeat its frame (padding_type='reset'). An env that reuses its "
                "array must be copied before it is stacked."
            )
    return value[:, -1]


def stored_values(field: Field, value: Any, count: int, start: int | None = None) -> np.ndarray:
    """Convert `count` values to the stored dtype. Raises if that would lose anything but float precision."""
    label = _label(field)
    array = as_shape(label, value, field.shape, (count,))
    if field.scaled:
        require(label, array, np.isfinite(array), "finite", start)
        require(label, array, (array >= 0) & (array <= 1), "within 0..1 to be stored as bytes", start)
        return np.rint(array * np.float32(255)).astype(np.uint8)
    if (leaf := field.leaf) is None or leaf.kind == "box":
        return as_dtype(label, array, field.dtype, start)
    frame = replace(leaf, shape=field.shape, low=leaf.low[-1], high=leaf.high[-1]) if field.stack else leaf
    return frame.convert(label, array, (count,), start)
