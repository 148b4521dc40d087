"""Marks that say when a setting applies. They stand in its type, and a mark on a section holds for all of it.

    mask_rate: Annotated[float, Unless("members", 1)] = 0.5
    resources: Annotated[Resources, Needs.RAY] = Resources()

A user who sets it where it does not apply gets a warning, from `checks.no_effect`.
"""

from enum import Enum


class Unless:
    """The setting applies unless the one at `key` has one of `values`.

    `key` is looked for in the setting's own section, and then from the top of the config.
    """

    def __init__(self, key: str, *values: object) -> None:
        self.key = key
        self.values = values

    def allows(self, value: object) -> bool:
        return value not in self.values


class Only(Unless):
    """The setting applies only if the one at `key` has one of `values`."""

    def allows(self, value: object) -> bool:
        return value in self.values


class Needs(Enum):
    """What a run may lack, where no one value shows it. The text says that it is lacking."""

    RAY = "runtime.mode is serial"
    WORKERS = "workers.count is 0"
    WORKER_PROCESS = "every worker is in a learner's process"
    SHARD_PROCESS = "every shard is in a learner's process"
    SNAPSHOTS = "every env acts with a learner's live weights"
    NEW_STEPS = "workers.count is 0 and there is no ingest"
    ENV_LOOP = "outside actors give the rewards and the scores"
    FALLING_EPSILON = "each env has a fixed rate or a schedule, which workers.epsilon sets"
    CHOSEN_EPSILON = "a lone env goes from workers.epsilon_start to epsilon_final"
    PIECES = "episodes are stored whole"
    FRAMES = "no part of the observation is stored as a frame"
    SEVERAL_STEPS = "replay.n_step is 1"
    CHANGING_BETA = "beta is beta_final"
    WEIGHTS = "beta and beta_final are 0"
    VIDEO = "no video is recorded; see eval.video"
    SPARE_EPISODES = "eval.episodes limits the envs"
    CHOICES = "the action has no discrete part"
    CONTINUOUS = "the action has no continuous part"
    VECTORS = "the observation has no Box that is read as a vector"
    CHANNELS = "the agent reads no image with a channel axis"
    CONVOLUTIONS = "no part of the observation goes through the built-in encoder of images"
    LARGE_IMAGES = "grids are too small"
    LATENT = "agent.encoder.latent is null"
    INNER_LAYERS = "the network has no inner layers"
    BTR_TORSO = "agent.hidden leaves btr no layer for it"
    NO_MEMORY = "the agent is recurrent"
    PLAIN_UPDATE = "an update with an augmentation that is not built in stays eager"
