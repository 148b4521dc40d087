"""Torsos and encoders against torch's own layers, and every torso in every agent."""

import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch.testing import assert_close

from distreplay.agents.networks.encoders import ConvEncoder, SpectralConv
from distreplay.agents.networks.settings import EncoderSettings, ResidualEncoderSettings
from distreplay.agents.networks.torsos import TORSOS, BatchNormMLP
from distreplay.agents.summary import summarize
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from tests.support.agents import SETTINGS, Case, changed, drift, image, masked, plain_torso


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize("name", ["layer_norm", "batch_norm", "residual"])
def test_a_torsos_outputs_and_gradients_are_those_of_torchs_layers(name, members):
    torch.manual_seed(0)
    torso, x = TORSOS[name](5, (8, 8), 2, members), torch.randn(16, 5, requires_grad=True)
    drift(torso)
    for statistics in ("train", "batch", "running"):
        ours, theirs = torso(x, statistics), plain_torso(torso, x, statistics != "running")
        assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        scale, inputs = torch.randn_like(ours), [x, *torso.parameters()]
        assert_close(*(torch.autograd.grad((y * scale).sum(), inputs) for y in (ours, theirs)), atol=1e-3, rtol=1e-3)


def test_only_a_differentiated_pass_in_training_moves_the_running_statistics():
    torso, x = BatchNormMLP(5, (8,), 2), torch.randn(16, 5) * 3 + 1
    with torch.no_grad():
        assert_close(torso(x), plain_torso(torso, x, False))
    assert_close(torso.eval()(x), plain_torso(torso, x, False))
    torso.train()(x, "batch")
    assert not torso.input_norm.mean.any()
    assert_close(torso(x), plain_torso(torso, x, True))
    assert_close(torso.input_norm.mean[0], 0.01 * x.mean(0))
    assert_close(torso.input_norm.variance[0], 0.99 + 0.01 * x.var(0, correction=0))


@pytest.mark.parametrize(("torso", "activation"), [*zip(TORSOS, ("tanh", "elu", "relu", "silu"), strict=True)])
@pytest.mark.parametrize("name", SETTINGS)
def test_every_agent_takes_every_torso(name, torso, activation):
    case = Case(name, torso=torso, activation=activation, hidden=(8, 8, 8))
    agent, before = case.agent, case.agent.weights()
    built = sum(param.numel() for param in agent.parameters() if param.requires_grad)
    assert summarize(case.settings, case.obs, case.action, 8).parameters == built
    agent.use_precision(torch.bfloat16)
    assert agent.update(masked(case, case.batch()), **case.further()).td_error.isfinite().all()
    moved = changed(before, agent.weights())
    assert {f"critic.{key}" for key, _ in agent.critic.named_parameters() if "weight" in key} <= moved

    agent.use_precision(torch.float32)
    before, obs = agent.state(), case.draw(case.obs, 4)
    assert_close(agent.act(obs, False)[:1], agent.act({"obs": obs["obs"][:1]}, False))
    assert agent.td_error(case.batch()).isfinite().all() and not changed(before, agent.state())


def test_the_activation_is_the_one_named():
    case = Case("dqn", activation="silu", hidden=(4,))
    (w1, b1), (w2, b2), x = *case.agent.critic.layers, torch.randn(3, 5)
    assert_close(case.agent.critic(x), F.silu(x @ w1 + b1) @ w2 + b2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.torso=residual agent.hidden=[8,16]", "agent.hidden must repeat one width"),
        ("agent.torso=residual agent.actor_hidden=[]", "agent.actor_hidden must repeat one width"),
        ("agent.torso=transformer", "agent.torso must be mlp, layer_norm, batch_norm or residual"),
        ("agent.name=btr agent.hidden=[]", "agent.hidden must have at least 1"),
        ("agent.name=tqc agent.quantiles=2", "agent.drop must be at most 1"),
        ("agent.name=xqc replay.reward_clip.high=1 replay.reward_clip.on=sum", "xqc would scale clipped rewards"),
        ("agent.name=xqc agent.reward_scale=0", "agent.reward_scale must be above 0"),
    ],
)
def test_parts_that_do_not_fit_are_refused_by_name(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("pendulum_sac", overrides.split())


def test_the_residual_encoder_is_the_papers():
    encoder, images = ConvEncoder(ResidualEncoderSettings(), 4, (84, 84)).eval(), torch.rand(2, 4, 84, 84)
    convs = iter(part for part in encoder.modules() if isinstance(part, torch.nn.Conv2d))

    def conv(x, spectral):
        layer = next(convs)
        largest = torch.linalg.matrix_norm(layer.weight.flatten(1), 2) if spectral else 1
        return F.conv2d(x, layer.weight / largest, layer.bias, padding=1)

    for part in encoder.modules():
        if isinstance(part, SpectralConv):
            left, _, right = torch.linalg.svd(part.weight.detach().flatten(1), full_matrices=False)
            part.left, part.right = left[:, :1], right[:1]
    x = images
    for _ in range(3):
        x = F.max_pool2d(conv(x, False), 3, 2, 1)
        for _ in range(2):
            x = x + conv(conv(x.relu(), True).relu(), True)
    assert x.shape == (2, 64, 11, 11) and encoder.width == 2304
    expected = F.adaptive_max_pool2d(x.relu(), 6).permute(0, 2, 3, 1).flatten(1)
    assert_close(encoder(images), expected, atol=1e-4, rtol=1e-4)


def test_the_pooled_encoder_sees_a_pattern_anywhere_and_can_tell_where():
    encoder = ConvEncoder(EncoderSettings(kind="pooled", channels=(4, 5), latent=None), 2, (12, 14))
    first, second = (part for part in encoder.modules() if isinstance(part, torch.nn.Conv2d))
    images = torch.zeros(2, 2, 12, 14)
    images[0, :, 4:6, 4:7] = images[1, :, 6:8, 7:10] = torch.rand(2, 2, 3)
    assert_close(*encoder(images))
    drift(first)
    rows = (torch.arange(12) / 11 - 0.5).view(12, 1).expand(2, 1, 12, 14)
    columns = (torch.arange(14) / 13 - 0.5).expand(2, 1, 12, 14)
    x = F.conv2d(torch.cat([images, rows, columns], 1), first.weight, first.bias, padding=1).relu()
    assert_close(encoder(images), torch.cat([x.amax((2, 3)), second(x).relu().amax((2, 3))], 1))
    assert not torch.allclose(*encoder(images))


@pytest.mark.parametrize("obs", [spaces.Box(0, 1, (5, 5, 1), bool), image(40, 33, 3)])
@pytest.mark.parametrize("latent", [None, 6])
def test_the_summary_counts_the_pooled_encoder(obs, latent):
    case = Case("dqn", obs, images=("obs",), encoder=EncoderSettings(kind="pooled", latent=latent), hidden=(8,))
    summary = summarize(case.settings, case.obs, case.action, 8)
    assert summary.parameters == sum(param.numel() for param in case.agent.parameters() if param.requires_grad)
    assert "pooled convolutions" in summary.parts[0] and case.update().td_error.isfinite().all()


def test_spectral_norm_follows_its_weight_in_training_alone():
    torch.manual_seed(0)
    conv, x = SpectralConv(4), torch.rand(1, 4, 3, 3)
    drift(conv)
    expected = F.conv2d(x, conv.weight / torch.linalg.matrix_norm(conv.weight.flatten(1), 2), conv.bias, padding=1)
    with torch.no_grad():
        assert torch.equal(conv(x), conv(x)) and not torch.allclose(conv(x), expected, atol=1e-3)
    outputs = [conv(x) for _ in range(200)]
    assert_close(outputs[-1], expected, atol=1e-4, rtol=1e-4)
    assert_close(*(torch.autograd.grad(y.sum(), conv.weight) for y in (outputs[-1], expected)), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("obs", "description"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), "convolutions (16 of 3×3 by 1) and a latent of 128"),
        (image(17, 40, 3), "residual stages of [32, 64, 64]"),
    ],
)
def test_btr_gives_a_grid_the_small_encoder(obs, description):
    case = Case("btr", obs, images=("obs",), encoder=ResidualEncoderSettings(), hidden=(8,))
    summary = summarize(case.settings, case.obs, case.action, 8)
    assert summary.parameters == sum(param.numel() for param in case.agent.parameters() if param.requires_grad)
    assert summary.parts[0].endswith(description) and case.update().td_error.isfinite().all()
