"""Outside actors in the driver's loop: their steps join the run's counts, and its snapshots become their policy."""

import logging

from distreplay.checks.goals import ArrivalAudit
from distreplay.checks.preflight import Setup
from distreplay.runtime.driver.actor_scores import ActorScores
from distreplay.runtime.driver.checkpointer import Checkpointer
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.eval_queue import EvalQueue
from distreplay.runtime.driver.training import Training
from distreplay.runtime.ingest.intake import Intake, as_result
from distreplay.runtime.ingest.messages import Arrival
from distreplay.runtime.ingest.random_actions import RandomActions
from distreplay.runtime.ingest.server import IngestServer

IDLE_SECONDS = 0.05  # that a serial run with nothing else to do waits for a message

log = logging.getLogger(__name__)


class OutsideActors:
    def __init__(self, setup: Setup, server: IngestServer, checkpointer: Checkpointer, counters: Counters) -> None:
        assert checkpointer.journal
        self._config = setup.config
        self._server = server
        self._counters = counters
        remote = setup.config.runtime.mode != "serial"
        self._intake = Intake(setup.replay, checkpointer.serving, checkpointer.journal, remote)
        self._random_actions = RandomActions(setup.config)
        self._audit = ArrivalAudit(setup.replay, setup.config.env.id)
        # With workers, the goal functions are checked on their steps.
        self._intake.keeps_rows = setup.config.outside_only and self._audit.wants_more
        self._steps = 0  # since this start
        self._warned = False
        server.policy.random_actions = self._random_actions
        server.serve(self._intake)

    def shut(self) -> bool:
        """Take no more steps. Returns whether all that were taken have been counted."""
        self._intake.shut()
        return self._intake.idle

    def step(self, training: Training, evals: EvalQueue, taking: bool) -> None:
        """Count the steps that have been stored. While `taking` is false, actors are told to keep theirs."""
        if taking:
            self._intake.open = True
        else:
            self._intake.shut()
        at_rest = self._config.outside_only and taking and training.scheduler.updates_allowed() <= 0
        if arrivals := self._intake.take(IDLE_SECONDS * at_rest):
            result = as_result(arrivals)
            if self._intake.keeps_rows:
                sound = [one.block for one in arrivals if not one.spoiled and not one.taken_back]
                result.error = self._audit.disagreement(sound)
                self._intake.keeps_rows = self._audit.wants_more
            if self._config.outside_only:
                self._score(arrivals, evals)
            self._steps += result.steps
            training.received(result)
        self._random_actions.env_steps = self._counters.env_steps
        self._server.policy.snapshot = training.snapshot

    def curves(self) -> dict[str, float]:
        return {"actors/steps": self._steps, "actors/refused": self._server.refused}

    def close(self) -> None:
        self._intake.close()
        self._server.close()

    def _score(self, arrivals: list[Arrival], evals: EvalQueue) -> None:
        policy = self._server.policy
        step = self._counters.env_steps
        if evals.actor_scores is None:
            evals.actor_scores = ActorScores(self._config, policy, step)
        for arrival in arrivals:
            steps = len(arrival.intervened)
            for scored in evals.actor_scores.note(step, steps, arrival.outcome, arrival.policy_id, arrival.assisted):
                evals.add_score(scored.step, scored.score)
            step += steps
            if arrival.outcome and arrival.policy_id is None and policy.asked_without_name and not self._warned:
                self._warned = True
                log.warning(
                    "An outside actor does not say which policy played its episodes. They are trained on, but give no "
                    "score and no best policy. Upgrade distreplay on that machine."
                )
