"""Builds a run's hindsight from its env, and checks that the goal functions agree with that env."""

import logging
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import numpy as np

from distreplay.checks.goal_audit import GoalAudit
from distreplay.checks.goal_wrappers import check_goal_wrappers
from distreplay.checks.trial_steps import PROBE_STEPS
from distreplay.collecting.env_runner import EnvRunner
from distreplay.config.sections import HindsightSettings
from distreplay.core.errors import InputError, explained
from distreplay.core.readings import ReadingLimits, find_absurd_rewards
from distreplay.envs.build import EnvFactory, EnvFunction, has_method
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.options import Hindsight
from distreplay.replay.plan import BufferPlan
from distreplay.replay.storage.block import Block
from distreplay.replay.writer import Recorder

log = logging.getLogger(__name__)

HOLD_STEPS = (1, 1, 1, 1, 5, 25)  # for how long a random action is held
AUDITED_ROWS = 2000  # of outside actors, after each start


def build_hindsight(settings: HindsightSettings | None, factory: EnvFactory, env: Any, seed: int) -> Hindsight | None:
    if settings is None:
        return None

    def method(name: str) -> EnvFunction | None:
        return EnvFunction(factory, name, seed) if has_method(env, name) else None

    reward = method("compute_reward")
    rewards = None if reward else method("compute_rewards")
    if not reward and not rewards:
        raise InputError(
            f"replay.hindsight is on, but {factory.spec.id} has no goals: it has neither compute_reward nor "
            "compute_rewards. Use a goal env, or set replay.hindsight=null."
        )
    if settings.mix and settings.mix.env and not method("sample_goals"):
        raise InputError(
            f"replay.hindsight.mix.env is {settings.mix.env:g}, but {factory.spec.id} has no sample_goals(n). "
            "Add that method, or give the share to rollout or achieved."
        )
    functions: dict[str, Any] = {name: method(name) for name in ("compute_terminated", "sample_goals")}
    return Hindsight(reward, compute_rewards=rewards, **functions, **vars(settings))


def check_steps(plan: BufferPlan, runner: EnvRunner, steps: int = PROBE_STEPS) -> None:
    """Check that real steps can be stored, and that the goal functions agree with the env and its wrappers."""
    audit, goal_matters = GoalAudit(plan, runner.name), False
    try:
        for rows in _random_episodes(plan, runner, steps):
            if message := audit.disagreement(rows):
                raise InputError(message)
            goal_matters = goal_matters or bool(plan.hindsight and audit.missed(rows).any())
    except KeyError as error:
        raise _missing_info(plan, runner.name, error) from None
    if plan.hindsight is None:
        return
    check_goal_wrappers(plan.hindsight, plan.spec, runner)
    if not goal_matters:  # no error, as a success may also need something that random steps never do
        log.warning(
            "replay.hindsight: for %d random steps, the reward function of %s gives the same whether or not a step "
            "is at its goal. It must judge by the goals that it is given, and not by info or the env's own state.",
            steps,
            runner.name,
        )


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


def _random_episodes(plan: BufferPlan, runner: EnvRunner, steps: int) -> Iterator[np.ndarray]:
    """Yield packed episodes of `steps` random steps in all."""
    scratch = ReplayBuffer.attach(plan, ShardClient([], plan.shards))  # it only checks and packs
    recorder, rng = Recorder(plan, int), np.random.default_rng(0)
    # Actions that change at every step stay near the start. Held ones reach walls, where penalties are paid.
    actions = runner.parts.random(steps, rng).repeat(rng.choice(HOLD_STEPS, steps), axis=0)[:steps]
    extra = {name: np.zeros(shape, dtype) for name, (shape, dtype) in plan.spec.extra.items()}
    limits = ReadingLimits(plan.spec.stored)

    def is_sound(obs: Any, reward: float = 0.0) -> bool:
        """An absurd reading proves nothing here. The workers count those."""
        return not limits.find(plan.spec.stored.flatten(obs)) and not find_absurd_rewards(np.array(reward))

    for step, random in enumerate(actions):
        if not recorder.is_open:
            if not is_sound(runner.reset(step)):
                continue
            recorder.begin(runner.obs)
        action = runner.allowed(random)
        result = runner.step(deepcopy(action))
        episode = recorder.step(action, *result, extra) if is_sound(*result[:2]) else recorder.end()
        if episode is not None:
            yield scratch.encode(episode)
    if (episode := recorder.end()) is not None:
        yield scratch.encode(episode)
