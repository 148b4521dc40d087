"""All the settings of the agents, for use outside this package. Loads no torch."""

# ruff: noqa: F401
from distreplay.agents.algorithms.common_settings import (
    ActorCriticSettings,
    AgentSettings,
    AuxBatchSpec,
    OwnAgentSettings,
)
from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.algorithms.drq_settings import DrQSettings, ViewSettings
from distreplay.agents.algorithms.ksl_settings import KSLSettings
from distreplay.agents.algorithms.registry import AnyAgentSettings
from distreplay.agents.algorithms.sac_settings import SACSettings, SelfImitationSettings, SoftSettings
from distreplay.agents.algorithms.sunrise_settings import SunriseSettings
from distreplay.agents.algorithms.td3_settings import TD3Settings
from distreplay.agents.networks.settings import EncoderSettings, NatureEncoderSettings
from distreplay.agents.prior.settings import PriorSettings
