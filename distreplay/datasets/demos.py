"""Opening the dataset that a config's `demos` section names."""

from collections.abc import Iterator

from distreplay.config.sections import DemoSettings
from distreplay.core.errors import InputError
from distreplay.core.imports import NamedFunction, described, shape_of
from distreplay.core.values import BadValue
from distreplay.datasets import read_dataset
from distreplay.datasets.dataset import Dataset
from distreplay.envs.settings import as_plugin
from distreplay.replay.episode import Episode

USE_MAP = "To convert or leave out episodes in a way of your own, name a function in demos.map."


class Demonstrations:
    """The episodes of `demos.path`, as `demos.split` and `demos.map` leave them. `dataset` has the file's spaces."""

    def __init__(self, settings: DemoSettings) -> None:
        self.settings = settings
        self.dataset: Dataset = read_dataset(settings.path, split=settings.split)
        self._map = NamedFunction(as_plugin(settings.map), "demos.map", ["episode"]).load() if settings.map else None

    def __iter__(self) -> Iterator[Episode]:
        return (episode for _, episode in self.numbered())

    def numbered(self) -> Iterator[tuple[int, Episode]]:
        """Yield each episode after its number in the dataset. The parts of one that was split share theirs."""
        for number, episode in self.dataset.numbered():
            if (mapped := self._mapped(number, episode)) is not None:
                yield number, mapped

    def refusal(self, number: int, cause: object) -> InputError:
        way_out = f" {USE_MAP}" if isinstance(cause, BadValue) else ""
        return InputError(f"demos.path: episode {number} of {self.settings.path}: {cause}{way_out}")

    def _mapped(self, number: int, episode: Episode) -> Episode | None:
        if self._map is None:
            return episode
        try:
            mapped = self._map(episode)
        except Exception as error:
            raise self.refusal(number, f"demos.map failed with {described(error)}.") from None
        if mapped is not None and not isinstance(mapped, Episode):
            raise self.refusal(number, f"demos.map must return an Episode or None, not {shape_of(mapped)}.")
        return mapped
