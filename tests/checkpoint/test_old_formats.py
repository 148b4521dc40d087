"""What earlier versions stored must open whole. Add files for each new format, and never change these."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from distreplay import Hindsight, Labeller, ReplayBuffer, load_policy
from distreplay.agents.prior.file import read_prior
from distreplay.agents.prior.flow import Flow
from distreplay.runtime import launch
from tests.runtime.helpers import summary

V1 = Path(__file__).with_name("v1")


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
    assert launch.resume(run, ["run.env_steps=40", "replay.capacity=100", f"replay.shards={shards}"]) == 0
    assert (summary(run)["updates"], summary(run)["replay_size"]) == (30, len(read_everything()["step"]) + 10)
