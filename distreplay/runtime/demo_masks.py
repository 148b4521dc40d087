"""The action masks of demonstrations: finding them in a dataset, and checking its actions against them."""

from dataclasses import replace

import numpy as np

from distreplay.core.action_masks import WAY_OUT
from distreplay.core.actions import ActionParts, with_mask
from distreplay.core.errors import InputError
from distreplay.core.spaces import ActionMask
from distreplay.datasets import Dataset
from distreplay.replay.episode import Episode


def with_checked_masks(episode: Episode, dataset: Dataset, action_mask: ActionMask) -> Episode:
    """Return the episode with its masks in its observations, as a run stores them. Refuses an illegal action."""
    parts = ActionParts(replace(dataset.action, action_mask=action_mask))
    actions = np.asarray(parts.join(dataset.action.convert(episode.action, (len(episode),)), (len(episode),)))
    if action_mask.from_info and action_mask.key not in dataset.obs.leaves:
        flags = _from_info(episode, action_mask.key, parts, actions)
        episode = replace(episode, obs=with_mask(episode.obs, action_mask.key, flags))
    else:
        flags = parts.flags({path: np.asarray(leaf) for path, leaf in dataset.obs.flatten(episode.obs).items()})
    _check(flags, actions, parts, episode.start)
    return replace(episode, terminated=episode.terminated or not flags[-1].any())


def _from_info(episode: Episode, key: str, parts: ActionParts, actions: np.ndarray) -> np.ndarray:
    """Return T+1 masks. Where the reset's is lacking, only the action that was taken is known to be legal."""
    if key not in episode.info:
        raise InputError(f"its info has no {key!r}, which its targets need. {WAY_OUT}")
    later = np.reshape(episode.info[key], (len(episode), -1))
    if later.shape[1] != parts.choices:
        raise InputError(f"its info[{key!r}] has {later.shape[1]} values, but the action has {parts.choices} choices.")
    first = np.array(episode.reset_info.get(key, np.zeros_like(later[0]))).reshape(1, -1)
    if not first.any():
        first[0, parts.places(actions[:1])] = 1
    return np.concatenate([first, later])


def _check(flags: np.ndarray, actions: np.ndarray, parts: ActionParts, start: int) -> None:
    for row in np.flatnonzero(~np.isin(flags, (0, 1)).all(1)):
        raise InputError(
            f"the action mask before step {start + row} must be 1 for a legal action and 0 for any other, not "
            f"{flags[row].tolist()}. {WAY_OUT}"
        )
    legal = flags[:-1] != 0
    allowed = np.take_along_axis(parts.with_first_choices(legal), parts.places(actions), 1)
    if not parts.is_one_choice:  # whatever an absent unit was told, it did nothing
        allowed |= parts.absent(legal)
    for step in np.flatnonzero(~allowed.all(1)):
        raise InputError(
            f"the action of step {start + step}, {actions[step].tolist()}, is forbidden by its action mask, "
            f"{legal[step].astype(int).tolist()}. A step's info must hold the mask of the next action. {WAY_OUT}"
        )
