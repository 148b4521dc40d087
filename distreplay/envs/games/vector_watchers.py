"""Watching the steps and resets of a native vector env, beneath its wrappers and its own options."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from distreplay.core.readings import LIMIT
from distreplay.core.tally import TALLY, speak_of_lives
from distreplay.core.values import BadValue, as_shape
from distreplay.envs.games.interception import intercept
from distreplay.envs.info_keys import final_key


class VectorWatcher:
    """Keeps a `TALLY` for each env of `stack[0]`, as `Watcher` does for one. The other layers are its wrappers."""

    def __init__(self, stack: list[Any], mode: AutoresetMode, whole_games: bool) -> None:
        """`mode` is taken if the env names none."""
        base = stack[0]
        self._stack = stack
        self._whole_games = whole_games
        self._mode = AutoresetMode(base.metadata.get("autoreset_mode", mode))
        self._tallies = np.zeros(stack[-1].num_envs, TALLY)
        self._ended = np.zeros(len(self._tallies), bool)  # in the last step, and not reset since
        self._newest: Any = None, {}  # the last observations and info
        self._inner_step = base.step
        self._inner_reset = base.reset
        intercept(base, step=self._step, reset=self._reset)

    def read(self, games: np.ndarray) -> np.ndarray:
        tallies = self._tallies[games]
        tallies["has_lives"] = speak_of_lives(self._stack, self._newest[1])
        return tallies

    def _reset(self, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("options") or {}
        rows = np.ones_like(self._ended)
        if "reset_mask" in options:
            rows = np.array(options["reset_mask"])
            early = rows & ~self._ended
            if self._whole_games and early.any() and speak_of_lives(self._stack, self._newest[1]):
                self._restart(early, over=False, held=True)
                rows &= ~early
                if not rows.any():
                    return self._newest
                kwargs["options"] = {**options, "reset_mask": rows.copy()}
        self._restart(rows & ~self._ended, over=False)
        self._ended &= ~rows
        result = self._inner_reset(*args, **kwargs)
        with contextlib.suppress(TypeError, ValueError):
            obs, info = result
            self._newest = obs, info
        return result

    def _step(self, actions: Any) -> Any:
        result = self._inner_step(actions)
        try:
            obs, reward, terminated, truncated, info = result
            self._newest = obs, info
            infos = [info] if isinstance(info, Mapping) else info
            if self._mode is AutoresetMode.NEXT_STEP and any(final_key(one) for one in infos if one):
                self._mode = AutoresetMode.SAME_STEP
            flags = self._column(terminated), self._column(truncated)
            self._count(self._column(reward), flags[0].astype(bool), flags[1].astype(bool), info)
        except (BadValue, TypeError, ValueError):  # a wrapper gives it the usual form, or the run stops
            self._tallies["score"] = np.nan
            self._tallies["over"] = True
        return result

    def _count(self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, info: Any) -> None:
        self._pay(reward)
        self._end(terminated | truncated)

    def _pay(self, reward: np.ndarray) -> None:
        counts = np.abs(reward) < LIMIT
        if self._mode is AutoresetMode.NEXT_STEP:
            counts &= ~self._ended
        self._tallies["score"] += np.where(counts, reward, 0)

    def _end(self, over: np.ndarray) -> None:
        self._restart(over, over=True)
        self._ended = np.zeros_like(over) if self._mode is AutoresetMode.SAME_STEP else over

    def _restart(self, rows: np.ndarray, over: bool, held: bool = False) -> None:
        if not rows.any():
            return
        tallies = self._tallies
        tallies["restarts"][rows] += 1
        tallies["last_score"][rows] = tallies["score"][rows]
        tallies["last_over"][rows] = over
        tallies["held"][rows] = held
        if not held:
            tallies["score"][rows] = 0

    def _column(self, values: Any) -> np.ndarray:
        return as_shape("", values, (), self._ended.shape)


class PoolWatcher(VectorWatcher):
    """Of EnvPool's Atari, whose info has the reward and the end that `reward_clip` and `episodic_life` hide."""

    def _count(self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, info: Any) -> None:
        self._pay(info["reward"])
        self._end(info["terminated"].astype(bool) | truncated)


class AleWatcher(VectorWatcher):
    """Of ALE's vector env, as `ale_arguments` builds it. Rewards are clipped here, if the user `asked` for that."""

    def __init__(self, stack: list[Any], mode: AutoresetMode, whole_games: bool, asked: dict[str, Any]) -> None:
        super().__init__(stack, mode, whole_games)
        self._clips = asked.get("reward_clipping", False)
        self._restarts_at_life = asked.get("episodic_life", False)
        self._ends_at_life = self._restarts_at_life or asked.get("life_loss_info", False)

    def _step(self, actions: Any) -> Any:
        self._before = self._newest[1]
        obs, reward, terminated, truncated, info = super()._step(actions)
        return obs, np.clip(reward, -1, 1) if self._clips else reward, terminated, truncated, info

    def _count(self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, info: Any) -> None:
        self._pay(reward)
        lives = self._before["lives"]
        if self._restarts_at_life and not self._whole_games:  # under same-step autoreset, the info is the next game's
            lost_life = terminated & (lives > 1)
            self._end((terminated | truncated) & ~lost_life)
            self._restart(lost_life, over=False)
            return
        lost_life = terminated & (info["lives"] > 0) & (info["lives"] < lives) & self._ends_at_life
        began = info["episode_frame_number"] < self._before["episode_frame_number"]
        self._restart(began & ~self._ended & ~terminated & ~truncated, over=True)  # as its last life seemed to be none
        self._end((terminated | truncated) & ~lost_life)
        if self._restarts_at_life:
            self._restart(lost_life, over=False, held=True)


def ale_arguments(whole_games: bool, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """ALE gives no raw reward beside a clipped one, and its `episodic_life` begins a new game at each lost life."""
    kwargs["reward_clipping"] = False
    if whole_games and kwargs.pop("episodic_life", False):
        kwargs["life_loss_info"] = True
    return args, kwargs
