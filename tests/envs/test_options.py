"""The `env` options on vector envs and teams. The right answer is what copies of the same plain env give."""

from collections import defaultdict
from contextlib import closing
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from pettingzoo import ParallelEnv

from distreplay.acting.exploration import UniformActor
from distreplay.collecting.env_loop import EnvLoop
from distreplay.core.actions import ActionParts
from distreplay.core.actor import Decision
from distreplay.core.errors import RunError
from distreplay.envs.build import EnvFactory
from distreplay.envs.description import describe
from distreplay.envs.settings import EnvSettings
from tests.support.scripted_task import InTensors

ENVS = 5
STEPS = 30  # of each env, that are compared
MODES = ("NextStep", "SameStep", "Disabled")
REWARD = {"reward": f"{__name__}:shaped"}
IMAGES = {"resize": (4, 5), "grayscale": True}
MASKS = {"action_mask": "legal"}
ALL = REWARD | IMAGES | MASKS | {"action_repeat": 3, "frame_stack": 2, "max_episode_steps": 3}
OPTIONS = {
    "reward": REWARD,
    "images": IMAGES | {"frame_stack": 3},
    "repeat": {"action_repeat": 3},
    "repeat+limit+any": {"action_repeat": 2, "max_episode_steps": 2, "success": "any"},
    "repeat+masks_in_obs": {"action_repeat": 4, "action_mask": "moves"},
    "all": ALL,
}


class Walk(gymnasium.Env):
    """Episodes of 1 to 11 steps, which differ by the seed. It reuses its arrays."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 1}
    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict(
        state=spaces.Box(0, 999, (3,)), camera=spaces.Box(0, 255, (8, 10, 3), np.uint8), moves=spaces.MultiBinary(4)
    )

    def __init__(self, strict=False, glitch=False, render_mode=None):
        self.strict = strict
        self.glitch = glitch
        self.render_mode = render_mode
        self.obs = {key: np.zeros(space.shape, space.dtype) for key, space in self.observation_space.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = int(self.np_random.integers(1, 12))
        self.steps = 0
        self.place = 0
        return self.observe()

    def step(self, action):
        assert self.steps < self.length and (self.obs["moves"][action] or not self.strict)
        self.steps += 1
        self.place += int(action)
        over = self.steps == self.length
        obs, info = self.observe()
        return obs, self.steps + int(action) / 4, over and self.length % 2 == 1, over and self.length % 2 == 0, info

    def observe(self):
        is_absurd = self.glitch and (self.length, self.steps) in ((10, 4), (9, 0), (6, 6), (7, 3))
        self.obs["state"][:] = self.length, self.steps, 1e30 if is_absurd else self.place
        self.obs["camera"][:] = self.render()
        self.obs["moves"][:] = np.arange(4) != (self.length + self.steps) % 5
        info = {"legal": self.obs["moves"].copy(), "cost": float(self.place), "more": {"steps": self.steps}}
        return self.obs, info | {"is_success": self.place % 3 == 0}

    def render(self):
        return ((np.arange(240).reshape(8, 10, 3) * (1 + self.place) + 9 * self.steps) % 256).astype(np.uint8)


def shaped(obs, action, next_obs, reward, info):
    moved = next_obs["state"][2] - obs["state"][2]
    return 100 * moved + 10 * action + reward * info["more"]["steps"] + int(obs["camera"][7, 9, 2])


def walks(num_envs, mode, tensors=False, max_episode_steps=99, render_mode=None, **options):
    def make():
        return TimeLimit(Walk(**options, render_mode=render_mode), max_episode_steps)

    env = SyncVectorEnv([make] * num_envs, autoreset_mode=AutoresetMode(mode))
    return InTensors(env, "cpu") if tensors else env


class Remembering:
    """Its action depends on all that it sees and on a count of its decisions, which it also gives as an extra."""

    state_size = 1

    def __init__(self, action):
        self.parts = ActionParts(action)

    def step(self, obs, state, explore, override=None):
        total = state[:, 0] + sum(leaf.reshape(len(state), -1).sum(1) for leaf in obs.values())
        action = total.astype(np.int64) % 4
        if (legal := self.parts.legal(obs)) is not None:
            action = np.where(legal[np.arange(len(action)), action], action, (action + 1) % 4)
        return Decision(action, state + 1, {"count": state[:, 0].copy()})


class Log:
    """An adder that keeps each env's calls as plain data."""

    def __init__(self):
        self.of_env = defaultdict(list)

    def begin(self, envs, obs):
        for env in envs.tolist():
            self.of_env[env].append({"first": {path: leaf[env].tolist() for path, leaf in obs.items()}})

    def add(self, steps):
        for row, env in enumerate(steps.envs.tolist()):
            step = {name: getattr(steps, name)[row].tolist() for name in ("action", "reward", "terminated", "ended")}
            for group in ("next_obs", "info", "extra"):
                step[group] = {name: values[row].tolist() for name, values in getattr(steps, group).items()}
            self.of_env[env].append(step)

    def pay_late(self, reward, may_get_more):
        assert not reward.any()

    def cut(self, envs):
        for env in envs.tolist():
            self.of_env[env].append({"cut": True})


def played(name, options, count=ENVS, seeds=range(ENVS), actor=None, info=("cost",), **kwargs):
    """Return the description, each row's first calls to its adder, and each game's first outcomes."""
    is_vector = name.startswith(("walks", "envpool:"))
    kwargs |= {"strict": True} if options.get("action_mask") else {}
    env_id = name if ":" in name else f"{__name__}:{name}"
    description = describe(EnvFactory(EnvSettings(id=env_id, vector=is_vector, kwargs=kwargs, **options)), "test")
    log = Log()
    outcomes = defaultdict(list)
    with closing(description.open("test", count, info=info)) as envs:
        loop = EnvLoop(
            description=description,
            envs=envs,
            actor=(actor or Remembering)(description.action),
            explore=False,
            adder=log,
            info=dict.fromkeys(info, ((), "float64")),
        )
        loop.reset(list(seeds))
        log.of_env.update({env: calls[1:] for env, calls in log.of_env.items()})  # less the cut before the reset
        while min(len(log.of_env[env]) for env in envs.all) < STEPS:
            loop.step(most=3)
            for game, outcome in zip(*loop.take_finished(), strict=True):
                outcomes[int(game)].append(outcome.tolist())
    calls = [log.of_env[env][:STEPS] for env in envs.all]
    return description, calls, [outcomes[game][:2] for game in envs.games]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_vector_env_gives_what_copies_give(mode, options):
    plain, right_calls, right_outcomes = played("Walk", options)
    for tensors in (False, True):
        vector, calls, outcomes = played("walks", options, mode=mode, tensors=tensors)
        assert (vector.obs, vector.action, vector.stacks) == (plain.obs, plain.action, plain.stacks)
        assert calls == right_calls and outcomes == right_outcomes


def walks_with_no_limit(num_envs, strict):
    return walks(num_envs, "Disabled", strict=strict)


def test_a_vector_env_with_autoreset_disabled_needs_no_limit_of_its_own():
    assert played("walks_with_no_limit", ALL)[1:] == played("Walk", ALL)[1:]


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
@pytest.mark.parametrize("options", [{}, ALL], ids=["alone", "all"])
def test_a_vector_env_draws_the_pixels_that_copies_draw(mode, options):
    plain, *right = played("Walk", options | {"pixels": True})
    vector, *found = played("walks", options | {"pixels": True}, mode=mode)
    assert vector.obs == plain.obs and found == right


@pytest.mark.parametrize("masks", [{}, MASKS], ids=["plain", "masks"])
def test_a_repeat_on_copies_follows_from_single_steps(masks):
    _, calls, _ = played("Walk", REWARD | masks | {"action_repeat": 3})
    cut_by_a_mask = 0
    for seed, of_env in enumerate(calls):
        env = Walk()
        for number, call in enumerate(of_env):
            if "first" in call:
                env.reset(seed=None if number else seed)
                continue
            total = 0
            for taken in (1, 2, 3):
                before = {key: leaf.copy() for key, leaf in env.obs.items()}
                obs, reward, terminated, truncated, info = env.step(call["action"])
                total += shaped(before, call["action"], obs, reward, info)
                if terminated or truncated:
                    break
                if masks and not info["legal"][call["action"]]:
                    cut_by_a_mask += taken < 3
                    break
            assert (call["reward"], call["next_obs"]["state"]) == (pytest.approx(total), obs["state"].tolist())
            assert (call["terminated"], call["ended"]) == (terminated, terminated or truncated)
    assert bool(cut_by_a_mask) == bool(masks)


@pytest.mark.parametrize("mode", MODES)
def test_an_absurd_reading_inside_repeats_leaves_only_true_steps(mode):
    _, calls, _ = played("walks", {"action_repeat": 2}, mode=mode, glitch=True)
    assert any("cut" in call for of_env in calls for call in of_env)
    for of_env in calls:
        state = None
        for call in of_env:
            if "action" not in call:
                state = call.get("first", {}).get("state")
                continue
            length, steps, place = call["next_obs"]["state"]
            taken = min(2, length - state[1])
            assert [length, steps, place] == [state[0], state[1] + taken, state[2] + taken * call["action"]]
            state = None if call["ended"] else call["next_obs"]["state"]


def pole_angle(obs, action, next_obs, reward, info):
    return next_obs[2] - obs[2]


def test_envpool_repeats_as_a_plain_cartpole_does():
    def uniform(action):
        return UniformActor(ActionParts(action), np.random.default_rng(0))

    options = {"action_repeat": 3, "max_episode_steps": 5, "reward": f"{__name__}:pole_angle"}
    _, calls, outcomes = played("envpool:CartPole-v1", options, actor=uniform, info=())
    plain = gymnasium.make("CartPole-v1").unwrapped
    for call in (call for of_env in calls for call in of_env):
        if "first" in call:
            plain.reset()
            plain.state = np.array(call["first"]["obs"])
            assert np.abs(plain.state).max() <= 0.05  # as after a reset, so no action has been taken in it
            continue
        angle = plain.state[2]
        for _ in range(3):
            obs, _, terminated, _, _ = plain.step(call["action"])
            if terminated:
                break
        assert np.allclose([*obs, obs[2] - angle], [*call["next_obs"]["obs"], call["reward"]], atol=1e-4)
        assert call["ended"] or not terminated
    lengths = [length for of_game in outcomes for _, length, _ in of_game]
    assert min(lengths) < max(lengths) == 5


class Walkers(ParallelEnv):
    """Agent i plays the walk of seed i. The one that is `late` joins after that many steps."""

    metadata: ClassVar = {"render_modes": []}
    possible_agents = tuple(range(ENVS))

    def __init__(self, late=0, **options):
        self.walks = [Walk(**options) for _ in self.possible_agents]
        self.late = late

    def observation_space(self, agent):
        return Walk.observation_space

    def action_space(self, agent):
        return Walk.action_space

    def reset(self, seed=None, options=None):
        self.steps = 0
        self.agents = list(self.possible_agents[bool(self.late) :])
        return self.by_agent({agent: self.walks[agent].reset(seed=agent) for agent in self.agents})

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.steps += 1
        results = {agent: self.walks[agent].step(action) for agent, action in actions.items()}
        if self.steps == self.late:
            obs, info = self.walks[0].reset(seed=0)
            results[0] = obs, 0.0, False, False, info
        self.agents = [agent for agent, result in results.items() if not any(result[2:4])]
        return self.by_agent(results)

    def by_agent(self, results):
        return tuple(dict(zip(results, values, strict=True)) for values in zip(*results.values(), strict=True))


def first_episode(calls):
    return calls[: 1 + next(number for number, call in enumerate(calls) if call.get("ended"))]


@pytest.mark.parametrize("options", [OPTIONS["repeat"], OPTIONS["repeat+limit+any"], ALL | {"action_mask": False}])
def test_each_agent_of_a_team_gives_what_a_copy_gives(options):
    right = [first_episode(calls) for calls in played("Walk", options)[1]]
    _, calls, (outcomes,) = played("Walkers", options, count=1)
    assert [first_episode(of_agent) for of_agent in calls] == right
    assert outcomes[0][0] == pytest.approx(sum(call["reward"] for episode in right for call in episode[1:]))
    assert outcomes[0][1] == max(map(len, right)) - 1


def steps_after_each_turn(calls):
    return [call["next_obs"]["state"][1] for call in first_episode(calls)[1:]]


def test_a_teams_repeat_ends_for_all_when_an_agent_joins():
    _, calls, _ = played("Walkers", {"action_repeat": 3}, count=1, late=2)
    assert steps_after_each_turn(calls[0]) == [3, 6, 9, 10] and steps_after_each_turn(calls[2]) == [2, 5, 8, 10]


def test_a_teams_repeat_takes_no_illegal_action():
    _, calls, _ = played("Walkers", ALL | {"frame_stack": 1, "max_episode_steps": None}, count=1)
    turns = np.diff([0, *steps_after_each_turn(calls[0])])
    assert turns.sum() == 10 and turns[:-1].min() < 3 and turns.max() > 1


def fails_in_one_walk(obs, action, next_obs, reward, info):
    return None if obs["state"][0] == 6 else 0.0


def test_a_bad_reward_names_the_env_of_a_vector():
    with pytest.raises(RunError, match=r"\(test, env 1\).*fails_in_one_walk must return one number"):
        played("walks", {"reward": f"{__name__}:fails_in_one_walk"}, mode="NextStep")
