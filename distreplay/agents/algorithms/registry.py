"""The registry of algorithms. Loads no torch.

To add one, write `NAME.py` and `NAME_settings.py` in this folder, and enter them below.
"""

import operator
from functools import reduce
from typing import TYPE_CHECKING

from distreplay.agents.algorithms.btr_settings import BTRSettings
from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.algorithms.drq_settings import DrQSettings
from distreplay.agents.algorithms.ksl_settings import KSLSettings
from distreplay.agents.algorithms.recurrent_settings import R2D2Settings, RecurrentSACSettings
from distreplay.agents.algorithms.sac_settings import SACSettings
from distreplay.agents.algorithms.sunrise_settings import SunriseSettings
from distreplay.agents.algorithms.td3_settings import TD3Settings
from distreplay.agents.algorithms.tqc_settings import TQCSettings
from distreplay.agents.algorithms.xqc_settings import XQCSettings
from distreplay.agents.settings import AgentSettings, OwnAgentSettings

# Agents are named by import path, so that reading a config does not import them, and torch with them.
ALGORITHMS: dict[type[AgentSettings], str] = {
    DQNSettings: "distreplay.agents.algorithms.dqn:DQN",
    SACSettings: "distreplay.agents.algorithms.sac:SAC",
    TD3Settings: "distreplay.agents.algorithms.td3:TD3",
    SunriseSettings: "distreplay.agents.algorithms.sunrise:Sunrise",
    DrQSettings: "distreplay.agents.algorithms.drq:DrQ",
    KSLSettings: "distreplay.agents.algorithms.ksl:KSL",
    XQCSettings: "distreplay.agents.algorithms.xqc:XQC",
    TQCSettings: "distreplay.agents.algorithms.tqc:TQC",
    BTRSettings: "distreplay.agents.algorithms.btr:BTR",
    R2D2Settings: "distreplay.agents.algorithms.r2d2:R2D2",
    RecurrentSACSettings: "distreplay.agents.algorithms.recurrent_sac:RecurrentSAC",
}

# What the `agent` section of a config may be. Its `name` picks the class.
if TYPE_CHECKING:
    AnyAgentSettings = AgentSettings
else:
    AnyAgentSettings = reduce(operator.or_, [*ALGORITHMS, OwnAgentSettings])
