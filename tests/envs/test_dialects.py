"""Vector envs as they are written. The conformance test takes them through the other features."""

import gymnasium
import numpy as np
import pytest

from distreplay.core.errors import RunError
from tests.support.runs import summary, train
from tests.support.workers import collected_steps, dqn_setup

HERE = "tests.support.envs.dialects"
DIALECT = f"env.vector=true env.id={HERE}:dialect"
SCRIPTED = "env.kwargs.task=tests.support.scripted_task:Scripted"


def assert_cartpole_steps(batch, per_step=1):
    """Each follows from a plain CartPole, and none is missing from an episode."""
    plain = gymnasium.make("CartPole-v1").unwrapped
    for obs, action, next_obs in zip(batch.obs, batch.action, batch.next_obs, strict=True):
        plain.reset()
        plain.state = obs.astype(float)
        assert np.allclose([plain.step(int(action))[0] for _ in range(per_step)][-1], next_obs, atol=1e-5)
    assert (abs(batch.obs[batch.step == 0]) <= 0.05).all() and len(batch) == 60


@pytest.mark.parametrize("declares", ["null", "SameStep", "NextStep", "Disabled"])
@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_last_observations_are_stored_under_any_name_and_any_declared_mode(key, declares):
    batch, outcomes = collected_steps(f"{DIALECT} env.kwargs.key={key} env.kwargs.declares={declares}")
    assert_cartpole_steps(batch)
    assert outcomes["score"].tolist() == [3] * 20


@pytest.mark.parametrize("infos", ["true", "false"])
@pytest.mark.parametrize("declares", ["null", "NextStep", "Disabled"])
def test_the_score_beneath_a_wrapper_follows_the_true_mode(declares, infos):
    wrapper = "env.wrappers=[{name: 'gymnasium.wrappers.vector:ClipReward', args: {max_reward: 0.5}}]"
    options = f"env.kwargs.key=terminal_observation env.kwargs.declares={declares} env.kwargs.infos={infos}"
    batch, outcomes = collected_steps(f"{DIALECT} {options} {wrapper}")
    assert (batch.reward == 0.5).all() and outcomes["score"].tolist() == [3] * 20


def test_a_wrongly_declared_mode_is_found_under_action_repeat():
    batch, outcomes = collected_steps(f"{DIALECT} env.kwargs.declares=NextStep env.action_repeat=3")
    assert_cartpole_steps(batch, per_step=3)
    assert outcomes["score"].tolist() == [3] * 60


def test_gymnasiums_next_step_env_stays_one_though_its_envs_give_the_key():
    assert_cartpole_steps(collected_steps(f"env.vector=true env.id={HERE}:next_step_with_the_key")[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"env.id={HERE}:next_step_with_the_key env.kwargs.hidden=true", "terminal_observation.*declares NEXT_STEP"),
        (
            "env.kwargs.declares=NextStep env.wrappers=[gymnasium.wrappers.vector:FlattenObservation]",
            "FlattenObservation changes its observations and not",
        ),
        (f"env.id={HERE}:said_to_be_disabled env.max_episode_steps=99", "declares DISABLED"),
    ],
)
def test_a_mode_that_cannot_be_told_or_followed_is_refused(options, message):
    with pytest.raises(RunError, match=message):
        collected_steps(f"{DIALECT} {options}", steps=200)


def test_an_env_that_neither_says_nor_shows_how_it_resets_is_refused_at_the_start():
    with pytest.raises(RunError, match=r"start-up check.*must say how it resets"):
        dqn_setup(f"{DIALECT} env.kwargs.key=elsewhere")


@pytest.mark.parametrize("infos", ["true", "false"])
def test_with_no_final_info_the_info_is_the_ended_episodes_alone(infos):
    options = f"{DIALECT} {SCRIPTED} env.kwargs.final_info=merged env.kwargs.infos={infos} env.kwargs.declares=SameStep"
    _, outcomes = collected_steps(f"{options} env.kwargs.features=[]")
    assert {*zip(outcomes["length"], outcomes["success"], strict=True)} == {(7, 1), (4, 0)}
    with pytest.raises(RunError, match=r"start-up check.*gave no final_info"):
        dqn_setup(f"{options} env.kwargs.features=[masks]")


def test_a_plain_env_gets_seeds_that_fit_an_int32():
    batch, _ = collected_steps(f"env.id={HERE}:NarrowSeeds workers.envs=20")
    assert len(np.unique(batch.obs)) == 20


def test_ales_vector_env_trains_under_a_seed_that_it_could_not_take(tmp_path):
    options = "run.seed=2 run.env_steps=8 workers.envs=2 eval.episodes=1 eval.max_steps=2 eval.video=false"
    small = "agent.encoder.channels=[2] agent.encoder.kernels=[8] agent.encoder.strides=[8] agent.encoder.latent=4"
    assert train(tmp_path, f"env.id=ALE/Pong-v5 env.vector=true {options} {small}", "cartpole_dqn") == 0
    assert summary(tmp_path)["env_steps"] == 8
