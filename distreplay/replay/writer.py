"""Collecting single steps into episodes for a buffer. A long episode is cut into pieces."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.core.validation import one_of, whole
from distreplay.core.values import BadValue, as_dtype, as_flag, as_number, as_numbers, from_torch, reshape_scalars
from distreplay.replay.episode import Episode
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.goal_functions import take

PIECE_STEPS = 1000


class EpisodeSink(Protocol):
    """What a writer needs of a buffer."""

    plan: BufferPlan

    def new_episode_id(self) -> int: ...

    def add(self, episode: Episode) -> None: ...


class Recorder:
    """Collects the steps of one env into episodes or pieces. It copies what it is given, as envs reuse their arrays."""

    def __init__(self, plan: BufferPlan, new_id: Callable[[], int], piece_steps: int | None = None) -> None:
        self._plan, self._spec, self._new_id = plan, plan.spec, new_id
        piece_steps = PIECE_STEPS if piece_steps is None else piece_steps
        whole("piece_steps", piece_steps)
        self._piece = plan.piece_steps(piece_steps)
        self._obs: list[dict[str, np.ndarray]] = []
        self._steps: list[dict[str, Any]] = []
        self._id = self._start = self._before = 0

    @property
    def is_open(self) -> bool:
        return bool(self._obs)

    def begin(self, obs: Any) -> None:
        self._obs, self._steps = [_copies(self._spec.stored, obs)], []
        self._id, self._start, self._before = self._new_id(), 0, 0

    def step(
        self,
        action: Any,
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any],
        extra: Mapping[str, Any],
    ) -> Episode | None:
        """Record a step. Returns the episode when this step ends it, or a piece when it has run long."""
        spec = self._spec
        if not self._obs:
            raise InputError("No episode is open. Call reset(obs) first, and again after each episode's end.")
        terminated, truncated = as_flag("terminated", terminated), as_flag("truncated", truncated)
        if self._piece is None:
            self._plan.check_length(len(self._steps) + 1, at_least=True)
        obs = _copies(spec.stored, next_obs)
        step = {
            "action": _copies(spec.action, action),
            "reward": {"reward": as_number("reward", reward)},
            "extra": {name: np.array(from_torch(value)) for name, value in extra.items()},
            "info": self._stored_info(info),
        }
        self._obs.append(obs)
        self._steps.append(step)
        if terminated or truncated:
            return self.end(terminated)
        if self._piece is None or len(self._steps) - self._before - spec.lookahead < self._piece:
            return None
        piece = self._episode(terminated=False, after=spec.lookahead, continues=True)
        done = len(self._steps) - spec.lookahead
        self._before = min(spec.history, done)
        del self._obs[: done - self._before], self._steps[: done - self._before]
        self._start += done - self._before
        return piece

    def end(self, terminated: bool = False) -> Episode | None:
        """Close the episode, and return the steps that have not been returned yet."""
        try:
            return self._episode(terminated=terminated) if len(self._steps) > self._before else None
        finally:
            self._obs, self._steps = [], []

    def _stored_info(self, info: Mapping[str, Any]) -> dict[str, np.ndarray]:
        stored, at = {}, self._start + len(self._steps)
        for name, (shape, dtype) in self._spec.info.items():
            label = f"info[{name!r}]"
            value = reshape_scalars(as_numbers(label, info[name]), shape) if name in info else None
            if value is None or value.shape != shape:
                found = f"only {list(info)}" if value is None else f"shape {value.shape}"
                raise BadValue(f"The buffer stores {label} with shape {shape}, but step {at} has {found}.")
            stored[name] = np.array(as_dtype(label, value, np.dtype(dtype)))
        return stored

    def _episode(self, **ending: Any) -> Episode:
        action, reward, extra, info = (
            _stack(part, [step[part] for step in self._steps]) for part in ("action", "reward", "extra", "info")
        )
        return Episode(
            obs=self._spec.stored.nest(_stack("obs", self._obs)),
            action=self._spec.action.nest(action),
            reward=reward["reward"],
            extra=extra,
            info=info,
            id=self._id,
            start=self._start,
            before=self._before,
            **ending,
        )


class Writer:
    """Adds what an env returns, step by step. Make one with `replay.writer(env)`.

        writer.reset(obs)
        writer.step(action, *env.step(action))

    With a vector env, every argument has the envs on its first axis, as the env returns it.
    """

    def __init__(
        self,
        replay: EpisodeSink,
        num_envs: int | None = None,
        autoreset: str = "Disabled",
        piece_steps: int | None = None,
        prepare: Callable[[Episode], Episode] | None = None,
    ) -> None:
        self._prepare = prepare
        one_of("autoreset", autoreset, "NextStep", "SameStep", "Disabled")
        self._replay, self._vector, self._autoreset = replay, num_envs is not None, autoreset
        self._recorders = [Recorder(replay.plan, replay.new_episode_id, piece_steps) for _ in range(num_envs or 1)]
        self._resets_next = [False] * len(self._recorders)

    def reset(self, obs: Any, mask: Any = None) -> None:
        """Begin episodes, in all envs or those in `mask`. One that is under way is stored as truncated."""
        ended = []
        for i, recorder in enumerate(self._recorders):
            if mask is None or mask[i]:
                ended.append(recorder.end())
                recorder.begin(self._obs_of(obs, i))
                self._resets_next[i] = False
        self._add(ended)

    def step(
        self,
        action: Any,
        obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Record `action` and what the env returned for it. A rejected step ends its episode as truncated."""
        ready: list[Episode | None] = []
        errors = []
        for i, recorder in enumerate(self._recorders):
            was_open = recorder.is_open
            try:
                ready.append(self._step_one(i, action, obs, reward, terminated, truncated, info or {}, extra or {}))
            except InputError as error:
                # A rejected step leaves a gap, so the episode ends here and the next observation begins a new one.
                errors.append(error)
                self._resets_next[i] |= was_open
                with contextlib.suppress(InputError):
                    ready.append(recorder.end())
        self._add(ready, errors)

    def flush(self) -> None:
        """Store the episodes that are under way as truncated. Call `reset` before the next step."""
        self._add([recorder.end() for recorder in self._recorders])

    def _step_one(
        self, i: int, action: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any, extra: Any
    ) -> Episode | None:
        recorder, mine, episode = self._recorders[i], self._obs_of(obs, i), None
        ends = as_flag("terminated", self._of(terminated, i)), as_flag("truncated", self._of(truncated, i))
        was_reset = any(ends) and self._autoreset == "SameStep"
        if not self._resets_next[i]:
            last = self._of(info["final_obs"], i) if was_reset else mine
            about = self._info_of(info["final_info"] if was_reset else info, i)
            episode = recorder.step(self._of(action, i), last, self._of(reward, i), *ends, about, self._of(extra, i))
        if was_reset or self._resets_next[i]:
            recorder.begin(mine)
        self._resets_next[i] = any(ends) and self._autoreset == "NextStep"
        return episode

    def _of(self, value: Any, i: int) -> Any:
        return take(value, i) if self._vector else value

    def _obs_of(self, obs: Any, i: int) -> Any:
        """Return env i's observation, without the dropped leaves, which need not be arrays."""
        stored = self._replay.plan.spec.stored
        return stored.nest({path: rows[i] for path, rows in stored.flatten(obs).items()}) if self._vector else obs

    def _info_of(self, info: Mapping[str, Any], i: int) -> Mapping[str, Any]:
        """Return env i's info. A vector env says under `_name` which of its envs gave `name`."""
        if not self._vector:
            return info
        given = [name for name in info if not name.startswith("_") and (f"_{name}" not in info or info[f"_{name}"][i])]
        stored = self._replay.plan.spec.info
        return {name: info[name][i] if name in stored else None for name in given}

    def _add(self, episodes: list[Episode | None], earlier: Sequence[InputError] = ()) -> None:
        """Add each valid episode, then raise the first error, so that one env's fault loses no other's steps."""
        errors = list(earlier)
        for episode in episodes:
            try:
                if episode is not None:
                    self._replay.add(self._prepare(episode) if self._prepare else episode)
            except InputError as error:
                errors.append(error)
        if errors:
            raise errors[0]


def _copies(space: Space, value: Any) -> dict[str, np.ndarray]:
    """Copy the leaves of one step's value. The buffer checks their shapes and numbers, an episode at a time."""
    flat = space.flatten(value)
    for path, leaf in space.leaves.items():
        array = as_numbers(space.label(path), flat[path])
        flat[path] = np.array(array if array.shape == leaf.shape else reshape_scalars(array, leaf.shape))
    return flat


def _stack(what: str, steps: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    try:
        return {name: np.array([step[name] for step in steps]) for name in steps[0]}
    except (ValueError, KeyError):
        forms = dict.fromkeys(str({name: value.shape for name, value in step.items()}) for step in steps)
        raise BadValue(f"{what} changes shape within an episode: {' and '.join(forms)}.") from None
