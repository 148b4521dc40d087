"""The adder that gives whole episodes, with all that a dataset keeps of them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from distreplay.core.actions import ActionParts
from distreplay.core.pieces import PieceCutter
from distreplay.core.recorder import Recorder
from distreplay.core.spaces import Space
from distreplay.core.steps import Steps
from distreplay.core.values import from_torch
from distreplay.replay.episode import Episode


class EpisodeAdder:
    """Keeps the leaves of `obs`, and each numeric entry that the info has at every step of an episode.

    `info_of` gives the info of a row's last step. With `render`, `extra["frames"]` holds an episode's T+1 frames.
    """

    def __init__(
        self,
        obs: Space,
        action: Space,
        count: int,
        info_of: Callable[[int], Mapping[str, Any]],
        render: Callable[[], Any] | None = None,
    ) -> None:
        self._obs = obs
        self._parts = ActionParts(action)
        self._info_of = info_of
        self._render = render
        self._recorder = Recorder(PieceCutter(count, None))

    def begin(self, envs: np.ndarray, obs: Mapping[str, np.ndarray]) -> None:
        first = self._observed({path: obs[path][envs] for path in self._obs.leaves}, len(envs))
        first["reset_info"] = np.array([_numbers_in(self._info_of(env)) for env in envs.tolist()])
        self._recorder.begin(envs, np.zeros(len(envs), int), first)

    def add(self, steps: Steps) -> None:
        infos = [_numbers_in(self._info_of(env)) for env in steps.envs.tolist()]
        values = {"action": steps.action, "reward": steps.reward, "info": np.array(infos)}
        next_obs = self._observed(steps.next_obs, len(steps.envs))
        self._recorder.add(steps.envs, values, next_obs, steps.terminated, steps.ended)

    def pay_late(self, reward: np.ndarray, may_get_more: np.ndarray) -> None:
        self._recorder.pay_late(reward, may_get_more)

    def cut(self, envs: np.ndarray) -> None:
        self._recorder.cutter.cut(envs)

    def take(self) -> list[Episode]:
        """Remove and return the episodes that have ended."""
        recorded = self._recorder.take()
        if recorded is None:
            return []
        return [self._episode(bool(segment.terminated), obs, steps) for segment, obs, steps in recorded.each()]

    def _observed(self, obs: Mapping[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
        columns = {f"obs/{path}": obs[path] for path in self._obs.leaves}
        if self._render:
            frame = self._render()  # None, if the env has reset itself already
            columns["frame"] = np.full(rows, None)
            columns["frame"].fill(None if frame is None else np.array(frame))
        return columns

    def _episode(self, terminated: bool, obs: dict[str, np.ndarray], steps: dict[str, np.ndarray]) -> Episode:
        infos = steps["info"]
        kept = [
            name
            for name, first in infos[0].items()
            if all(name in info and info[name].shape == first.shape for info in infos)
        ]
        at_reset = obs["reset_info"][0]
        return Episode(
            obs=self._obs.nest(obs, "obs/"),
            action=self._parts.for_env(steps["action"]),
            reward=steps["reward"],
            terminated=terminated,
            extra={"frames": [frame for frame in obs["frame"] if frame is not None]} if self._render else {},
            info={name: np.array([info[name] for info in infos]) for name in kept},
            reset_info={name: x for name, x in at_reset.items() if name in kept and x.shape == infos[0][name].shape},
        )


def _numbers_in(info: Mapping[str, Any]) -> dict[str, np.ndarray]:
    values = {name: from_torch(value) for name, value in info.items()}
    arrays = {name: np.array(x) for name, x in values.items() if isinstance(x, int | float | np.generic | np.ndarray)}
    return {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
