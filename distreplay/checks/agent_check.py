"""Trying a user's agent, encoder or augmentation on a made-up batch, before anything is started."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from distreplay.acting.carry import has_memory
from distreplay.agents.base import Agent, AnyBatch, Update
from distreplay.agents.build import for_acting, make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.preprocessing.images import picture_paths
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.trial_batches import ROWS, TrialBatches
from distreplay.core.actions import ActionParts
from distreplay.core.errors import InputError
from distreplay.core.imports import described, shape_of
from distreplay.replay.spec import MAIN, Column

RESERVED = {"optimizers": dict, "updates": Tensor, "metrics": dict}


class AgentCheck:
    """Tries acting, learning, saving and publishing on a batch of copies of `obs`, one real observation by path."""

    def __init__(self, plan: AgentPlan, obs: Mapping[str, Any], info: Mapping[str, Column]) -> None:
        self._plan = plan
        self._what = ", ".join(plan.settings.foreign_code())
        self._made_up = TrialBatches(plan, obs, info)
        self.memory_size = 0

    def run(self) -> int:
        """Raise InputError if a part fails. Returns the number of parameters that the agent trains."""
        plan = self._plan
        learner = self._build(seed=0)
        worker = self._build(seed=1)
        for name, kind in RESERVED.items():
            if not isinstance(getattr(learner, name), kind):
                self._refuse(f"self.{name} belongs to distreplay.Agent. Give yours another name")
        needs_memory = plan.settings.recurrence or has_memory(learner)
        if needs_memory and (type(learner.memory_size) is not int or learner.memory_size < 1):
            cause = "agent.sequences is set" if plan.settings.recurrence else "it has act_recurrent"
            self._refuse(f"{cause}, so it must set self.memory_size to the floats in its memory")
        self.memory_size = learner.memory_size
        with TorchStream(0):
            self._try_acting(for_acting(worker))
            self._try_learning(learner)
        if loose := learner.unregistered_parameters():
            self._refuse(
                f"an optimiser trains a tensor of {shape_of(loose[0])} that is not among self.parameters(), so it "
                "would be neither published nor saved. Use nn.Parameter, nn.ModuleList or nn.ModuleDict"
            )
        self._call("saving its state", lambda: learner.load_state(learner.state()))
        worker.load_weights(learner.weights(), critics=False)
        if not np.allclose(self._act(worker, ROWS, False), self._act(for_acting(learner), ROWS, False), atol=1e-5):
            self._refuse(
                "a copy with the published weights acts differently. All that act reads must be a parameter or a "
                "buffer, and not in a submodule that learner_only or critic_parts lists"
            )
        return _trained_parameters(learner)

    def _build(self, seed: int) -> Agent:
        try:
            return self._call("its constructor", make_agent, self._plan, TorchStream(seed))
        except InputError as error:
            pictures = picture_paths(self._plan.obs)
            grids = [path for path in self._plan.settings.images or () if path not in pictures]
            if not grids:
                raise
            raise InputError(
                f"{str(error).rstrip('.')}. An encoder gets {grids[0]!r} as an image. "
                f"If it expects a vector, set agent.images=[{','.join(pictures)}]."
            ) from None

    def _try_acting(self, agent: Agent) -> None:
        leaf = ActionParts(self._plan.action).leaf
        for rows, explore in ((ROWS, False), (1, False), (ROWS, True))[: 2 if self._plan.prior else 3]:
            actions = self._act(agent, rows, explore)
            if leaf.kind == "box":  # noise may carry an action past its bounds, and envs clip that
                wrong = ~np.isfinite(actions) if explore else ~np.isclose(actions, actions.clip(leaf.low, leaf.high))
            else:
                wrong = actions != actions.clip(leaf.low, leaf.high).round()
            if wrong.any():
                self._refuse(f"act gave {actions[wrong][0]:g}, but the env takes {self._plan.action}")
        if agent.gives_first_priorities and not self._plan.settings.recurrence:
            with torch.no_grad():
                errors = self._call("td_error", agent.td_error, self._batches()[MAIN])
            self._require("the result of td_error", errors, (ROWS,))

    def _batches(self) -> dict[str, AnyBatch]:
        specs = self._plan.settings.batch_specs
        return {name: self._made_up.batch(spec, self.memory_size) for name, spec in specs.items()}

    def _try_learning(self, agent: Agent) -> None:
        further = self._batches()
        batch: Any = further.pop(MAIN)
        update = self._call("update", lambda: agent.update(batch, **further))
        if not isinstance(update, Update):
            self._refuse(f"update must return an Update(td_error, metrics), not {shape_of(update)}")
        if not isinstance(update.metrics, dict):
            self._refuse(f"the metrics of an update must be a dict, which may be empty, not {shape_of(update.metrics)}")
        self._require("the td_error of an update", update.td_error, tuple(batch.reward.shape))
        for name, value in update.metrics.items():
            self._require(f"the metric {name}", value, ())
        wanted = [name for name, spec in self._plan.settings.batch_specs.items() if spec.own_priority]
        if not isinstance(update.priorities, dict) or set(update.priorities) != set(wanted):
            self._refuse(f"the priorities of an update must be a dict of the batches with own_priority: {wanted}")
        for name in wanted:
            self._require(f"the priorities of {name}", update.priorities[name], tuple(further[name].reward.shape))

    def _act(self, agent: Agent, rows: int, explore: bool) -> np.ndarray:
        obs = {path: x for path, x in self._made_up.obs(rows).items() if path in self._plan.actor_obs.leaves}
        taken = self._made_up.actions[:rows]
        shape = tuple(taken.shape)
        with TorchStream(0), torch.no_grad():
            if not self._plan.settings.recurrence and not has_memory(agent):
                actions = self._call("act", agent.act, obs, explore)
                self._require("the result of act", actions, shape)
                return actions.double().numpy()
            blank = torch.zeros(rows, self.memory_size)
            result = self._call("act_recurrent", agent.act_recurrent, obs, blank, explore)
            if not isinstance(result, tuple) or len(result) != 2:
                self._refuse(f"act_recurrent must return the actions and the memory, not {shape_of(result)}")
            self._require("the actions of act_recurrent", result[0], shape)
            self._require("the memory of act_recurrent", result[1], tuple(blank.shape))
            memory = self._call("remember_action", agent.remember_action, result[1], taken)
            self._require("the result of remember_action", memory, tuple(blank.shape))
        return result[0].double().numpy()

    def _call(self, doing: str, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except InputError:
            raise
        except Exception as error:
            cause = described(error)
            if keys := self._plan.settings.critic_only:
                cause = (
                    f"{cause.rstrip('.')}. Only critics may see {', '.join(keys)}, so an agent acts without that "
                    "(docs/privileged.md). To give it the whole observation, set agent.critic_only=[]."
                )
            raise InputError(f"{self._what} failed in {doing}, on a trial batch: {cause}") from None

    def _require(self, doing: str, value: Any, shape: tuple[int, ...]) -> None:
        if not isinstance(value, Tensor) or value.shape != shape:
            rows = f" for a batch of {shape[0]}" if shape else ""
            self._refuse(f"{doing} must be a tensor of shape {shape}{rows}, not {shape_of(value)}")

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(f"{self._what}: {reason}.")


def _trained_parameters(agent: Agent) -> int:
    return sum(param.numel() for param in agent.parameters() if param.requires_grad and not is_lazy(param))
