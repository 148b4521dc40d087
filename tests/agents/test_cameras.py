"""An encoder for each camera, and frozen ones."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces

from distreplay.agents.build import build_agent
from distreplay.agents.networks.dinov2 import Dinov2
from distreplay.agents.networks.settings import EncoderSettings
from distreplay.agents.pretrained import with_architectures
from distreplay.agents.summary import summarize
from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from tests.support.agents import Case, changed, image, vector
from tests.support.fake_cuda import fake_cuda
from tests.support.pretrained import SPLIT_DOT, tiny_dinov2
from tests.support.updates import batches, make_case

PARTS = "tests.support.pretrained"
CAMERAS = spaces.Dict(front=image(28, 28, 3), state=vector(2), wrist=image(28, 28, 3))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    tiny_dinov2(folder)
    return str(folder)


def dinov2(model, **options):
    return EncoderSettings(kind="dinov2", model=model, **options)


def by_the_package(real, pictures, size):
    """The tokens of bytes (N, H, W, C)."""
    x = F.interpolate(pictures.permute(0, 3, 1, 2) / 255, size, mode="bilinear", antialias=True).expand(-1, 3, -1, -1)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        return real(pixel_values=(x - mean) / deviation).last_hidden_state


@pytest.mark.parametrize(
    ("shape", "options", "size", "architecture"),
    [
        ((70, 70, 3), {}, (70, 70), {}),
        ((32, 45, 3), {"features": "patches"}, (28, 42), {}),
        ((240, 320, 3), {}, (168, 224), {}),
        ((2, 20, 20, 3), {"size": 42}, (42, 42), {"use_swiglu_ffn": True}),
        ((4, 28, 28, 1), {"features": "patches"}, (28, 28), {}),
    ],
)
def test_the_features_are_those_of_the_real_package(shape, options, size, architecture, tmp_path):
    real = tiny_dinov2(tmp_path, **architecture)
    case = Case("sac", image(*shape), encoder=dinov2(str(tmp_path), **options))
    obs = case.draw(case.obs, 3)
    tokens = by_the_package(real, obs["obs"].reshape(-1, *shape[-3:]), size)
    expected = tokens[:, 1:] if options.get("features") else tokens[:, 0]
    torch.testing.assert_close(case.agent.inputs.clean(obs)[0], expected.reshape(3, -1), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_the_real_weights_give_the_real_features(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    model = "facebook/dinov2-small"
    if not isinstance(hub.try_to_load_from_cache(model, "model.safetensors"), str):
        pytest.skip(f"Run: hf download {model} config.json model.safetensors")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    real = pytest.importorskip("transformers").Dinov2Model.from_pretrained(model, local_files_only=True).eval()
    case = Case("sac", image(224, 224, 3), encoder=dinov2(model))
    obs = case.draw(case.obs, 2)
    expected = by_the_package(real, obs["obs"], (224, 224))[:, 0]
    torch.testing.assert_close(case.agent.inputs.clean(obs)[0], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("label", ["sac", "td3", "xqc", "ksl", "sunrise", "dqn", "btr", "gru"])
def test_a_frozen_encoder_is_held_once_runs_once_and_never_changes(label, model):
    own = EncoderSettings(name=f"{PARTS}:backbone", latent=4)
    case = make_case(label, obs=CAMERAS, encoders={"front": dinov2(model, latent=4), "wrist": own}, weight_decay=0.1)
    agent = case.agent
    rows = []
    agent.inputs.frozen["0"].register_forward_hook(lambda module, given, out: rows.append(len(out)))
    before = agent.state()
    batch, further = batches(case)
    agent.update(batch, **further)
    moved = changed(before, agent.state())
    assert {"encoder.towers.0.0.weight", "encoder.towers.1.0.weight"} <= moved
    assert not any(name.startswith("inputs.frozen.") for name in moved)
    for shape in ((24, 3, 14, 14), (64, 28 * 28 * 3)):  # no target network and no optimiser has the like
        assert sum(x.shape == shape for x in before.values()) == 1
    observations = [batch.obs, getattr(batch, "next_obs", {}), *(one.obs for one in further.values())]
    views = case.settings.target_views if label == "ksl" else 1
    assert sum(rows) <= views * sum(obs["state"].numel() // 2 for obs in observations if obs)


def test_cameras_share_a_model_and_have_a_latent_each(model):
    case = Case("sac", CAMERAS, encoder=dinov2(model, latent=5), critic_only=("wrist",))
    assert sum(isinstance(part, Dinov2) for part in case.agent.modules()) == 1
    assert sum(name.endswith("class_token") for name in case.agent.state()) == 1
    assert (case.agent.encoder.actor_width, case.agent.encoder.width) == (5 + 2, 5 + 2 + 5)


def test_each_camera_goes_through_its_own_encoder_alone(model):
    cameras = spaces.Dict({name: image(28, 28, 3) for name in "abcde"})
    encoders = {"b": dinov2(model, latent=3), "d": EncoderSettings(channels=(2,), latent=6)}
    case = Case("sac", cameras, encoders=encoders | {"e": EncoderSettings(name=f"{PARTS}:Headed")})
    agent = case.agent
    obs = case.draw(case.obs, 2)
    with torch.no_grad():
        features = agent.encoder(agent.inputs.clean(obs))
        for name, columns in {"a": range(8), "c": range(8), "b": range(8, 11), "d": range(11, 17)}.items():
            other = agent.encoder(agent.inputs.clean(obs | {name: 255 - obs[name]}))
            assert (other != features).any(0).nonzero()[:, 0].tolist() == list(columns)
    assert features.shape == (2, 21)


def test_the_summary_counts_trained_and_frozen_parameters(model):
    encoders = {"front": dinov2(model, features="patches"), "wrist": EncoderSettings(kind="pooled", channels=(3,))}
    case = Case("td3", CAMERAS, encoders=encoders)
    summary = summarize(with_architectures(case.settings), case.obs, case.action, 8)
    frozen = sum(x.numel() for x in case.agent.inputs.parameters())
    assert summary.parameters == sum(x.numel() for x in case.agent.parameters() if x.requires_grad)
    assert f"{model} at 28×28 ({frozen:,} frozen parameters) and a latent of 50" in str(summary)


def test_the_target_of_an_own_encoder_shares_its_frozen_weights_and_older_states_still_load():
    case = Case("ksl", image(16, 16, 3), encoder=EncoderSettings(name=f"{PARTS}:Headed"))
    agent = case.agent
    assert agent.target_encoder.module.backbone[1].weight is agent.encoder.module.backbone[1].weight
    case.update()
    state = agent.state()
    assert [name for name in state if name.endswith("backbone.1.weight")] == ["encoder.module.backbone.1.weight"]
    for owner in ("target_encoder", "learner.momentum_encoder"):  # as 0.3.0 saved them
        state[f"{owner}.module.backbone.1.weight"] = state["encoder.module.backbone.1.weight"]
    other = Case("ksl", image(16, 16, 3), encoder=case.settings.encoder, seed=1).agent
    other.load_state(state)
    other.load_weights(state)
    assert not changed(agent.state(), other.state())


def test_on_a_gpu_a_pretrained_encoder_gives_the_same_features(model):
    case = Case("sac", image(32, 32, 3), encoder=dinov2(model))
    obs = case.draw(case.obs, 2)
    with fake_cuda():
        agent = build_agent(case.settings, case.obs, case.action, "cuda")
        (features,) = agent.inputs.clean({"obs": obs["obs"].to("cuda")})
        assert features.is_cuda
        features = features.cpu()
    torch.testing.assert_close(features, case.agent.inputs.clean(obs)[0], atol=1e-4, rtol=1e-4)


def spoil(folder, fault):
    config = json.loads((folder / "config.json").read_text())
    weights = folder / "model.safetensors"
    if fault == "pickle":
        weights.rename(folder / "pytorch_model.bin")
    elif fault == "cut":
        weights.write_bytes(weights.read_bytes()[:-100])
    elif fault == "nan":
        weights.write_bytes(weights.read_bytes()[:-4] + np.float32("nan").tobytes())
    else:
        (folder / "config.json").write_text(fault if isinstance(fault, str) else json.dumps(config | fault))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("pickle", "has no model.safetensors.*Pickled weights"),
        ("cut", "is cut short or corrupt"),
        ("nan", "has NaN or infinite values"),
        ("{", "is not a DINOv2"),
        ({"model_type": "vit"}, "is not a DINOv2.*'vit'"),
        ({"patch_size": 0}, "is not a DINOv2"),
        ({"num_attention_heads": 5}, "is not a DINOv2.*heads"),
        ({"hidden_size": 48}, "does not fit its config.json"),
        ({"num_hidden_layers": 1}, "has no place for blocks.1"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(fault, message, tmp_path):
    tiny_dinov2(tmp_path)
    spoil(tmp_path, fault)
    with pytest.raises(InputError, match=message):
        Case("sac", image(28, 28, 3), encoder=dinov2(str(tmp_path)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("agent.encoders.wirst.latent=4", "names 'wirst'.*Its images are front, wrist. Did you mean wrist"),
        ("agent.encoders.wrist.latent=4 agent.images=[front]", "does not read as an image"),
        ("agent.encoders.wrist.size=56", "agent.encoders.wrist.size is for a pretrained encoder"),
        ("agent.encoders.wrist={channels:[4],kernels:[29],strides:[1]}", "agent.encoders.wrist needs images of"),
        ("agent.encoders.wrist.name=torch.nn:Identity", "agent.encoders.wrist.name torch.nn:Identity must return"),
        ("agent.encoders.wrist.latent=4 agent.encoder.name=a:B", "takes the whole observation"),
        ("agent.encoder.kind=dinov2 agent.encoder.name=a:B", "one or the other"),
        ("agent.encoder.kind=dinov2 agent.images=[]", "no image is left for it"),
        ("agent.encoder.kind=dinov2 agent.encoder.model=./absent", "neither a folder"),
        ("agent.encoder.kind=dinov2 agent.encoder.architecture.width=3", "not as a run writes it"),
    ],
)
def test_settings_that_do_not_fit_are_refused(overrides, message):
    words = [word.replace(":[", ": [") for word in overrides.split()]
    with pytest.raises(InputError, match=message):
        prepare(load_config("pendulum_sac", [SPLIT_DOT, "replay.capacity=2000", *words]).resolved())
