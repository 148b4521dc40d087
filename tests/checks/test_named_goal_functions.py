"""Goal functions that the config names, for an env that lacks the methods and for a run that has no env."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import distreplay
from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError, RunError
from distreplay.datasets import read_dataset
from distreplay.replay.buffer import ReplayBuffer
from distreplay.runtime import launch
from tests.support.outside_runs import free_port, running
from tests.support.runs import settings, train

PLACE = {"shape": [1], "low": -9, "high": 9}
NAMED = (
    f"replay.hindsight.compute_reward={{name: '{__name__}:pay', args: {{prize: 5}}}} "
    f"replay.hindsight.compute_terminated={__name__}:ends replay.info=[toll] replay.n_step=1 learner.compile=false"
)
WITHOUT_ENV = {
    "env": {"spaces": {"obs": {"achieved_goal": PLACE, "desired_goal": PLACE}, "action": {"n": 2}}},
    "agent": {"name": "sac"},
    "workers": {"count": 0},
}


def ends(achieved, desired, info):
    return (achieved == desired).all(-1)


def pay(achieved, desired, info, prize=1):
    return prize * ends(achieved, desired, info) - info["toll"]


class Road(gymnasium.Env):
    """Walk to 3 within six steps. It has no goal functions."""

    observation_space = spaces.Dict(achieved_goal=spaces.Box(-9, 9, (1,)), desired_goal=spaces.Box(-9, 9, (1,)))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.place += int(action)
        self.steps += 1
        toll = self.steps / 4
        return self.observe(), 5 * (self.place == 3) - toll, self.place == 3, self.steps == 6, {"toll": toll}

    def observe(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([3])}


def assert_relabelled(run):
    """Draw the run's steps under its own hindsight."""
    config = load_config(run / "config.yaml")
    hindsight = prepare(config).replay.hindsight
    replay = ReplayBuffer(Road.observation_space, Road.action_space, 1000, info={"toll": float}, hindsight=hindsight)
    replay.add_all(list(read_dataset(run)))
    batch = replay.sample(300)
    reached = (batch.next_obs["achieved_goal"] == batch.obs["desired_goal"])[:, 0]
    assert (batch.obs["desired_goal"] != 3).any() and 0 < reached.mean() < 1
    assert (batch.reward == 5 * reached - (batch.step + 1) / 4).all() and (batch.terminated == reached).all()


def drive(port, spool, episodes, bonus=0):
    env = Road()
    client = distreplay.connect(f"http://127.0.0.1:{port}", spool=spool, timeout=120)
    for _ in range(episodes):
        obs, info = env.reset()
        client.reset(obs, info)
        ended = False
        while not ended:
            action = client.act(obs)
            obs, reward, terminated, truncated, info = env.step(action)
            client.step(action, obs, reward + bonus, terminated, truncated, info)
            ended = terminated or truncated
    return client


def test_they_serve_an_env_that_lacks_the_methods(tmp_path):
    assert train(tmp_path, f"env.id={__name__}:Road {NAMED} run.env_steps=100", "cartpole_dqn") == 0
    assert_relabelled(tmp_path)
    with pytest.raises(InputError, match=r"compute_terminated.*would mean something else"):
        launch.resume(tmp_path, ["run.env_steps=110", "replay.hindsight.compute_terminated=null"])


def test_they_serve_outside_actors_with_no_env(tmp_path):
    port = free_port()
    with running(tmp_path / "run", port, f"runtime.mode=serial {NAMED} replay.min_size=10", WITHOUT_ENV):
        client = drive(port, tmp_path / "spool", 12)
        assert client.flush(120)
        client.close()
    assert_relabelled(tmp_path / "run")


def test_outside_rewards_that_disagree_with_them_stop_the_run(tmp_path):
    port = free_port()
    options = f"runtime.mode=serial {NAMED}"
    with pytest.raises(RunError, match="reward function"), running(tmp_path / "run", port, options, WITHOUT_ENV) as run:
        client = drive(port, tmp_path / "spool", 1, bonus=1)
        run.exception(120)
        client.close()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("replay.hindsight.compute_reward.args.prize=4", "gave a reward of 3.75 at step 5 .* function gives 2.75"),
        ("replay.hindsight.compute_reward.args.price=4", "must take the arguments .achieved, desired, info, prize"),
        ("replay.hindsight.compute_terminated=nowhere:ends", "compute_terminated nowhere:ends was not found"),
        ("replay.info=[]", "looked for 'toll'"),
    ],
)
def test_a_function_that_does_not_fit_is_refused(override, message):
    config = load_config("cartpole_dqn", settings("unused", f"env.id={__name__}:Road {NAMED} {override}"))
    with pytest.raises(InputError, match=message):
        prepare(config.resolved())


def test_the_folder_of_a_named_function_is_the_runs_code(tmp_path):
    (tmp_path / "own_goals.py").write_text("def pay(achieved, desired, info): return 0")
    (tmp_path / "config.yaml").write_text(
        "env: {id: distreplay/BitFlip-v0}\nagent: {name: dqn}\nreplay: {hindsight: {compute_reward: 'own_goals:pay'}}"
    )
    assert load_config(tmp_path / "config.yaml").run.code == tmp_path
