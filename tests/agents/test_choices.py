"""Masks, branches and mixed actions, against loops over every row and every joint action."""

import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from distreplay.agents.summary import summarize
from distreplay.core.actions import ActionParts
from distreplay.core.spaces import ActionMask, Space
from tests.agents.test_recurrent import sequences
from tests.support.agents import RECURRENT, Case, vector
from tests.support.buffers import assert_follows

SIZES, STARTS = (2, 4, 3), (0, -1, 5)
BRANCHES = spaces.MultiDiscrete(SIZES, start=STARTS)
SLICES = [slice(0, 2), slice(2, 6), slice(6, 9)]
MIXED = spaces.Tuple([spaces.Discrete(2), spaces.Box(1, 3, (2,)), spaces.MultiDiscrete(SIZES[1:], start=STARTS[1:])])
OBS = spaces.Dict(state=vector(5), legal=spaces.MultiBinary(9))


def masked_case(name, action=BRANCHES, **options):
    space = Space(Space.of(action, "action").tree, "action", ActionMask("legal", {"legal": 9}))
    case = Case(name, OBS, space, **options)
    with torch.no_grad():
        for key, weight in case.agent.target_critic.named_parameters():
            weight += 0.3 * torch.randn_like(weight) * ("std" not in key)
    return case


def allowed(mask, part):
    return [i for i, flag in enumerate(mask[part]) if flag] or [0]


def counted(mask):
    """The branches that have a legal choice, or all if none has."""
    return [k for k, part in enumerate(SLICES) if mask[part].any()] or [0, 1, 2]


def features(case, obs):
    return case.agent.encoder(case.agent.inputs.clean(obs))


@pytest.mark.parametrize("double", [False, True])
def test_dqn_bootstraps_from_the_mean_of_each_branchs_best_legal_choice(double):
    case = masked_case("dqn", double=double, huber=False)
    agent, batch = case.agent, case.batch(32)

    def branches(network, obs, row):
        out = network(features(case, obs))[row].detach()
        return [out[0] + out[1:][part] - out[1:][part].mean() for part in SLICES]

    errors = []
    for row in range(32):
        later, online = (branches(network, batch.next_obs, row) for network in (agent.target_critic, agent.critic))
        best = [
            later[k][max(allowed(batch.next_obs["legal"][row], part), key=(online if double else later)[k].__getitem__)]
            for k, part in enumerate(SLICES)
        ]
        value = torch.stack(best)[counted(batch.next_obs["legal"][row])].mean()
        target = batch.reward[row] + batch.discount[row] * value
        taken = [q[batch.action[row, k] - STARTS[k]] for k, q in enumerate(branches(agent.critic, batch.obs, row))]
        errors.append(torch.stack(taken)[counted(batch.obs["legal"][row])] - target)
    assert_close(agent.td_error(batch), torch.stack([error.abs().mean() for error in errors]))
    squares = torch.stack([error.square().mean() for error in errors])
    assert_close(agent.update(batch).metrics["loss/critic"], (squares * batch.weight).mean())


def test_btr_takes_its_softmax_over_the_legal_choices_alone():
    case = masked_case("btr", noise=0, softmax_temperature=0.5)
    agent, batch = case.agent, case.batch(16)
    agent.levels = lambda features: torch.linspace(0.1, 0.9, 8).expand(len(features), -1)

    def quantiles(critic, obs):
        hidden = critic(features(case, obs))
        return critic.head(hidden, agent.levels(hidden), critic.head.draw(False)).detach()

    now, later, expected = quantiles(agent.critic, batch.obs), quantiles(agent.target_critic, batch.next_obs), []
    for row in range(16):
        bonus = value = 0
        present, present_later = (counted(obs["legal"][row]) for obs in (batch.obs, batch.next_obs))
        for k, part in enumerate(SLICES):
            legal, taken = allowed(batch.obs["legal"][row], part), batch.action[row, k] - STARTS[k]
            logs = dict(zip(legal, (now[row, part][legal].mean(1) / 0.5).log_softmax(0), strict=True))
            bonus += 0.9 * max(0.5 * logs.get(int(taken), -math.inf), -1) * (k in present) / len(present)
            kept = later[row, part][allowed(batch.next_obs["legal"][row], part)]
            logs = (kept.mean(1) / 0.5).log_softmax(0)[:, None]
            value += (logs.exp() * (kept - 0.5 * logs)).sum(0) * (k in present_later) / len(present_later)
        expected.append(batch.reward[row] + bonus + batch.discount[row] * value)
    found, _, targets = agent.compare(batch, agent.inputs.clean(batch.obs), agent.inputs.clean(batch.next_obs))
    assert_close(targets, torch.stack(expected))
    assert_close(found[2].detach(), now[torch.arange(16), 6 + batch.action[:, 2] - 5])
    assert (
        agent.update(batch).td_error.isfinite().all()
        and np.isfinite(agent.weights()["critic.head.value.0.weight"]).all()
    )


def test_sac_takes_the_exact_expectation_over_all_legal_joint_choices():
    case = masked_case("sac", MIXED, temperature=0.5)
    agent, batch = case.agent, case.batch(8)
    agent.log_temperature[1] = math.log(0.2)
    seen = features(case, batch.next_obs)
    out = agent.actor(seen).detach()
    torch.manual_seed(1)
    unit = (out[:, :2] + out[:, 2:4].exp() * torch.randn(8, 2)).tanh()
    normal = torch.distributions.Normal(out[:, :2], out[:, 2:4].exp())
    density = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform()).log_prob(unit)
    later, expected = agent.target_critic(torch.cat([seen, unit], 1)), []
    for row in range(8):
        legal = [[part.start + i for i in allowed(batch.next_obs["legal"][row], part)] for part in SLICES]
        joint = list(itertools.product(*legal))
        chances = torch.stack([out[row, 4:][list(places)].sum() for places in joint]).softmax(0)
        present = counted(batch.next_obs["legal"][row])
        values = sum(
            chance * later[:, row, list(places)][:, present].mean(1)
            for chance, places in zip(chances, joint, strict=True)
        )
        soft = values.min() - 0.5 * density[row].sum() - 0.2 * (chances * chances.log()).sum()
        expected.append(batch.reward[row] + batch.discount[row] * soft)
    torch.manual_seed(1)
    assert_close(agent.target(batch, agent.inputs.clean(batch.next_obs)), torch.stack(expected), atol=1e-4, rtol=1e-4)

    seen, action = features(case, batch.obs), batch.action
    places = action[:, [0, 3, 4]].long() - torch.tensor(STARTS) + torch.tensor([0, 2, 6])
    outputs = agent.critic(torch.cat([seen, action[:, 1:3].float() - 2], 1))
    assert_close(agent.q(seen, action), outputs.gather(2, places.expand(2, -1, -1)).mean(2))
    agent.update(batch)
    assert all(np.isfinite(array).all() for array in agent.state().values())


@pytest.mark.parametrize("name", ["dqn", "btr", "sac", "r2d2", "recurrent_sac"])
def test_an_absent_branch_is_not_trained(name):
    """Whatever choice is stored for it, and whatever the networks give for it, an update reports the same."""

    def update(choice, shift):
        case = masked_case(name, **{"cell_width": 6} if name in RECURRENT else {})
        torch.manual_seed(1)
        batch = sequences(case) if name in RECURRENT else case.batch(16)
        for obs in (batch.obs, getattr(batch, "next_obs", batch.obs)):
            obs["legal"][..., 0] = 1
            obs["legal"][..., 6:] = 0
        batch.action[..., 2] = choice
        outputs = [weight for weight in case.agent.parameters() if weight.shape[-1] in (9, 10) and name != "btr"]
        with torch.no_grad():
            for weight in outputs:
                weight[..., -3] += shift
        outputs = [weight for weight in outputs if weight.requires_grad]  # not the targets
        before = [weight[..., -3:].clone() for weight in outputs]
        found = case.agent.update(batch)
        assert all(weight[..., -3:].allclose(old) for weight, old in zip(outputs, before, strict=True))
        return found.td_error, found.metrics["loss/critic"], found.metrics["agent/q"]

    # A recurrent agent reads its last action. All of btr's outputs centre its advantages, so they are left alone.
    assert_close(update(5 if name in RECURRENT else 7, 100), update(5, 0))


def test_sac_brings_the_entropy_of_its_choices_to_its_share():
    case = Case("sac", action=spaces.Discrete(4), lr=0.02, choice_entropy=0.5, temperature=0.3)
    entropies = []
    for _ in range(500):
        batch = case.batch(32)
        batch.reward, batch.discount = batch.action / 4, torch.zeros(32)
        entropies.append(case.agent.update(batch).metrics["agent/choice_entropy"])
    assert np.mean(entropies[-100:]) == pytest.approx(0.5 * math.log(4), rel=0.15)


def test_sac_explores_by_its_policy_within_the_mask():
    case = masked_case("sac", spaces.Discrete(9))
    obs = {"state": torch.ones(4000, 5), "legal": torch.tensor([0, 1, 1, 0, 0, 1, 0, 0, 1]).expand(4000, -1)}
    case.agent.actor.last[1].data += torch.linspace(0, 2, 9)
    assert_follows(case.agent.act(obs, True), case.agent.actor(features(case, obs))[0].detach().exp() * obs["legal"][0])


@pytest.mark.parametrize(("name", "action"), [("dqn", BRANCHES), ("btr", BRANCHES), ("sac", BRANCHES), ("sac", MIXED)])
def test_every_action_is_legal_and_in_its_space(name, action):
    case = masked_case(name, action)
    obs, parts = case.draw(case.obs, 200), ActionParts(case.action)
    built = sum(param.numel() for param in case.agent.parameters() if param.requires_grad)
    assert summarize(case.settings, case.obs, case.action, 8).parameters == built
    legal = obs["legal"].numpy() != 0
    absent = np.stack([~legal[:, part].any(1) for part in SLICES], 1)
    for chosen in (case.agent.act(obs, False), case.agent.act(obs, True), parts.random(200, case.rng, legal)):
        chosen = parts.leaf.as_actions(np.asarray(chosen))
        assert all(action.contains(parts.for_env(row)) for row in chosen)
        places = chosen[:, parts.choice_columns].astype(int) - STARTS + [0, 2, 6]
        assert np.take_along_axis(legal, places, 1)[~absent].all()
        assert (places == [0, 2, 6])[absent].all() and absent.any(0).all()


def test_random_actions_are_uniform_among_the_legal_ones():
    legal = np.tile([1, 1, 0, 1, 1, 1, 0, 0, 1], (6000, 1)) != 0
    drawn = ActionParts(Space.of(BRANCHES, "action")).random(6000, np.random.default_rng(0), legal) - STARTS
    assert_follows(drawn[:, 0] * 4 + drawn[:, 1], [0, 1, 1, 1] * 2)
    assert (drawn[:, 2] == 2).all()


@pytest.mark.parametrize(
    ("name", "action", "words"),
    [
        ("dqn", MIXED, "Use sac or recurrent_sac"),
        ("td3", BRANCHES, "Use dqn, btr, sac, r2d2"),
        ("r2d2", vector(2), "Use sac, td3"),
        ("sac", spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, np.inf, (1,))), "env.action_bounds"),
    ],
)
def test_an_action_that_an_agent_cannot_serve_is_refused_with_the_way_out(name, action, words):
    with pytest.raises(ValueError, match=words):
        Case(name, action=action)
