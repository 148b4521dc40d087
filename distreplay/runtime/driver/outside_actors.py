"""Outside actors in the driver's loop: their steps join the run's counts, and its snapshots become their policy."""

from dataclasses import replace

from distreplay.loops.schedules import epsilons
from distreplay.runtime.checks.preflight import Setup
from distreplay.runtime.driver.checkpointer import Checkpointer
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.driver.eval_queue import EvalQueue
from distreplay.runtime.driver.training import Training
from distreplay.runtime.ingest.intake import Intake, as_result
from distreplay.runtime.ingest.server import IngestServer

IDLE_SECONDS = 0.05  # that a serial run with nothing else to do waits for a message


class OutsideActors:
    def __init__(self, setup: Setup, server: IngestServer, checkpointer: Checkpointer, counters: Counters) -> None:
        assert checkpointer.journal
        self._config, self._server, self._counters = setup.config, server, counters
        remote = setup.config.runtime.mode != "serial"
        self._intake = Intake(setup.replay, checkpointer.serving, checkpointer.journal, remote)
        self._lone_env = replace(setup.config.workers, count=1, envs=1)  # whose exploration an actor has
        self._steps = 0  # since this start
        server.serve(self._intake)

    def shut(self) -> bool:
        """Take no more steps. Returns whether all that were taken have been counted."""
        self._intake.shut()
        return self._intake.idle

    def step(self, training: Training, evals: EvalQueue, taking: bool) -> None:
        """Count the steps that have been stored. While `taking` is false, actors are told to keep theirs."""
        scheduler, counters, workers = training.scheduler, self._counters, self._config.workers
        if taking:
            self._intake.open = True
        else:
            self._intake.shut()
        at_rest = self._config.outside_only and taking and scheduler.updates_allowed() <= 0
        if arrivals := self._intake.take(IDLE_SECONDS * at_rest):
            step = counters.env_steps
            for arrival in arrivals:
                step += len(arrival.intervened)
                if arrival.outcome:
                    evals.note_episode(step, arrival.outcome, arrival.assisted)
            self._steps += step - counters.env_steps
            training.received(as_result(arrivals))
        warming_up = counters.env_steps < (workers.random_steps or 0)
        rate = epsilons(self._lone_env, 0, counters.env_steps)[0]
        self._server.policy.epsilon, self._server.policy.snapshot = 1.0 if warming_up else rate, training.snapshot

    def curves(self) -> dict[str, float]:
        return {"actors/steps": self._steps, "actors/refused": self._server.refused}

    def close(self) -> None:
        self._intake.close()
        self._server.close()
