"""XQC, TQC and BTR against their recipes, written out row by row. Gradients are read from Adam's first moments."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import distributions
from torch.testing import assert_close

from distreplay.agents.base import Transitions
from distreplay.agents.networks.distributions import Categorical
from distreplay.agents.returns import ReturnScale
from tests.support.agents import Case, changed, drift, image, plain_torso

ROWS = 6
CLOSE = {"atol": 2e-5, "rtol": 2e-4}


def assert_first_step_followed(optimizer, loss, parameters):
    for index, gradient in enumerate(torch.autograd.grad(loss, list(parameters), retain_graph=True)):
        assert_close(optimizer.tensors()[f"first.{index}"] * 10, gradient, **CLOSE)


def draw_action(out, smooth=False):
    mean, raw = out.chunk(2, 1)
    std = (-10 + 6 * (1 + raw.tanh()) if smooth else raw.clamp(-10, 2)).exp()
    u = mean + std * torch.randn_like(mean)
    slope = distributions.TanhTransform().log_abs_det_jacobian(u, u.tanh())
    return u.tanh(), (distributions.Normal(mean, std).log_prob(u) - slope).sum(1)


def huber_pairs(quantiles, levels, targets):
    """The loss (N, K) of one row's N quantiles against its K targets."""

    def pair(level, error):
        return abs(level - float(error < 0)) * (error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5)

    return torch.stack([torch.stack([pair(t, y - z) for y in targets]) for z, t in zip(quantiles, levels, strict=True)])


def split_over_atoms(probabilities, moved):
    result = torch.zeros(101, dtype=torch.float64)
    for p, y in zip(probabilities.tolist(), moved.tolist(), strict=True):
        b = (min(max(y, -5), 5) + 5) / 0.1
        low = math.floor(b)
        result[low] += p * (1 - (b - low))
        result[min(low + 1, 100)] += p * (b - low)
    return result.float()


@pytest.mark.parametrize(("reward", "discount"), [(0, 1), (0.3, 1), (1, 0), (5, 0), (-9, 0.5), (9, 0.5), (0.123, 0.9)])
def test_the_projection_loses_no_mass_on_an_atom_or_beyond_the_ends(reward, discount):
    head, probabilities = Categorical(101, -5, 5), torch.rand(1, 101).softmax(1)
    moved = reward + discount * head.atoms[None]
    projected = head.project(probabilities, moved)[0]
    assert_close(projected, split_over_atoms(probabilities[0], moved[0]), **CLOSE)
    assert projected.sum().item() == pytest.approx(1) and projected.min() >= 0
    assert head.project(probabilities, moved * math.nan).isnan().any()


FLASH_SAC = {"torso": "residual", "log_std": "tanh", "joint_actor_batch": True}


@pytest.mark.parametrize("options", [{"reward_scale": "deviation"}, FLASH_SAC], ids=["xqc", "flash_sac"])
def test_one_update_of_xqc(options):
    case = Case("xqc", temperature=0.2, tau=0.1, **options)
    agent, batch, flash = case.agent, case.batch(ROWS), options is FLASH_SAC
    batch.discount[0], batch.extra["running_return"] = 0, 20 + torch.randn(ROWS)
    drift(agent.target_critic)
    for name, statistic in agent.named_buffers():
        if name.endswith((".mean", ".variance")) and not name.startswith("returns"):
            statistic.uniform_(0.5, 1.5)
    before, obs, next_obs = copy.deepcopy(agent), batch.obs["obs"], batch.next_obs["obs"]
    torch.manual_seed(1)
    update = agent.update(batch)

    torch.manual_seed(1)
    returns, atoms = batch.extra["running_return"], torch.linspace(-5, 5, 101)
    divisor = returns.max() / 5 if flash else returns.std(correction=0)
    with torch.no_grad():
        next_action, log_prob = draw_action(plain_torso(before.actor, next_obs, by_batch=False), flash)
        both = torch.cat([torch.cat([obs, batch.action], 1), torch.cat([next_obs, next_action], 1)])
        following = plain_torso(before.target_critic, both, by_batch=True)[:, ROWS:].softmax(2)
    logits, loss, errors = plain_torso(before.critic, both, by_batch=True)[:, :ROWS], 0, []
    for row in range(ROWS):
        least = min(following[:, row], key=lambda p: p @ atoms)
        moved = batch.reward[row] / divisor + batch.discount[row] * (atoms - 0.2 * log_prob[row])
        target = split_over_atoms(least, moved)
        loss += batch.weight[row] * sum(F.cross_entropy(own, target) for own in logits[:, row]) / ROWS
        errors.append((logits[:, row].softmax(1) @ atoms - target @ atoms).abs().mean())
    assert_close(update.metrics["loss/critic"], loss, **CLOSE)
    assert_close(update.td_error, torch.stack(errors), **CLOSE)
    assert_first_step_followed(agent.optimizers["critic"], loss, before.critic.parameters())
    expected = 0.99 * before.critic.input_norm.mean + 0.01 * both.mean(0)  # once: the actor's pass moved nothing
    assert_close(agent.critic.input_norm.mean, expected)

    seen = torch.cat([obs, next_obs]) if flash else obs
    action, log_prob = draw_action(plain_torso(before.actor, seen, by_batch=True)[:ROWS], flash)
    q = plain_torso(agent.critic, torch.cat([obs, action], 1), by_batch=False).softmax(2) @ atoms
    loss = (batch.weight * (0.2 * log_prob - q.min(0).values)).mean()
    assert_close(update.metrics["loss/actor"], loss, **CLOSE)
    assert_first_step_followed(agent.optimizers["actor"], loss, before.actor.parameters())
    log_temperature = torch.tensor(math.log(0.2), requires_grad=True)
    loss = (batch.weight * log_temperature.exp() * (-log_prob.detach() - 2 * -0.5)).mean()
    assert_first_step_followed(agent.optimizers["temperature"], loss, [log_temperature])

    for name, online in agent.critic.named_parameters():  # averaged after the projection, and not projected again
        assert_close(
            agent.target_critic.get_parameter(name), before.target_critic.get_parameter(name).lerp(online, 0.1)
        )


@pytest.mark.parametrize("torso", ["batch_norm", "residual"])
def test_xqc_keeps_its_weights_at_length_1_and_its_biases_free(torso):
    case = Case("xqc", torso=torso, lr=0.1)
    for updates in range(3):
        for network in (case.agent.actor, case.agent.critic):
            for matrix in (network.weight, *(linear.weight for linear in network.linears)):
                assert_close(matrix.norm(dim=-2), torch.ones_like(matrix[..., 0, :]))
            assert bool(network.bias.any()) == bool(updates)
            joined = torch.cat([network.norms[1].scale, network.norms[1].bias], -1).norm(dim=-1)
            assert torch.allclose(joined, torch.tensor(4.0)) == (torso == "residual" or not updates)
        case.update()


def test_xqc_moves_the_actors_statistics_at_every_update_and_its_weights_at_every_third():
    case, moved = Case("xqc"), []
    for _ in range(4):
        before = case.agent.weights()
        case.update()
        names = changed(before, case.agent.weights())
        moved.append(("actor.norms.1.variance" in names, "actor.weight" in names, "log_temperature" in names))
    assert moved == [(True, True, True), (True, False, False), (True, False, False), (True, True, True)]


def test_xqcs_first_priorities_are_each_rows_own_error_in_scaled_rewards():
    case = Case("xqc", reward_scale=4.0)
    agent, batch = case.agent, case.batch(ROWS)
    batch.discount.zero_()
    q = plain_torso(agent.critic, torch.cat([batch.obs["obs"], batch.action], 1), False).softmax(2) @ agent.head.atoms
    before = agent.state()
    assert_close(agent.td_error(batch), (q - batch.reward / 4).abs().mean(0), **CLOSE)
    assert not changed(before, agent.state()) and not case.settings.measures_returns


def observed(reward, discount, **extra):
    return Transitions({}, None, reward, {}, discount, None, extra)


def with_returns(returns):
    return observed(0 * returns, 0 * returns, running_return=returns)


def test_rewards_are_divided_by_the_deviation_of_all_returns_or_enough_to_fit_the_largest():
    returns, plain, bounded = torch.randn(20, 50) + torch.arange(20)[:, None] / 10, ReturnScale(None), ReturnScale(5)
    for batch in returns:
        plain.observe(with_returns(batch))
        bounded.observe(with_returns(batch))
    assert plain.divisor == bounded.divisor == pytest.approx(returns.std(correction=0).item())
    for batch in (torch.tensor([-100.0, *[0] * 49]), returns[0]):
        bounded.observe(with_returns(batch))
        assert bounded.divisor == 20


@pytest.mark.parametrize("relabelled", [False, True])
def test_the_scale_fits_the_values_past_a_time_limit(relabelled):
    """A reward of 1 a step is worth 1 / (1 - γ) in every state, though an episode of 20 steps returns under 20."""
    discounts = 0.99 ** torch.arange(1.0, 21)
    returns = (1 - discounts) / 0.01
    extra = {"return_to_go": returns, "final_discount": discounts} if relabelled else {"running_return": returns}
    scale = ReturnScale(5)
    scale.observe(observed(torch.ones(20), torch.full((20,), 0.99), **extra))
    assert scale.divisor == pytest.approx(100 / 5, rel=1e-4)


def test_a_few_rare_rewards_in_one_batch_are_not_taken_for_the_average():
    reward = 10.0 * (torch.arange(32) < 3)
    scale = ReturnScale(2)
    scale.observe(observed(reward, torch.full((32,), 0.99), running_return=reward))
    assert scale.divisor == 10 / 2


def test_fine_tuning_measures_the_reward_scale_anew():
    earlier, case = Case("xqc").agent, Case("xqc")
    earlier.returns.observe(with_returns(torch.tensor([0.0, 1e6])))
    case.agent.start_from(earlier.weights())
    case.update()
    assert case.agent.returns.divisor < 3


def test_xqcs_encoder_gets_no_gradient_for_a_shift_that_batch_norm_undoes():
    case, gradients = Case("xqc", obs=image(12, 12, 3)), []

    def watch(_module, _inputs, features):
        if features.requires_grad:
            features.register_hook(gradients.append)

    case.agent.encoder.register_forward_hook(watch)
    case.update()
    (gradient,) = gradients
    assert gradient.sum(0).abs().max() < 1e-3 * gradient.abs().max()


def test_one_update_of_tqc():
    case = Case("tqc", quantiles=5, drop=2, temperature=0.2)
    agent, batch = case.agent, case.batch(ROWS)
    drift(agent.critic, agent.target_critic)
    agent.target_critic.last[1].data[0] += 3  # so that dropping from the pool is unlike dropping from each
    before, obs, next_obs = copy.deepcopy(agent), batch.obs["obs"], batch.next_obs["obs"]
    torch.manual_seed(1)
    first_priorities = agent.td_error(batch)
    torch.manual_seed(1)
    update = agent.update(batch)

    torch.manual_seed(1)
    with torch.no_grad():
        next_action, log_prob = draw_action(before.actor(next_obs))
        following = before.target_critic(torch.cat([next_obs, next_action], 1))
    quantiles, loss, errors = before.critic(torch.cat([obs, batch.action], 1)), 0, []
    for row in range(ROWS):
        kept = torch.tensor(sorted(following[:, row].flatten().tolist())[:6])
        targets = batch.reward[row] + batch.discount[row] * (kept - 0.2 * log_prob[row])
        pairs = torch.stack([huber_pairs(own, (0.1, 0.3, 0.5, 0.7, 0.9), targets) for own in quantiles[:, row]])
        loss += batch.weight[row] * pairs.mean() / ROWS
        errors.append((quantiles[:, row].mean(1) - targets.mean()).abs().mean())
    assert_close(update.metrics["loss/critic"], loss, **CLOSE)
    assert_close([update.td_error, first_priorities], [torch.stack(errors)] * 2, **CLOSE)
    assert_first_step_followed(agent.optimizers["critic"], loss, before.critic.parameters())

    action, log_prob = draw_action(before.actor(obs))
    loss = (batch.weight * (0.2 * log_prob - agent.critic(torch.cat([obs, action], 1)).mean((0, 2)))).mean()
    assert_first_step_followed(agent.optimizers["actor"], loss, before.actor.parameters())


def noisy_weights(head, noisy=True):
    layers = []
    for layer in (*head.value, *head.advantage):
        noise = torch.randn(sum(layer.weight.shape)) * noisy
        of_input, of_output = (noise.sign() * noise.abs().sqrt()).split(list(layer.weight.shape))
        layers.append(
            (layer.weight + layer.weight_std * of_input.outer(of_output), layer.bias[0] + layer.bias_std[0] * of_output)
        )
    return layers


def implicit_quantiles(head, layers, features, levels):
    """(B, N, actions)"""

    def one(state, level):
        x = state * head.embedding(torch.cos(math.pi * torch.arange(64) * level)).relu()
        value, advantage = ((x @ w1 + b1).relu() @ w2 + b2 for (w1, b1), (w2, b2) in (layers[:2], layers[2:]))
        return value + advantage - advantage.mean()

    return torch.stack([torch.stack([one(x, t) for t in row]) for x, row in zip(features, levels, strict=True)])


def test_one_update_of_btr():
    rows, case = 24, Case("btr", action=spaces.Discrete(3, start=-1), hidden=(16,), quantiles=4, grad_clip=None)
    agent, batch = case.agent, case.batch(rows)
    drift(agent.critic, agent.critic, agent.target_critic)
    before, obs, next_obs = copy.deepcopy(agent), batch.obs["obs"], batch.next_obs["obs"]
    torch.manual_seed(1)
    first_priorities = agent.td_error(batch)
    torch.manual_seed(1)
    update = agent.update(batch)

    def scaled_log_policy(q):
        return q - 0.03 * (q / 0.03).logsumexp(0)

    torch.manual_seed(1)
    online, target = before.critic.head, before.target_critic.head
    layers, levels = noisy_weights(online), torch.rand(rows, 4)
    quantiles = implicit_quantiles(online, layers, obs, levels)
    with torch.no_grad():
        q = implicit_quantiles(online, layers, obs, torch.rand(rows, 4)).mean(1)
        next_levels = torch.rand(rows, 4)
        following = implicit_quantiles(target, noisy_weights(target), next_obs, next_levels)
    loss, priorities, bonuses = 0, [], []
    for row, action in enumerate(batch.action + 1):
        next_q = following[row].mean(0)
        soft = torch.stack([(next_q / 0.03).softmax(0) @ (z - scaled_log_policy(next_q)) for z in following[row]])
        bonuses.append(scaled_log_policy(q[row])[action])
        targets = batch.reward[row] + 0.9 * bonuses[-1].clamp(-1, 0) + batch.discount[row] * soft
        own = quantiles[row, :, action]
        loss += batch.weight[row] * huber_pairs(own, levels[row], targets).sum(0).mean() / rows
        priorities.append(sum((targets - z).abs().mean() for z in own))
    assert min(bonuses) < -1 < max(bonuses)
    assert_close(update.metrics["loss/critic"], loss, **CLOSE)
    assert_close([update.td_error, first_priorities], [torch.stack(priorities)] * 2, **CLOSE)
    assert_first_step_followed(agent.optimizers["critic"], loss, before.critic.parameters())


def test_btr_explores_by_its_noise_and_is_evaluated_without_it():
    case = Case("btr", hidden=(16,))
    head, obs = case.agent.critic.head, case.draw(case.obs, 8)
    for layer, inputs in zip(head.advantage, (5, 16), strict=True):
        assert layer.weight.abs().max() <= inputs**-0.5
        assert_close(layer.weight_std.unique(), torch.tensor([0.5 * inputs**-0.5]))
    assert len({tuple(case.agent.act(obs, True).tolist()) for _ in range(10)}) > 1
    drift(head)
    middles, random = ((torch.arange(32) + 0.5) / 32).expand(8, -1), torch.get_rng_state()
    actions = case.agent.act(obs, False)
    assert torch.equal(random, torch.get_rng_state())
    assert_close(actions, implicit_quantiles(head, noisy_weights(head, False), obs["obs"], middles).mean(1).argmax(1))


def test_btr_copies_its_target_on_time():
    case, copied = Case("btr", target_every=3), []
    for _ in range(6):
        case.update()
        copied.append(
            torch.equal(case.agent.critic.head.embedding.weight, case.agent.target_critic.head.embedding.weight)
        )
    assert copied == [False, False, True] * 2
