"""Whole serial runs on the fake GPU."""

import numpy as np
import pytest

from distreplay.learning.learner import CPU_RANDOM, GPU_RANDOM
from distreplay.learning.source import ReplaySource
from tests.support.runs import newest, summary, train

BESIDE = "replay.on_learner=true workers.on_learner=true"
SHORT = "run.env_steps=100 workers.envs=2 eval.envs=2 learner.slack=2 agent.target_every=1"
KINDS = {
    "pixels_drq": "agent.encoder.channels=[2,2] env.frame_stack=2 env.max_episode_steps=10",
    "bitflip_her": "env.kwargs.bits=4",
    "memory_r2d2": "agent.cell_width=4 agent.sequences.length=2 agent.sequences.stride=2 replay.n_step=1",
}


@pytest.mark.parametrize(("preset", "places"), [("pixels_drq", ""), *((preset, BESIDE) for preset in KINDS)])
def test_a_run_draws_with_no_wait_and_replays_its_graph(preset, places, fake, tmp_path, monkeypatch):
    monkeypatch.setattr(ReplaySource, "draw", fake.no_waits()(ReplaySource.draw))
    train(tmp_path, f"{SHORT} {KINDS[preset]} replay.shards=1 {places}", preset)
    assert summary(tmp_path)["updates"] == 12 and not fake.races
    assert fake.replays == (6 if preset == "pixels_drq" else 9)  # three updates of each phase are eager alone


@pytest.mark.parametrize("places", ["", BESIDE])
def test_an_env_that_seeds_torch_leaves_the_learners_generator_alone(places, fake, tmp_path):
    states = []
    for wrappers in ("[]", "[tests.support.envs.loose:SeedsTorch]"):
        folder = tmp_path / str(len(states))
        train(folder, f"{SHORT} run.env_steps=70 env.max_episode_steps=3 env.wrappers={wrappers} {places}")
        states.append(newest(folder).learner().arrays[GPU_RANDOM])
    np.testing.assert_equal(*states)


def test_nor_does_the_spare_env_that_relabels_in_its_process(fake, tmp_path):
    goals = "env.kwargs.bits=4 replay.hindsight.mix={rollout: 0.5, env: 0.5, achieved: 0} run.env_steps=70"
    states = []
    for wrappers in ("[]", "[tests.support.envs.loose:SeedsTorch, tests.support.envs.loose:GoalsSeedTorch]"):
        folder = tmp_path / str(len(states))
        train(folder, f"{SHORT} {goals} env.wrappers={wrappers} {BESIDE}", "bitflip_her")
        arrays = newest(folder).learner().arrays
        states.append([arrays[CPU_RANDOM], arrays[GPU_RANDOM]])
    np.testing.assert_equal(*states)
