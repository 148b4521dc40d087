"""Cutting an outside actor's episode, so that an absurd reading costs only the steps that it touches."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distreplay.replay.episode import Episode
from distreplay.replay.limits import Absurd
from distreplay.replay.spec import Spec


class Salvaged(NamedTuple):
    """Each of the episode's own steps is in one of these."""

    sound: list[Episode]
    spoiled: list[Episode]


def salvage(spec: Spec, episode: Episode, readings: Iterable[Absurd]) -> Salvaged:
    """The steps before a reading end there, as if truncated. Those after it go on as a later part.

    A step is spoiled too if its stack or burn-in reaches the reading.
    """
    clean = np.ones(len(episode), bool)
    for reading in readings:
        clean[reading.steps.start : reading.steps.stop] = False
    own = range(episode.before, len(episode) - episode.after)
    left = np.zeros(len(episode), bool)
    left[own.start : own.stop] = True
    sound = []
    for start, stop in _stretches(clean):
        first = max(start + spec.history if start else 0, own.start)
        last = min(stop, own.stop)
        if first < last:
            sound.append(replace(part(spec, episode, start, stop), before=first - start, after=stop - last))
            left[first:last] = False
    return Salvaged(sound, [_by_itself(spec, part(spec, episode, start, stop)) for start, stop in _stretches(left)])


def part(spec: Spec, episode: Episode, start: int, stop: int) -> Episode:
    """Return some steps of an episode or a piece. They are cut off unless they are its last."""

    def cut(arrays: Mapping[str, np.ndarray], more: int = 0) -> dict[str, np.ndarray]:
        return {name: values[start : stop + more] for name, values in arrays.items()}

    is_last = stop == len(episode)
    return replace(
        episode,
        obs=spec.stored.nest(cut(spec.stored.flatten(episode.obs), 1)),
        action=spec.action.nest(cut(spec.action.flatten(episode.action))),
        reward=episode.reward[start:stop],
        terminated=episode.terminated and is_last,
        extra=cut(episode.extra),
        info=cut(episode.info),
        start=episode.start + start,
        continues=episode.continues and is_last,
    )


def _by_itself(spec: Spec, steps: Episode) -> Episode:
    """Make some steps an episode of their own, which needs no others. Of each stack it has the newest frame."""
    obs = spec.stored.flatten(steps.obs)
    obs = {path: values[:, -1] if path in spec.frame_stack else values for path, values in obs.items()}
    return replace(steps, obs=spec.stored.nest(obs), start=0, before=0, after=0, continues=False)


def _stretches(flags: np.ndarray) -> list[list[int]]:
    """Return the start and the stop of each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
