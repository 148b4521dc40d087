"""The recurrent agents' losses, against one step at a time."""

import math
from dataclasses import replace

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from distreplay import SequenceBatch
from distreplay.agents.algorithms.r2d2 import squash, unsquash
from distreplay.agents.summary import summarize
from tests.support.agents import RECURRENT, Case, changed, image, vector

LENGTHS, BURN_IN, STEPS = [6, 1, 3, 6], [2, 0, 2, 0], 6


def sequences(case, n_step=2):
    """Up to three trained steps after each burn-in. The second and third end early, and the third in a termination."""
    time = torch.arange(STEPS)
    mask, since = time < torch.tensor(LENGTHS)[:, None], time - torch.tensor(BURN_IN)[:, None]
    reward, discount = 5 * torch.rand(4, STEPS) * mask, 0.9 * mask
    discount[2, 2] = 0
    obs, memory = case.draw(case.obs, 4, STEPS + 1), 0.3 * torch.randn(4, case.agent.memory_size)
    trained = mask & (since >= 0) & (since < 3)
    return SequenceBatch(obs, case.actions(4, STEPS), reward, discount, mask, trained, memory, torch.rand(4), n_step)


@torch.no_grad()
def outputs(case, core, state, batch, row):
    """A core's output after each observation, by one call a step."""
    previous, found = batch.memory[row, -case.agent.actions.width :], []
    for t in range(LENGTHS[row] + 1):
        out, state = core(batch.obs["obs"][row, t].view(1, 1, -1), previous.view(1, 1, -1), state.view(1, -1))
        found.append(out[0])
        action = batch.action[row, min(t, STEPS - 1)]
        previous = action if action.ndim else torch.eye(3)[action]
    return torch.cat(found)


def n_step_return(batch, row, t, value):
    total, scale, stop = 0, 1, min(t + batch.n_step, LENGTHS[row])
    for i in range(t, stop):
        total, scale = total + scale * float(batch.reward[row, i]), scale * float(batch.discount[row, i])
    return total + scale * value(stop)


def drifted(name, **options):
    case = Case(name, cell_width=6, **options)
    with torch.no_grad():
        for weight in case.agent.target_critic.parameters():
            weight += 0.3 * torch.randn_like(weight)
    return case


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("n_step", [1, 2, 4])
def test_r2d2s_loss_is_that_of_rescaled_double_q_learning_on_the_trained_steps(cell, n_step):
    case = drifted("r2d2", cell=cell)
    agent, batch, errors = case.agent, sequences(case, n_step), torch.zeros(4, STEPS)

    def values(critic, row):
        out = critic.torso(outputs(case, critic.core, batch.memory[row, :-3], batch, row)).detach()
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)

    for row, t in batch.trained.nonzero().tolist():
        q, later = values(agent.critic, row), values(agent.target_critic, row)
        x = n_step_return(batch, row, t, lambda at: float(unsquash(later[at, q[at].argmax()])))  # noqa: B023
        errors[row, t] = q[t, batch.action[row, t]] - math.copysign(math.sqrt(abs(x) + 1) - 1, x) - x / 1000
    update = agent.update(batch)
    assert_close(update.td_error, errors.abs())
    assert_close(update.metrics["loss/critic"], (errors.square().sum(1) * batch.weight).mean() / 2)


def test_the_rescaling_and_its_inverse_lose_no_small_value():
    values = torch.tensor([-1e4, -1.0, -1e-4, 0, 1e-5, 0.3, 5e5], dtype=torch.float64)
    assert_close(unsquash(squash(values).float()), values, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_recurrent_sacs_loss_is_the_mean_soft_error_of_the_trained_steps(cell):
    case = drifted("recurrent_sac", action=spaces.Discrete(3), cell=cell, temperature=0.4)
    agent, batch, errors = case.agent, sequences(case), torch.zeros(2, 4, STEPS)
    for row, t in batch.trained.nonzero().tolist():
        of_actor, of_critic = batch.memory[row, :-3].chunk(2)
        networks = (agent.actor, of_actor), (agent.critic, of_critic), (agent.target_critic, of_critic)
        logits, q, later = (net.torso(outputs(case, net.core, state, batch, row)).detach() for net, state in networks)
        chances = logits.softmax(1)
        soft = (later * chances).sum(2).amin(0) - 0.4 * (chances * chances.log()).sum(1)
        errors[:, row, t] = q[:, t, batch.action[row, t]] - n_step_return(batch, row, t, soft.__getitem__)
    update = agent.update(batch)
    assert_close(update.td_error, errors.abs().mean(0))
    expected = (errors.square().mean(0) * batch.weight[:, None]).sum() / batch.trained.sum()
    assert_close(update.metrics["loss/critic"], expected)


@pytest.mark.parametrize("name", RECURRENT)
def test_padding_and_rows_of_weight_zero_teach_nothing(name):
    first, second = (Case(name, cell_width=6, normalize=True, torso="batch_norm") for _ in range(2))
    batch = sequences(first)
    seen = torch.nn.functional.pad(batch.mask, (1, 0), value=True)[..., None]
    action = batch.action * batch.mask.view(4, STEPS, *[1] * (batch.action.ndim - 2))
    for case, given in ((first, batch), (second, replace(batch, obs={"obs": batch.obs["obs"] * seen}, action=action))):
        torch.manual_seed(1)
        case.agent.update(given)
    assert not changed(first.agent.state(), second.agent.state())
    agent = Case(name, cell_width=6).agent
    before = [parameter.clone() for parameter in agent.parameters()]
    agent.update(replace(batch, weight=torch.zeros(4)))
    agent.update(replace(batch, trained=torch.zeros_like(batch.mask)))
    assert_close(list(agent.parameters()), before, atol=0, rtol=0)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_loaded_state_goes_on_exactly_and_a_worker_needs_no_critics(name, cell):
    obs = spaces.Dict(camera=image(16, 20, 3), joints=vector(3), gear=spaces.Discrete(4))
    action = spaces.MultiBinary(2) if name == "r2d2" else spaces.Dict(arm=vector(2), grip=spaces.Discrete(3))
    first, second, worker = (Case(name, obs, action, seed, cell=cell, cell_width=6) for seed in range(3))
    built = sum(param.numel() for param in first.agent.parameters() if param.requires_grad)
    assert summarize(first.settings, first.obs, first.action, 4).parameters == built
    before = first.agent.weights()
    first.agent.update(sequences(first))
    assert {key for key in before if ".cell." in key} <= changed(before, first.agent.weights())
    second.agent.load_state(first.agent.state())
    batch = sequences(first)
    for case in (first, second):
        torch.manual_seed(2)
        case.agent.update(batch)
    assert not changed(first.agent.state(), second.agent.state())
    worker.agent.load_weights({k: x for k, x in first.agent.weights().items() if not first.agent.is_critic(k)}, False)
    now = first.draw(first.obs, 4)
    assert_close(*(case.agent.act_recurrent(now, batch.memory, False) for case in (first, worker)))
