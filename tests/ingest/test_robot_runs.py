"""Whole runs with an outside actor: what it is made to do, and which weights get its scores."""

import gymnasium
import numpy as np
import pytest

import distreplay
from distreplay.agents.prior.file import write_prior
from distreplay.agents.prior.fit import fit_prior
from distreplay.config.schema import load_config
from distreplay.core.errors import RunError
from distreplay.core.spaces import Space
from distreplay.core.weights import read_weights
from distreplay.datasets import write_dataset
from distreplay.envs.build import EnvFactory
from distreplay.replay.episode import Episode
from tests.support.envs.glitching import MOVES
from tests.support.outside_runs import ROBOT, free_port, running
from tests.support.runs import scores, settings, summary, train, wait_for

PENDULUM = {"env": {"id": "Pendulum-v1"}, "agent": {"name": "sac"}, "workers": {"count": 0}}
SERIAL = "runtime.mode=serial learner.updates_per_step=0.5 replay.min_size=10"


def connect(port, folder, run):
    """Connect once the run is up, or raise the error that ended it."""
    while True:
        try:
            return distreplay.connect(f"http://127.0.0.1:{port}", spool=folder, timeout=1, refresh_seconds=0.02)
        except ConnectionError:
            if run.done():
                run.result()
                raise


def write_a_prior(path):
    action = Space.of(gymnasium.make("Pendulum-v1").action_space, "action")
    write_prior(path, fit_prior([np.zeros((20, 1), np.float32)] * 2, action, updates=1)[0])


def test_scores_go_to_the_weights_that_played_and_random_steps_end_at_their_count(tmp_path):
    """Each step pays the count of updates of the policy that took it. The agent has an action prior, too."""
    run, port = tmp_path / "run", free_port()
    write_a_prior(tmp_path / "prior.safetensors")
    options = f"{SERIAL} agent.prior.path={tmp_path}/prior.safetensors workers.random_steps=12 run.env_steps=120"
    obs, uniform = np.zeros(3), []
    with running(run, port, f"{options} eval.every_steps=40", PENDULUM) as ended:
        client = connect(port, tmp_path / "spool", ended)
        draw = client._policy.parts.random
        client._policy.parts.random = lambda *args: uniform.append(1) or draw(*args)
        for episode in range(30):
            client.reset(obs)
            for step in range(4):
                action = client.act(obs)
                client.step(action, obs, -1000 if episode < 3 else client.policy_updates, False, step == 3)
            assert client.flush(120)
        assert ended.result(240)["status"] == "finished"
    client.close(timeout=0)

    assert 8 <= len(uniform) <= 12  # fewer, if a slow machine has the run count some steps twice
    rows = scores(run)
    assert len({row["updates"] for row in rows}) >= 2
    for row in rows:  # a new policy may arrive between an episode's last action and the reading of its count
        assert float(row["eval_return"]) == pytest.approx(4 * int(row["updates"]), abs=4)
    best = read_weights(run / "best.safetensors")[1]
    assert best["updates"] == best["score"]["updates"] == int(rows[-1]["updates"]) < summary(run)["updates"]


def test_a_stop_is_confirmed_and_the_policy_tested_on_the_actors_next_episodes_with_those_weights(tmp_path):
    """The first policy to be scored is refuted. Each step pays the count of updates of the policy that took it."""
    run, port = tmp_path / "run", free_port()
    options = f"{SERIAL} replay.min_size=2 eval.every_steps=10 eval.confirm_episodes=4 run.stop_at=1"
    obs, unlucky = np.zeros(3), None
    with running(run, port, options, PENDULUM) as ended:
        client = connect(port, tmp_path / "spool", ended)
        while not ended.done():
            client.reset(obs)
            action = client.act(obs)
            if unlucky is None and (run / "best.safetensors").exists() and float(scores(run)[-1]["eval_return"]) >= 1:
                unlucky = int(scores(run)[-1]["updates"])
            client.step(action, obs, -100 if client.policy_updates == unlucky else client.policy_updates, True, False)
            wait_for(lambda: client.flush(0.1) or ended.done())
        done = ended.result()
    client.close(timeout=0)
    updates = distreplay.load_policy(run).weights.updates
    assert (done["status"], done["test_episodes"]) == ("solved", 4) and updates > unlucky
    assert done["test_return"] == pytest.approx(updates, abs=1) and updates < done["updates"]


@pytest.mark.slow
def test_the_goal_functions_are_checked_on_the_actors_steps_and_the_env_is_never_moved(tmp_path):
    run, port = tmp_path / "run", free_port()
    obs = {"observation": np.zeros(2), "achieved_goal": np.zeros(2), "desired_goal": np.ones(2)}
    MOVES.clear()
    options = f"{SERIAL} replay.hindsight.mix={{rollout: 0.5, achieved: 0.25, env: 0.25}}"
    with pytest.raises(RunError, match=r"reward of 7 .* gives -1"), running(run, port, options, ROBOT) as ended:
        client = connect(port, tmp_path / "spool", ended)
        for reward in (-1, -1, 7):
            client.reset(obs)
            for step in range(10):
                client.step(client.act(obs), obs, reward, False, step == 9)
            assert client.flush(120)
        ended.exception(120)
    client.close(timeout=0)
    assert summary(run)["env_steps"] == 30 and MOVES == []


PIXELS = "env.id=distreplay.envs.tasks.dot:Dot env.frame_stack=2"
CHOICES = "env.id=CartPole-v1"
SEQUENCES = "agent.cell_width=4 agent.sequences={length: 3, burn_in: 1}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "agent.self_imitation={} agent.prior.path=FOLDER/prior.safetensors workers.count=1 env.frame_stack=2",
        "agent.name=sunrise agent.normalize=true replay.priority={}",
        "agent.name=xqc agent.noise_repeat=4 env.frame_stack=2",
        "agent.name=td3 demos.path=FOLDER/demos replay.n_step=3",
        "agent.name=tqc run.init_from=FOLDER/earlier",
        f"agent.name=recurrent_sac {SEQUENCES}",
        f"agent.name=drq {PIXELS}",
        f"agent.name=ksl {PIXELS}",
        f"agent.name=dqn ingest.epsilon=0.1 {CHOICES}",
        f"agent.name=btr {CHOICES}",
        f"agent.name=r2d2 ingest.epsilon=0.1 {SEQUENCES} {CHOICES}",
        CHOICES,
    ],
)
def test_each_agent_learns_from_an_outside_actor_and_serves_it(tmp_path, options):
    run, port = tmp_path / "run", free_port()
    if "prior" in options:
        write_a_prior(tmp_path / "prior.safetensors")
    if "demos" in options:
        env = gymnasium.make("Pendulum-v1")
        episode = Episode(obs=np.zeros((6, 3)), action=np.zeros((5, 1)), reward=np.zeros(5), terminated=True)
        write_dataset(tmp_path / "demos", [episode], env.observation_space, env.action_space)
    if "earlier" in options:
        assert train(tmp_path / "earlier", "agent.name=tqc run.env_steps=60", PENDULUM | {"workers": {}}) == 0
    options = f"{SERIAL} {options.replace('FOLDER', str(tmp_path))}"
    env = EnvFactory(load_config(PENDULUM, settings(run, f"{options} ingest.port=0")).env)()
    with running(run, port, options, PENDULUM) as ended:
        client = connect(port, tmp_path / "spool", ended)
        for seed in range(5):
            obs, info = env.reset(seed=seed)
            client.reset(obs, info)
            for step in range(6):
                action = client.act(obs)
                assert env.action_space.contains(action)
                obs, reward, *_ = env.step(action)
                client.step(action, obs, reward, False, step == 5, {"is_intervention": step == 2})
        assert client.flush(120)
        wait_for(lambda: client.policy_updates or ended.done())
        client.close()
    assert summary(run)["status"] == "stopped" and summary(run)["updates"] > 0
