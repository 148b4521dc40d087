"""Scores beneath other projects' wrappers and options, against plain loops on the env itself."""

import copy
import pickle
import threading
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, aec_to_parallel

from distreplay.collecting.collect import Collector
from distreplay.core.imports import Plugin
from distreplay.core.scorer import Outcome, success_in
from distreplay.core.tally import speak_of_lives
from distreplay.envs.build import EnvFactory
from distreplay.envs.settings import EnvSettings
from tests.support.envs import arcade, shifts

ARCADE, GYM, SB3 = arcade.__name__, "gymnasium.wrappers", "stable_baselines3.common.atari_wrappers"
CLIP = Plugin(name=f"{GYM}:ClipReward", args={"min_reward": -1, "max_reward": 1})


def games(count=1, action=0, max_steps=10_000, **env):
    """Each game's episodes and outcome, under one action."""
    with closing(Collector(EnvFactory(EnvSettings(**env)))) as collector:
        return list(collector.play(collector.actor_of(lambda obs: action), count, 1, 0, max_steps))


def rewards_of(episodes):
    return np.concatenate([episode.reward for episode in episodes])


def limit(steps):
    return Plugin(name=f"{GYM}:TimeLimit", args={"max_episode_steps": steps})


def pendulum():
    return gymnasium.make("Pendulum-v1")


def pendulums(num_envs):
    return SyncVectorEnv([pendulum] * num_envs, autoreset_mode="Disabled")


def pacmen(num_envs, **options):
    return gymnasium.make_vec("ale_py:ALE/MsPacman-v5", num_envs, **options)


def test_pendulum_is_scored_beneath_its_clip():
    [(bare, right)] = games(id="Pendulum-v1", action=[0.5])
    [(clipped, outcome)] = games(id="Pendulum-v1", action=[0.5], wrappers=(CLIP,))
    assert outcome == right and right.score < -500
    assert rewards_of(clipped).tolist() == rewards_of(bare).clip(-1, 1).tolist()


@pytest.mark.parametrize(
    ("env", "wrappers", "right"),
    [
        ({"id": f"{ARCADE}:ClippedArcade-v0"}, [], Outcome(30, 12, None)),
        ({}, [CLIP, Plugin(name=f"{GYM}:RepeatAction", args={"num_repeats": 3})], Outcome(30, 4, None)),
        ({}, [CLIP, limit(4)], Outcome(10, 4, None)),
        ({"max_episode_steps": 5}, [CLIP], Outcome(12.5, 5, None)),
        ({}, [limit(6), f"{ARCADE}:Restarting"], Outcome(15, 6, None)),
        ({}, [f"{ARCADE}:Won", CLIP], Outcome(15, 6, True)),
        ({}, [f"{ARCADE}:Restarting", "stable_baselines3.common.monitor:Monitor"], Outcome(30, 12, None)),
        ({}, [Plugin(name=f"{ARCADE}:GoingOn", args={"idle": 1}), CLIP], Outcome(30, 10, None)),
        ({}, [Plugin(name=f"{ARCADE}:GoingOn", args={"idle": 9})], Outcome(30, 4, None)),  # it ends inside a reset
        ({"kwargs": {"counter": "balls"}}, [f"{ARCADE}:GoingOn"], Outcome(30, 12, None)),
        ({"kwargs": {"counter": "balls"}}, [f"{ARCADE}:Restarting", CLIP], Outcome(10, 4, None)),  # a task's own end
    ],
)
def test_wrappers_that_repeat_limit_or_end_give_sensible_games(env, wrappers, right):
    played = games(2, **{"id": f"{ARCADE}:Arcade", **env}, wrappers=tuple(wrappers))
    assert [outcome for _, outcome in played] == [right] * 2


def test_a_game_that_was_cut_off_is_not_taken_up_by_the_next():
    played = games(2, max_steps=6, id=f"{ARCADE}:wrapped", kwargs={"ends": "going on"})
    assert [(episodes[0].obs[0, 0], outcome.score) for episodes, outcome in played] == [(0, 15)] * 2


@pytest.mark.parametrize(
    "wrapper",
    [
        Plugin(name=f"{SB3}:AtariWrapper", args={"frame_skip": 16}),
        Plugin(name=f"{GYM}:AtariPreprocessing", args={"frame_skip": 16, "terminal_on_life_loss": True}),
    ],
    ids=["Stable-Baselines3", "Gymnasium"],
)
def test_atari_wrappers_are_scored_up_to_the_emulators_game_over(wrapper):
    settings = EnvSettings(id="ALE/MsPacman-v5", kwargs={"frameskip": 1}, wrappers=(wrapper,))
    with closing(Collector(EnvFactory(settings))) as collector:
        [(episodes, outcome)] = collector.play(collector.actor_of(lambda obs: 0), 1, 0, 0, 10_000)
        assert collector.envs.env.first.unwrapped.ale.game_over() and outcome.score == 60
    assert len(episodes) == (3 if "Wrapper" in wrapper.name else 1)


@pytest.mark.parametrize(
    ("env", "kwargs", "dot", "episodes"),
    [
        ("ALE/MsPacman-v5", {}, 10, 1),
        ("ALE/MsPacman-v5", {"reward_clipping": True, "life_loss_info": True}, 1, 3),
        (f"{__name__}:pacmen", {"episodic_life": True}, 10, 1),
        ("ALE/MsPacman-v5", {"episodic_life": True, "autoreset_mode": "SameStep"}, 10, 1),
        ("envpool:MsPacman-v5", {"reward_clip": True, "episodic_life": True}, 1, 3),
    ],
)
def test_ms_pacman_left_alone_eats_six_dots(env, kwargs, dot, episodes):
    [(played, outcome)] = games(id=env, vector=True, kwargs=kwargs)
    assert outcome.score == 60 and outcome.length > 400
    assert len(played) == episodes and {*rewards_of(played)} == {0, dot}


@pytest.mark.parametrize("repeat", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_atari_game_may_end_in_the_step_after_a_lost_life(repeat):
    env = {"id": "ALE/MsPacman-v5", "vector": True}
    options = {"life_loss_info": True, "noop_max": 0, "repeat_action_probability": 0.0}
    [([first_life, *_], _)] = games(**env, kwargs=options)
    options["max_num_frames_per_episode"] = 4 * (len(first_life.reward) + 1)
    for episodes, outcome in games(2, **env, kwargs=options, action_repeat=repeat):
        assert len(episodes) == 1 and outcome.score == first_life.reward.sum()


@pytest.mark.parametrize("name", ["pendulum", "pendulums"])
def test_the_step_limit_replaces_that_of_a_factory(name):
    played = games(2, [0.0], id=f"{__name__}:{name}", vector=name == "pendulums", max_episode_steps=300)
    assert [outcome.length for _, outcome in played] == [300, 300]


class Telling(arcade.Arcade):
    def __init__(self, info):
        super().__init__()
        self.info = info

    def step(self, action):
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize(
    ("info", "success"),
    [
        ({"succeed": True}, True),
        ({"is_success": None}, None),
        ({"is_success": None, "success": 1.0}, True),
        ({"is_success": False, "success": True}, True),
        ({"is_success": False, "succeed": 0}, False),
    ],
)
def test_the_env_loop_and_outside_actors_read_success_alike(info, success):
    [(_, outcome)] = games(id=f"{__name__}:Telling", kwargs={"info": info})
    of_outside_actor = success_in(info)
    assert outcome.success is success
    assert success is (None if of_outside_actor is None else bool(of_outside_actor[0]))


def spread(wrapped):
    simple_spread_v4 = pytest.importorskip("mpe2.simple_spread_v4")

    if wrapped == "in turns":
        return aec_to_parallel(TurnsClipped(simple_spread_v4.env()))
    return simple_spread_v4.parallel_env()


class TurnsClipped(BaseWrapper):
    @property
    def rewards(self):
        return {agent: max(reward, -0.1) for agent, reward in self.env.rewards.items()}


def test_a_team_is_scored_beneath_the_wrappers_of_its_turns():
    [(_, right)] = games(id=f"{__name__}:spread", kwargs={"wrapped": None})
    [(episodes, outcome)] = games(id=f"{__name__}:spread", kwargs={"wrapped": "in turns"})
    assert outcome.score == pytest.approx(right.score) and rewards_of(episodes).sum() > right.score + 10


class TwoObjectives(arcade.Arcade):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.array([reward, 1]), *rest


def weighed():
    return gymnasium.wrappers.TransformReward(TwoObjectives(), np.sum)


def test_a_reward_that_only_a_wrapper_makes_a_number_is_that_wrappers():
    assert games(id=f"{__name__}:weighed")[0][1].score == 42


class Settling(arcade.Arcade):
    """Its reset takes a step, as LunarLander's does."""

    def reset(self, **options):
        super().reset(**options)
        return self.step(0)[0], {}


class Answering(arcade.Arcade):
    """Its step calls itself for the opponent's move, which pays nothing."""

    def step(self, action, answer=True):
        result = super().step(action)
        return self.step(0, answer=False) if answer else result


class Drone(arcade.Arcade):
    battery_life = 100


class LookingAhead(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.lock = threading.Lock()  # which cannot be copied

    def step(self, action):
        copy.deepcopy(self.unwrapped).step(action)
        pickle.loads(pickle.dumps(self.unwrapped)).step(action)
        return self.env.step(action)


class Introduced(arcade.Arcade):
    def reset(self, **options):
        return super().reset(**options)[0], {"level": 1}


class Reading(gymnasium.Wrapper):
    def reset(self, **options):
        obs, info = self.env.reset(**options)
        assert info["level"] == 1
        return obs, info


@pytest.mark.parametrize(
    ("name", "wrappers", "score"),
    [
        ("Settling", [CLIP], 27.5),
        ("Answering", [CLIP], 15),
        ("Drone", [f"{ARCADE}:Restarting"], 10),
        ("Drone", [f"{__name__}:LookingAhead"], 30),
    ],
)
def test_only_the_steps_that_wrappers_take_in_the_env_are_scored(name, wrappers, score):
    played = games(2, id=f"{__name__}:{name}", kwargs={"counter": "fuel"}, wrappers=tuple(wrappers))
    assert [outcome.score for _, outcome in played] == [score] * 2


def test_a_reset_that_is_held_back_has_the_keys_of_a_resets_info():
    [(_, outcome)] = games(id=f"{__name__}:Introduced", wrappers=(f"{ARCADE}:Restarting", f"{__name__}:Reading"))
    assert outcome.score == 30


def test_only_names_of_lives_speak_of_them():
    for name in (
        "lives",
        "ale.lives",
        "livesLeft",
        "NUM_LIVES",
        "nlives",
        "_life",
        "life_lost",
        "terminal_on_life_loss",
    ):
        assert speak_of_lives([], {name: 1}), name
    for name in ("battery_life", "half_life", "lifetime", "olives", "GameOfLife"):
        assert not speak_of_lives([], {name: 1}), name
    assert speak_of_lives([object(), type("EpisodicLifeEnv", (), {})()], {})


class SelfResetting(arcade.Arcades):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}

    def step(self, actions):
        last, reward, over, truncated, _ = super().step(actions)
        return self.reset(options={"reset_mask": over})[0], reward, over, truncated, {"final_obs": last}


def test_a_vector_env_whose_step_calls_its_reset_keeps_its_score():
    clip = Plugin(name=f"{GYM}.vector:ClipReward", args=CLIP.args)
    played = games(2, id=f"{__name__}:SelfResetting", vector=True, wrappers=(clip,))
    assert [outcome.score for _, outcome in played] == [30, 30]


class Scripted(BaseParallelWrapper):
    """Plays the right agent itself."""

    possible_agents = ("left",)

    @property
    def agents(self):
        return self.env.agents[:1]

    def step(self, actions):
        return tuple({"left": part["left"]} for part in self.env.step(actions | {"right": 0}))


def test_an_agent_that_a_wrapper_plays_is_not_in_the_teams_score():
    assert games(id=f"{ARCADE}:Duo", wrappers=(f"{__name__}:Scripted",))[0][1].score == 30


@pytest.mark.parametrize("style", ["flag once", "listed alone", "everyone"])
def test_a_wrapped_team_with_lives_ends_where_the_bare_one_does(style, monkeypatch):
    monkeypatch.setattr(shifts.Shifts, "lives", 3, raising=False)
    env = {"id": f"{shifts.__name__}:Shifts", "kwargs": {"style": style, "strict": False}, "action_mask": False}
    assert games(max_steps=30, **env, wrappers=("pettingzoo.utils:BaseParallelWrapper",))[0][1] == games(**env)[0][1]


class Casting(BaseParallelWrapper):
    def step(self, actions):
        return self.env.step({agent: int(action) for agent, action in actions.items()})


class LookingUp(shifts.Shifts):
    def step(self, actions):
        assert all(actions[agent] in range(3) for agent in self.agents)
        return super().step(actions)


def test_an_ended_agents_action_can_be_looked_up_beneath_a_wrapper():
    env = {"id": f"{__name__}:LookingUp", "kwargs": {"style": "flag once", "strict": False}, "action_mask": False}
    assert games(**env, wrappers=(f"{__name__}:Casting",))[0][1] == games(**env)[0][1]
