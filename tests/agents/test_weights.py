"""The weights that workers get when they need no critics."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from distreplay.agents.algorithms.sac_settings import PriorSettings, SelfImitationSettings
from distreplay.agents.prior.fit import fit_prior
from distreplay.core.spaces import Space
from tests.support.agents import SETTINGS, Case, image, vector

OBS = spaces.Dict(camera=image(16, 20, 3), joints=vector(3))
AGENTS = {name: (name, {}) for name in SETTINGS} | {
    "self_imitation": ("sac", {"self_imitation": SelfImitationSettings()}),
    "prior": ("sac", {"prior": PriorSettings(path="prior", mixing=0.5)}),
}


@pytest.mark.parametrize(("name", "options"), AGENTS.values(), ids=AGENTS)
def test_an_agent_acts_the_same_without_the_critics_weights(name, options):
    prior = fit_prior([np.zeros((9, 2))], Space.of(vector(2), "action"), updates=1)[0] if "prior" in options else None
    learner, worker = (Case(name, OBS, seed=seed, fitted_prior=prior, normalize=True, **options) for seed in (0, 1))
    for key, tensor in learner.agent.state_dict().items():
        if not key.startswith(learner.agent.unsaved):  # so that no weight is a fresh agent's
            tensor.add_(0.1 * torch.randn_like(tensor))
    weights = learner.agent.weights()
    sent = {key: array for key, array in weights.items() if not learner.agent.is_critic(key)}
    worker.agent.load_weights(sent, critics=False)

    obs, past_actions = learner.draw(learner.obs, 256), learner.draw(learner.action, 256, 1)["action"]
    for explore in (False, True):
        actions = []
        for case in (learner, worker):
            torch.manual_seed(2)
            actions.append(case.agent.act(obs, explore, past_actions))
        assert torch.equal(*actions)

    # DQN, BTR and SUNRISE act by their critics, so only their target networks stay behind.
    most = 0.6 if name in ("dqn", "btr", "sunrise") else 0.4 if prior is None else 0.8
    assert sum(array.size for array in sent.values()) < most * sum(array.size for array in weights.values())
    assert not any(key.startswith("target_") for key in sent)
    with pytest.raises(ValueError, match="do not fit"):
        worker.agent.load_weights(sent)
