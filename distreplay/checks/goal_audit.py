"""Compares the goal functions with the rewards and terminations of real steps, before a run and during it."""

import numpy as np

from distreplay.checks.goal_masks import GoalMaskAudit
from distreplay.core.errors import InputError, RunError
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.goal_functions import GoalFunctions, RowFunction
from distreplay.replay.storage.layout import TERMINATED
from distreplay.replay.storage.store import as_words

ROUNDING_TRIES = 200  # random changes within the rounding error, before a difference counts as real
ENOUGH = 10  # successes, or distinct rewards, before a pattern in them counts as no accident

FIX_REWARD = "Give the env, or the wrapper that changes its rewards or goals, a reward function that agrees with it"
USE_RECOMPUTE = (
    "set replay.hindsight.recompute=true to train on the function's reward alone, which suits rewards that were only "
    "scaled, shifted or summed by env.action_repeat"
)
NOT_RESIDUAL = (
    "So the difference depends on the goal, and replay.hindsight.residual would carry it over to other goals. "
    f"{FIX_REWARD}; or, with residual off, {USE_RECOMPUTE}."
)
FIX_TERMINATED = (
    "Give the env, or the wrapper that changes its ends or goals, a compute_terminated that agrees with it."
)


class GoalAudit:
    """Checks every step of the episodes that it is given.

    That takes about one value of each function a step, where the learner's draws take hundreds, and no rare
    success is passed over. It draws from no generator that the run uses.
    """

    def __init__(self, plan: BufferPlan, env_name: str) -> None:
        self._options, self._env_name = plan.hindsight, env_name
        if plan.hindsight is None:
            return
        self._functions = GoalFunctions(plan.layout, plan.hindsight)
        self._masks = GoalMaskAudit(plan.layout, plan.hindsight)
        coarse = any(field.scaled or field.dtype == np.float16 for field in self._functions.inputs)
        self._atol = 1e-2 if coarse else 1e-5
        self._may_be_scaled = plan.hindsight.residual
        self._distinct: dict[float, tuple[float, float]] = {}  # a step for each level of the function's reward
        self._may_end_at_goal = self._functions.terminated is not None  # unknown to compute_terminated
        self._successes = 0
        self._residuals = dict.fromkeys((True, False), (np.inf, -np.inf))  # the least and the largest

    def __call__(self, rows: np.ndarray) -> None:
        """Raise RunError if the goal functions disagree with the packed rows of some whole episodes."""
        if message := self.disagreement(rows):
            raise RunError(message)

    def disagreement(self, rows: np.ndarray) -> str | None:
        """Say how the goal functions disagree with these episodes and those before them, or return None."""
        if self._options is None:
            return None
        functions, at = self._functions, _steps(rows)
        real, own = rows["reward"][at], functions.own_rewards(as_words(rows), at)
        found = None
        if not (self._options.residual or self._options.recompute):
            found = self._wrong_reward(rows, real, own)
        found = found or self._wrong_end(rows) or self._scaled(real, own) or self._masks.disagreement(rows)
        if not found and (self._options.residual or self._may_end_at_goal):
            found = self._unexplained_success(rows, real, own)
        return found and f"replay.hindsight: {self._env_name} {found}"

    def missed(self, rows: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
        """Return for each step whether its reward would differ if what it achieved had been its goal."""
        functions, words, at = self._functions, as_words(rows), _steps(rows)
        own = functions.own_rewards(words, at) if own is None else own
        return ~self._close(own, functions(functions.reward, words, at, functions.achieved(words, at + 1)))

    def _wrong_reward(self, rows: np.ndarray, real: np.ndarray, own: np.ndarray) -> str | None:
        at = _steps(rows)
        step = self._first_difference(self._functions.reward, rows, at, real, own)
        if step is None:
            return None
        return (
            f"gave a reward of {real[step]:g} at step {rows['step'][at[step]] + 1} of an episode, but its reward "
            f"function gives {own[step]:g}. If the difference does not depend on the goal, like a penalty for a crash "
            "or for effort, set replay.hindsight.residual=true to keep it in relabelled steps. Otherwise there are two "
            "ways out. "
            f"{FIX_REWARD}, and list the info that it needs in replay.info; or {USE_RECOMPUTE}."
        )

    def _wrong_end(self, rows: np.ndarray) -> str | None:
        """Look for a step that only the function calls terminal. The env may end an episode for other reasons too."""
        if (function := self._functions.terminated) is None:
            return None
        at = np.flatnonzero(rows["ahead"] > 1)  # without the last steps, where a time limit may hide a termination
        real = np.zeros(len(at))
        ends = self._functions.under_own_goal(function, as_words(rows), at, real)
        step = self._first_difference(function, rows, at, real, ends)
        if step is None:
            return None
        return (
            f"gave terminated=False at step {rows['step'][at[step]] + 1} of an episode, but its compute_terminated "
            f"gives True. {FIX_TERMINATED}"
        )

    def _scaled(self, real: np.ndarray, own: np.ndarray) -> str | None:
        """With `residual`, look once at whether dense rewards are a multiple of the function's, plus a constant."""
        if not self._may_be_scaled:
            return None
        self._distinct.update(zip((own // (10 * self._atol)).tolist(), zip(own, real, strict=True), strict=True))
        if len(self._distinct) < ENOUGH:
            return None
        self._may_be_scaled = False
        own, real = np.array([*self._distinct.values()]).T
        slope, shift = np.polyfit(own, real, 1)
        if abs(slope - 1) < 0.05 or abs(slope * own + shift - real).max() > 1e-3 * np.ptp(real) + 1e-9:
            return None
        return (
            f"gave a reward of {real[0]:g} where its reward function gives {own[0]:g}, and its rewards change "
            f"{slope:.3g} times as much as the function's. {NOT_RESIDUAL}"
        )

    def _unexplained_success(self, rows: np.ndarray, real: np.ndarray, own: np.ndarray) -> str | None:
        """Look for what every success has and the functions lack: a termination, or with `residual` a bonus."""
        assert self._options
        functions, words, at = self._functions, as_words(rows), _steps(rows)
        missed, starts = self.missed(rows, own), at - rows["behind"][at]  # the first row of each step's episode
        # A step whose reward is the same for a goal elsewhere, as after a crash, is no success.
        reached = np.flatnonzero(~missed)
        elsewhere = functions(functions.reward, words, at[reached], functions.achieved(words, starts[reached]))
        reached = reached[~self._close(own[reached], elsewhere)]
        for key, steps in ((True, reached), (False, np.flatnonzero(missed))):
            residuals, (low, high) = real[steps] - own[steps], self._residuals[key]
            self._residuals[key] = residuals.min(initial=low), residuals.max(initial=high)
        # The first success of each episode that also has a miss.
        reached = reached[np.isin(starts[reached], starts[missed])]
        firsts = reached[np.unique(starts[reached], return_index=True)[1]]
        if not len(firsts):
            return None

        self._successes += len(firsts)
        step = firsts[0]
        if self._may_end_at_goal and functions.terminated:
            ended = (rows["ahead"][at[firsts]] == 1) & (rows["flags"][at[firsts]] & TERMINATED > 0)
            self._may_end_at_goal = bool(ended.all()) and not functions(functions.terminated, words, at[firsts]).any()
        if self._successes < ENOUGH:
            return None
        if self._may_end_at_goal:
            return (
                f"gave terminated=True each of the {self._successes} times that it reached its goal, but its "
                f"compute_terminated gives False there. {FIX_TERMINATED}"
            )
        (low, high), (missed_low, missed_high) = self._residuals[True], self._residuals[False]
        apart, miss = max(low - missed_high, missed_low - high), missed.argmax()
        if not self._options.residual or apart <= 0.1 * abs(own[step] - own[miss]) + self._atol:
            return None
        return (
            f"gave a reward of {real[step]:g} at its goal and {real[miss]:g} away from it, but its reward function "
            f"gives {own[step]:g} and {own[miss]:g}, and so in {self._successes} episodes. {NOT_RESIDUAL}"
        )

    def _first_difference(
        self, function: RowFunction, rows: np.ndarray, at: np.ndarray, real: np.ndarray, computed: np.ndarray
    ) -> int | None:
        """Return the first of the steps `at` whose real value the function misses by more than rounding explains.

        The env judged exact values, and the function gets stored ones. Near a threshold that changes the whole
        reward, so a step passes if some inputs within the rounding error give its real value, or go past it.
        """
        (steps,) = (~self._close(computed, real)).nonzero()
        if not len(steps):
            return None
        rng, side = np.random.default_rng(0), np.sign(computed - real)
        for _ in range(ROUNDING_TRIES):
            try:
                words = as_words(self._jittered(rows, rng))
                values = self._functions.under_own_goal(function, words, at[steps], real[steps])
            except InputError:  # the change left the function's domain
                continue
            steps = steps[~self._close(values, real[steps]) & (np.sign(values - real[steps]) == side[steps])]
            if not len(steps):
                return None
        return int(steps[0])

    def _jittered(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a copy in which each float that the functions get is moved up or down by a little over its error."""
        rows = rows.copy()
        for field in self._functions.inputs:
            values = rows[field.name]
            if field.scaled:
                values[:] = (values + rng.choice((-1, 1), values.shape)).clip(0, 255)
            elif field.dtype.kind == "f":
                error = 2 * np.spacing(abs(values)) + 1e-6 * float(abs(values).max(initial=0))
                values += error * rng.choice((-1, 1), values.shape)
        return rows

    def _close(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return abs(first - second) <= self._atol + 1e-3 * abs(second)


def _steps(rows: np.ndarray) -> np.ndarray:
    """The rows that have a step: all but each episode's last."""
    return np.flatnonzero(rows["ahead"])
