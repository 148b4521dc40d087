"""Any key of an observation or an info works in a run's files and in ONNX. test_loggers.py has the loggers."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces

from distreplay import Episode, ReplayBuffer, connect, load_policy
from distreplay.config.reader import dump, read_config
from distreplay.config.schema import Config, load_config
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.datasets import read_dataset
from tests.support.cli import run_cli
from tests.support.envs.odd_names import HARD, INFO_KEYS, OBS_KEYS, Event, OddObs, track
from tests.support.outside_runs import TOKEN, free_port, running
from tests.support.runs import events, summary, train

SHORT = "env.max_episode_steps=10 run.env_steps=100 eval.every_steps=100"
RECURRENT = "env.wrappers=[] agent.cell_width=4 agent.sequences={length: 4, burn_in: 0}"


def test_the_keys_of_an_observation_name_the_inputs_of_the_exported_policy(tmp_path):
    assert train(tmp_path, f"{SHORT} env.id=tests.support.envs.odd_names:OddObs {RECURRENT}", "pendulum_recurrent") == 0
    result = run_cli("export-policy", tmp_path, "--out", tmp_path / "policy.onnx")
    assert result.returncode == 0, result.stderr
    onnx.checker.check_model(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    renamed = json.loads(session.get_modelmeta().custom_metadata_map["distreplay"])["renamed"]
    assert renamed == {"": "_", "memory": "memory_", "action": "action__", "next_memory": "next_memory_"}
    policy, env = load_policy(tmp_path), OddObs()
    memory = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32)
    for seed in range(3):
        obs = env.reset(seed=seed)[0]
        given = {str(getattr(key, "value", key)) or "_": obs[key][None] for key in OBS_KEYS}
        action, memory = session.run(["action__", "next_memory_"], given | {"memory_": memory})
        assert action[0] == pytest.approx(policy(obs), abs=1e-5)


@pytest.mark.slow
def test_an_outside_actor_acts_on_any_keys_and_its_curves_arrive(tmp_path):
    port = free_port()
    config = {
        "env": {"id": "tests.support.envs.odd_names:OddObs"},
        "agent": {"name": "recurrent_sac"},
        "workers": {"count": 0},
    }
    env = OddObs()
    with (
        running(tmp_path / "run", port, f"runtime.mode=serial {RECURRENT} {track(INFO_KEYS)}", config),
        connect(f"http://127.0.0.1:{port}", TOKEN, spool=tmp_path / "spool", timeout=300) as client,
    ):
        client.reset(obs := env.reset(seed=0)[0])
        for step in range(10):
            action = client.act(obs) / 2  # not the policy's own, so the model is told what was executed
            obs, reward, _, _, info = env.step(action)
            client.step(action, obs, reward, False, step == 9, info)
    board = events(tmp_path / "run")
    names = read_config(Config, tmp_path / "run/config.yaml").run.track
    assert summary(tmp_path / "run")["env_steps"] == 10
    assert [board.Scalars(f"info/{name}")[-1].value for name in names] == list(range(len(INFO_KEYS)))


def test_the_keys_of_a_vector_envs_info_become_curves(tmp_path):
    assert (
        train(tmp_path, f"{SHORT} env.id=tests.support.envs.odd_names:OddVector env.vector=true {track(INFO_KEYS)}")
        == 0
    )
    board = events(tmp_path)
    names = read_config(Config, tmp_path / "config.yaml").run.track
    assert [board.Scalars(f"final_info/{name}")[-1].value for name in names] == list(range(len(INFO_KEYS)))


def test_names_survive_a_configs_dump(tmp_path):
    names = [str(key) for key in HARD]
    sections = {
        "env": {"id": "a", "kwargs": dict.fromkeys(names, 1)},
        "agent": {"name": "sac"},
        "run": {"track": names},
    }
    config = load_config(sections | {"replay": {"info": names, "storage": dict.fromkeys(names, "drop")}})
    (tmp_path / "config.yaml").write_text(dump(config), encoding="utf-8")
    again = read_config(Config, tmp_path / "config.yaml")
    assert (
        list(again.run.track)
        == list(again.replay.info)
        == list(again.replay.storage)
        == list(again.env.kwargs)
        == names
    )


def test_an_override_takes_a_key_with_dots():
    config = load_config("pendulum_sac", ["replay.storage.observation.images.top=uint8", "env.kwargs.a.b=1"])
    assert config.replay.storage == {"observation.images.top": "uint8"} and config.env.kwargs == {"a": {"b": 1}}


def test_any_key_is_stacked_stored_resumed_and_exported_as_a_dataset(tmp_path):
    run = tmp_path / "run"
    assert (
        train(
            run, f"{SHORT} env.id=tests.support.envs.odd_names:OddObs env.frame_stack=2 replay.storage.grasped=float16"
        )
        == 0
    )
    for command in ("resume", run, "run.env_steps=120"), ("export", run, "--out", tmp_path / "data"):
        result = run_cli(*command)
        assert result.returncode == 0, result.stderr
    data = read_dataset(tmp_path / "data")
    assert sum(map(len, data)) == 120
    assert [leaf.shape for leaf in data.obs.leaves.values()] == [(2, 1)] * len(OBS_KEYS)
    assert {"grasped", "('arm', 0)", "", "/odom/speed"} < data.obs.leaves.keys()


def test_a_buffer_gives_its_keys_back_and_a_loaded_one_their_names(tmp_path):
    keys = [Event.GRASPED, ("arm", 0)]
    replay = ReplayBuffer(spaces.Dict([(key, spaces.Discrete(3)) for key in keys]), spaces.Discrete(2), 10)
    episode = Episode(obs={keys[0]: [1, 0], keys[1]: [2, 0]}, action=[0], reward=[0.0], terminated=True)
    replay.add(episode)
    assert replay.sample(1).obs == {keys[0]: [1], keys[1]: [2]}
    replay.save(tmp_path)
    loaded = ReplayBuffer.load(tmp_path)
    loaded.add(episode)
    assert len(loaded) == 2 and loaded.sample(1).obs == {"grasped": [1], "('arm', 0)": [2]}


@pytest.mark.parametrize(("root", "key"), [("obs", object()), ("action", Event.GRASPED)], ids=["obs", "action"])
def test_a_key_that_no_file_can_hold_is_refused(root, key):
    with pytest.raises(InputError, match="Use text or whole numbers"):
        Space.of(spaces.Dict({key: spaces.Discrete(2)}), root).storable()
