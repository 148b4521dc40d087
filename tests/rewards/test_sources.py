"""A learned reward gives a state the same reward whoever made the step: copies, a vector env, a team or a dataset."""

from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

from distreplay.cli.data import collect
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.core.spaces import Space
from distreplay.datasets import read_dataset
from distreplay.replay.episode import Episode
from distreplay.replay.storage.layout import IS_STEP
from distreplay.rewards.episodes import label_episode
from distreplay.rewards.image import images_in
from distreplay.rewards.labeller import embedder
from distreplay.rewards.model import write_model
from distreplay.rewards.plan import RewardPlan
from distreplay.rewards.settings import RewardSettings
from distreplay.runtime import launch
from tests.support.envs.colours import DRAWN, MEAN, MODEL, NO_CAMERA, PLAIN, SEEN, SUBGOALS, VECTOR, Colours
from tests.support.runs import train
from tests.support.station import setup_of, station

STEPS = "run.env_steps=60 replay.min_size=40 eval.episodes=1 eval.video=false learner.compile=false"


class Painters(ParallelEnv):
    metadata: ClassVar = {"render_modes": []}
    possible_agents = ("a", "b")

    def __init__(self):
        self.envs = {agent: Colours() for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return Colours.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        return {agent: env.reset()[0] for agent, env in self.envs.items()}, {}

    def step(self, actions):
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, result in results.items() if not result[2]]
        return tuple(dict(zip(results, values, strict=True)) for values in zip(*results.values(), strict=True))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_model(folder / "reward", MODEL)
    collect("cartpole_dqn", folder / "seen", [PLAIN], policy="random", episodes=3)
    collect("cartpole_dqn", folder / "blind", [PLAIN, NO_CAMERA], policy="random", episodes=3)
    collect("cartpole_dqn", folder / "drawn", [PLAIN, NO_CAMERA], policy="random", episodes=3, frames=True)
    return folder


def run(folder, data, overrides):
    options = f"{STEPS} reward.path={data / 'reward'} reward.encoder={MEAN} {overrides.replace('DATA', str(data))}"
    assert train(folder, options, "cartpole_dqn") == 0


def right_labels(shown, kind):
    """The rewards of the steps that lead to some colours, and the subgoal after each, by the manual's formulas."""
    points = shown / 255
    if kind == "goal":
        return -0.5 * np.linalg.norm(points - SUBGOALS[2], axis=1), None
    rewards = []
    aims = [0]
    for point in points:
        distances = np.linalg.norm(point / np.linalg.norm(point) - SUBGOALS, axis=1)
        rewards.append(-distances[aims[-1]])
        aims.append(max([aims[-1], *(min(k + 1, 2) for k in range(3) if distances[k] <= 0.3)]))
    return rewards, SUBGOALS[aims]


def assert_labelled(folder, source, kind, least_steps):
    episodes = list(read_dataset(folder))
    assert sum(map(len, episodes)) >= least_steps
    for episode in episodes:
        steps = episode.obs["step"].reshape(len(episode) + 1, -1)[:, -1].astype(int)
        rewards, subgoals = right_labels(source[steps[1:]], kind)
        assert np.allclose(episode.reward, rewards, atol=1e-5)
        assert (episode.extra["env_reward"] == 7 * np.diff(steps)).all()
        assert subgoals is None or (episode.obs["subgoal"] == subgoals).all()


@pytest.mark.parametrize(
    ("overrides", "kind", "image"),
    [
        (f"{VECTOR}=NextStep env.action_repeat=2", "goal", None),
        (f"{VECTOR}=NextStep env.action_repeat=2", "subgoal", None),
        (f"{VECTOR}=Disabled", "goal", None),
        (f"{VECTOR}=SameStep env.frame_stack=2", "goal", "camera"),
        (f"{VECTOR}=SameStep", "subgoal", "camera"),
        (f"env.id={__name__}:Painters", "goal", "camera"),
        (f"{PLAIN} demos.path=DATA/seen", "goal", "camera"),
        (f"{PLAIN} demos.path=DATA/seen demos.share=0", "subgoal", "camera"),
        (f"{PLAIN} demos.path=DATA/seen replay.storage.camera=drop", "goal", "camera"),
        (f"{PLAIN} {NO_CAMERA} demos.path=DATA/drawn", "goal", None),
    ],
)
def test_every_stored_step_has_the_reward_of_its_frame(overrides, kind, image, data, tmp_path):
    run(tmp_path, data, f"{overrides} reward.kind={kind} workers.envs=3")
    assert load_config(tmp_path / "config.yaml").reward.image == image
    demonstrated = sum(map(len, read_dataset(data / "seen"))) if "demos" in overrides else 0
    assert_labelled(tmp_path, SEEN if image else DRAWN, kind, 60 + demonstrated)


def test_an_outside_actors_pieces_get_the_rewards_of_their_frames_and_keep_their_scores(data, tmp_path):
    options = f"{PLAIN} reward.path={data / 'reward'} reward.encoder={MEAN} workers.piece_steps=2 ingest.epsilon=0"
    env = Colours()
    with station(tmp_path / "run", options, preset="cartpole_dqn") as run:
        with run.connect(tmp_path / "spool") as client:
            client.reset(env.reset(seed=0)[0])
            for _ in range(env.length):
                client.step(0, *env.step(0))
        layout = setup_of(f"ingest.port=0 {options}", "cartpole_dqn").replay.layout
    rows = np.concatenate([layout.unpack(arrival.block) for arrival in run.arrivals])
    rows = rows[rows["flags"] & IS_STEP != 0]
    assert np.allclose(rows["reward"], right_labels(SEEN[1 : env.length + 1], "goal")[0], atol=1e-5)
    assert (rows["extra/env_reward"] == 7).all() and len(run.arrivals) > 1
    for_curves = np.concatenate([arrival.rewards for arrival in run.arrivals], 1)
    assert np.allclose(for_curves, [rows["reward"], rows["extra/env_reward"]])
    assert run.arrivals[-1].outcome.score == 7 * env.length


def test_a_labelled_run_serves_offline_and_keeps_the_envs_rewards(data, tmp_path):
    run(tmp_path / "first", data, PLAIN)
    assert_labelled(tmp_path / "first", DRAWN, "goal", 60)
    run(tmp_path / "second", data, f"{PLAIN} demos.path={tmp_path / 'first'} workers.count=0 run.env_steps=3")
    assert_labelled(tmp_path / "second", SEEN, "goal", 60)


def test_a_resume_cannot_change_where_frames_come_from(data, tmp_path):
    run(tmp_path, data, PLAIN)
    with pytest.raises(InputError, match=r"reward\.image: null → camera"):
        launch.resume(tmp_path, [f"demos.path={data / 'seen'}", "run.env_steps=70"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{PLAIN} {NO_CAMERA} demos.path=DATA/blind", "blind has no frames of its own.*has no image"),
        (f"{VECTOR}=SameStep env.kwargs.cameras=[left,right]", "Set reward.image to one of left, right"),
        (f"{PLAIN} reward.image=camra", "no image of the observation.*Did you mean camera"),
        (f"{PLAIN} reward.image=step", "no image of the observation"),
        (f"{PLAIN} demos.path=DATA/drawn replay.storage.camera=drop reward.image=camera", "has no 'camera'"),
    ],
)
def test_frames_that_cannot_be_found_are_refused(overrides, message, data, tmp_path):
    with pytest.raises(InputError, match=message):
        run(tmp_path, data, overrides)


@pytest.mark.parametrize(
    ("space", "stacks", "form"),
    [
        (spaces.Box(0, 255, (9, 9, 3), np.uint8), {}, lambda x: x),
        (spaces.Box(0, 1, (3, 9, 9)), {}, lambda x: np.moveaxis(x, 3, 1) / 255),
        (spaces.Box(0, 255, (9, 9, 3)), {}, lambda x: x.astype(np.float32)),
        (spaces.Box(0, 255, (2, 9, 9, 3), np.uint8), {"obs": 2}, lambda x: np.stack([0 * x, x], 1)),
    ],
)
def test_an_episode_is_labelled_from_each_form_of_image(space, stacks, form):
    settings = RewardSettings(path="unused", encoder=MEAN, image="obs")
    plan = RewardPlan(settings, MODEL, images_in(Space.of(space), stacks)["obs"])
    frames = np.tile(SEEN[:, None, None], (1, 9, 9, 1))
    episode = Episode(obs=form(frames), action=np.zeros(6), reward=np.arange(6), terminated=False, start=5)
    labelled = label_episode(episode, plan, embedder(plan))
    assert np.allclose(labelled.reward, right_labels(SEEN[1:], "goal")[0], atol=1e-5)
    assert (labelled.extra["env_reward"] == np.arange(6)).all()
