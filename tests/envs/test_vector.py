import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from distreplay import load_policy
from distreplay.agents.build import make_agent
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.preflight import prepare
from distreplay.collecting.evaluator import Evaluator
from distreplay.collecting.messages import Lease
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError, RunError
from distreplay.datasets import read_dataset
from distreplay.learning.batches import transitions
from distreplay.runtime.starter import starter_config
from tests.support.cli import run_cli
from tests.support.envs.vector import Counter, length_of, terminates
from tests.support.runs import on_ray, scores, settings, summary, train
from tests.support.workers import first_snapshot, local_worker

HERE = "tests.support.envs.vector"
COUNTER = f"env.vector=true env.id={HERE}:Counter"
MODES = ("NextStep", "SameStep", "Disabled")


def prepared(overrides):
    options = settings("unused", f"replay.n_step=1 workers.random_steps=20 {overrides}")
    setup = prepare(load_config("cartpole_dqn", options).resolved())
    return setup, first_snapshot(setup)


def collected(overrides, leases):
    """Have a worker take leases of those sizes and finish. Returns its replay and its results."""
    setup, snapshot = prepared(overrides)
    worker, replay = local_worker(setup)
    results = [worker.collect(Lease(size, sum(leases[:i]), 60), snapshot) for i, size in enumerate(leases)]
    results.append(worker.finish())
    worker.close()
    return replay, results


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("tensors", "stack", "envs"), [(False, 1, 7), (True, 3, 7), (False, 2, 1)])
def test_a_worker_stores_exactly_the_true_transitions(mode, tensors, stack, envs, monkeypatch):
    made, build = [], Counter.__init__
    monkeypatch.setattr(Counter, "__init__", lambda self, *args, **kw: made.append(self) or build(self, *args, **kw))
    leases = [1, 30, 7, 3, 2, 150, 1, 64]
    replay, results = collected(
        f"{COUNTER} env.kwargs.mode={mode} env.kwargs.tensors={tensors} env.frame_stack={stack} workers.envs={envs} "
        "workers.piece_steps=4 replay.info=[cost] replay.shards=2",
        leases,
    )
    assert [result.steps for result in results] == [*leases, 0] and not any(result.error for result in results)
    batch = replay.get(replay.keys())
    obs, next_obs = (x.reshape(len(x), stack, 3).astype(int) for x in (batch.obs, batch.next_obs))
    env, episode, step = obs[:, -1].T
    assert sorted(zip(env, episode, step, batch.action, strict=True)) == sorted(made[-1].taken[: sum(leases)])
    assert sum(result.pushed for result in results) == sum(leases) and (batch.step == step).all()
    for frames, newest in ((obs, step), (next_obs, step + 1)):
        assert (frames[:, :, :2] == obs[:, -1:, :2]).all()
        assert (frames[:, :, 2] == np.maximum(newest[:, None] + np.arange(1 - stack, 1), 0)).all()
    assert (batch.reward == 10 * (step + 1) + batch.action).all() and (batch.info["cost"] == step + 1).all()
    last = step + 1 == length_of(env, episode)
    assert (batch.terminated == last & terminates(env, episode)).all()
    assert batch.truncated[last & ~batch.terminated].all() and ((batch.discount == 0) == batch.terminated).all()
    assert len(set(batch.episode)) == len(set(zip(env, episode, strict=True)))

    outcomes = np.concatenate([result.outcomes for result in results]).tolist()
    returns = [batch.reward[batch.episode == ended].sum() for ended in batch.episode[last]]
    assert sorted(outcomes) == sorted(zip(returns, step[last] + 1, batch.terminated[last], strict=True))


@pytest.mark.parametrize("env", ["CartPole-v1", "envpool:CartPole-v1"])
def test_each_stored_cartpole_step_follows_from_a_plain_cartpole(env):
    replay, _ = collected(f"env.vector=true env.id={env} env.max_episode_steps=12 workers.envs=8", [100, 301])
    batch, plain = replay.get(replay.keys()), gymnasium.make("CartPole-v1").unwrapped
    for i in range(len(batch)):
        plain.reset()
        plain.state = batch.obs[i].astype(float)
        obs, reward, terminated, _, _ = plain.step(int(batch.action[i]))
        assert np.allclose(obs, batch.next_obs[i], atol=1e-5) and reward == batch.reward[i]
        assert terminated == batch.terminated[i] or batch.step[i] == 11
    assert len(batch) == 401 and batch.step.max() == 11 and batch.truncated[batch.step == 11].any()


@pytest.mark.parametrize("env", ["CartPole-v1", "envpool:CartPole-v1"])
def test_a_seed_fixes_the_steps(env):
    runs = [collected(f"env.vector=true env.id={env} run.seed={seed}", [40])[0] for seed in (0, 0, 1)]
    first, again, other = (replay.get(replay.keys()).obs for replay in runs)
    assert (first == again).all() and not np.isin(other, first).any()


def test_first_priorities_are_the_agents_errors_on_the_stored_steps():
    options = "env.vector=true workers.envs=64 replay.n_step=3 replay.capacity=100000 replay.priority.alpha=1"
    (setup, _), (replay, _) = prepared(options), collected(options, [5000])
    errors = make_agent(setup.agent, TorchStream(0)).td_error(transitions(replay.get(replay.keys()), setup.agent.obs))
    assert len(errors) == 5000 and np.allclose(replay.get_priorities(replay.keys()), errors, atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_an_evaluation_scores_the_first_episode_of_each_env(mode):
    setup, snapshot = prepared(
        f"{COUNTER} env.kwargs.mode={mode} eval.episodes=6 eval.envs=4 eval.max_steps=5 eval.video=true"
    )
    evaluator = Evaluator(setup.env, setup.agent, setup.config.eval, setup.seed("evaluator"))
    for _ in range(2):
        evaluator.begin(snapshot, frames=10)
        score = evaluator.advance()
        assert [outcome.length for outcome in score.outcomes] == [1, 4, 5, 1, 1, 4]
        assert [outcome.success for outcome in score.outcomes] == [False, True, False, False, False, True]
        assert [frame.max() for frame in score.frames] == ([0] if mode == "SameStep" else [0, 20])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("env.kwargs.fault=no-mode", "must say how it resets"),
        ("env.kwargs.fault=no-final env.kwargs.mode=SameStep", "no final_obs"),
        ("env.kwargs.fault=same-array env.kwargs.mode=SameStep env.kwargs.tensors=true", "observation's own array"),
        ("env.kwargs.fault=same-rows env.kwargs.mode=SameStep", "observation's own array"),
        ("env.kwargs.fault=same-rows env.kwargs.mode=SameStep env.kwargs.tensors=true", "observation's own array"),
        ("env.kwargs.fault=ignores-mask env.kwargs.mode=Disabled", "outside the mask"),
        ("env.kwargs.fault=nan workers.envs=3", r"\(worker 0, env 2\) returned NaN in obs at step 2 "),
        ("env.kwargs.speed=1", "speed"),
        ("env.kwargs.num_envs=3", "workers.envs"),
        ("env.wrappers=[gymnasium.wrappers:ClipAction]", "must wrap a vector env"),
        ("env.wrappers=[nowhere:Wrap]", "^env.wrappers.0 nowhere:Wrap was not found"),
        ("env.vector=false", "set env.vector=true"),
        ("env.id=tests.support.own_parts:make_env", "must take the argument num_envs"),
        ("env.id=envpool:CartPol-v1", "Did you mean CartPole-v1"),
        ("env.id=envpool:CartPole-v1 env.kwargs.batch_size=2", "set by the run"),
        ("replay.hindsight={}", "has no goals"),
    ],
)
def test_what_would_go_wrong_is_refused_with_its_cause(options, message):
    with pytest.raises((InputError, RunError), match=message):
        _, results = collected(f"{COUNTER} {options}", [100])
        raise results[0].error


@pytest.mark.parametrize("mode", MODES)
def test_gymnasiums_vector_of_envs_that_reuse_their_array_stores_no_false_step(mode):
    replay, _ = collected(f"env.vector=true env.id={HERE}:reusing env.kwargs.mode={mode} workers.envs=2", [12])
    batch = replay.get(replay.keys())
    assert len(batch) == 12 and (batch.next_obs == batch.obs + 1).all()


def test_success_is_not_read_beside_is_success():
    _, (result, _) = collected(f"env.wrappers=[{HERE}:TwoVerdicts] env.max_episode_steps=3 workers.envs=2", [12])
    assert not result.error and result.outcomes["success"].tolist() == [1] * 4


@pytest.mark.parametrize("env", ["Line", *(f"synced env.kwargs.mode={mode}" for mode in MODES)])
def test_hindsight_relabels_with_the_vector_envs_function(env):
    replay, results = collected(f"env.vector=true env.id={HERE}:{env} replay.hindsight={{}} env.frame_stack=2", [300])
    batch = replay.sample(500)
    reached = (batch.next_obs["achieved_goal"] == batch.obs["desired_goal"]).all(1)
    assert not results[0].error and (batch.reward == reached - 1).all() and reached[batch.relabelled].mean() > 0.2


def test_an_id_with_no_vector_form_runs_as_copies():
    runs = [collected(f"env.id=Acrobot-v1 env.action_repeat=2 env.vector={on}", [30])[0] for on in ("true", "false")]
    assert np.array_equal(*(replay.get(replay.keys()).obs for replay in runs))


def test_the_example_trains_resumes_and_is_scored_and_recorded(tmp_path):
    example, run = Path(__file__).parents[2] / "examples/vector_env/config.yaml", tmp_path / "run"
    assert train(run, "workers.envs=16", str(example)) == 0
    assert run_cli("resume", run, "run.env_steps=410").returncode == 0
    assert summary(run)["env_steps"] == sum(map(len, read_dataset(run))) == 410
    scored = json.loads(run_cli("eval", run, "--which", "last", "--repeat").stdout)
    assert scored["eval_return"] == pytest.approx(float(scores(run)[-1]["eval_return"]))
    assert run_cli("collect", run, "--out", tmp_path / "data", "--episodes", "2").returncode == 0
    policy = load_policy(run)
    for episode in read_dataset(tmp_path / "data"):
        assert np.allclose(
            episode.obs[1:], np.clip(episode.obs[:-1] + 0.1 * policy(episode.obs[:-1]), -1, 1), atol=1e-6
        )


@pytest.mark.parametrize("env", [f"{HERE}:Line", f"{HERE}:vector_by_default", "envpool:Pendulum-v1"])
def test_the_starter_sees_a_vector_env(env):
    assert "vector: true" in starter_config(env)


def test_the_starter_keeps_a_plain_env_that_takes_num_envs():
    assert "vector: true" not in starter_config(f"{HERE}:plain_by_default")


def test_a_vector_env_under_the_plain_entry_point_is_told_where_it_belongs(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Many-v0", EnvSpec("Many-v0", f"{HERE}:vector_by_default"))
    with pytest.raises(InputError, match="as its vector_entry_point"):
        prepared("env.id=Many-v0 env.vector=true")


@pytest.mark.usefixtures("ray_session")
def test_the_preset_keeps_its_budget_on_ray(tmp_path):
    done = on_ray(
        tmp_path, "run.env_steps=20001 eval.every_steps=10000 learner.updates_per_step=0.002", "cartpole_vector"
    )
    assert done["env_steps"] == 20_001 and not done["lost_steps"] and len(scores(tmp_path)) >= 2
