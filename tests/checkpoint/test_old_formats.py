"""What earlier versions stored must open whole. Add files for each new format, and never change these.

`stored/VERSION` holds what samples.py made with that release, and `stored/format-N` what it made when that format was
new. The `v1` files are of an earlier build of format 1, whose configs and manifests have fewer keys.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from distreplay import Hindsight, Labeller, ReplayBuffer, __version__, connect, load_policy
from distreplay.agents.prior.file import read_prior
from distreplay.agents.prior.flow import Flow
from distreplay.checkpoint.store import VERSION
from distreplay.core.weights import pack_weights, read_agent
from distreplay.datasets import read_dataset
from tests.checkpoint.samples import READERS, ROBOT_RUN, SEARCH, command, leaves, newest_checkpoint, robot_is_helped
from tests.support.cli import run_cli
from tests.support.outside_runs import TOKEN, free_port, marked, running, walk
from tests.support.outside_runs import stored as stored_steps

V1, STORED = Path(__file__).with_name("v1"), Path(__file__).with_name("stored")
MASK_GUESSER = ("mask_model.", "learner.adam.mask.")  # which nothing reads any more


def samples(*kinds):
    """Taken from the records of expected values, so that a sample that has gone missing fails."""
    records = sorted(path for kind in kinds for path in STORED.glob(f"*/{kind}.json"))
    return [f"{path.parent.name}/{path.stem}/{name}" for path in records for name in json.loads(path.read_text())]


def slow_if_current(names):
    """Other tests store and read the current format, so only older ones need be in each run of the suite."""
    current = f"format-{VERSION}/", f"{__version__}/"
    return [pytest.param(name, marks=pytest.mark.slow) if name.startswith(current) else name for name in names]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def assert_same(found, expected, path):
    """`found` may have more keys. Floats that were computed may differ in their last digits between machines."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same(found[key], value, f"{path}: {key}")
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, err_msg=path, strict=True)
    else:
        assert found == expected, path


@pytest.mark.parametrize("name", samples(*READERS))
def test_a_sample_reads_as_it_did_when_it_was_stored(name):
    sample = STORED / name
    expected = json.loads(sample.parent.with_suffix(".json").read_text())[sample.name]
    assert_same(READERS[sample.parent.name](sample), expected, name)


@pytest.mark.parametrize("name", samples("runs"))
def test_a_stored_run_resumes_with_its_whole_learner_and_goes_on(name, tmp_path):
    stored, run = STORED / name, shutil.copytree(STORED / name, tmp_path / "run")
    before, state = summary(stored), load_file(newest_checkpoint(stored) / "learner.safetensors")
    state = {key: array for key, array in state.items() if not key.startswith(MASK_GUESSER)}
    offline = before["env_steps"] == 0
    progress, capacity = before["updates" if offline else "env_steps"], "replay.capacity=400"

    # A finished run owes no updates. So after steps that earn none, the learner must save exactly what it loaded.
    if before["status"] == "finished" and not offline:
        command("resume", run, capacity, f"run.env_steps={progress + 6}", "learner.updates_per_step=1e-6")
        assert newest_checkpoint(run).name > newest_checkpoint(stored).name
        saved_again = load_file(newest_checkpoint(run) / "learner.safetensors")
        np.testing.assert_equal({key: saved_again[key] for key in state}, state)
        shutil.rmtree(run)
        shutil.copytree(stored, run)

    command("resume", run, capacity, f"run.env_steps={progress + 12}")
    after = summary(run)
    assert after["status"] == "finished" and after["updates"] >= before["updates"] + 6
    assert after["replay_size"] == before["replay_size"] + (0 if offline else 12)
    assert steps_of(stored) <= steps_of(run)
    assert (run / "eval.csv").read_text().startswith((stored / "eval.csv").read_text())
    assert json.loads(command("inspect", run, "--verify"))["updates"] == after["updates"]


def test_a_dqn_that_guessed_masks_loses_only_the_guesser_and_needs_the_mask():
    run = STORED / "0.3.0/runs/dqn-masks"
    for file, dropped in ((run / "best.safetensors", 4), (newest_checkpoint(run) / "learner.safetensors", 4 + 9)):
        stored = load_file(file)
        kept = {key: array for key, array in stored.items() if "mask" not in key}
        assert len(stored) - len(kept) == dropped
        np.testing.assert_equal(read_agent(file)[0], kept)
    policy = load_policy(run)
    for door, mask in enumerate(np.eye(3, dtype=np.int8)):
        assert policy(0, {"action_mask": mask}) == door
    with pytest.raises(ValueError, match=r"policy\(obs, info\)"):
        policy(0)


def test_an_own_agent_keeps_weights_with_the_name_of_that_guesser(tmp_path):
    arrays = {"mask_model.weight": np.ones(2)}
    (tmp_path / "own").write_bytes(pack_weights(arrays, {"agent": {"name": "mine:Agent"}}))
    np.testing.assert_equal(read_agent(tmp_path / "own")[0], arrays)


@pytest.mark.parametrize("name", samples("killed"))
def test_a_run_that_was_killed_resumes_with_its_journal(name, tmp_path):
    run, stored = shutil.copytree(STORED / name, tmp_path / "run"), steps_of(STORED / name)
    command("resume", run, f"run.env_steps={len(stored) + 12}")
    assert len(stored) >= 36 and stored < steps_of(run) and summary(run)["replay_size"] == len(stored) + 12


@pytest.mark.parametrize("name", slow_if_current(samples("robots")))
def test_a_stored_spool_acts_on_its_policy_and_completes_its_stored_run(name, tmp_path):
    folder, port = shutil.copytree(STORED / name, tmp_path / "robot"), free_port()
    before = stored_steps(folder / "run")
    with connect(f"http://127.0.0.1:{port}", TOKEN, folder / "spool") as client:
        assert client.waiting == 21 and client.policy_updates is None
        taken = walk(client, 35, 7)  # while the run is away
        with running(folder / "run", port, ROBOT_RUN, resume=True):
            assert client.flush(60)
    after, helped = stored_steps(folder / "run"), [number for number in range(42) if robot_is_helped(number)]
    assert [number for number, _ in after] == list(range(42)) and marked(folder / "run") == helped
    assert {*before, *taken.items(), *((number, 1.5) for number in helped)} <= set(after)


@pytest.mark.parametrize("name", slow_if_current(samples("searches")))
def test_a_stored_search_goes_on_from_its_trials(name, tmp_path):
    out = shutil.copytree(STORED / name, tmp_path / "search")
    printed = command(*SEARCH.split(), "--trials=3", "--out", out)
    scores = [summary(out / f"trial-{number}/seed-0")["eval_return"] for number in range(3)]
    assert re.findall(r"Trial (\d+):", printed) == ["2"] and f"The best is trial {np.argmax(scores)}," in printed


def test_runs_of_one_config_from_two_releases_make_one_curve(tmp_path):
    runs = STORED / "0.1.0/runs/dqn", STORED / "0.2.0/runs/dqn"
    assert "2 runs in 1 curve" in command("plot", *runs, "--out", tmp_path / "curves.svg")


def steps_of(run):
    def action(episode, t):
        return b"".join(leaf[t].tobytes() for leaf in leaves(episode.action, "action").values())

    return {
        (episode.id, episode.start + t, action(episode, t), float(episode.reward[t]))
        for episode in read_dataset(run)
        for t in range(len(episode))
    }


def read_everything():
    replay = ReplayBuffer.load(V1 / "checkpoints/000002", hindsight=Hindsight(np.dot), shards=2)
    keys = replay.keys()
    batch, flow = replay.get(keys), Flow.frozen(read_prior(V1.with_name("v1-prior.safetensors")))
    found = {
        "episode": batch.episode,
        "step": batch.step,
        "priority": replay.get_priorities(keys),
        "action": batch.action,
        "reward": batch.reward,
        "discount": batch.discount,
        "mask": batch.extra["mask"],
        "position": batch.obs["achieved_goal"],
        "brightness": batch.next_obs["observation"].sum((2, 3, 4)),
        "best": load_policy(V1)(batch.obs),
        "last": load_policy(V1, "last")(batch.obs),
        "prior": flow.log_prob(torch.tensor(batch.action), torch.zeros(len(batch), 2)),
        "learned": Labeller.load(V1.with_name("v1-reward.safetensors")).rewards(batch.obs["desired_image"]),
    }
    return {name: np.asarray(values, float).round(6).tolist() for name, values in found.items()}


def test_version_1_reads_as_it_did():
    found = read_everything()
    for name, values in json.loads(V1.with_suffix(".json").read_text()).items():
        assert np.allclose(found[name], values, rtol=0, atol=1e-4), name


@pytest.mark.parametrize("shards", [2, 1])
def test_version_1_resumes(shards, tmp_path):
    run = Path(shutil.copytree(V1, tmp_path / "run"))
    assert run_cli("resume", run, "run.env_steps=40", "replay.capacity=100", f"replay.shards={shards}").returncode == 0
    assert (summary(run)["updates"], summary(run)["replay_size"]) == (30, len(read_everything()["step"]) + 10)
