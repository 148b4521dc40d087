import gymnasium
import numpy as np
import pytest
import torch
from scipy import special, stats

from distreplay import Labeller
from distreplay.core.errors import InputError
from distreplay.envs.build import EnvFactory
from distreplay.envs.settings import EnvSettings
from distreplay.recording.subgoals import WithSubgoals
from distreplay.rewards import fit
from distreplay.rewards.model import RewardModel, write_model
from distreplay.rewards.plan import RewardPlan
from distreplay.rewards.videos import Video
from tests.support.buffers import buffer, episode
from tests.support.reward_encoders import mean_colour

MEAN = "tests.support.reward_encoders:mean_colour"
RED, GREEN, BLUE = np.eye(3, dtype=np.float32)


def labeller(folder, goal=BLUE, **settings):
    subgoals = np.eye(3, len(goal), dtype=np.float32)
    write_model(folder / "reward", RewardModel("frozen", (8, 8), goal, 0.5, subgoals, np.full(3, 0.2), {}))
    return Labeller.load(folder / "reward", **{"encoder": MEAN, **settings})


def frames(colours, side=8):
    return np.broadcast_to(np.uint8(colours)[:, None, None], (len(colours), side, side + 4, 3))


def filmed(colours, **more):
    return episode(len(colours), reward=np.arange(len(colours)), extra={"frame": frames(colours)}, **more)


@pytest.mark.parametrize("scale", [None, 3.0])
def test_130_steps_are_labelled_64_at_a_time_across_episode_ends(scale, tmp_path):
    colours = np.random.default_rng(0).integers(0, 256, (130, 3))
    label, passes = labeller(tmp_path, scale=scale), []
    encoder = label.embed._encoder
    label.embed._encoder = lambda x: passes.append(len(x)) or encoder(x)
    replay = buffer(200, extra=label.extra)
    replay.add_all(label.label([filmed(part) for part in np.split(colours, [50, 51, 100])]))
    batch = replay.get(replay.keys())
    assert passes == [64, 64, 2] and set(batch.extra) == {"env_reward"}
    assert np.allclose(batch.reward, -(scale or 0.5) * np.linalg.norm(colours / 255 - BLUE, axis=1), atol=1e-5)
    assert (batch.extra["env_reward"] == batch.step).all()


def test_the_classifier_reward_is_a_sigmoid(tmp_path):
    label = labeller(tmp_path, np.zeros(1, "f4"), kind="classifier", encoder_args={"channels": 1, "gain": -900})
    colours = np.array([[0, 9, 9], [1, 0, 0], [255, 0, 0]])
    assert np.allclose(label(filmed(colours)).reward, special.expit(-900 * colours[:, 0] / 255), atol=1e-6)


class Slides(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(9)

    def __init__(self, colours):
        self.frames = frames(colours)

    def reset(self, *, seed=None, options=None):
        self.shown = -1
        return 0, {}

    def step(self, action):
        self.shown += 1
        return 0, 7.0, False, False, {}

    def render(self):
        return self.frames[self.shown]


def test_subgoals_advance_when_reached_and_the_agent_sees_them(tmp_path):
    colours = [[90, 90, 0], [200, 0, 0], [200, 0, 0], [0, 30, 0], [0, 0, 80], [9, 0, 0]]
    aims, expected = [RED, RED, GREEN, GREEN, BLUE, BLUE], [-((2 - 2**0.5) ** 0.5), 0, -(2**0.5), 0, 0, -(2**0.5)]
    label = labeller(tmp_path, kind="subgoal")
    for labelled in label.label([filmed(colours)] * 2):
        assert np.allclose(labelled.reward, expected, atol=1e-6) and (labelled.extra["subgoal"] == aims).all()
    plan = RewardPlan(label.settings, label.model)
    factory = EnvFactory(EnvSettings(id=f"{__name__}:Slides", kwargs={"colours": colours}), WithSubgoals(plan))
    env = factory.vector(2)
    for _ in range(2):
        obs, _ = env.reset()
        for aim, reward in zip(aims, expected, strict=True):
            assert (obs["subgoal"] == aim).all()
            obs, own, _, _, info = env.step(np.zeros(2, int))
            assert (own == 7).all() and info["learned_reward"] == pytest.approx([reward] * 2, abs=1e-6)


def test_a_writer_labels_an_episode_that_comes_in_pieces(tmp_path):
    label = labeller(tmp_path)
    replay = buffer(extra=label.extra, n_step=2, gamma=0)
    writer = replay.writer(prepare=label, piece_steps=3)
    writer.reset([0])
    for t in range(10):
        writer.step(0, [0], t, t == 9, False, extra={"frame": frames([[0, 0, 25 * t]], 30)[0]})
    assert np.allclose(replay.get(replay.keys()).reward, -0.5 * (1 - 25 * np.arange(10) / 255), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder_args": {"channels": 2}}, "gives 2 numbers.*has 3"),
        ({"encoder_args": {"task": "sweep"}}, "must take.*unexpected.*task"),
        ({"encoder": "tests.support.reward_encoders:shapeless"}, r"\(1, D\).*\(1, 3, 8, 8\)"),
        ({"encoder": "nobody:home"}, "no module nobody"),
        ({"encoder": None}, "name it again"),
        ({"kind": "classifier"}, "1 logit"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        labeller(tmp_path, **settings)


def test_the_cycle_loss_follows_its_formula():
    torch.manual_seed(0)
    embeddings, times, errors = torch.randn(3, 5, 4) / 2, torch.rand(3, 5), []

    def attend(query, keys):
        return torch.softmax(-((keys - query) ** 2).mean(1) / 0.1, 0)

    for a, b, i in np.ndindex(3, 3, 5):
        if a != b:
            neighbour = attend(embeddings[a, i], embeddings[b]) @ embeddings[b]
            errors.append((attend(neighbour, embeddings[a]) @ times[a] - times[a, i]) ** 2)
    torch.testing.assert_close(fit.cycle_loss(embeddings, times), torch.stack(errors).mean())


def test_kendalls_tau_agrees_with_scipy():
    rng = np.random.default_rng(0)
    u, v = np.arange(30)[:, None] + rng.normal(0, 5, (30, 2)), np.arange(0, 30, 3)[:, None] + rng.normal(0, 1, (10, 2))
    nearest = np.linalg.norm(u[:, None] - v, axis=2).argmin(1)
    assert fit.kendall_tau(u, v) == pytest.approx(stats.kendalltau(np.arange(30), nearest).statistic)


def fades():
    """From red to blue, at different speeds."""
    ramps = [np.linspace(0, 255, length)[:, None] for length in range(8, 18)]
    return [Video(str(i), frames(np.rint(ramp * BLUE + (255 - ramp) * RED)).copy()) for i, ramp in enumerate(ramps)]


def test_the_goal_and_the_scale_come_from_the_last_and_first_frames():
    found = fit.fit_reward(fades(), encoder=mean_colour())
    assert np.allclose(found.model.goal, BLUE) and found.model.scale == pytest.approx(2**-0.5) and found.tau > 0.9
    assert all(np.allclose(curve[[0, -1]], [-1, 0], atol=1e-6) for curve in found.curves.values())


@pytest.mark.parametrize("objective", ["tcc", "classifier"])
def test_a_trained_reward_rises_through_held_out_videos(objective):
    for curve in fit.fit_reward(fades(), objective, updates=80).curves.values():
        assert curve[-1] - curve[0] > 0.5 and curve[-1] > curve[len(curve) // 2] > curve[0] - 1e-3


def test_dinov2_from_a_local_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=12, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    backbone = transformers.Dinov2Model(config).eval()
    backbone.save_pretrained(tmp_path / "dino")
    settings = {"encoder": "distreplay.rewards.dinov2:encoder", "encoder_args": {"model": str(tmp_path / "dino")}}
    label = labeller(tmp_path, np.zeros(12, "f4"), size=(28, 28), **settings)
    white = ((1 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225]))[:, None, None]
    expected = backbone(white.expand(1, 3, 28, 28)).pooler_output.detach()
    assert np.allclose(label.embed(frames([[255] * 3])), expected, atol=1e-5)
