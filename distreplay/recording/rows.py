"""The adder that packs steps into rows, as a shard takes them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distreplay.core.actions import ActionParts
from distreplay.core.pieces import PieceCutter
from distreplay.core.recorder import Recorded, Recorder
from distreplay.core.steps import Steps
from distreplay.replay.encode import draw_bootstrap_masks, stored_values
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.layout import CONTINUES, IS_STEP, PIECE, TERMINATED, Field

if TYPE_CHECKING:
    from distreplay.recording.device_rows import DeviceRows

_NOTES = "notes"  # the name of their column


class Rows(NamedTuple):
    """Whole episodes and pieces, one after another."""

    rows: np.ndarray
    notes: np.ndarray | None  # for each row, what was noted with its step
    on_device: Mapping[str, Any] = {}  # some fields once more, as tensors of bytes


class RowAdder:
    """Episodes get ids from `first_id` on. `rng` draws the bootstrap masks. Extra fields that steps lack stay zero.

    `on_device` is told of every observation that is recorded.
    """

    def __init__(
        self,
        plan: BufferPlan,
        count: int,
        piece_steps: int | None,
        rng: np.random.Generator,
        first_id: int = 0,
        on_device: "DeviceRows | None" = None,
    ) -> None:
        spec = plan.spec
        fields = plan.layout.fields
        self._plan = plan
        self._rng = rng
        self._next_id = first_id
        self._on_device = on_device
        self._obs_fields = {path: fields[f"obs/{path}"] for path in spec.stored.leaves}
        self._action_fields = {path: fields[f"action/{path}"] for path in spec.action.leaves}
        self._parts = ActionParts(spec.action)
        self._stay_whole = spec.needs_whole(plan.hindsight) is not None
        self._cutter = PieceCutter(count, piece_steps and plan.piece_steps(piece_steps), spec.history, spec.lookahead)
        self._recorder = Recorder(self._cutter, plan.layout.dtype)
        self._surely_fitting = 0  # calls of `add` after which each whole episode still fits in a shard

    def begin(self, envs: np.ndarray, obs: Mapping[str, np.ndarray]) -> None:
        first = {field.name: as_stored(field, obs[path].take(envs, 0)) for path, field in self._obs_fields.items()}
        self._recorder.begin(envs, np.arange(self._next_id, self._next_id + len(envs)), first)
        self._next_id += len(envs)
        if self._on_device:
            self._on_device.write(self._recorder, envs)

    def add(self, steps: Steps, notes: np.ndarray | None = None) -> None:
        """`notes` has a row for each step, which comes back beside its packed row."""
        spec = self._plan.spec
        next_obs = {field.name: as_stored(field, steps.next_obs[path]) for path, field in self._obs_fields.items()}
        action = self._parts.split(steps.action)
        values = {field.name: as_stored(field, action[path]) for path, field in self._action_fields.items()}
        values["reward"] = steps.reward
        for name in spec.info:
            values[f"info/{name}"] = steps.info[name]
        for name, column in steps.extra.items():
            if name in spec.extra:
                values[f"extra/{name}"] = column
        if notes is not None:
            values[_NOTES] = notes
        if self._stay_whole:
            self._require_room(steps.envs)
        self._recorder.add(steps.envs, values, next_obs, steps.terminated, steps.ended)
        if self._on_device:
            self._on_device.write(self._recorder, steps.envs)

    def pay_late(self, reward: np.ndarray, may_get_more: np.ndarray) -> None:
        self._recorder.pay_late(reward, may_get_more)

    def cut(self, envs: np.ndarray) -> None:
        self._cutter.cut(envs)

    def take(self) -> Rows | None:
        """Remove and return the episodes and pieces that are complete, in the order in which they became so."""
        recorded = self._recorder.take()
        if recorded is None:
            return None
        notes = recorded.steps.pop(_NOTES, None)
        return Rows(self._pack(recorded), notes, self._on_device.take(recorded.slots) if self._on_device else {})

    def _require_room(self, envs: np.ndarray) -> None:
        if self._surely_fitting <= 0:
            lengths = self._cutter.own_steps()
            self._plan.check_length(int(lengths[envs].max(initial=0)) + 1, at_least=True)
            self._surely_fitting = self._plan.shard_capacity - 1 - int(lengths.max())
        self._surely_fitting -= 1

    def _pack(self, recorded: Recorded) -> np.ndarray:
        segments = recorded.segments
        sizes = segments.sizes
        stops = sizes.cumsum()
        rows = recorded.packed
        for name, column in (recorded.obs | recorded.steps).items():
            rows[name] = column
        if masks := self._plan.spec.masks:
            rows["extra/mask"] = draw_bootstrap_masks(masks, len(rows), self._rng)
            rows["extra/mask"][stops - 1] = False

        behind = np.arange(len(rows)) - (stops - sizes).repeat(sizes)
        ahead = (sizes - 1).repeat(sizes) - behind
        is_piece = (segments.start > 0) | (segments.before > 0) | segments.continues
        flags = TERMINATED * segments.terminated | CONTINUES * segments.continues | PIECE * is_piece
        is_own = (behind >= segments.before.repeat(sizes)) & (ahead > segments.after.repeat(sizes))
        rows["episode"] = segments.episode.repeat(sizes)
        rows["step"] = segments.start.repeat(sizes) + behind
        rows["ahead"] = ahead
        rows["behind"] = behind
        rows["flags"] = flags.repeat(sizes) | IS_STEP * is_own
        return rows


def split_rows(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut rows between segments, into parts of up to `size` rows. A longer segment is a part by itself."""
    stops = np.flatnonzero(rows["ahead"] == 0) + 1
    cuts = [0]
    while cuts[-1] < len(rows):
        first, fitting = stops.searchsorted([cuts[-1], cuts[-1] + size], "right")
        cuts.append(int(stops[max(first, fitting - 1)]))
    return np.split(rows, cuts[1:-1])


def steps_in(rows: np.ndarray) -> int:
    """Count the rows that can be drawn."""
    return int(np.count_nonzero(rows["flags"] & IS_STEP))


def as_stored(field: Field, values: np.ndarray) -> np.ndarray:
    """Convert checked values to their stored form. Of a frame stack, that is the newest frame."""
    if field.stack:
        values = values[:, -1]
    return values if values.dtype == field.dtype else stored_values(field, values, len(values))
