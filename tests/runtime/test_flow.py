"""Steps of thousands of envs reach the learner soon, in short pieces that evict nothing unseen."""

import pytest

from distreplay.agents.algorithms.guided_sac import GuidedSAC
from distreplay.agents.algorithms.sac import SAC
from distreplay.agents.algorithms.xqc import XQC
from distreplay.checks.preflight import prepare
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.replay.storage.shard import Shard
from distreplay.runtime import launch
from tests.support.envs.lockstep import LOCKSTEP, Lockstep

ENVS = 4096
BASE = (
    f"{LOCKSTEP} runtime.mode=serial agent.name=sac agent.hidden=[8] workers.envs={ENVS} learner.batch_size=8 "
    "learner.updates_per_step=0.0005 eval.episodes=1 eval.max_steps=2 eval.every_steps=1e9 eval.video=false"
)
WHOLE = "agent.self_imitation={}"


def config(overrides):
    return load_config({}, f"{BASE} {overrides}".split())


class Watch:
    """What the envs and the shards had done at each update of a serial run."""

    def __init__(self, monkeypatch):
        self.steps = 0
        self.shards = []
        self.updates = []  # (env steps, evicted steps, batch)
        self._before(monkeypatch, Lockstep, "step", self._step)
        self._before(monkeypatch, Shard, "__init__", lambda shard, plan: self.shards.append(shard))
        for agent in (SAC, GuidedSAC, XQC):
            self._before(monkeypatch, agent, "update", self._update)

    def _step(self, env, actions):
        self.steps += env.num_envs * (env.num_envs > 5)  # and so not the evaluator's

    def _update(self, agent, batch, **further):
        self.updates.append((self.steps, sum(shard.store.evicted for shard in self.shards), batch))

    @staticmethod
    def _before(monkeypatch, owner, name, note):
        method = getattr(owner, name)

        def noted(*args, **kwargs):
            note(*args, **kwargs)
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, noted)


@pytest.mark.parametrize(
    ("min_size", "overrides"),
    [
        (1000, ""),
        (100_000, "agent.name=xqc learner.slack=10_000"),
        (50_000, "agent.name=xqc learner.updates_per_step=null replay.n_step=3 env.frame_stack=4 replay.shards=3"),
        (10_000, "replay.capacity=20_000"),
        (40_000, "replay.capacity=60_000 replay.shards=2 workers.count=2 workers.envs=2048"),
    ],
)
def test_the_first_update_comes_within_16_steps_of_each_env(min_size, overrides, tmp_path, monkeypatch):
    watch = Watch(monkeypatch)
    budget = min_size + 20 * ENVS
    launch.train(config(f"{overrides} replay.min_size={min_size} run.env_steps={budget} run.dir={tmp_path}"))
    steps, evicted, _ = watch.updates[0]
    assert min_size <= steps <= min_size + 16 * ENVS and not evicted
    assert sum(shard.store.added for shard in watch.shards) == budget


def test_xqc_gets_each_envs_running_return_and_the_scale_of_its_values(tmp_path, monkeypatch):
    watch = Watch(monkeypatch)
    options = "agent.name=xqc workers.envs=64 learner.updates_per_step=0.01 learner.slack=1 replay.min_size=64"
    events = []
    line = f"{options} env.kwargs.length=20 replay.gamma=0.9 replay.shards=2 run.env_steps=2500 run.dir={tmp_path}"
    launch.train(config(line), callbacks=[events.append])
    assert watch.updates[0][0] < 20 * 64 and max(batch.obs["obs"][:, 1].max() for *_, batch in watch.updates) > 10
    for *_, batch in watch.updates:
        steps = batch.obs["obs"][:, 1].numpy() + 1
        assert batch.extra["running_return"].numpy() == pytest.approx((1 - 0.9**steps) / 0.1, rel=1e-5)
    scales = [event["agent/reward_scale"] for event in events if "agent/reward_scale" in event]
    assert min(scales) >= 10 / 5 - 1e-4


def test_the_learner_keeps_up_with_episodes_that_are_not_pushed_yet(tmp_path, monkeypatch):
    watch = Watch(monkeypatch)
    options = "workers.envs=8 env.kwargs.length=50 learner.updates_per_step=0.05 learner.slack=1 replay.min_size=400"
    launch.train(config(f"{WHOLE} {options} run.env_steps=1200 run.dir={tmp_path}"))
    assert len(watch.updates) == (1200 - 400) * 0.05
    for made, (steps, _, _) in enumerate(watch.updates):
        assert 1 <= (steps - 400) * 0.05 - made <= 3


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("learner.updates_per_step=1", 2),
        ("learner.updates_per_step=1 replay.n_step=3 env.frame_stack=4", 12),
        ("learner.updates_per_step=1e-6", 8),
        ("workers.envs=4 learner.updates_per_step=0.5", 50),
        ("workers.envs=2 workers.count=2 learner.updates_per_step=0.5", 50),
        ("workers.envs=4 learner.updates_per_step=0.5 workers.piece_steps=7", 7),
        ("workers.envs=1", 200),
        ("workers.envs=100 replay.capacity=8000", 10),
        ("workers.envs=100 learner.updates_per_step=null replay.min_size=10_000", 100),
        (WHOLE, None),
    ],
)
def test_a_piece_is_each_envs_share_of_the_lag(overrides, steps):
    assert prepare(config(overrides).resolved()).piece_steps == steps


@pytest.mark.parametrize(
    "overrides", ["", "replay.n_step=3", "replay.n_step=5 env.frame_stack=4", "env.kwargs.camera=true replay.n_step=3"]
)
def test_the_shortest_pieces_take_at_most_one_and_a_half_times_the_memory(overrides, tmp_path, monkeypatch):
    watch = Watch(monkeypatch)
    line = f"{overrides} workers.envs=6 env.kwargs.length=150 run.env_steps=900 replay.capacity=2000"
    for name, pieces in (("short", "learner.updates_per_step=1 learner.slack=1"), ("whole", "replay.capacity=1e4")):
        launch.train(config(f"{line} {pieces} run.dir={tmp_path / name}"))
    short, whole = (shard.store for shard in watch.shards)
    assert short.has_pieces and not whole.has_pieces and short.size == whole.size == 900
    assert short.bytes <= 1.5 * whole.bytes


@pytest.mark.parametrize(
    ("overrides", "needed"),
    [("", 3 * ENVS), ("replay.n_step=3", 9 * ENVS), (f"{WHOLE} env.id=Pendulum-v1 env.vector=false", 201 * ENVS)],
)
def test_a_capacity_that_cannot_hold_what_the_envs_push_at_once_is_refused(overrides, needed):
    with pytest.raises(InputError, match=f"4,096 envs .* Raise it to {needed:,} or more"):
        prepare(config(f"{overrides} replay.capacity={needed - 1}").resolved())
    assert prepare(config(f"{overrides} replay.capacity={needed}").resolved()).replay.capacity == needed


def test_whole_episodes_of_no_known_length_that_evict_each_other_stop_the_run(tmp_path):
    line = f"{WHOLE} workers.envs=8 env.kwargs.length=20 replay.capacity=100 run.env_steps=2000 run.dir={tmp_path}"
    with pytest.raises(InputError, match="Episodes of 168 observations in all ended at once"):
        launch.train(config(line))
