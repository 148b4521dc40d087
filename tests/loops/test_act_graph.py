import numpy as np
import pytest
import torch
from gymnasium import spaces

from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.algorithms.sac_settings import SACSettings
from distreplay.agents.algorithms.sunrise_settings import SunriseSettings
from distreplay.agents.algorithms.td3_settings import TD3Settings
from distreplay.loops.act_graph import ActGraph, NotRecordable
from distreplay.loops.messages import AgentPlan
from distreplay.loops.tensors import TorchStream, make_agent
from distreplay.spaces import Space

PLAIN = spaces.Box(-3, 3, (5,), np.float64)
MIXED = spaces.Dict({"a": spaces.Box(-3, 3, (2,)), "b": spaces.Discrete(4, start=1), "c": spaces.MultiBinary(3)})
BOX = spaces.Box(np.float32([-1, 0, 2]), np.float32([1, 5, 2.5]))


class TorchNoise:
    """Draws what `randn_like` would."""

    def standard_normal(self, size, dtype, out):
        out[:] = torch.randn(out.shape)


def batch(space, rows):
    flat = [Space.of(space).flatten(space.sample()) for _ in range(rows)]
    return {path: np.array([one[path] for one in flat]) for path in flat[0]}


def agent_for(settings, obs, action):
    return make_agent(AgentPlan(settings, Space.of(obs), Space.of(action, "action")), TorchStream(0))


@pytest.mark.parametrize(("obs", "normalize", "rows"), [(PLAIN, False, 30), (PLAIN, True, 1), (MIXED, True, 30)])
@pytest.mark.parametrize(
    ("settings", "options", "action"),
    [
        (DQNSettings, {}, spaces.Discrete(4, start=-1)),
        (DQNSettings, {"dueling": False}, spaces.Discrete(2)),
        (SACSettings, {}, BOX),
        (SACSettings, {}, spaces.Box(0, 9, (2, 2), np.int64)),
        (TD3Settings, {"explore_noise": 0.7}, BOX),
    ],
)
def test_it_acts_as_the_agent_does_on_new_observations_and_weights(settings, options, action, obs, normalize, rows):
    obs.seed(0)
    agent, rng = (
        agent_for(settings(hidden=(16, 8), normalize=normalize, **options), obs, action),
        np.random.default_rng(0),
    )
    graph, seen = ActGraph(agent, batch(obs, rows), TorchNoise()), set()
    for seed in range(8):
        agent.load_weights({name: rng.normal(0, 0.5, x.shape).astype(x.dtype) for name, x in agent.weights().items()})
        given = batch(obs, rows)
        with TorchStream(seed):
            expected = agent.act({path: torch.tensor(x) for path, x in given.items()}, True).numpy()
        with TorchStream(seed):
            found = graph(given)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype) and np.allclose(
            found, expected, atol=1e-4
        )
        seen.add(found.tobytes())
    assert len(seen) > 1


@pytest.mark.parametrize(
    ("settings", "obs"), [(SunriseSettings(), PLAIN), (SACSettings(), spaces.Box(0, 255, (32, 32, 3), np.uint8))]
)
def test_what_has_no_numpy_form_is_refused(settings, obs):
    with pytest.raises(NotRecordable):
        ActGraph(agent_for(settings, obs, BOX), batch(obs, 2), TorchNoise())


def test_a_branch_on_a_value_is_refused():
    agent = agent_for(SACSettings(), PLAIN, BOX)
    agent.propose = lambda features, explore: features[:, :3] if features[0, 0] else features[:, 1:4]
    with pytest.raises(NotRecordable, match="bool"):
        ActGraph(agent, batch(PLAIN, 2), TorchNoise())
