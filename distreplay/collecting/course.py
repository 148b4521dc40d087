"""Keeping the attributes of a loop's envs where `env.schedule` has them."""

from distreplay.envs.schedule import ramps_of
from distreplay.envs.settings import EnvSettings
from distreplay.envs.stepper import Stepper

CHANGES = 1000  # at least, along the shortest ramp


class Course:
    def __init__(self, envs: Stepper, settings: EnvSettings) -> None:
        self._envs = envs
        self._ramps = ramps_of(settings.schedule)
        lengths = [ramp.steps for ramp in self._ramps.values() if ramp.moves and ramp.steps]
        self._stride = max(min(lengths, default=2**62) // CHANGES, 1)
        self._due = 0

    def set(self, env_steps: int = 0) -> None:
        """Set them for that count of the run's steps.

        Call it whenever other envs of the process may have had a turn, as they may share an object with these.
        """
        self._envs.set_attributes(self._ramps, env_steps)
        self._due = env_steps + self._stride

    def follow(self, env_steps: int) -> None:
        """Set them, if the run has come far enough since they last were."""
        if env_steps >= self._due:
            self.set(env_steps)
