"""Grids and loosely declared cameras as images, the network's summary, and the limits on its size."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

import distreplay
from distreplay.agents.algorithms.sac_settings import PriorSettings
from distreplay.agents.networks.settings import EncoderSettings, NatureEncoderSettings
from distreplay.agents.preprocessing.images import image_paths
from distreplay.agents.summary import summarize
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.runtime import launch
from tests.agents.grid_envs import KINDS, Lamp
from tests.support.agents import SETTINGS, Case, image, vector
from tests.support.cli import run_cli
from tests.support.runs import newest, settings, summary, train

LAMP = "env.id=tests.agents.grid_envs:Lamp"
C51 = "agent.name=examples.from_parts.c51:C51"
# Runs on `Lamp` that read its observations flat, and the actions of their policies. Those with a user's own encoder or
# agent are of release 0.3.0, and the others of 0.1.0.
STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize(
    ("space", "value", "shape", "expected"),
    [
        (KINDS["minatar"][0], True, (4, 10, 10), 1),
        (spaces.Box(0, 1, (10, 10, 10), bool), True, (10, 10, 10), 1),
        (spaces.MultiBinary((6, 7, 2)), 1, (2, 6, 7), 1),
        (spaces.Box(0, 1, (7, 7, 20), np.uint8), 1, (20, 7, 7), 1),
        (spaces.Box(0, 10, (9, 9, 3), np.int64), 4, (3, 9, 9), 0.4),
        (KINDS["minigrid"][0], 3, (3, 7, 7), 0.25),  # log(1 + 3) / log(1 + 255)
        (spaces.Box(0, 255, (7, 7, 3), np.int64), -1, (3, 7, 7), -0.125),  # below its bound
        (KINDS["camera"][0], 51, (3, 32, 32), 0.2),
    ],
)
def test_a_cell_reaches_the_encoder_in_its_place_and_within_0_to_1(space, value, shape, expected):
    obs = np.zeros((1, *space.shape), space.dtype)
    obs[0, 2, 3, 1] = value
    case = Case("dqn", space, images=image_paths(Space.of(space)), encoder=NatureEncoderSettings(latent=8))
    wanted, batch = torch.zeros(1, *shape), case.batch(1)
    wanted[0, 1, 2, 3], batch.obs = expected, {"obs": torch.from_numpy(obs)}
    torch.testing.assert_close(case.agent.inputs.clean(batch.obs), [wanted])
    torch.testing.assert_close(case.agent.inputs.augmented(batch)[0], [wanted])
    assert obs[0, 2, 3, 1] == value and case.update().td_error.isfinite().all()


def test_a_stack_of_bits_stays_a_vector():
    overrides = ["env.id=tests.agents.grid_envs:Switches", "env.frame_stack=8"]
    assert not launch.check(load_config("cartpole_dqn", overrides).resolved()).setup.config.agent.images


@pytest.mark.parametrize(("kind", "lit"), [("minatar", 1), ("minigrid", np.log(1 + 8) / np.log(256)), ("camera", 1)])
@pytest.mark.parametrize("own", ["agent.encoder.name=tests.support.own_parts:Encoder", C51])
def test_grids_and_cameras_reach_a_users_encoder_and_q_agent_as_images(own, kind, lit, tmp_path):
    train(tmp_path, f"{LAMP} env.kwargs.kind={kind} {own} run.env_steps=60 eval.video=false", "cartpole_dqn")
    agent = distreplay.load_policy(tmp_path, "last").actor.agent
    height, width, channels = KINDS[kind][0].shape
    wanted = torch.zeros(1, channels, height, width)
    wanted[0, 0, 1] = lit
    torch.testing.assert_close(agent.inputs.clean({"obs": torch.from_numpy(Lamp(kind).lit(1)[None])}), [wanted])


def test_with_no_images_a_users_encoder_gets_a_grid_flat():
    overrides = [LAMP, "agent.encoder.name=tests.agents.grid_envs:flat_encoder"]
    with pytest.raises(InputError, match=r"flat_encoder.*'obs' as an image.*agent\.images=\[\]"):
        launch.check(load_config("cartpole_dqn", overrides).resolved())
    assert not launch.check(
        load_config("cartpole_dqn", [*overrides, "agent.images=[]"]).resolved()
    ).setup.network.images


def test_tables_and_stacks_of_vectors_are_not_images():
    tables = vector(5, 5), vector(8, 8, 3), image(4, 128), spaces.MultiBinary((4, 20)), spaces.Box(0, 1, (3, 3, 2), int)
    assert not image_paths(Space.of(spaces.Tuple(tables)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_learns_through_a_convolution_and_says_so(kind, tmp_path, capsys):
    options = f"{LAMP} env.kwargs.kind={kind} agent.encoder.channels=[6] agent.encoder.latent=16 replay.gamma=0"
    options += " agent.lr=0.003 learner.updates_per_step=0.5"
    train(tmp_path, options, "cartpole_dqn")
    policy, env = distreplay.load_policy(tmp_path, "last"), Lamp(kind)
    assert [policy(env.lit(row)) for row in (0, 1)] == [0, 1]
    weights, depth = policy.weights.arrays, env.observation_space.shape[2]
    assert weights["encoder.towers.0.convs.0.weight"].shape == (6, depth, 3, 3)
    count = sum(array.size for name, array in weights.items() if not name.startswith(("target_", "learner.")))
    checked = run_cli("check", "cartpole_dqn", *settings(tmp_path, options)).stdout
    for text in (capsys.readouterr().out, checked):
        assert f"{count:,} parameters" in text and f"obs {env.observation_space.shape}" in text and "6 of 3×3" in text
    assert yaml.safe_load(checked)["agent"]["images"] == ["obs"]
    assert train(tmp_path, f"{options} run.env_steps=310", "cartpole_dqn", resume=True) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_run_keeps_its_mlp(kind, tmp_path):
    run, space = shutil.copytree(STORED / kind, tmp_path / "run"), KINDS[kind][0]
    obs = np.random.default_rng(0).integers(KINDS[kind][1] + 1, size=(40, *space.shape)).astype(space.dtype)
    assert distreplay.load_policy(run)(obs).tolist() == json.loads((STORED / "actions.json").read_text())[kind]
    with pytest.raises(InputError, match=r"cannot change agent\.images"):
        launch.resume(run, ["agent.images=[obs]"])
    before, updates = newest(run).learner().arrays, summary(run)["updates"]
    for steps in (12, 16):
        assert launch.resume(run, [f"run.env_steps={steps}"]) == 0
    assert newest(run).learner().arrays.keys() == before.keys() and summary(run)["updates"] > updates
    assert distreplay.load_policy(run, "last").weights.arrays["critic.weight0"].shape[0] == np.prod(space.shape)


@pytest.mark.parametrize("name", ["own-encoder", "own-agent"])
def test_a_stored_run_with_a_users_network_keeps_its_flat_input(name, tmp_path):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    obs = 255 * np.random.default_rng(0).integers(2, size=(40, 7, 7, 3), dtype=np.uint8)
    assert distreplay.load_policy(run)(obs).tolist() == json.loads((STORED / "actions.json").read_text())[name]
    before = newest(run).learner()
    assert launch.resume(run, ["run.env_steps=12", "replay.capacity=400"]) == 0
    after = newest(run).learner()
    assert after.updates > before.updates and after.arrays.keys() == before.arrays.keys()
    assert not distreplay.load_policy(run, "last").actor.agent.inputs.images


@pytest.mark.parametrize("encoder", [EncoderSettings(), NatureEncoderSettings(channels=(5,))])
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in SETTINGS), ("sac", {"prior": PriorSettings(path="prior")})]
)
def test_the_summary_counts_the_parameters_that_are_built(name, options, encoder):
    leaves = {"a": image(20, 24, 3), "b": image(20, 24), "grid": KINDS["minatar"][0], "joints": vector(3)}
    obs = spaces.Dict(**leaves, mode=spaces.MultiDiscrete([3, 4]))
    case = Case(name, obs, images=("a", "b", "grid"), encoder=encoder, **options)
    built = sum(param.numel() for param in case.agent.parameters() if param.requires_grad)
    assert summarize(case.settings, case.obs, case.action, 8).parameters == built


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("pendulum_sac", "agent.hidden=[1e6,1e6]", "agent.hidden makes a network of 1,000,001,000,000 parameters"),
        ("pendulum_sac", "agent.hidden=[1e30]", "agent.hidden must be at most"),
        ("pendulum_sac", "agent.critics=1e9", "agent.critics must be at most"),
        ("pendulum_sac", "agent.hidden=[4096,4096] agent.critics=4096", "would have .* parameters, and the limit"),
        ("pendulum_sac", "agent.hidden=[1e6] learner.batch_size=1e6", "for its batch, and the limit"),
        ("pendulum_sunrise", "agent.members=1e9", "agent.members must be at most"),
        ("pixels_drq", "agent.encoder.latent=1.6e7", "would have .* parameters, and the limit"),
        ("pixels_drq", "agent.encoder.strides=[1e30,1]", "agent.encoder.strides must be at most"),
        ("pixels_drq", "agent.loss_views=1e9", "agent.loss_views must be at most"),
        ("pixels_drq", "agent.augment=[{name: translate, args: {size: 100000}}]", "size must be at"),
        ("pixels_ksl", "agent.model_hidden=[1e6,1e6]", "agent.model_hidden makes a network"),
        ("pixels_ksl", "agent.window=1e30", "agent.window must be at most"),
    ],
)
def test_a_size_beyond_its_limit_is_refused(preset, overrides, message):
    with pytest.raises(InputError, match=message):
        launch.check(load_config(preset, settings("run", overrides)).resolved())


def test_a_network_or_batch_that_outgrows_the_free_memory_is_refused():
    case = Case("sac")
    network = summarize(case.settings, case.obs, case.action, 100_000)
    network.check_memory(10**6, on_gpu=True)
    with pytest.raises(InputError, match=r"Lower learner\.batch_size"):
        network.check_memory(10**6, on_gpu=False)
    with pytest.raises(InputError, match=r"Lower agent\.hidden"):
        network.check_memory(1000, on_gpu=True)
