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
from distreplay.agents.settings.common import AgentSettings, EncoderSettings, NatureEncoderSettings, Side

__all__ = [
    "ActorCriticSettings",
    "AgentSettings",
    "AnyAgentSettings",
    "DQNSettings",
    "DrQSettings",
    "EncoderSettings",
    "KSLSettings",
    "NatureEncoderSettings",
    "OwnAgentSettings",
    "PriorSettings",
    "SACSettings",
    "SelfImitationSettings",
    "Side",
    "SoftSettings",
    "SunriseSettings",
    "TD3Settings",
    "ViewSettings",
]
