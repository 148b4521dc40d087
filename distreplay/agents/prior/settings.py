"""The `agent.prior` section of a config. Loads no torch."""

from dataclasses import dataclass
from pathlib import Path

from distreplay.checks import number, whole


@dataclass(frozen=True, kw_only=True)
class PriorSettings:
    """Exploring with a state-free action prior."""

    path: Path  # the file that `distreplay fit-prior` wrote
    mixing: float = 0.95  # λ at the start: the chance that an exploring action is the prior's
    lr: float = 3e-5  # of the network that gives λ(s); 0 holds λ fixed
    hidden: tuple[int, ...] = (64, 64)  # that network's hidden layers

    def __post_init__(self) -> None:
        number("mixing", self.mixing, above=0, below=1)
        number("lr", self.lr, least=0)
        whole("hidden", *self.hidden)
