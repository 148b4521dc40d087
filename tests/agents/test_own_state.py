"""A user's modules and agents: their modes, their attributes, and the state that a resume must bring back."""

from collections import defaultdict, deque

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from safetensors.numpy import load, save
from torch import nn
from torch.optim import lr_scheduler

import distreplay
from distreplay.agents.augment.pipeline import Augment
from distreplay.agents.augment.spec import AugmentSettings
from distreplay.agents.build import build_agent, for_acting
from distreplay.agents.learner_group import LearnerGroup
from distreplay.agents.networks.settings import EncoderSettings
from distreplay.agents.settings import OwnAgentSettings
from distreplay.core.spaces import Space
from distreplay.learning.divergence import DivergenceCheck
from distreplay.runtime import launch
from examples.own_agent.ddpg import DDPG
from tests.support.agents import Case, vector
from tests.support.runs import newest, train

HERE = "tests.agents.test_own_state"
SCHEDULES = {
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    "steps": lambda o: lr_scheduler.MultiStepLR(o, [2, 7]),
    "function": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, 10 * o.defaults["lr"], 20),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=2),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.CosineAnnealingLR(o, 20)], [7]
    ),
}


class Normed(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.norm, self.dropout, self.frozen = (
            nn.BatchNorm1d(shape[0]),
            nn.Dropout(0.5),
            nn.BatchNorm1d(shape[0]).eval(),
        )
        self.backbone = nn.BatchNorm1d(shape[0]).requires_grad_(False)
        self.precision, self.learner_group = 0.25, "red"
        self.mask = nn.Buffer(torch.tensor([0, -torch.inf]))

    def forward(self, x):
        return self.dropout(self.norm(self.frozen(self.backbone(x)))) * self.mask.softmax(0)[0] * (4 * self.precision)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Buffer(torch.ones(3))

    def forward(self, x):
        return x * self.gain


class Notes:
    def __init__(self):
        self.values = {"hook": print, "seen": defaultdict(list)}

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


class Scheduled(DDPG):
    def __init__(self, *args, schedule="exponential"):
        super().__init__(*args)
        self.schedulers, self.notes = [SCHEDULES[schedule](self.actor_optimizer)], Notes()

    def update(self, batch):
        update, (scheduler,) = super().update(batch), self.schedulers
        scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        self.critic_optimizer.param_groups[0]["lr"] *= 0.5
        return update


class Informed(Scheduled):
    def __init__(self, *args):
        super().__init__(*args)
        self.rate, self.counted = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def error(self, batch):
        assert torch.equal(batch.info["torque"], batch.action) or not batch.reward.any()  # the trial batch has zeros
        return super().error(batch)

    def update(self, batch):
        self.rate.fill_(self.actor_optimizer.param_groups[0]["lr"])
        self.counted.copy_(self.updates)
        return super().update(batch)


class TellsTorque(gymnasium.Wrapper):
    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, {**info, "torque": action}


def normed(name):
    return Case(name, vector(3), tau=1, target_every=1, encoder=EncoderSettings(name=f"{HERE}:Normed"))


def scheduled(schedule="exponential", lr=0.01):
    settings = OwnAgentSettings(name=f"{HERE}:Scheduled", lr=lr, hidden=(4,), args={"schedule": schedule})
    return build_agent(settings, Space.of(vector(3)), Space.of(vector(2), "action"))


@pytest.mark.parametrize("name", ["dqn", "sac", "td3"])
def test_batch_norm_and_dropout_work_in_an_update_and_nowhere_else(name):
    case, outputs = normed(name), []
    agent, batch = case.agent, case.batch(64)
    agent.encoder.register_forward_hook(lambda _, __, out: outputs.append(out))
    agent.update(batch)
    (trained,) = [out for out in outputs if out.requires_grad]
    assert 0.3 < (trained == 0).float().mean() < 0.7 and all(out.all() for out in outputs if out is not trained)
    agent.td_error(batch), agent.act(batch.obs, False)
    for encoder in (agent.encoder.module, agent.target_encoder.module):
        torch.testing.assert_close(encoder.norm.running_mean, 0.1 * batch.obs["obs"].mean(0))
        assert encoder.norm.num_batches_tracked == 1 and not encoder.frozen.running_mean.any()
        assert not encoder.backbone.running_mean.any()
        assert encoder.mask.tolist() == [0, -np.inf]
    assert agent.target_encoder([batch.obs["obs"]]).all()
    worker = for_acting(normed(name).agent)
    worker.load_weights(agent.weights())
    first = {"obs": batch.obs["obs"][:1]}
    torch.testing.assert_close(worker.act(first, False), agent.act(batch.obs, False)[:1])


def test_a_users_attributes_are_left_alone():
    agent, group = normed("sac").agent, LearnerGroup()
    agent.use_precision(torch.bfloat16)
    agent.join(group)
    assert (agent.encoder.module.precision, agent.encoder.module.learner_group) == (0.25, "red")
    assert agent.critic.precision == torch.bfloat16 and agent.team is agent.optimizers["critic"].learner_group is group


def test_an_encoder_with_statistics_and_a_mask_trains_resumes_and_loads(tmp_path):
    assert train(tmp_path, f"agent.encoder.name={HERE}:Normed") == 0
    assert launch.resume(tmp_path, ["run.env_steps=350"]) == 0
    state, policy = newest(tmp_path).learner(), distreplay.load_policy(tmp_path)
    for owner in ("encoder", "target_encoder"):
        assert state.arrays[f"{owner}.module.norm.num_batches_tracked"] == state.updates == 75
    assert len({policy(np.ones(3)).item() for _ in range(9)}) == 1


@pytest.mark.parametrize(
    ("name", "value", "diverged"),
    [
        ("encoder.module.mask", -np.inf, False),
        ("encoder.module.mask", np.nan, True),
        ("critic.weight0", np.inf, True),
        ("learner.adam.critic.second.0", np.inf, True),
    ],
)
def test_only_a_buffer_may_become_infinite(name, value, diverged):
    agent = normed("sac").agent
    state = agent.state()
    state[name][...] = value
    assert DivergenceCheck(agent).first_bad(state) == (name if diverged else None)


def test_an_augmentation_that_is_a_module_follows_the_batch_to_its_device():
    assert Augment([AugmentSettings(name=f"{HERE}:Gain")], vector(3))(torch.ones(4, 3, device="meta")).is_meta


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_goes_on_as_if_it_had_not_been_saved(schedule):
    unbroken, batch = scheduled(schedule), Case("sac", vector(3)).batch()
    for _ in range(5):
        unbroken.update(batch)
    resumed, halved = scheduled(schedule), scheduled(schedule, lr=0.005)
    for agent in (resumed, halved):
        agent.load_state(load(save(unbroken.state())))
    for _ in range(5):
        for name in ("actor_optimizer", "critic_optimizer"):
            full, same, half = (getattr(agent, name).param_groups[0]["lr"] for agent in (unbroken, resumed, halved))
            assert full == same == pytest.approx(2 * half)
        for agent in (unbroken, resumed, halved):
            agent.update(batch)
    np.testing.assert_equal(resumed.state(), unbroken.state())


def test_any_object_with_a_state_dict_gets_its_values_back_with_their_types():
    saved, loaded = scheduled(), scheduled()
    plain = {3: (1, None, "a"), "best": -np.inf, "recent": deque([1.5], 4), "ids": {2}, "count": np.int32(7)}
    saved.notes.values.update(plain, mean=np.arange(3.0), scale=torch.tensor([2.0]), seen=defaultdict(list, a=[1]))
    loaded.load_state(load(save(saved.state())))
    assert repr(loaded.notes.values) == repr(saved.notes.values)


def test_an_own_agent_gets_its_info_its_count_and_its_schedule_through_a_resume(tmp_path):
    options = f"agent.name={HERE}:Informed env.wrappers=[{HERE}:TellsTorque] replay.info=[torque] replay.priority={{}}"
    assert train(tmp_path, options) == 0 and launch.resume(tmp_path, ["run.env_steps=350"]) == 0
    arrays = newest(tmp_path).learner().arrays
    assert (arrays["counted"], arrays["learner.updates"]) == (74, 75)
    assert arrays["rate"] == pytest.approx(1e-3 * 0.9**74, rel=1e-5)


@pytest.mark.parametrize("name", ["sac", "td3", "sunrise"])
@pytest.mark.parametrize(
    ("space", "values"),
    [
        (spaces.Box(np.array([0, -1, -3]), np.array([1, 1, -1]), dtype=np.int64), [{0, 1}, {-1, 0, 1}, {-3, -2, -1}]),
        (spaces.Box(0, 1, (2,), bool), [{False, True}] * 2),
    ],
)
def test_whole_actions_are_the_nearest_values_and_reach_them_all(name, space, values):
    case, unit = Case(name, action=space), torch.linspace(-0.99, 0.99, 40)[:, None].expand(-1, len(values))
    actions, low, high = case.agent.actions.to_env(unit).numpy(), space.low.astype(float), space.high.astype(float)
    assert actions.dtype == space.dtype and [set(column) for column in actions.T] == values
    assert (abs(actions - (low + (unit.numpy() + 1) / 2 * (high - low))) <= 0.5).all()
    assert all(map(space.contains, case.agent.act(case.batch().obs, True).numpy()))
