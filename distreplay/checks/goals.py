"""Builds a run's hindsight from its env, and checks that the goal functions agree with that env."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from distreplay.checks.goal_audit import GoalAudit
from distreplay.checks.goal_masks import GoalMaskAudit
from distreplay.checks.goal_wrappers import check_goal_wrappers
from distreplay.checks.trial import Trial
from distreplay.checks.trial_steps import PROBE_STEPS
from distreplay.config.sections import HindsightSettings
from distreplay.core.errors import CannotCombine, InputError, explained
from distreplay.core.imports import NamedFunction
from distreplay.envs.build import EnvFunction, SpareEnv
from distreplay.envs.description import EnvDescription
from distreplay.envs.settings import as_plugin
from distreplay.recording.rows import RowAdder, split_rows
from distreplay.replay.options import Hindsight
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.block import Block

log = logging.getLogger(__name__)

GOAL_ARGUMENTS = ["achieved", "desired", "info"]
STEP_ARGUMENTS = ["actions", "next_obs"]
HOLD_STEPS = (1, 1, 1, 1, 5, 25)  # for how long a random action is held
# The search for masks that depend on the goal ends at the first of these.
MASK_STEPS = 3000
MASK_SECONDS = 3.0
AUDITED_ROWS = 2000  # of outside actors, after each start


def build_hindsight(settings: HindsightSettings | None, env: EnvDescription, seed: int) -> Hindsight | None:
    if settings is None:
        return None

    if env.factory.settings.is_exclusive:
        require_named_functions(settings, env.id, "compute_terminated" in env.goal_functions)
        env = replace(env, goal_functions=frozenset())
    spare = SpareEnv(env.factory, seed)

    def method(name: str) -> EnvFunction | None:
        return EnvFunction(spare, name) if name in env.goal_functions else None

    reward = _named(settings, "compute_reward", GOAL_ARGUMENTS) or method("compute_reward")
    rewards = None if reward else method("compute_rewards")
    if not reward and not rewards:
        raise InputError(
            f"replay.hindsight is on, but {env.id} has no goals: it has neither compute_reward nor compute_rewards. "
            "Use a goal env, name such a function in replay.hindsight.compute_reward, or set replay.hindsight=null."
        )
    terminated = _named(settings, "compute_terminated", GOAL_ARGUMENTS if reward else STEP_ARGUMENTS)
    takes_steps = "compute_rewards" in env.goal_functions and "compute_reward" not in env.goal_functions
    if reward and takes_steps and not terminated and method("compute_terminated"):
        raise InputError(
            f"replay.hindsight.compute_reward takes goals, but the compute_terminated of {env.id} takes steps, as its "
            "compute_rewards does. Name one in replay.hindsight.compute_terminated too."
        )
    if settings.mix and settings.mix.env and not method("sample_goals"):
        raise CannotCombine(
            f"replay.hindsight.mix.env is {settings.mix.env:g}, but {env.id} has no sample_goals(n). "
            "Add that method, or give the share to rollout or achieved."
        )
    functions: dict[str, Any] = {
        "compute_reward": reward,
        "compute_rewards": rewards,
        "compute_terminated": terminated or method("compute_terminated"),
        "sample_goals": method("sample_goals"),
    }
    action_mask = env.action.action_mask
    return Hindsight(**vars(settings) | functions, action_mask_key=action_mask.key if action_mask else None)


def require_named_functions(settings: HindsightSettings, env_id: str, has_terminated: bool) -> None:
    """An exclusive env cannot give its own goal functions, as each shard would build one to call them on."""
    ways_out = {
        "Name a function in replay.hindsight.compute_reward": not settings.compute_reward,
        "Name a function in replay.hindsight.compute_terminated": has_terminated and not settings.compute_terminated,
        "Give the share of replay.hindsight.mix.env to rollout or achieved": settings.mix and settings.mix.env,
    }
    for way_out, is_needed in ways_out.items():
        if is_needed:
            raise CannotCombine(f"{env_id} is exclusive, so it has no copy to call goal functions on. {way_out}.")


def _named(settings: HindsightSettings, name: str, arguments: list[str]) -> NamedFunction | None:
    """Return the function that a setting names, once it is known to import and to take those arguments."""
    entry = getattr(settings, name)
    if entry is None:
        return None
    function = NamedFunction(as_plugin(entry), f"replay.hindsight.{name}", arguments)
    function.load()
    return function


def check_steps(plan: BufferPlan, trial: Trial, steps: int = PROBE_STEPS) -> None:
    """Check that real steps can be stored, and that the goal functions agree with the env and its wrappers."""
    audit = GoalAudit(plan, trial.name)
    goal_matters = False
    try:
        for rows in _random_episodes(plan, trial, steps):
            if message := audit.disagreement(rows):
                raise InputError(message)
            goal_matters = goal_matters or bool(plan.hindsight and audit.missed(rows).any())
    except KeyError as error:
        raise _missing_info(plan, trial.name, error) from None
    if plan.hindsight is None:
        return
    check_goal_wrappers(plan.hindsight, plan.spec, trial)
    if plan.hindsight.action_mask_key:
        _check_masks(plan, plan.hindsight, trial)
    if not goal_matters:  # no error, as a success may also need something that random steps never do
        log.warning(
            "replay.hindsight: for %d random steps, the reward function of %s gives the same whether or not a step "
            "is at its goal. It must judge by the goals that it is given, and not by info or the env's own state.",
            steps,
            trial.name,
        )


def _check_masks(plan: BufferPlan, hindsight: Hindsight, trial: Trial) -> None:
    """Refuse action masks that depend on the goal. It takes many steps, as states have to come again."""
    audit = GoalMaskAudit(plan.layout, hindsight)
    for rows in _random_episodes(plan, trial, MASK_STEPS, (1,), MASK_SECONDS):
        if message := audit.disagreement(rows):
            raise CannotCombine(f"replay.hindsight: {trial.name} {message}")


class ArrivalAudit:
    """Checks the goal functions against the first steps of outside actors, where no trial step may be taken."""

    def __init__(self, plan: BufferPlan, env_id: str) -> None:
        self._plan = plan
        self._name = f"{env_id} (an outside actor)"
        self._audit = GoalAudit(plan, self._name)
        self._left = AUDITED_ROWS if plan.hindsight else 0

    @property
    def wants_more(self) -> bool:
        return self._left > 0

    def disagreement(self, episodes: Iterable[Block]) -> Exception | None:
        """Return the error that is to stop the run, if there is one."""
        for block in episodes:
            if not self.wants_more:
                break
            self._left -= len(block.rows)
            try:
                self._audit(self._plan.layout.unpack(block))
            except KeyError as error:
                return _missing_info(self._plan, self._name, error)
            except Exception as error:
                return explained(error, f"A goal function of {self._name}")
        return None


def _missing_info(plan: BufferPlan, env_name: str, error: KeyError) -> InputError:
    return InputError(
        f"replay.hindsight: a goal function of {env_name} looked for {error}, and replay.info stores "
        f"{list(plan.spec.info)}. If that is an entry of info, add it there."
    )


def _random_episodes(
    plan: BufferPlan, trial: Trial, steps: int, holds: tuple[int, ...] = HOLD_STEPS, seconds: float = math.inf
) -> list[np.ndarray]:
    """Return the rows of each episode or piece of about `steps` random steps, as a worker would push them."""
    adder = RowAdder(plan, len(trial.envs.all), steps, np.random.default_rng(0))
    # Actions that change at every step stay near the start. Held ones reach walls, where penalties are paid.
    loop = trial.loop(adder, watched=plan.spec.stored, info=plan.spec.info, holds=holds)
    deadline = time.monotonic() + seconds
    for _ in range(steps):
        loop.step()
        if time.monotonic() > deadline:
            break
    loop.cut()
    complete = adder.take()
    return split_rows(complete.rows, 1) if complete else []
