"""Each agent's arithmetic, against the papers' formulas written out with plain torch."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions
from torch.testing import assert_close

from distreplay.agents.algorithms.sac_settings import SelfImitationSettings
from distreplay.agents.networks import heads
from distreplay.agents.optimizers import Adam
from tests.support.agents import SETTINGS, Case, changed, drift, image, masked, vector


def q_of(critic, obs, action):
    return critic(torch.cat([obs, action], 1))[..., 0]


def test_agents_and_the_learner_import_without_ray_pydantic_gymnasium_or_kornia():
    code = (
        "import sys, distreplay.learning.learner; print({'ray', 'pydantic', 'gymnasium', 'kornia'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_adam_agrees_with_torchs_with_clipping():
    ours, theirs = (torch.nn.Parameter(torch.linspace(-2, 3, 6).view(2, 3)) for _ in range(2))
    mine, reference = Adam([ours], 0.05, grad_clip=3.0), torch.optim.Adam([theirs], 0.05)
    for _ in range(30):
        mine.minimize((ours**4).sum())
        reference.zero_grad()
        (theirs**4).sum().backward()
        torch.nn.utils.clip_grad_norm_([theirs], 3.0)
        reference.step()
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("double", [True, False])
def test_dqn_target_and_weighted_loss(double):
    case = Case("dqn", action=spaces.Discrete(3, start=-1), double=double, huber=False)
    agent, batch = case.agent, case.batch(64)
    drift(agent.target_critic)

    def dueling(critic, obs):
        out = critic(obs["obs"]).detach()
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)

    best = dueling(agent.critic if double else agent.target_critic, batch.next_obs).argmax(1)
    target = batch.reward + batch.discount * dueling(agent.target_critic, batch.next_obs)[range(64), best]
    error = dueling(agent.critic, batch.obs)[range(64), batch.action + 1] - target
    assert_close(agent.td_error(batch), error.abs())
    update = agent.update(batch)
    assert_close(update.td_error, error.abs())
    assert_close(update.metrics["loss/critic"], (batch.weight * error**2).mean())


def test_sac_target_uses_the_squashed_density_and_the_lesser_critic():
    case = Case("sac", temperature=0.3)
    agent, batch = case.agent, case.batch()
    drift(agent.target_critic)
    torch.manual_seed(1)
    mean, log_std = agent.actor(batch.next_obs["obs"]).chunk(2, 1)
    action = (mean + log_std.exp() * torch.randn_like(mean)).tanh()
    policy = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    value = q_of(agent.target_critic, batch.next_obs["obs"], action).amin(0) - 0.3 * policy.log_prob(action).sum(1)
    error = q_of(agent.critic, batch.obs["obs"], batch.action) - (batch.reward + batch.discount * value)
    torch.manual_seed(1)
    assert_close(agent.update(batch).metrics["loss/critic"], (batch.weight * error**2).mean(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("entropy", "rises"), [(50.0, True), (-50.0, False)])
def test_the_temperature_moves_towards_the_target_entropy(entropy, rises):
    case = Case("sac", target_entropy=entropy)
    case.update()
    assert (case.agent.log_temperature.item() > 0) == rises


def test_td3_delays_its_actor_and_clones_behaviour():
    case = Case("td3", behaviour_cloning=2.5, target_noise=0.0)
    agent, batch = case.agent, case.batch()
    obs, following = batch.obs["obs"], batch.next_obs["obs"]
    drift(agent.target_actor, agent.target_critic)
    value = q_of(agent.target_critic, following, agent.target_actor(following).tanh()).amin(0)
    error = q_of(agent.critic, obs, batch.action) - batch.reward - batch.discount * value
    assert_close(agent.td_error(batch), error.abs().mean(0))
    action = agent.actor(obs).tanh()
    q = q_of(agent.critic, obs, action)[0]
    assert_close(
        agent.actor_losses(obs, batch.action), ((action - batch.action) ** 2).mean(1) - 2.5 * q / q.abs().mean()
    )
    moves = []
    for _ in range(4):
        before = agent.weights()
        case.update()
        moves.append(any(name.startswith("actor") for name in changed(before, agent.weights())))
    assert moves == [True, False, True, False]


@pytest.mark.parametrize("name", SETTINGS)
def test_rows_of_weight_zero_teach_nothing(name):
    case = Case(name)
    batch = replace(masked(case, case.batch()), weight=torch.zeros(8))
    further = {name: replace(other, weight=torch.zeros(8)) for name, other in case.further().items()}
    before = [parameter.clone() for parameter in case.agent.parameters()]
    case.agent.update(batch, **further)
    rounding = 1e-6 if name == "xqc" else 0  # of normalising its weights again
    assert_close(list(case.agent.parameters()), before, atol=rounding, rtol=0)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_loaded_state_goes_on_exactly(name):
    obs = spaces.Dict(camera=image(16, 20, 3), joints=vector(3, dtype=np.float64), gear=spaces.Discrete(4))
    first, second = (Case(name, obs, seed=seed, normalize=True) for seed in (0, 1))
    for _ in range(3):
        first.agent.update(masked(first, first.batch()), **first.further())
    second.agent.load_state(first.agent.state())
    batch, further = masked(first, first.batch()), first.further()
    for case in (first, second):
        torch.manual_seed(2)
        case.agent.update(batch, **further)
    assert not changed(first.agent.state(), second.agent.state())


def test_actions_span_the_envs_bounds():
    case = Case("sac", action=spaces.Box(np.float32([0, -10]), np.float32([1, 30])))
    case.agent.actor.start_at(0.0)
    assert case.agent.act(case.draw(case.obs, 1), False).tolist() == [[0.5, 10]]


def test_a_masked_step_gives_its_sunrise_member_no_gradient():
    def members_after(reward):
        case = Case("sunrise", members=3, backup_temperature=0.0)
        batch = case.batch(6)
        batch.extra["mask"] = torch.ones(6, 3, dtype=torch.bool)
        batch.extra["mask"][2, 1] = False
        batch.reward[2], batch.obs["obs"][2] = reward, reward
        for _ in range(2):
            case.agent.update(batch)
        return case.agent.weights()

    one, other = members_after(0.0), members_after(50.0)
    for name in ("critic.weight0", "critic.bias2", "actor.weight0", "log_temperature"):
        same = [np.array_equal(a, b) for a, b in zip(one[name], other[name], strict=True)]
        assert same == [False, True, False] * (len(same) // 3), name


def test_sunrise_weighs_backups_by_spread_and_acts_by_ucb():
    case = Case("sunrise", members=3, ucb=2.0)
    agent, batch = case.agent, case.batch(32)
    drift(agent.critic, agent.target_critic, agent.actor)
    obs = batch.next_obs["obs"]

    torch.manual_seed(1)
    actions = heads.squashed_sample(*heads.gaussian(agent.actor(obs)))[0].detach()
    own = torch.stack([q_of(agent.target_critic, obs, actions[i]).view(2, 3, 32)[:, i].amin(0) for i in range(3)])
    torch.manual_seed(1)
    assert_close(
        agent.backups(batch, agent.inputs.clean(batch.next_obs))[1], torch.sigmoid(-20 * own.std(0, correction=0)) + 0.5
    )

    judged = torch.stack([q_of(agent.critic, obs, action).view(2, 3, 32).mean(0) for action in actions])
    best = (judged.mean(1) + 2 * judged.std(1, correction=0)).argmax(0)
    torch.manual_seed(1)
    assert_close(agent.act(batch.next_obs, True), actions[best, range(32)])
    assert_close(agent.act(batch.next_obs, False), agent.actor(obs)[..., :2].tanh().mean(0).detach())


def test_self_imitation_bootstraps_and_learns_only_from_better_returns():
    case = Case("sac", self_imitation=SelfImitationSettings(), temperature=1e-9)
    agent, aux = case.agent, case.batch(3)
    agent.critic.start_at(1.0)
    agent.target_critic.start_at(-10.0)
    aux.extra = {"return_to_go": torch.tensor([4.0, 0.5, 4.0]), "final_discount": torch.tensor([0, 0, 0.5])}
    aux.final_obs = aux.next_obs
    mean, log_std = agent.actor(aux.obs["obs"]).detach().chunk(2, 1)
    policy = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    update = agent.update(case.batch(), aux)
    assert_close(update.priorities["self_imitation"], torch.tensor([3.0, 0, 0]))
    assert_close(update.metrics["loss/imitation_critic"], 0.1 * 0.5 * 9 * aux.weight[0] / 3)
    assert_close(update.metrics["loss/imitation_actor"], -policy.log_prob(aux.action)[0].sum() * aux.weight[0])


def test_self_imitation_compares_returns_with_values_that_hold_no_entropy():
    case = Case("sac", self_imitation=SelfImitationSettings(), temperature=50)
    agent, aux = case.agent, case.batch()
    agent.critic.start_at(2.0)
    agent.target_critic.start_at(2.0)
    aux.extra, aux.final_obs = {"return_to_go": torch.ones(8), "final_discount": torch.full((8,), 0.5)}, aux.next_obs
    batch = case.batch()
    update = agent.update(batch, aux)
    assert_close(update.priorities["self_imitation"], torch.zeros(8))
    assert_close(update.td_error, (batch.reward + 2 * batch.discount - 2).abs())


def test_drq_averages_its_target_over_views():
    def spread(views):
        case = Case("drq", target_views=views, loss_views=views, lr=1e-12, temperature=1e-9)
        drift(case.agent.target_critic)
        batch = case.batch()
        batch.reward += 100  # so that no error changes sign
        return torch.stack([case.agent.update(batch).td_error for _ in range(60)]).var(0).mean()

    assert spread(1) / spread(4) == pytest.approx(4, rel=0.4)


def test_ksl_sums_its_latent_loss_over_the_steps_in_the_mask():
    case = Case("ksl", augment=())
    agent, aux = case.agent, case.further(1)["windows"]
    drift(agent.momentum_encoder)
    aux.mask[0, 2] = False
    frames = [agent.inputs.clean({"obs": aux.obs["obs"][:, t]}) for t in range(4)]
    latent, total = agent.encoder(frames[0]), 0
    for t in range(2):
        latent = agent.transition(torch.cat([latent, aux.action[:, t]], 1))
        true = agent.momentum_projection(agent.momentum_encoder(frames[t + 1]))
        total += 2 - 2 * torch.cosine_similarity(agent.prediction(agent.projection(latent)), true)[0]
    assert_close(agent.latent_loss(aux), total)


def test_an_image_reaches_the_network_the_same_in_either_layout():
    pixels = torch.randint(256, (1, 36, 48, 3), dtype=torch.uint8)
    (last,) = Case("drq", image(36, 48, 3)).agent.inputs.clean({"obs": pixels})
    (first,) = Case("drq", image(3, 36, 48)).agent.inputs.clean({"obs": pixels.permute(0, 3, 1, 2)})
    assert first.shape == (1, 3, 36, 48) and torch.equal(first, last)
    assert torch.corrcoef(torch.stack([first.flatten(), pixels.permute(0, 3, 1, 2).flatten().float()]))[0, 1] > 0.9999
    with pytest.raises(ValueError, match="image_layout"):
        Case("drq", image(16, 16, 16))
