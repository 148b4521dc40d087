"""The settings of DQN."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from distreplay.agents.networks.settings import MLPShape, NatureEncoderSettings
from distreplay.agents.settings import AgentSettings
from distreplay.core.actions import ActionParts


@dataclass(frozen=True, kw_only=True)
class DQNSettings(AgentSettings):
    action_kind: ClassVar[str] = "discrete"
    default_epsilon: ClassVar[float] = 0.4

    name: Literal["dqn"] = "dqn"
    encoder: NatureEncoderSettings = field(default_factory=NatureEncoderSettings)
    double: bool = True  # the online network picks the next action, and the target network values it
    dueling: bool = True  # learn Q as a state's value plus each action's advantage
    huber: bool = True  # the loss is linear beyond an error of 1; False: squared

    def mlp_shapes(self, features: int, action: ActionParts, critic_only: int) -> list[MLPShape]:
        return [MLPShape((features, *self.hidden, action.choices + self.dueling), torso=self.torso)]
