"""Checks the goal functions against an env's wrappers on relabelled steps, since random steps seldom reach a goal.

One step is taken again and again. Beneath the wrappers, its goal is moved towards what it achieved, and its reward
and end are changed to match. What the wrappers make of that step must be what the functions give for it.
"""

import logging
import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import wrappers

from distreplay.checks.goal_audit import FIX_REWARD, FIX_TERMINATED, NOT_RESIDUAL, USE_RECOMPUTE
from distreplay.checks.trial import Trial
from distreplay.core.actions import ActionParts
from distreplay.core.errors import InputError
from distreplay.core.scorer import SUCCESS_KEYS
from distreplay.envs.build import EnvFunction
from distreplay.envs.checked import Checked, layers
from distreplay.envs.rendering import ByteFrames
from distreplay.envs.vector.info import of_env
from distreplay.replay.options import Hindsight
from distreplay.replay.spec import Spec
from distreplay.replay.storage.goal_functions import RowFunction, row_functions

DISTANCES = (0.0, *np.geomspace(0.9, 0.003, 40))  # to the new goal, as shares of the distance to the real one
HARMLESS = (Checked, ByteFrames, wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)

log = logging.getLogger(__name__)


class Finding(NamedTuple):
    text: str
    certain: bool  # False if the wrappers ignored the moved goal, as those that read info or keep the goal do


class Step(NamedTuple):
    obs: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def check_goal_wrappers(options: Hindsight, spec: Spec, trial: Trial) -> None:
    """Raise InputError if a wrapper around the owner of a goal function changes what that function stands for.

    Where the trial cannot be sure it warns, and the audit of real steps decides.
    """
    outside_in = layers(trial.envs.env.first)[::-1]
    functions = filter(None, row_functions(options))
    # One that the config names stands for the env with all of its wrappers.
    unchecked = [function for function in functions if isinstance(getattr(options, function.name), EnvFunction)]
    for depth, layer in enumerate(outside_in):
        owned = [function for function in unchecked if hasattr(layer, function.name)]
        unchecked = [function for function in unchecked if function not in owned]
        names = [type(outer).__name__ for outer in outside_in[:depth] if type(outer) not in HARMLESS]
        space = layer.observation_space
        has_goals = isinstance(space, Mapping) and {options.achieved_key, options.desired_key} <= {*space}
        if owned and names and has_goals and (found := _MovedGoal(options, spec, trial, layer, owned).disagreement()):
            text = f"replay.hindsight: {trial.name} has {', '.join(names)} around its goal functions. {found.text}"
            if found.certain:
                raise InputError(text)
            log.warning("%s If the wrapper judges by info or by a goal that it keeps, this may be no fault.", text)


class _MovedGoal:
    """Relabels the steps of one layer of an env, which owns `functions`, and compares what the whole env returns."""

    def __init__(self, options: Hindsight, spec: Spec, trial: Trial, layer: Any, functions: list[RowFunction]) -> None:
        self._options = options
        self._trial = trial
        self._layer = layer
        self._stacked = spec.frame_stack if options.compute_reward else {}  # that function gets only the newest frame
        self._terminated = next((f for f in functions if f.name == "compute_terminated"), None)
        self._reward = next((f for f in functions if f is not self._terminated), None)
        self._inner_value = 0.0  # of the reward function beneath the wrappers, for the latest step
        self._inner_obs: Mapping[str, Any] = {}  # and the observation there
        self._seed = 0

    def disagreement(self) -> Finding | None:
        while self._take(1.0).terminated and self._seed < 10:  # a first step that ends would hide what a goal does
            self._seed += 1
        real, again = self._take(1.0), self._take(1.0)
        for distance in DISTANCES:
            step = self._take(distance)
            where = "near" if distance else "at"
            if found := self._wrong_reward(step, real, again):
                certain = self._goals_changed(step) or not _close(step.reward, real.reward)
                return Finding(f"For a step {where} its goal, {found}", certain)
            if found := self._wrong_end(step, real, again):
                return Finding(f"For a step {where} its goal, {found}", step.terminated)
        return None

    def _wrong_reward(self, step: Step, real: Step, again: Step) -> str | None:
        if self._reward is None:
            return None
        options, value = self._options, self._value(self._reward, self._action, step)
        real_value = self._value(self._reward, self._action, real)
        residual = real.reward - real_value if options.residual else 0.0
        if _close(value + residual, step.reward):
            return None
        if self._goals_changed(step) and not _close(value, self._inner_value):
            return (
                f"the reward function gives {self._inner_value:g} for the goals beneath the wrappers, but {value:g} "
                f"for those that they return. Give the wrapper that changes the goals a {self._reward.name} that "
                "undoes the change. To scale observations, use agent.normalize and no wrapper."
            )
        # Where the same step is not paid the same twice, a change in its residual says nothing about the goal.
        if options.recompute or (options.residual and not _close(real.reward, again.reward)):
            return None
        found = f"the env gives a reward of {step.reward:g}, but its reward function gives {value:g}"
        if options.residual:
            return f"{found}; for the real goal they give {real.reward:g} and {real_value:g}. {NOT_RESIDUAL}"
        return f"{found}. {FIX_REWARD}; or {USE_RECOMPUTE}."

    def _wrong_end(self, step: Step, real: Step, again: Step) -> str | None:
        if self._terminated is None or real.terminated or again.terminated or step.truncated:
            return None
        if (value := bool(self._value(self._terminated, self._action, step))) == step.terminated:
            return None
        return f"the env gives terminated={step.terminated}, but its compute_terminated gives {value}. {FIX_TERMINATED}"

    def _goals_changed(self, step: Step) -> bool:
        """Whether the wrappers returned other goals for the latest step than they were given."""
        keys = {self._options.achieved_key, self._options.desired_key} & {*step.obs}
        return not all(np.array_equal(step.obs[key], self._inner_obs[key]) for key in keys)

    def _take(self, distance: float) -> Step:
        """Take the first step of an episode through the wrappers, with its goal at this share of its distance."""
        trial = self._trial
        loop = trial.loop(seed=self._seed)
        plain = self._layer.step
        self._layer.step = lambda action: tuple(self._relabelled(action, Step(*plain(action)), distance))
        try:
            steps = loop.step()
        finally:
            self._layer.step = plain
        self._action = ActionParts(trial.description.action).for_env(steps.action[0])
        leaves = {path: leaf[0].copy() for path, leaf in steps.next_obs.items()}
        leaves |= {path: leaves[path][-1] for path in self._stacked if path in leaves}
        obs = trial.description.obs.nest(leaves | trial.envs.env.non_arrays(0))
        terminated = bool(steps.terminated[0])
        truncated = bool(steps.ended[0]) and not terminated
        return Step(obs, float(steps.reward[0]), terminated, truncated, of_env(trial.envs.info, 0))

    def _relabelled(self, action: Any, step: Step, distance: float) -> Step:
        new, at_goal = (step._replace(obs=self._moved(step.obs, share)) for share in (distance, 0.0))
        reached, self._inner_obs = False, deepcopy(new.obs)
        if self._reward:
            old, self._inner_value, best = (self._value(self._reward, action, s) for s in (step, new, at_goal))
            new, reached = new._replace(reward=step.reward - old + self._inner_value), self._inner_value == best != old
        if self._terminated:
            ended, ends = (bool(self._value(self._terminated, action, s)) for s in (step, new))
            new, reached = new._replace(terminated=ends or (step.terminated and not ended)), reached or ends
        return new._replace(info=step.info | {key: True for key in {*SUCCESS_KEYS} & {*step.info} if reached})

    def _moved(self, obs: Mapping[str, Any], distance: float) -> dict[str, Any]:
        moved = dict(obs)
        for desired, achieved in self._options.goal_keys.items():
            if desired in obs and achieved in obs:
                start, end = np.asarray(obs[achieved], float), np.asarray(obs[desired], float)
                between = start + distance * (end - start)
                on_grid = not (start % 1).any() and not (end % 1).any()
                moved[desired] = np.asarray(between.round() if on_grid else between, np.asarray(obs[desired]).dtype)
        return moved

    def _value(self, function: RowFunction, action: Any, step: Step) -> float:
        options, obs = self._options, step.obs
        if options.compute_reward is None:
            return function.single(deepcopy((action, obs)))
        return function.single((np.array(obs[options.achieved_key]), np.array(obs[options.desired_key]), {**step.info}))


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-3, abs_tol=1e-5)
