"""Runs of recurrent agents: the memory that workers store, evaluators carry and a loaded policy keeps."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from distreplay import ReplayBuffer, load_policy
from distreplay.agents.build import make_agent
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.preflight import role_seed
from distreplay.config.schema import load_config
from distreplay.core.actions import ActionParts
from distreplay.datasets import read_dataset
from distreplay.envs.build import EnvFactory
from distreplay.envs.randomness import env_seed
from distreplay.learning.batches import sequences
from distreplay.learning.settings import LearnerSettings
from distreplay.runtime import launch
from distreplay.runtime.learner_assembly import make_learner
from tests.support.agents import changed
from tests.support.cli import run_cli
from tests.support.learner_groups import together
from tests.support.runs import newest, on_ray, scores, settings, summary, train

EXAMPLES = Path(__file__).parents[2] / "examples"
CUT = "agent.cell_width=5 agent.sequences.length=4 agent.sequences.burn_in=3 agent.sequences.stride=2"
FROZEN = f"{CUT} agent.lr=1e-30 workers.piece_steps=7 replay.shards=2"


def assert_stored_memories_are_those_of_whole_unrolls(run):
    policy = load_policy(run, "last")
    agent = make_agent(policy.plan, TorchStream(0))
    agent.load_weights(policy.weights.arrays)
    whole = {}
    for episode in read_dataset(run):
        memory = torch.zeros(1, agent.memory_size)
        for t in range(len(episode)):
            whole[episode.id, t] = memory[0]
            memory = agent.act_recurrent({"obs": torch.tensor(episode.obs[t : t + 1])}, memory, False)[1]
            memory = agent.remember_action(memory, torch.tensor(episode.action[t : t + 1]))
    drawn = ReplayBuffer.load(newest(run).replay.folder, seed=0).sample_sequences(300)
    batch = sequences(drawn, policy.plan.obs, ActionParts(policy.plan.action), agent.memory_size, 1)
    previous, size = agent.prepare(batch).previous, agent.critic.core.state_size
    of_critic = slice(-size - previous.shape[2], -previous.shape[2])
    for i, (episode, step, steps) in enumerate(zip(drawn.episode, drawn.step, drawn.burn_in, strict=True)):
        assert_close(batch.memory[i], whole[episode, step - steps], atol=1e-5, rtol=0)
        if steps:
            burnt = agent.critic.core(
                batch.obs["obs"][[i], :steps], previous[[i], :steps], batch.memory[[i], of_critic]
            )
            assert_close(burnt[1][0].detach(), whole[episode, step][of_critic], atol=1e-5, rtol=0)
    assert drawn.step.max() > 10 and {0, 2, 3} == set(drawn.burn_in)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("memory_r2d2", "env.id=CartPole-v1 env.vector=true workers.envs=3 run.stop_metric=return"),
        ("memory_r2d2", "agent.cell=gru workers.envs=3"),
        ("pendulum_recurrent", "env.max_episode_steps=30"),
    ],
)
def test_the_state_after_burn_in_is_that_of_an_unroll_from_the_start(preset, overrides, tmp_path):
    assert train(tmp_path / "run", f"{FROZEN} {overrides}", preset) == 0
    assert_stored_memories_are_those_of_whole_unrolls(tmp_path / "run")


def test_it_is_so_on_ray(ray_session, tmp_path):
    assert on_ray(tmp_path / "run", f"{FROZEN} workers.count=2 workers.envs=2", "memory_r2d2")["updates"] > 50
    assert_stored_memories_are_those_of_whole_unrolls(tmp_path / "run")


def test_a_loaded_policy_plays_as_the_evaluator_did_alone_and_in_a_batch(tmp_path):
    train(tmp_path, f"{CUT} env.max_episode_steps=20 eval.episodes=5 eval.envs=2", "pendulum_recurrent")
    policy, total, seen = load_policy(tmp_path, "last"), 0, []
    with EnvFactory(load_config(tmp_path / "config.yaml").env)() as env:
        for seed in role_seed(0, "evaluator").generate_state(5):
            obs = env.reset(seed=env_seed(int(seed)))[0]
            policy.reset()
            for _ in range(20):
                seen.append((obs, action := policy(obs)))
                obs, reward, *_ = env.step(action)
                total += reward / 5
    assert total == pytest.approx(float(scores(tmp_path)[-1]["eval_return"]), rel=1e-4)
    obs, actions = map(np.array, zip(*seen, strict=True))
    with pytest.raises(ValueError, match="memory of 1 envs, and was given 2"):
        policy(obs[:2])
    policy.reset()
    for t in range(40):  # the second row begins its episodes at other times than the first
        rows = [t, 40 + t % 15]
        policy.reset([row % 20 == 0 for row in rows])
        assert np.allclose(policy(obs[rows]), actions[rows], atol=1e-5)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("pixels_her", "agent.name=recurrent_sac"),
        ("pixels_dqn", "agent.name=r2d2 env.frame_stack=2 agent.sequences.stored_state=false"),
        (EXAMPLES / "memory/blind_walk.yaml", ""),
    ],
)
def test_sequences_combine_with_images_hindsight_and_demonstrations(preset, overrides, tmp_path):
    options = f"{CUT} {overrides} run.env_steps=100 eval.video=false replay.priority.alpha=0.6"
    assert train(tmp_path / "first", options, preset) == 0
    assert launch.resume(tmp_path / "first", ["run.env_steps=130", "agent.sequences.stride=1"]) == 0
    assert train(tmp_path / "second", f"{options} demos.path={tmp_path}/first", preset) == 0
    assert summary(tmp_path / "second")["updates"] >= 12


def test_an_own_recurrent_agent_learns(tmp_path):
    config = load_config(EXAMPLES / "memory/gru_agent.yaml", ["runtime.mode=serial", f"run.dir={tmp_path}"])
    assert launch.train(config) == 0 and summary(tmp_path)["status"] == "solved"


@pytest.mark.parametrize(
    ("config", "overrides", "words"),
    [
        ("memory_r2d2", "agent.sequences.stride=33", "agent.sequences.stride must be at most 32"),
        ("memory_r2d2", "replay.reward_clip.on=sum", "Set it to step"),
        ("memory_r2d2", "replay.capacity=100", "Raise replay.capacity"),
        (EXAMPLES / "own_agent/config.yaml", "agent.sequences.length=4", "must set self.memory_size"),
    ],
)
def test_what_cannot_work_is_refused(config, overrides, words, tmp_path):
    result = run_cli("check", config, *settings(tmp_path, overrides))
    assert result.returncode == 2 and words in result.stderr, result.stderr


@pytest.mark.parametrize("preset", ["memory_r2d2", "pendulum_recurrent"])
def test_two_recurrent_learners_stay_equal(preset, tmp_path):
    train(tmp_path, f"{CUT} run.env_steps=50 env.max_episode_steps=9 run.stop_metric=return", preset)
    plan, replay = load_policy(tmp_path).plan, ReplayBuffer.load(newest(tmp_path).replay.folder, seed=0)
    options, seed = LearnerSettings(count=2, device="cpu", batch_size=4), np.random.SeedSequence(0)
    two = [
        make_learner(
            agent=plan, settings=options, replay=replay.plan, shards=replay.router.handles, seed=seed, rank=rank
        )
        for rank in range(2)
    ]
    before, rendezvous = two[0].agent.state(), two[0].start_rendezvous("127.0.0.1")
    together(lambda learner: learner.join(rendezvous, "127.0.0.1"), two)
    together(lambda learner: learner.learn(6, 0.4, np.inf), two)
    assert changed(before, two[0].agent.state()) and not changed(*(learner.agent.state() for learner in two))
