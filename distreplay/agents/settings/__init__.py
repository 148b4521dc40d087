"""The settings of the agents. Loads no torch."""

from distreplay.agents.settings.algorithms import (
    ActorCriticSettings,
    AnyAgentSettings,
    DQNSettings,
    DrQSettings,
    KSLSettings,
    OwnAgentSettings,
    PriorSettings,
    SACSettings,
    SelfImitationSettings,
    SoftSettings,
    SunriseSettings,
    TD3Settings,
    ViewSettings,
)
from distreplay.agents.settings.common import AgentSettings, AuxBatchSpec, EncoderSettings, NatureEncoderSettings

__all__ = [
    "ActorCriticSettings",
    "AgentSettings",
    "AnyAgentSettings",
    "AuxBatchSpec",
    "DQNSettings",
    "DrQSettings",
    "EncoderSettings",
    "KSLSettings",
    "NatureEncoderSettings",
    "OwnAgentSettings",
    "PriorSettings",
    "SACSettings",
    "SelfImitationSettings",
    "SoftSettings",
    "SunriseSettings",
    "TD3Settings",
    "ViewSettings",
]
