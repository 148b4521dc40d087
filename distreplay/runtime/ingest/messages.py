"""Checking an outside actor's message, and packing its episodes as rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from distreplay.client.protocol import RunDescription, tensor_name
from distreplay.core.actor import MEMORY_FIELD
from distreplay.core.errors import InputError
from distreplay.core.readings import LIMIT
from distreplay.core.scorer import Outcome
from distreplay.core.spaces import Space
from distreplay.core.values import as_dtype, as_flag, as_number, as_shape
from distreplay.replay.encode import encode
from distreplay.replay.episode import INTERVENTION, Episode
from distreplay.replay.limits import INFO_LIMIT, Absurd, StepLimits
from distreplay.replay.outside_ids import outside_id
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.block import Block, join
from distreplay.replay.storage.layout import PIECE
from distreplay.replay.storage.running_return import RunningReturns
from distreplay.rewards.plan import ENV_REWARD
from distreplay.runtime.ingest.salvage import part, salvage
from distreplay.runtime.ingest.tensors import Buffer, NotAMessage, Tensors, episodes_in

__all__ = ["Arrival", "MessageReader", "NotAMessage"]

MAX_ABSURD = 4096  # readings in one episode or piece, from which it is refused and not cut
LEAST_ROOM = 2**23  # bytes of rows that a message may become, however small it is


@dataclass(frozen=True)
class Spoiled:
    """The steps of an arrival that an absurd reading touches. They are stored as an episode that is set aside."""

    id: int
    steps: int
    cause: str


@dataclass(frozen=True)
class Arrival:
    """An episode or a piece that has passed the checks."""

    first: int  # of the actor's steps, those before this one's own
    block: Block  # its rows, with their frames compressed and no priorities
    intervened: np.ndarray  # for each of its own steps
    tracked: dict[str, np.ndarray]  # likewise, for each entry of `run.track`
    outcome: Outcome | None  # of the episode, if it ends here
    assisted: bool  # whether a person acted anywhere in that episode
    policy_id: int | None = None  # of the one policy that played all of that episode, if the actor says so
    taken_back: int | None = None  # the episode's id, if all of it is to be set aside
    spoiled: Spoiled | None = None
    rewards: np.ndarray | None = None  # (2, own steps), with a learned reward: that, and the one that was sent

    @property
    def stop(self) -> int:
        return self.first + len(self.intervened)


class MessageReader:
    """`label` gives an episode or a piece the run's learned rewards."""

    def __init__(
        self, plan: BufferPlan, run: RunDescription, label: Callable[[Episode], Episode] | None = None
    ) -> None:
        self._label = label
        self._plan = plan
        self._spec = plan.spec
        self._run = run
        self._whole = plan.spec.needs_whole(plan.hindsight)
        self._limits = StepLimits(plan.spec)
        self._running_returns = RunningReturns(plan.spec)

    def read(self, actor: str, first: int, body: Buffer) -> list[Arrival]:
        """Return a message's episodes up to the first bad one. If that is its first, raise InputError.

        It also stops once their rows take more memory than the message, and the actor sends the rest again. Nothing
        that it returns refers to `body`.
        """
        arrivals: list[Arrival] = []
        room = max(len(body), LEAST_ROOM)
        for tensors in episodes_in(body):
            try:
                arrivals.append(self._arrival(actor, arrivals[-1].stop if arrivals else first, tensors))
            except InputError:
                if not arrivals:
                    raise
                break
            room -= arrivals[-1].block.nbytes
            if room < 0:
                break
        return arrivals

    def _arrival(self, actor: str, first: int, tensors: Tensors) -> Arrival:
        episode = self._episode(tensors)
        sent = len(episode)
        own = slice(episode.before, sent - episode.after)
        intervened = episode.info[INTERVENTION][own] != 0
        tracked = {
            name: _without_absurd(as_shape(f"info/{name}", tensors[f"info/{name}"], (sent,))[own])
            for name in self._run.track
            if f"info/{name}" in tensors
        }
        assisted = as_flag("assisted", _scalar(tensors, "assisted", intervened.any()))
        outcome = _outcome(tensors, episode.start + sent, assisted)
        rerecord = as_flag("rerecord", _scalar(tensors, "rerecord", False))
        policy_id = _whole_number(tensors, "policy_id")

        episode = replace(episode, id=outside_id(actor, first - episode.start - episode.before))
        if self._label:
            episode = self._label(episode)
        block, spoiled = self._pack(actor, first, episode)
        self._running_returns.carry_into(block.rows)
        if rerecord or spoiled:
            outcome = None
        taken_back = episode.id if rerecord else None
        rewards = None
        if self._label and not spoiled:
            rewards = np.array([episode.reward[own], episode.extra[ENV_REWARD][own]], np.float32)
        return Arrival(first, block, intervened, tracked, outcome, assisted, policy_id, taken_back, spoiled, rewards)

    def _pack(self, actor: str, first: int, episode: Episode) -> tuple[Block, Spoiled | None]:
        layout = self._plan.layout
        if episode.continues and episode.after < self._spec.lookahead:  # it was cut for a run with a shorter n_step
            episode = replace(part(self._spec, episode, 0, len(episode) - episode.after), continues=False, after=0)
        rng = np.random.default_rng(-outside_id(actor, first))
        assert episode.id
        rows = encode(layout, episode, episode.id, rng)
        if rows["flags"][0] & PIECE and self._whole:
            raise InputError(f"{self._whole} needs whole episodes, but this is a piece of one.")
        if not (readings := list(islice(self._limits.find(episode), MAX_ABSURD))):
            return layout.pack(Block(rows, {})), None
        del rows
        return self._pack_around(readings, episode, outside_id(actor, ~first), rng)

    def _pack_around(
        self, readings: list[Absurd], episode: Episode, spoiled_id: int, rng: np.random.Generator
    ) -> tuple[Block, Spoiled | None]:
        """Pack the steps that the readings leave sound, and the others under `spoiled_id`."""
        layout = self._plan.layout
        error = min(readings, key=lambda reading: reading.steps.start).error
        sound, spoiled = salvage(self._spec, episode, readings)
        if not sound or len(readings) == MAX_ABSURD:
            raise error
        assert episode.id
        parts = [(steps, spoiled_id) for steps in spoiled] + [(steps, episode.id) for steps in sound]
        alone = bool(self._whole)
        block = join([layout.pack(Block(encode(layout, steps, id_, rng, alone), {})) for steps, id_ in parts])
        if len(block.rows) > self._plan.shard_capacity:
            raise error
        return block, Spoiled(spoiled_id, sum(map(len, spoiled)), str(error)) if spoiled else None

    def _episode(self, tensors: Tensors) -> Episode:
        spec = self._spec

        def needed(name: str) -> np.ndarray:
            if name not in tensors:
                raise InputError(
                    f"An episode has {', '.join(tensors)[:300]}, but no {name}. The run's observation is "
                    f"{spec.stored}, and its action {spec.action}."
                )
            return tensors[name]

        def nested(space: Space, rows: int) -> Any:
            return space.nest(
                {
                    path: as_shape(space.label(path), needed(tensor_name(space, path)), leaf.shape, (rows,))
                    for path, leaf in space.leaves.items()
                }
            )

        def count(name: str) -> int:
            return int(as_dtype(name, _scalar(tensors, name, 0), np.dtype(np.uint32)))

        reward = needed("reward")
        if reward.ndim != 1 or not len(reward):
            raise InputError(f"reward must have shape (T,) with T of at least 1, not {reward.shape}.")
        steps = len(reward)
        if steps >= self._plan.shard_capacity:
            raise InputError(f"An episode of {steps:,} steps is too long for replay.capacity.")
        self._run.require_critic_only(lambda path: tensor_name(spec.stored, path) in tensors)
        obs = nested(spec.stored, steps + 1)
        extra = {}
        if MEMORY_FIELD in spec.extra:
            shape, _ = spec.extra[MEMORY_FIELD]
            memory = tensors["memory"] if "memory" in tensors else np.zeros((steps, *shape), np.float32)
            extra[MEMORY_FIELD] = as_shape("memory", memory, shape, (steps,))
        info = {name: as_shape(name, needed(f"info/{name}"), shape, (steps,)) for name, shape in self._run.info.items()}
        intervened = tensors.get("intervened", info.get(INTERVENTION, np.zeros(steps, bool)))
        info[INTERVENTION] = as_shape("intervened", intervened, (), (steps,)) != 0
        episode = Episode(
            obs=obs,
            action=nested(spec.action, steps),
            reward=reward,
            terminated=as_flag("terminated", as_shape("terminated", needed("terminated"), ())),
            extra=extra,
            info=info,
            start=count("start"),
            before=count("before"),
            after=count("after"),
            continues=bool(count("continues")),
        )
        if episode.before + episode.after >= steps:
            raise InputError(f"before={episode.before} and after={episode.after} leave none of {steps} steps.")
        return episode


def _scalar(tensors: Tensors, name: str, default: Any) -> np.ndarray:
    return as_shape(name, tensors.get(name, default), ())


def _outcome(tensors: Tensors, length: int, assisted: bool) -> Outcome | None:
    if "return" not in tensors:
        return None
    success = None
    if "success" in tensors:
        success = as_flag("success", _scalar(tensors, "success", False)) and not assisted
    length = max(length, _whole_number(tensors, "length") or 0)  # an episode that is too long comes as several
    score = as_number("return", tensors["return"])
    return Outcome(score, length, success) if abs(score) < LIMIT * length else None  # or a reward of it was absurd


def _whole_number(tensors: Tensors, name: str) -> int | None:
    if name not in tensors:
        return None
    number = int(as_dtype(name, _scalar(tensors, name, 0), np.dtype(np.int64)))
    if number < 0:
        raise InputError(f"{name} must be 0 or more, not {number}.")
    return number


def _without_absurd(tracked: np.ndarray) -> np.ndarray:
    """Return a tracked entry as floats, with NaN, which stands for no value, in the place of an absurd one."""
    values = tracked.astype(float)
    return np.where(np.abs(values) < INFO_LIMIT, values, np.nan)
