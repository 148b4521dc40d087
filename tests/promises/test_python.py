"""The Python names of every release, with their arguments, attributes and result keys."""

import pkgutil
from inspect import Parameter, signature

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import distreplay.envs
from distreplay import (
    Batch,
    Derived,
    Episode,
    GoalMix,
    Hindsight,
    Masks,
    Prioritized,
    ReplayBuffer,
    RewardClip,
    Sequences,
    Writer,
    to_torch,
)
from distreplay.agents.augment.ops import Translate
from distreplay.agents.augment.pipeline import Augment
from distreplay.agents.augment.spec import AugmentSettings


def batches(self, batch_size, beta=0.4, *, length=None, max_staleness=256, uniform=False, by=None, decode=True): ...


def connect(
    url,
    token=None,
    spool="distreplay-spool",
    *,
    certificate=None,
    observation_space=None,
    action_space=None,
    spool_bytes=1_000_000_000,
    refresh_seconds=1,
    timeout=60,
    seed=None,
): ...


# Each function has the promised arguments. `...` marks an optional one whose default the manual did not give.
BUFFER_METHODS = {
    "add": lambda self, episode, priorities=None, *, demo=False: ...,
    "add_all": lambda self, episodes, priorities=None, *, demo=False: ...,
    "writer": lambda self, env=..., *, piece_steps=..., prepare=...: ...,
    "sample": lambda self, batch_size, beta=0.4, *, uniform=False, by=None: ...,
    "sample_sequences": lambda self, batch_size, beta=0.4, *, uniform=False, by=None: ...,
    "sample_windows": lambda self, batch_size, length, beta=0.4, *, ends_only=False, uniform=False, by=None: ...,
    "sample_episodes": lambda self, count, beta=0.4, *, uniform=False, by=None: ...,
    "batches": batches,
    "update_priorities": lambda self, keys, priorities, *, by=None: ...,
    "get": lambda self, keys: ...,
    "get_priorities": lambda self, keys, *, by=None: ...,
    "keys": lambda self: ...,
    "episodes": lambda self: ...,
    "set_aside": lambda self, episodes: ...,
    "put_back": lambda self, episodes: ...,
    "episodes_aside": lambda self: ...,
    "stats": lambda self: ...,
    "__len__": lambda self: ...,
    "save": lambda self, folder: ...,
    "load": lambda folder, *, hindsight=..., shards=..., capacity=..., seed=..., **options: ...,
    "close": lambda self: ...,
}
SIGNATURES = {
    **{f"distreplay:ReplayBuffer.{name}": promised for name, promised in BUFFER_METHODS.items()},
    **{f"distreplay:ShardedReplay.{name}": promised for name, promised in BUFFER_METHODS.items()},
    "distreplay:ReplayBuffer": lambda observation_space, action_space, capacity=..., **options: ...,
    "distreplay:ShardedReplay": lambda observation_space, action_space, capacity=..., *, shards=2, **options: ...,
    "distreplay:ShardedReplay.flush": lambda self: ...,
    "distreplay:ShardedReplay.__enter__": lambda self: ...,
    "distreplay:SequenceSpec": lambda length, burn_in=0, stride=None, state=None: ...,
    "distreplay:Writer.reset": lambda self, obs, mask=...: ...,
    "distreplay:Writer.step": lambda self, action, obs, reward, terminated, truncated, info=..., *, extra=...: ...,
    "distreplay:Writer.flush": lambda self: ...,
    "distreplay:connect": connect,
    "distreplay.client.actor:Client.reset": lambda self, obs, info=None: ...,
    "distreplay.client.actor:Client.act": lambda self, obs: ...,
    "distreplay.client.actor:Client.step": lambda self, action, obs, reward, terminated, truncated, info=None: ...,
    "distreplay.client.actor:Client.take_back": lambda self: ...,
    "distreplay.client.actor:Client.flush": lambda self, timeout=None: ...,
    "distreplay.client.actor:Client.close": lambda self, timeout=10: ...,
    "distreplay.acting.policy:Policy.sample": lambda self, obs, info=None: ...,
    "distreplay.acting.policy:Policy.value": lambda self, obs, action=None, info=None: ...,
    "distreplay:Episode": lambda *, obs, action, reward, terminated, extra=..., info=...: ...,
    "distreplay:Prioritized": lambda alpha=0.6, eps=1e-5, normalize="batch": ...,
    "distreplay:Hindsight": lambda compute_reward=..., strategy="future", fraction=0.8, compute_terminated=None: ...,
    "distreplay:GoalMix": lambda rollout=0.0, env=0.0, achieved=0.0: ...,
    "distreplay:Masks": lambda members=5, rate=0.5: ...,
    "distreplay:Derived": lambda return_to_go=False, past_actions=0, steps=False, one_hot=False: ...,
    "distreplay:RewardClip": lambda low=-1.0, high=1.0, on="step": ...,
    "distreplay:to_torch": lambda batch, device=...: ...,
    "distreplay:train": lambda config, *overrides, env=None, callbacks=..., resume=False, same_task=False: ...,
    "distreplay:load_policy": lambda run_dir, which="best": ...,
    "distreplay:Agent": lambda: ...,
    "distreplay:Agent.act": lambda self, obs, explore: ...,
    "distreplay:Agent.update": lambda self, batch: ...,
    "distreplay:Agent.phase": lambda self: ...,
    "distreplay:Agent.td_error": lambda self, batch: ...,
    "distreplay:Update": lambda td_error, metrics: ...,
    "distreplay:Transitions": lambda obs, action, reward, next_obs, discount, weight: ...,
    "distreplay:Labeller.load": lambda path, **settings: ...,
    "distreplay:Labeller.label": lambda self, episodes: ...,
    "distreplay.datasets:read_dataset": lambda path: ...,
    "distreplay.datasets:write_dataset": lambda path, episodes, observation_space, action_space: ...,
    "distreplay.adapters.sb3:ReplayBuffer": lambda buffer_size, observation_space, action_space, *, kind=...: ...,
    "distreplay.agents.augment.ops:Translate": lambda size: ...,
    "distreplay.agents.augment.ops:Translate.draw": lambda self, x: ...,
    "distreplay.agents.augment.pipeline:Augment": lambda entries, space: ...,
    "distreplay.agents.augment.pipeline:Augment.views": lambda self, batch, count, clean=False: ...,
    "distreplay.agents.augment.spec:AugmentSettings": lambda *, name, args=..., keys=None, shared=None: ...,
    "distreplay.rewards.dinov2:encoder": lambda model=...: ...,
}
BATCH_FIELDS = "obs action next_obs reward discount terminated truncated relabelled weight probability key episode step"
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def broken_promises(promised, actual):
    """The names of the arguments for which a call that suited `promised` fails or means something else."""
    old, new = signature(promised).parameters, signature(actual).parameters
    broken = [name for name, p in new.items() if name not in old and p.default is p.empty and p.kind not in VARIADIC]
    for position, (name, before) in enumerate(old.items()):
        after = new.get(name)
        if before.kind in VARIADIC:
            kept = before.kind is Parameter.VAR_KEYWORD or any(p.kind is before.kind for p in new.values())
        elif after is None:
            kept = False
        else:
            same_place = after.kind is Parameter.POSITIONAL_OR_KEYWORD and list(new).index(name) == position
            same_default = after.default is not after.empty and before.default in (..., after.default)
            kept = (same_place or before.kind is Parameter.KEYWORD_ONLY) and (
                same_default or before.default is before.empty
            )
        if not kept:
            broken.append(name)
    return broken


@pytest.mark.parametrize(
    ("actual", "broken"),
    [
        (lambda a, b=1, c=2, d=3, *, e=4: ..., []),
        (lambda a, renamed=1, *, c=2: ..., ["b"]),
        (lambda a, inserted=0, b=1, *, c=2: ..., ["b"]),
        (lambda a, *, b=1, c=2: ..., ["b"]),
        (lambda a, b=5, *, c: ..., ["b", "c"]),
        (lambda a, b=1, *, c=2, required: ..., ["required"]),
    ],
)
def test_the_comparison_allows_additions_only(actual, broken):
    assert broken_promises(lambda a, b=1, *, c=...: ..., actual) == broken


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_name_keeps_its_place_and_its_arguments(path):
    assert not broken_promises(SIGNATURES[path], pkgutil.resolve_name(path))


def test_a_star_import_gives_every_name():
    names = "Agent Batch Derived Episode GoalMix Hindsight Labeller Masks Prioritized ReplayBuffer RewardClip Sequences"
    names += " ShardedReplay Transitions Update Writer load_policy to_torch train"
    assert set(names.split()) <= set(distreplay.__all__)


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("distreplay/BitFlip-v0", {"bits": 8}),
        ("distreplay/Dot-v0", {"discrete": True, "blank": True, "render_mode": "rgb_array"}),
        ("distreplay/DotGoal-v0", {"blank": True}),
        ("distreplay/Maze-v0", {"random_cells": True}),
    ],
)
def test_an_env_is_registered(env_id, kwargs):
    with gymnasium.make(env_id, **kwargs) as env:
        assert env.reset(seed=0)[0] in env.observation_space


def test_the_buffer_keeps_its_options_fields_and_result_keys(tmp_path):
    box = spaces.Box(0, 1, (2,))
    space = spaces.Dict(a=box, b=spaces.Dict(c=box), image=box, junk=box, camera=spaces.Box(0, 1, (4, 2)))
    draw_options = {
        "priority": Prioritized(normalize="buffer"),
        "n_step": 2,
        "gamma": 0.5,
        "reward_clip": RewardClip(-1, 1, on="sum"),
        "derived": Derived(return_to_go=True, past_actions=2, steps=True, one_hot=True),
        "window": 8,
        "whole_episodes": True,
        "demo_share": 0.5,
    }
    replay = ReplayBuffer(
        space,
        spaces.Discrete(2),
        capacity=50,
        seed=0,
        storage={"a": "float32", "b/c": "float16", "image": "uint8", "junk": "drop"},
        frame_stack={"camera": 4},
        extra={"subgoal": ((2,), "float32"), "by_space": box, "by_dtype": "int32"},
        info={"cost": float},
        masks=Masks(5, 0.5),
        further_priorities={"advantage": Prioritized()},
        **draw_options,
    )
    rows = np.zeros((4, 2), np.float32)
    obs = {"a": rows, "b": {"c": rows}, "image": rows, "junk": rows, "camera": rows}
    extra = {"subgoal": rows[1:], "by_space": rows[1:], "by_dtype": [1, 2, 3]}
    episode = Episode(
        obs=obs, action=[0, 1, 0], reward=[1, 1, 1], terminated=False, extra=extra, info={"cost": [0] * 3}
    )
    replay.add(episode)
    replay.add(episode, demo=True)

    batch, windows = replay.sample(4, by="advantage"), replay.sample_windows(4, 2, ends_only=True, by="main")
    assert isinstance(batch, Batch) and isinstance(windows, Sequences) and isinstance(replay.writer(), Writer)
    for drawn, own_field in ((batch, "final_obs"), (to_torch(batch, "cpu"), "final_obs"), (windows, "mask")):
        assert all(getattr(drawn, name) is not None for name in [*BATCH_FIELDS.split(), own_field])
        assert {"subgoal", "mask"} <= set(drawn.extra) and "cost" in drawn.info
    assert {"return_to_go", "final_discount", "past_actions"} <= set(batch.extra)
    assert replay.stats()["stale_updates"] == 0
    stored = next(replay.episodes())
    assert all(hasattr(stored, name) for name in ("obs", "action", "reward", "terminated", "extra", "info"))

    replay.save(tmp_path)
    assert (tmp_path / "replay.json").is_file() and (tmp_path / "chunks").is_dir()
    assert len(ReplayBuffer.load(tmp_path, shards=2, capacity=60, seed=1, **draw_options)) == 6
    assert ReplayBuffer(space["camera"], box, 9, frame_stack=4, storage={"obs": "uint8"}) is not None
    with pytest.raises(ValueError):
        replay.add(Episode(obs=rows, action=[0], reward=[np.nan], terminated=True))


@pytest.mark.parametrize("strategy", ["future", "episode", "final", "random"])
def test_hindsight_keeps_its_arguments(strategy):
    env = gymnasium.make("distreplay/BitFlip-v0", bits=4)
    further = {
        "compute_reward": env.unwrapped.compute_reward,
        "compute_terminated": env.unwrapped.compute_terminated,
        "mix": GoalMix(0.2, 0.3, 0.5),
        "sample_goals": lambda n: np.zeros((n, 4), env.observation_space["desired_goal"].dtype),
        "achieved_key": "achieved_goal",
        "desired_key": "desired_goal",
        "further_keys": {},
        "internal_keys": ["achieved_goal"],
        "recompute": True,
    }
    for options in (further, {"compute_rewards": lambda actions, next_obs: np.zeros(len(actions))}):
        hindsight = Hindsight(strategy=strategy, **options)
        replay = ReplayBuffer(env.observation_space, env.action_space, 50, hindsight=hindsight, seed=0)
        writer = replay.writer(env)
        writer.reset(env.reset(seed=0)[0])
        writer.step(0, *env.step(0))
        writer.flush()
        assert replay.sample(50).relabelled.any()


@pytest.mark.parametrize(
    ("name", "required", "defaults", "others"),
    [
        ("shift", {}, {"pad": 4, "fill": "replicate"}, {"fill": "zeros"}),
        ("crop", {"size": 12}, {}, {}),
        ("translate", {"size": 20}, {}, {}),
        ("RandomBrightness", {"brightness": [0.8, 1.2], "p": 0.5}, {}, {}),
        ("scale", {}, {"low": 0.5, "high": 1.5, "per": "row"}, {"per": "dimension"}),
        ("noise", {}, {"std": 0.1, "share": 1}, {}),
    ],
)
def test_an_augmentation_keeps_its_name_arguments_and_defaults(name, required, defaults, others):
    shape = (5,) if name in ("scale", "noise") else (3, 16, 16)
    batch = torch.rand(4, *shape, generator=torch.Generator().manual_seed(0))

    def augmented(args):
        augment = Augment([AugmentSettings(name=name, args=required | args)], spaces.Box(0, 1, shape))
        torch.manual_seed(0)
        _clean, first, _second = augment.views(batch, 2, clean=True)
        return first

    assert torch.equal(augmented({}), augmented(defaults)) and augmented(others).isfinite().all()


def test_a_translation_takes_its_own_draw():
    images, translate = torch.ones(2, 3, 8, 8), Translate(10)
    assert translate(images, translate.draw(images)).shape == (2, 3, 10, 10)
