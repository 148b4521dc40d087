"""The settings of DrQ."""

from dataclasses import dataclass
from typing import Annotated, Literal

from distreplay.agents.algorithms.sac_settings import SoftSettings
from distreplay.agents.augment.spec import AugmentSettings, Step
from distreplay.agents.networks.settings import MAX_COPIES
from distreplay.agents.preprocessing.images import IMAGE_RULE, find_images
from distreplay.core.applies import Unless
from distreplay.core.errors import InputError
from distreplay.core.schedule import Schedule
from distreplay.core.spaces import Space
from distreplay.core.validation import whole


@dataclass(frozen=True, kw_only=True)
class ViewSettings(SoftSettings):
    """The settings shared by DrQ and the agents built on it."""

    lr: float | Schedule = 1e-3
    tau: float | Schedule = 0.01
    target_every: int = 2
    actor_every: int = 2
    temperature: float = 0.1
    augment: tuple[AugmentSettings, ...] = (AugmentSettings(name="shift"),)
    target_views: int = 2  # K: views of next_obs that the target averages, up to 4,096
    loss_views: Annotated[int, Unless("augment", ())] = 2  # M: views of obs that the loss averages, up to 4,096

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("target_views", self.target_views, most=MAX_COPIES)
        whole("loss_views", self.loss_views, most=MAX_COPIES)

    @property
    def views(self) -> int:
        return max(self.target_views, self.loss_views)

    def _check_obs(self, obs: Space) -> list[Step]:
        if not find_images(obs, self.image_layout, self.images):
            raise InputError(
                f"agent.name is {self.name}, which learns from images, but the observation {obs} has none. "
                f"{IMAGE_RULE} Observe pixels, or use sac."
            )
        return super()._check_obs(obs)


@dataclass(frozen=True, kw_only=True)
class DrQSettings(ViewSettings):
    name: Literal["drq"] = "drq"
