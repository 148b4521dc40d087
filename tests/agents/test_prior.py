import numpy as np
import pytest
import torch

from distreplay.agents.algorithms.sac_settings import PriorSettings, SACSettings
from distreplay.agents.build import build_agent
from distreplay.agents.prior.file import read_prior, write_prior
from distreplay.agents.prior.fit import fit_prior
from distreplay.agents.prior.flow import Flow
from distreplay.core.spaces import Space
from tests.support.agents import Case, vector

ACTION = Space.of(vector(2), "action")


@pytest.fixture(scope="module")
def prior():
    """Of actions that follow a' = 0.9·a + N(0, 0.1²)."""
    rng, actions = np.random.default_rng(0), np.zeros((40, 200, 2), np.float32)
    for t in range(1, 200):
        actions[:, t] = (0.9 * actions[:, t - 1] + 0.1 * rng.standard_normal((40, 2))).clip(-1, 1)
    return fit_prior(list(actions), ACTION, updates=300)[0]


def test_the_flow_learns_the_process_and_is_a_density(prior, tmp_path):
    write_prior(tmp_path / "prior", prior)
    flow, past = Flow.frozen(read_prior(tmp_path / "prior")), torch.tensor([[0.3, -0.2]])
    torch.manual_seed(0)
    drawn = flow.sample(past.expand(4000, 2))
    assert drawn.mean(0).tolist() == pytest.approx([0.27, -0.18], abs=0.04)
    assert drawn.std(0).tolist() == pytest.approx([0.1, 0.1], abs=0.03)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 201)] * 2)
    assert flow.log_prob(grid, past.expand(len(grid), 2)).exp().sum() * 0.01**2 == pytest.approx(1, abs=0.01)


def test_workers_draw_from_the_prior_at_the_mixing_weight_which_is_learned(prior):
    case = Case("sac")
    settings = SACSettings(hidden=(16,), prior=PriorSettings(path="prior", lr=0.001), lr=0.01, actor_lr=1e-12)
    agent = build_agent(settings, case.obs, ACTION, prior=prior)
    agent.actor.start_at(-9.0)  # the policy's own action is -1
    actions = agent.act(case.draw(case.obs, 4000), True, torch.zeros(4000, 1, 2))
    assert (actions[:, 0] > -0.99).float().mean() == pytest.approx(0.95, abs=0.015)
    for _ in range(200):  # the reward favours the policy's action
        batch = case.batch(32)
        batch.reward, batch.discount = -5 * batch.action.sum(1), torch.zeros(32)
        batch.extra["past_actions"] = torch.zeros(32, 1, 2)
        mixing = agent.update(batch).metrics["agent/mixing"]
    assert mixing < 0.5


def test_a_prior_of_another_size_or_a_damaged_one_is_refused(prior, tmp_path):
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        prior.check(Space.of(vector(3), "action"))
    write_prior(tmp_path / "prior", prior)
    (tmp_path / "prior").write_bytes((tmp_path / "prior").read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        read_prior(tmp_path / "prior")
