"""The parts that the built-in agents are made of, for agents of your own. docs/extending.md describes them."""

from distreplay.agents.actions import BoxActions
from distreplay.agents.algorithms.q_agent import QAgent
from distreplay.agents.choices import Choices, only_legal
from distreplay.agents.networks.distributions import Categorical, ImplicitQuantiles, Quantiles, quantile_loss
from distreplay.agents.networks.heads import dueling, gaussian, squashed_sample
from distreplay.agents.networks.torsos import make_torso
from distreplay.agents.optimizers import Adam, TargetNetworks

__all__ = [
    "Adam",
    "BoxActions",
    "Categorical",
    "Choices",
    "ImplicitQuantiles",
    "QAgent",
    "Quantiles",
    "TargetNetworks",
    "dueling",
    "gaussian",
    "make_torso",
    "only_legal",
    "quantile_loss",
    "squashed_sample",
]
