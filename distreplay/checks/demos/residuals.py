"""The part of a reward that a goal env's function does not explain, in the env's steps and in a dataset's."""

from contextlib import closing

import numpy as np

from distreplay.checks.demos.goals import FROM_ENV, KEEP, CannotJudge, GoalJudge, GoalSteps
from distreplay.checks.preflight import Setup
from distreplay.checks.trial import WHERE, Trial
from distreplay.checks.trial_steps import PROBE_STEPS
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.envs.description import EnvDescription
from distreplay.envs.vector.info import of_env
from distreplay.recording.episode_adder import EpisodeAdder

LEAST_STEPS = 3  # of an episode that is judged: a shorter one may be all penalty
TOLERANCE = 1e-3


def trial_residuals(setup: Setup, env: EnvDescription, judge: GoalJudge, obs: Space) -> np.ndarray | None:
    """Return the residuals of some random steps, or None if the run may take none or the function fails on them."""
    if not setup.config.takes_trial_steps or env.is_team or setup.reward:
        return None
    with closing(env.open(WHERE, 1, info=None)) as envs:
        adder = EpisodeAdder(obs, env.action, len(envs.all), lambda row: of_env(envs.info, row))
        loop = Trial(env, envs).loop(adder, watched=obs)
        for _ in range(PROBE_STEPS):
            loop.step()
        loop.cut()
    residuals = []
    for episode in adder.take():
        steps = GoalSteps(obs.flatten(episode.obs), env.action.flatten(episode.action), episode.info, 0)
        try:
            residuals.append(episode.reward - judge.rewards(steps))
        except CannotJudge:
            return None
    return np.concatenate(residuals) if residuals else None


def has_residuals(residuals: np.ndarray | None) -> bool:
    return residuals is not None and bool((abs(residuals) > TOLERANCE).any())


def check_residuals(judge: GoalJudge, steps: GoalSteps, rewards: np.ndarray, usual: np.ndarray | None) -> None:
    """Refuse an episode none of whose residuals is near the `usual` ones. Without those, only a constant one shows."""
    computed = judge.rewards(steps)
    residuals = rewards - computed
    if len(residuals) < LEAST_STEPS or (usual is None and np.ptp(residuals) > TOLERANCE):
        return
    low, high = (0.0, 0.0) if usual is None else (usual.min(), usual.max())
    margin = high - low + TOLERANCE
    if ((low - margin <= residuals) & (residuals <= high + margin)).any():
        return
    found = (
        f"its reward is {rewards[0]:g} at step {steps.start}, but the env's reward function gives {computed[0] + 0:g}, "
        "and so they differ at every step."
    )
    if has_residuals(usual):
        raise InputError(f"{found} The env's differ by {low:.3g} to {high:.3g}. Mend them in demos.map, or set {KEEP}.")
    raise InputError(f"{found} {FROM_ENV}, or {KEEP}.")
