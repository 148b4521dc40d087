"""Checking an outside actor's message, and packing its episodes as rows."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from distreplay.client.protocol import MAX_EPISODES, RunDescription, tensor_name
from distreplay.errors import InputError
from distreplay.loops.messages import MEMORY_FIELD, Outcome
from distreplay.replay.encode import encode
from distreplay.replay.episode import Episode
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.layout import PIECE
from distreplay.spaces import Space
from distreplay.values import as_dtype, as_flag, as_number, as_shape

Tensors = Mapping[str, np.ndarray]


class NotAMessage(InputError):
    """The bytes are no message at all, where another InputError is about an episode in one."""


@dataclass(frozen=True)
class Arrival:
    """An episode or a piece that has passed the checks."""

    first: int  # of the actor's steps, those before this one's own
    rows: np.ndarray
    demonstrations: list[np.ndarray]  # the rows of each stretch in which a person took over
    intervened: np.ndarray  # for each of its own steps
    tracked: dict[str, np.ndarray]  # likewise, for each entry of `run.track`
    outcome: Outcome | None  # of the episode, if it ends here
    assisted: bool  # whether a person acted anywhere in that episode
    policy_updates: int | None = None  # of the one policy that played all of that episode, if the actor says so

    @property
    def stop(self) -> int:
        return self.first + len(self.intervened)


class MessageReader:
    def __init__(self, plan: BufferPlan, run: RunDescription) -> None:
        self._plan, self._spec, self._run = plan, plan.spec, run
        self._whole = plan.spec.needs_whole(plan.hindsight)

    def read(self, actor: str, first: int, body: bytes) -> list[Arrival]:
        """Return a message's episodes up to the first bad one. If that is its first, raise InputError."""
        arrivals: list[Arrival] = []
        for tensors in _episodes(body):
            try:
                arrivals.append(self._arrival(actor, arrivals[-1].stop if arrivals else first, tensors))
            except InputError:
                if not arrivals:
                    raise
                break
        return arrivals

    def _arrival(self, actor: str, first: int, tensors: Tensors) -> Arrival:
        episode = self._episode(tensors)
        if episode.continues and episode.after < self._spec.lookahead:  # it was cut for a run with a shorter n_step
            episode = replace(self._part(episode, 0, len(episode) - episode.after), continues=False, after=0)
        own, sent = slice(episode.before, len(episode) - episode.after), len(tensors["reward"])
        rng = np.random.default_rng(_number(actor, first))
        rows = encode(self._plan.layout, episode, -_number(actor, first - episode.start - episode.before), rng)
        if rows["flags"][0] & PIECE and self._whole:
            raise InputError(f"{self._whole} needs whole episodes, but this is a piece of one.")
        if len(rows) > self._plan.shard_capacity:
            raise InputError(f"An episode of {len(episode):,} steps is too long for replay.capacity.")
        intervened = as_shape("intervened", tensors.get("intervened", np.zeros(sent)), (sent,))[own] != 0
        stretches = np.flatnonzero(np.diff(intervened, prepend=False, append=False)).reshape(-1, 2).tolist()
        demonstrations = [
            encode(self._plan.layout, self._stretch(episode, start, stop), -_number(actor, ~(first + start)), rng)
            for start, stop in (stretches if self._spec.demo_share else ())
        ]
        tracked = {
            name: as_shape(f"info/{name}", tensors[f"info/{name}"], (sent,))[own].astype(float)
            for name in self._run.track
            if f"info/{name}" in tensors
        }
        outcome, assisted = None, as_flag("assisted", tensors.get("assisted", intervened.any()))
        if "return" in tensors:
            success = as_flag("success", tensors["success"]) and not assisted if "success" in tensors else None
            outcome = Outcome(as_number("return", tensors["return"]), episode.start + len(episode), success)
        return Arrival(first, rows, demonstrations, intervened, tracked, outcome, assisted, _policy_updates(tensors))

    def _episode(self, tensors: Tensors) -> Episode:
        spec = self._spec

        def needed(name: str) -> np.ndarray:
            if name not in tensors:
                raise InputError(
                    f"An episode has {', '.join(tensors)[:300]}, but no {name}. The run's observation is "
                    f"{spec.stored}, and its action {spec.action}."
                )
            return tensors[name]

        if (reward := needed("reward")).ndim != 1 or not (steps := len(reward)):
            raise InputError(f"reward must have shape (T,) with T of at least 1, not {reward.shape}.")

        def nested(space: Space, rows: int) -> Any:
            return space.nest(
                {
                    path: as_shape(space.label(path), needed(tensor_name(space, path)), leaf.shape, (rows,))
                    for path, leaf in space.leaves.items()
                }
            )

        def count(name: str) -> int:
            return int(as_dtype(name, as_shape(name, tensors.get(name, 0), ()), np.dtype(np.uint32)))

        memory = tensors.get("memory", np.zeros((steps, self._run.memory_size), np.float32))
        episode = Episode(
            obs=nested(spec.stored, steps + 1),
            action=nested(spec.action, steps),
            reward=reward,
            terminated=as_flag("terminated", needed("terminated")),
            extra={
                name: as_shape("memory", memory, *spec.extra[name][:1], (steps,))
                for name in {MEMORY_FIELD} & spec.extra.keys()
            },
            info={
                name: as_shape(name, needed(f"info/{name}"), shape, (steps,)) for name, shape in self._run.info.items()
            },
            start=count("start"),
            before=count("before"),
            after=count("after"),
            continues=bool(count("continues")),
        )
        if episode.before + episode.after >= steps:
            raise InputError(f"before={episode.before} and after={episode.after} leave none of {steps} steps.")
        return episode

    def _stretch(self, episode: Episode, start: int, stop: int) -> Episode:
        """Some of a piece's own steps, with those before them that their stacks and burn-in reach into."""
        start, stop = start + episode.before, stop + episode.before
        before = min(self._spec.history, start)
        part = self._part(episode, start - before, stop)
        start = episode.start + start - before if before else 0
        return replace(part, start=start, before=before, after=0, continues=False)

    def _part(self, episode: Episode, start: int, stop: int) -> Episode:
        def cut(arrays: Mapping[str, np.ndarray], more: int = 0) -> dict[str, np.ndarray]:
            return {name: x[start : stop + more] for name, x in arrays.items()}

        obs, action = self._spec.stored, self._spec.action
        return replace(
            episode,
            obs=obs.nest(cut(obs.flatten(episode.obs), 1)),
            action=action.nest(cut(action.flatten(episode.action))),
            reward=episode.reward[start:stop],
            terminated=episode.terminated and stop == len(episode),
            extra=cut(episode.extra),
            info=cut(episode.info),
        )


def _policy_updates(tensors: Tensors) -> int | None:
    if "policy_updates" not in tensors:
        return None
    value = as_shape("policy_updates", tensors["policy_updates"], ())
    updates = int(as_dtype("policy_updates", value, np.dtype(np.int64)))
    if updates < 0:
        raise InputError(f"policy_updates must be 0 or more, not {updates}.")
    return updates


def _episodes(body: bytes) -> Iterator[Tensors]:
    try:
        tensors = safetensors.numpy.load(body)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise NotAMessage(f"The message is cut short, or is no safetensors file of NumPy's dtypes: {error}") from None
    episodes: dict[str, dict[str, np.ndarray]] = {}
    for name, values in tensors.items():
        index, _, rest = name.partition("/")
        episodes.setdefault(index, {})[rest] = values
    if not 0 < len(episodes) <= MAX_EPISODES or episodes.keys() != set(map(str, range(len(episodes)))):
        raise NotAMessage(
            f"A message has 1 to {MAX_EPISODES} episodes, whose tensors are named 0/obs, 1/obs and so on."
        )
    return (episodes[str(index)] for index in range(len(episodes)))


def _number(actor: str, step: int) -> int:
    """A positive number for one of an actor's steps. Negated, it is an episode id that no worker gives."""
    return int.from_bytes(hashlib.blake2b(f"{actor} {step}".encode(), digest_size=8).digest()) // 4 + 1
