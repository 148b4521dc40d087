"""What the driver and the ingest actor tell each other. No episode is in it, and importing it loads no torch."""

from dataclasses import dataclass
from logging import LogRecord

import numpy as np

from distreplay.core.scorer import Outcome
from distreplay.core.snapshot import Snapshot, Weights
from distreplay.core.tracked import Sums


@dataclass(frozen=True)
class Orders:
    """Each also says that the driver has counted the report before it."""

    taking: bool  # if not, actors are told to keep their steps
    env_steps: int
    snapshot: Snapshot | None  # None: as before
    hold: int | None  # while this number stays the same, so does the policy that is served
    folder: str  # where the run's folder is now
    wait: float  # the most seconds to wait for something to report


@dataclass(frozen=True)
class Tally:
    """The counts and the score of an episode or a piece that is stored. A repeat is reported again."""

    actor: str
    first: int  # of the actor's steps, those before this one's own
    steps: int
    sums: Sums  # for the curves
    outcome: Outcome | None  # of the episode, if it ends here
    assisted: bool  # whether a person acted anywhere in that episode
    policy_id: int | None  # of the one policy that played all of that episode, if the actor says so
    rewards: np.ndarray | None  # (2, steps), for the curves of a learned reward: that, and the one that was sent
    spoiled_steps: int = 0  # that an absurd reading has set aside
    spoiled_by: str = ""


@dataclass(frozen=True)
class Report:
    tallies: list[Tally]
    idle: bool  # no message is being stored, or waits to be counted
    awaited_shards: list[int]  # those whose answer an actor needs before it can send on
    served: list[tuple[int, Weights]]  # the id and weights of each new policy, in a run that actors score
    actors: int  # that have lately asked for the policy by name
    asked_without_name: bool  # a client did, and such a one cannot say which policy played an episode
    warming_up: str | None  # the actor that takes the run's random steps
    refused: int  # requests, since the last report
    logged: list[LogRecord]
    error: Exception | None  # that is to stop the run
