import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

from distreplay.acting.forward import ForwardPasses
from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.algorithms.sac_settings import SACSettings
from distreplay.agents.algorithms.sunrise_settings import SunriseSettings
from distreplay.agents.algorithms.td3_settings import TD3Settings
from distreplay.agents.algorithms.xqc_settings import XQCSettings
from distreplay.agents.base import Transitions
from distreplay.agents.build import make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.core.spaces import Space

PLAIN = spaces.Box(-3, 3, (5,), np.float64)
MIXED = spaces.Dict({"a": spaces.Box(-3, 3, (2,)), "b": spaces.Discrete(4, start=1), "c": spaces.MultiBinary(3)})
BOX = spaces.Box(np.float32([-1, 0, 2]), np.float32([1, 5, 2.5]))


class SameNoise:
    """Draws again and again what `randn_like` first draws from seed 0."""

    def standard_normal(self, size, dtype):
        with TorchStream(0):
            return np.broadcast_to(torch.randn(size[1:]), size)


def batch(space, rows):
    described = Space.of(space)
    flat = [described.flatten(space.sample()) for _ in range(rows)]
    return {path: np.array([one[path] for one in flat]) for path in flat[0]}


def tensors(arrays):
    return {path: torch.tensor(x) for path, x in arrays.items()}


def passes_for(settings, obs, action, rows, rng=None):
    obs.seed(0)
    plan = AgentPlan(settings, Space.of(obs), Space.of(action, "action"))
    agent = make_agent(plan, TorchStream(0))
    passes = ForwardPasses(agent, plan, torch.device("cpu"))
    passes.use_graphs(rows, rng or SameNoise())
    return agent, passes


def act(passes, obs):
    return np.asarray(passes.act(obs, True)).copy()


def load_random_weights(agent, rng):
    weights = {name: np.array(rng.normal(0, 0.3, x.shape), x.dtype) for name, x in agent.weights().items()}
    agent.load_weights(weights | {name: np.array(1 + x**2) for name, x in weights.items() if "variance" in name})


@pytest.mark.parametrize(
    ("obs", "normalize", "rows", "hidden"),
    [(PLAIN, False, 17, (256, 256)), (PLAIN, True, 1, (16, 8)), (MIXED, True, 30, (16, 8))],
)
@pytest.mark.parametrize(
    ("settings", "options", "action"),
    [
        (DQNSettings, {}, spaces.Discrete(4, start=-1)),
        (DQNSettings, {"dueling": False}, spaces.Discrete(2)),
        (SACSettings, {}, BOX),
        (SACSettings, {}, spaces.Box(0, 9, (2, 2), np.int64)),
        (TD3Settings, {"explore_noise": 0.7}, BOX),
        (XQCSettings, {}, BOX),
        (XQCSettings, {"torso": "residual", "log_std": "tanh"}, BOX),
        (DQNSettings, {"torso": "batch_norm", "activation": "tanh"}, spaces.Discrete(4)),
    ],
)
def test_it_acts_as_the_agent_does_on_new_inputs_and_weights(settings, options, action, obs, normalize, rows, hidden):
    hidden = hidden[-1:] if options.get("torso") == "residual" else hidden
    agent, passes = passes_for(settings(hidden=hidden, normalize=normalize, **options), obs, action, rows)
    rng, seen = np.random.default_rng(0), set()
    for _ in range(8):
        load_random_weights(agent, rng)
        given = batch(obs, rows)
        with TorchStream(0):
            expected = agent.act(tensors(given), True).numpy()
        found = act(passes, given)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert np.allclose(found, expected, atol=1e-3)
        seen.add(found.tobytes())
    assert passes.graphs["act"] and len(seen) > 1


@pytest.mark.parametrize("obs", [PLAIN, MIXED])
@pytest.mark.parametrize("options", [{}, {"dueling": False}, {"double": False}])
def test_first_priorities_are_the_agents_own(obs, options):
    agent, passes = passes_for(DQNSettings(hidden=(16, 8), **options), obs, spaces.Discrete(4, start=-1), 1)
    rng = np.random.default_rng(0)
    for rows in (20, 20, 7, 20):
        load_random_weights(agent, rng)
        action, (reward, discount) = torch.tensor(rng.integers(-1, 3, rows)), torch.tensor(rng.random((2, rows), "f"))
        now, later = (tensors(batch(obs, rows)) for _ in range(2))
        given = Transitions(now, action, reward, later, discount, torch.ones(rows))
        expected = agent.td_error(given).numpy()
        assert np.allclose(passes.td_error(given, rows == 20), expected, atol=1e-5)
    assert passes.graphs["td_error"]


def test_the_noise_is_new_at_each_call_and_normal():
    settings = TD3Settings(hidden=(4,), explore_noise=0.1)
    agent, passes = passes_for(settings, PLAIN, spaces.Box(-1, 1, (3,)), 10, np.random.default_rng(0))
    agent.actor.start_at(0)
    given = batch(PLAIN, 10)
    actions = np.array([act(passes, given) for _ in range(400)]).reshape(400, -1)
    assert len(np.unique(actions, axis=0)) == 400 and stats.kstest(actions.ravel() / 0.1, "norm").pvalue > 0.01


def test_a_nan_weight_reaches_the_action():
    agent, passes = passes_for(SACSettings(hidden=(4, 4)), PLAIN, BOX, 2)
    agent.actor.layers[0][0].data[0, 0] = np.nan
    assert np.isnan(act(passes, batch(PLAIN, 2))).all() and passes.graphs["act"]


@pytest.mark.parametrize(
    ("settings", "obs"), [(SunriseSettings(), PLAIN), (SACSettings(), spaces.Box(0, 255, (32, 32, 3), np.uint8))]
)
def test_what_has_no_numpy_form_runs_in_torch(settings, obs):
    _, passes = passes_for(settings, obs, BOX, 2)
    assert all(map(BOX.contains, act(passes, batch(obs, 2)))) and passes.graphs == {"act": None}


def test_a_branch_on_a_value_is_taken_anew_at_each_call():
    agent, passes = passes_for(SACSettings(), PLAIN, BOX, 1)
    agent.propose = lambda features, explore: features[:, :3] if features[0, 0] else features[:, 1:4]
    assert [act(passes, {"obs": np.array([[x, -1, 0, 0, 0.0]])})[0, 0] for x in (1, 0)] == [1, -1]
