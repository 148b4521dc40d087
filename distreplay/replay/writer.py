"""Collecting single steps into episodes for a buffer. A long episode is cut into pieces."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from distreplay.core.errors import InputError
from distreplay.core.pieces import PieceCutter, Segments
from distreplay.core.recorder import Recorder
from distreplay.core.spaces import Space
from distreplay.core.validation import one_of, whole
from distreplay.core.values import BadValue, as_dtype, as_flag, as_number, as_numbers, from_torch, reshape_scalars
from distreplay.replay.episode import Episode
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.goal_functions import take

PIECE_STEPS = 1000

Values = dict[str, np.ndarray]


class EpisodeSink(Protocol):
    """What a writer needs of a buffer."""

    plan: BufferPlan

    def new_episode_id(self) -> int: ...

    def add(self, episode: Episode) -> None: ...


class _Step(NamedTuple):
    """Copies of one env's values, as envs reuse their arrays. The buffer checks them, an episode at a time."""

    env: int
    values: dict[str, Values]  # the action, the reward, and the extra and info fields
    next_obs: Values
    terminated: bool
    ended: bool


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
        one_of("autoreset", autoreset, "NextStep", "SameStep", "Disabled")
        piece_steps = PIECE_STEPS if piece_steps is None else piece_steps
        whole("piece_steps", piece_steps)
        self._replay = replay
        self._spec = replay.plan.spec
        self._prepare = prepare
        self._is_vector = num_envs is not None
        self._autoreset = autoreset
        self._envs = range(num_envs or 1)
        self._cutter = PieceCutter(
            len(self._envs), replay.plan.piece_steps(piece_steps), self._spec.history, self._spec.lookahead
        )
        self._recorder = Recorder(self._cutter)
        self._resets_next = [False] * len(self._envs)  # whether an env's next step only gives a first observation

    def reset(self, obs: Any, mask: Any = None) -> None:
        """Begin episodes, in all envs or those in `mask`. One that is under way is stored as truncated."""
        errors: list[InputError] = []
        self._begin([env for env in self._envs if mask is None or mask[env]], obs, errors)
        self._add_complete(errors)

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
        steps = []
        beginning = []
        ending = []
        errors: list[InputError] = []
        for env in self._envs:
            try:
                terminates = as_flag("terminated", self._of(terminated, env))
                ends = as_flag("truncated", self._of(truncated, env)) or terminates
                if not self._resets_next[env]:
                    steps.append(self._step_of(env, action, obs, reward, terminates, ends, info or {}, extra or {}))
            except InputError as error:
                # A rejected step leaves a gap, so the episode ends here and the next observation begins a new one.
                errors.append(error)
                self._resets_next[env] |= bool(self._cutter.is_open[env])
                self._cutter.cut(np.array([env]))
                continue
            if self._resets_next[env] or (ends and self._autoreset == "SameStep"):
                beginning.append(env)
            if ends:
                ending.append(env)
        self._record(steps)
        self._begin(beginning, obs, errors)
        for env in ending:
            self._resets_next[env] = self._autoreset == "NextStep"
        self._add_complete(errors)

    def flush(self) -> None:
        """Store the episodes that are under way as truncated. Call `reset` before the next step."""
        self._cutter.cut(np.array(self._envs))
        self._add_complete([])

    def _begin(self, envs: list[int], obs: Any, errors: list[InputError]) -> None:
        for env in envs:
            one = np.array([env])
            self._cutter.cut(one)
            try:
                first = self._obs_of(obs, env)
            except InputError as error:
                errors.append(error)
                continue
            self._recorder.begin(one, np.array([self._replay.new_episode_id()]), {"values": np.array([first])})
            self._resets_next[env] = False

    def _step_of(
        self, env: int, action: Any, obs: Any, reward: Any, terminated: bool, ended: bool, info: Any, extra: Any
    ) -> _Step:
        cutter = self._cutter
        if not cutter.is_open[env]:
            raise InputError("No episode is open. Call reset(obs) first, and again after each episode's end.")
        taken = int(cutter.start[env] + cutter.head[env] - cutter.first[env])
        self._replay.plan.check_length(taken + 1, at_least=True)
        if ended and self._autoreset == "SameStep":
            next_obs = _copies(self._spec.stored, self._of(info["final_obs"], env))
            info = info["final_info"]
        else:
            next_obs = self._obs_of(obs, env)
        values = {
            "action": _copies(self._spec.action, self._of(action, env)),
            "reward": {"reward": np.array(as_number("reward", self._of(reward, env)))},
            "extra": {name: np.array(from_torch(value)) for name, value in self._of(extra, env).items()},
            "info": self._stored_info(self._info_of(info, env), taken),
        }
        return _Step(env, values, next_obs, terminated, ended)

    def _record(self, steps: list[_Step]) -> None:
        if steps:
            envs, values, next_obs, terminated, ended = map(np.array, zip(*steps, strict=True))
            self._recorder.add(envs, {"values": values}, {"values": next_obs}, terminated, ended)

    def _of(self, value: Any, env: int) -> Any:
        return take(value, env) if self._is_vector else value

    def _obs_of(self, obs: Any, env: int) -> Values:
        """Copy an env's observation, without the dropped leaves, which need not be arrays."""
        stored = self._spec.stored
        if self._is_vector:
            obs = stored.nest({path: rows[env] for path, rows in stored.flatten(obs).items()})
        return _copies(stored, obs)

    def _info_of(self, info: Mapping[str, Any], env: int) -> Mapping[str, Any]:
        """Return an env's info. A vector env says under `_name` which of its envs gave `name`."""
        if not self._is_vector:
            return info
        names = (name for name in info if not name.startswith("_"))
        given = (name for name in names if f"_{name}" not in info or info[f"_{name}"][env])
        return {name: info[name][env] if name in self._spec.info else None for name in given}

    def _stored_info(self, info: Mapping[str, Any], step: int) -> Values:
        stored = {}
        for name, (shape, dtype) in self._spec.info.items():
            label = f"info[{name!r}]"
            value = reshape_scalars(as_numbers(label, info[name]), shape) if name in info else None
            if value is None or value.shape != shape:
                found = f"only {list(info)}" if value is None else f"shape {value.shape}"
                raise BadValue(f"The buffer stores {label} with shape {shape}, but step {step} has {found}.")
            stored[name] = np.array(as_dtype(label, value, np.dtype(dtype)))
        return stored

    def _add_complete(self, errors: list[InputError]) -> None:
        """Add each valid episode, then raise the first error, so that one env's fault loses no other's steps."""
        recorded = self._recorder.take()
        for segment, obs, steps in recorded.each() if recorded else ():
            try:
                episode = self._episode(segment, obs["values"], steps["values"])
                self._replay.add(self._prepare(episode) if self._prepare else episode)
            except InputError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _episode(self, segment: Segments, obs: np.ndarray, steps: np.ndarray) -> Episode:
        stacked = {part: _stack(part, [step[part] for step in steps]) for part in steps[0]}
        return Episode(
            obs=self._spec.stored.nest(_stack("obs", list(obs))),
            action=self._spec.action.nest(stacked["action"]),
            reward=stacked["reward"]["reward"],
            extra=stacked["extra"],
            info=stacked["info"],
            terminated=bool(segment.terminated),
            id=int(segment.episode),
            start=int(segment.start),
            before=int(segment.before),
            after=int(segment.after),
            continues=bool(segment.continues),
        )


def _copies(space: Space, value: Any) -> Values:
    """Copy the leaves of one step's value."""
    flat = space.flatten(value)
    for path, leaf in space.leaves.items():
        array = as_numbers(space.label(path), flat[path])
        flat[path] = np.array(array if array.shape == leaf.shape else reshape_scalars(array, leaf.shape))
    return flat


def _stack(what: str, steps: Sequence[Values]) -> Values:
    try:
        return {name: np.array([step[name] for step in steps]) for name in steps[0]}
    except (ValueError, KeyError):
        forms = dict.fromkeys(str({name: value.shape for name, value in step.items()}) for step in steps)
        raise BadValue(f"{what} changes shape within an episode: {' and '.join(forms)}.") from None
