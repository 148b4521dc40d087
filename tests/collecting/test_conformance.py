"""One scripted task through every path, under every pair of features. Rows, actions and scores are known."""

import itertools
import json
from collections import defaultdict
from contextlib import closing

import numpy as np
import onnxruntime
import pytest

import distreplay
from distreplay.checks.preflight import prepare
from distreplay.collecting.collect import Collector
from distreplay.collecting.evaluator import Evaluator
from distreplay.collecting.messages import Lease
from distreplay.config.schema import load_config
from distreplay.core.scorer import Outcome
from distreplay.datasets import read_dataset
from tests.support.cli import run_cli
from tests.support.envs import arcade
from tests.support.fake_cuda import fake_cuda
from tests.support.outside_runs import free_port, running
from tests.support.runs import events, newest, summary, train
from tests.support.scripted_task import GAMMA, LENGTHS, N_STEP, STACK, Row, Scripted, twin
from tests.support.workers import first_snapshot, local_worker

TASK = "tests.support.scripted_task"
FEATURES = "masks", "stack", "memory", "hindsight", "n_step", "mixed", "images"
PAIRS = list(itertools.combinations(FEATURES, 2))
# Every pair lies in one of these seven. A whole run takes seconds, so those of the pairs alone are slow tests.
TRIPLES = [tuple(FEATURES[(first + step) % 7] for step in (0, 1, 3)) for first in range(7)]
ENVS = {
    "copies": ("Scripted", {}),
    "next step": ("vector", {"mode": "NextStep"}),
    "same step": ("vector", {"mode": "SameStep"}),
    "disabled": ("vector", {"mode": "Disabled"}),
    "tensors": ("vector", {"mode": "SameStep", "tensors": "cpu"}),
    "team": ("Pair", {}),
}
# These differ from one of the above only in how they give their masks or list their agents.
WRITTEN_OTHERWISE = {
    "mask method": ("Asked", {}),
    "same step, mask method": ("vector", {"mode": "SameStep", "asked": True}),
    "team, mask method": ("AskedPair", {}),
    "team, ended agents listed": ("LingeringPair", {}),
}
ON_A_GPU = {
    f"{mode} on a GPU": ("vector", {"mode": mode, "tensors": "cuda"}) for mode in ("NextStep", "SameStep", "Disabled")
}
# Same-step vector envs as older libraries and hand-written simulators have them.
DIALECTS = {
    "gymnasium 0.29": {"key": "final_observation", "final_info": "dicts"},
    "declared as next step": {"key": "final_observation", "obs": "batch", "declares": "NextStep"},
    "a list of infos": {"key": "terminal_observation", "infos": True, "declares": "Disabled"},
    "only the ended, as integers": {"obs": "ended", "dtype": "int16", "declares": "SameStep"},
    "bfloat16": {"obs": "list", "dtype": "bfloat16"},
}


def config_of(features, kind="copies"):
    if kind in DIALECTS:
        config = config_of(features, "same step")
        kwargs = {"task": f"{TASK}:Scripted", "features": list(features), **DIALECTS[kind]}
        config["env"] |= {"id": "tests.support.envs.dialects:dialect", "kwargs": kwargs}
        return config
    name, kwargs = (ENVS | WRITTEN_OTHERWISE | ON_A_GPU)[kind]
    return {
        "env": {
            "id": f"{TASK}:{name}",
            "vector": name == "vector",
            "kwargs": {"features": list(features), **kwargs},
            "frame_stack": STACK if "stack" in features else 1,
            "action_mask": "action_mask" if "masks" in features else False,
        },
        "agent": {
            "name": f"{TASK}:ScriptedAgent",
            "sequences": {"length": 2, "burn_in": 1, "stride": 1} if "memory" in features else None,
        },
        "replay": {
            "capacity": 2000,
            "gamma": GAMMA,
            "n_step": N_STEP if "n_step" in features else 1,
            "hindsight": {} if "hindsight" in features else None,
        },
        "workers": {"envs": 3, "random_steps": 0, "piece_steps": 2},
        "eval": {"episodes": 8, "confirm_episodes": 8, "envs": 3},
    }


def outcome_of(features, variant):
    return Outcome(sum(twin(features, variant).rewards), LENGTHS[variant], variant == 0)


def right_outcomes(features, kind="copies"):
    long, short = (outcome_of(features, variant) for variant in (0, 1))
    return {Outcome(long.score + short.score, long.length, False)} if kind.startswith("team") else {long, short}


def as_tuples(action):
    """A batch of actions as the twin has them."""
    columns = [action["move"], action["push"][:, 0]] if isinstance(action, dict) else [action]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def assert_right_rows(replay, features, episodes):
    """The buffer has that many complete episodes, with both variants among them, and each is the twin's."""
    batch = replay.get(replay.keys())
    count = len(batch)

    def frames(obs):
        if "camera" not in obs:
            return obs["state"].reshape(count, -1, 2)[..., 1].tolist()
        pixels = obs["camera"].reshape(count, -1, 32 * 32 * 3)
        assert (pixels == pixels[..., :1]).all()
        return pixels[..., 0].tolist()

    columns = (
        batch.obs["state"].reshape(count, -1)[:, 0].astype(int).tolist(),
        batch.step.tolist(),
        map(tuple, frames(batch.obs)),
        map(tuple, batch.obs["action_mask"].tolist()) if "masks" in features else [None] * count,
        batch.extra["memory"][:, 0].tolist() if "memory" in features else [None] * count,
        as_tuples(batch.action),
        batch.reward.tolist(),
        batch.discount.tolist(),
        map(tuple, frames(batch.next_obs)),
    )
    by_episode = defaultdict(list)
    for episode, *row in zip(batch.episode.tolist(), *columns, strict=True):
        by_episode[episode].append(Row(*row))
    complete = [sorted(rows) for rows in by_episode.values() if len(rows) == LENGTHS[rows[0].variant]]
    assert len(complete) >= episodes and {rows[0].variant for rows in complete} == {0, 1}
    for rows in complete:
        assert rows == twin(features, rows[0].variant).rows


def play(env, variant, act, begin=lambda obs, info: None, took=lambda *step: None):
    """Be the env loop for one episode, as a user is. Returns the actions."""
    obs, info = env.reset(seed=variant)
    begin(obs, info)
    actions = []
    for _ in range(LENGTHS[variant]):
        action = act(obs, info)
        obs, *result, info = env.step(action)
        took(action, obs, *result, info)
        actions.append((int(action["move"]), float(action["push"][0])) if isinstance(action, dict) else (int(action),))
    return actions


class OnnxUser:
    """Runs an exported file as the manual shows."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)

    def begin(self, obs, info):
        self.memory = np.zeros((1, 1), np.float32)

    def act(self, obs, info):
        given = {key: np.asarray(leaf)[None] for key, leaf in obs.items()} | {"memory": self.memory}
        results = self.session.run(None, {one.name: given[one.name] for one in self.session.get_inputs()})
        named = {one.name: rows for one, rows in zip(self.session.get_outputs(), results, strict=True)}
        self.memory = named.get("next_memory")
        if "action/move" in named:
            return {"move": named["action/move"][0], "push": named["action/push"][0]}
        return named["action"][0]


def test_the_triples_hold_every_pair():
    assert all(any({*pair} <= {*triple} for triple in TRIPLES) for pair in PAIRS)


@pytest.mark.parametrize("kind", ENVS)
@pytest.mark.parametrize("features", [*PAIRS, FEATURES], ids="+".join)
def test_workers_and_evaluators(features, kind, overrides=()):
    setup = prepare(load_config(config_of(features, kind), overrides).resolved())
    snapshot = first_snapshot(setup)
    worker, replay = local_worker(setup)
    results = [worker.collect(Lease(steps, 0, 60), snapshot) for steps in (1, 20, 2, 47)]
    assert not any(result.error for result in results)
    assert sum(result.pushed for result in (*results, worker.finish())) == 70
    outcomes = [Outcome.of(row) for result in results for row in result.outcomes]
    assert {*outcomes} == right_outcomes(features, kind)
    assert_right_rows(replay, features, len(outcomes))

    evaluator = Evaluator(setup.env, setup.agent, setup.config.eval, setup.seed("evaluator"))
    evaluator.begin(snapshot)
    assert {*evaluator.advance().outcomes} == right_outcomes(features, kind)


@pytest.mark.parametrize("kind", WRITTEN_OTHERWISE)
@pytest.mark.parametrize("features", [("masks", "n_step"), FEATURES], ids="+".join)
def test_other_ways_to_give_masks_and_to_list_agents(features, kind):
    test_workers_and_evaluators(features, kind)


@pytest.mark.parametrize("kind", ON_A_GPU)
@pytest.mark.parametrize(
    "features", [("masks", "images", "memory"), pytest.param(FEATURES, marks=pytest.mark.slow)], ids="+".join
)
def test_envs_and_their_worker_on_a_gpu(features, kind):
    with fake_cuda():
        test_workers_and_evaluators(features, kind, ["workers.device=cuda"])


@pytest.mark.parametrize("kind", DIALECTS)
@pytest.mark.parametrize("features", [("stack",), FEATURES], ids="+".join)
def test_vector_envs_as_they_are_written(features, kind):
    test_workers_and_evaluators(features, kind)


@pytest.mark.parametrize(
    "features", [*TRIPLES, *(pytest.param(pair, marks=pytest.mark.slow) for pair in PAIRS)], ids="+".join
)
def test_an_outside_actor_and_each_use_of_a_saved_policy(features, tmp_path):
    run, port = tmp_path / "run", free_port()
    setup = prepare(load_config(config_of(features)).resolved())
    env = setup.factory()
    right_actions = [twin(features, variant).actions for variant in (0, 1)]

    options = f"runtime.mode=serial workers.count=0 run.env_steps={sum(LENGTHS)} eval.every_steps={sum(LENGTHS)}"
    with running(run, port, options, config_of(features)) as ended:
        client = distreplay.connect(f"http://127.0.0.1:{port}", spool=tmp_path / "spool", timeout=120)
        acted = [play(env, variant, lambda obs, _: client.act(obs), client.reset, client.step) for variant in (0, 1)]
        assert client.flush(120) and ended.result(120)
        client.close(timeout=0)
    assert acted == right_actions
    assert_right_rows(distreplay.ReplayBuffer.load(newest(run).folder, hindsight=setup.replay.hindsight), features, 2)
    assert summary(run)["eval_return"] == np.mean([outcome.score for outcome in right_outcomes(features)])
    assert summary(run)["eval_success"] == 0.5

    scored = json.loads(run_cli("eval", run, "--episodes", 8, "--repeat").stdout)
    assert {*map(Outcome, scored["returns"], scored["lengths"], scored["successes"])} == right_outcomes(features)

    assert run_cli("collect", run, "--episodes", 8, "--out", tmp_path / "data").returncode == 0
    collected = {(*as_tuples(one.action), *one.reward, one.terminated) for one in read_dataset(tmp_path / "data")}
    assert collected == {(*right_actions[v], *twin(features, v).rewards, v == 0) for v in (0, 1)}

    policy = distreplay.load_policy(run)
    assert [play(env, variant, policy, lambda *_: policy.reset()) for variant in (0, 1)] == right_actions
    if "stack" not in features:  # which is all that the run adds to the plain env
        assert play(Scripted(features), 0, policy, lambda *_: policy.reset()) == right_actions[0]

    assert run_cli("export-policy", run, "--out", tmp_path / "policy.onnx").returncode == 0
    exported = OnnxUser(tmp_path / "policy.onnx")
    assert [play(env, variant, exported.act, exported.begin) for variant in (0, 1)] == right_actions


ARCADES = {
    "copies": ("wrapped", {}),
    "next step": ("copies", {"mode": "NextStep"}),
    "same step": ("copies", {"mode": "SameStep"}),
    "disabled": ("copies", {"mode": "Disabled"}),
    "processes": ("copies", {"mode": "NextStep", "processes": True}),
    "vector wrappers": ("native", {}),
    "team": ("team", {}),
}
ARCADE_OPTIONS = {
    "plain": {},
    "repeat+stack": {"action_repeat": 2, "frame_stack": 2},
    "reward": {"reward": f"{arcade.__name__}:seven"},
}


@pytest.mark.parametrize("kind", ARCADES)
@pytest.mark.parametrize("ends", arcade.ENDS)
@pytest.mark.parametrize("options", ARCADE_OPTIONS.values(), ids=ARCADE_OPTIONS)
def test_scores_are_of_whole_games_while_training_sees_clipped_lives(options, ends, kind):
    name, kwargs = ARCADES[kind]
    env = {
        "id": f"{arcade.__name__}:{name}",
        "vector": name in ("copies", "native"),
        "kwargs": {"ends": ends, **kwargs},
    }
    config = {
        "env": env | options,
        "agent": {"name": "dqn", "hidden": [4]},
        "replay": {"capacity": 2000, "n_step": 1},
        "workers": {"envs": 2},
        "eval": {"episodes": 3, "envs": 2},
    }
    repeat = options.get("action_repeat", 1)
    agents = 2 if kind == "team" else 1
    whole = Outcome((84 if "reward" in options else 30) * agents, arcade.GAME // repeat, None)
    life = [(7 if "reward" in options else 1) * repeat] * (arcade.LIFE // repeat)
    firsts = [0, 4, 8] if ends == "going on" else [0]  # the steps of the game at which training begins an episode

    setup = prepare(load_config(config).resolved())
    snapshot = first_snapshot(setup)
    worker, replay = local_worker(setup)
    with closing(worker):
        results = [worker.collect(Lease(steps, 0, 60), snapshot) for steps in (1, 26, 2, 67)]
    assert not any(result.error for result in results)
    outcomes = [Outcome.of(row) for result in results for row in result.outcomes]
    assert outcomes == ([whole] * (96 // whole.length // agents) if ends == "going on" else [])
    batch = replay.get(replay.keys())
    assert len(batch) == 96 and {*batch.reward.tolist()} == {*life}
    assert ((batch.discount == 0) == (batch.step == len(life) - 1)).all()
    assert np.unique(batch.obs[batch.step == 0]).tolist() == firsts

    with closing(Evaluator(setup.env, setup.agent, setup.config.eval, setup.seed("evaluator"))) as evaluator:
        evaluator.begin(snapshot)
        assert evaluator.advance().outcomes == [whole] * 3

    with closing(Collector(setup.factory)) as collector:
        for episodes, outcome in collector.play(collector.actor_of(lambda obs: 0), 2, 0, 0, 100):
            assert outcome == whole
            assert [episode.reward.tolist() for episode in episodes] == [life] * len(firsts) * agents


@pytest.mark.parametrize("ends", ["going on", pytest.param("restarting", marks=pytest.mark.slow)])
def test_a_run_and_its_commands_report_whole_games(ends, tmp_path):
    run = tmp_path / "run"
    train(run, f"env.id={arcade.__name__}:wrapped env.kwargs.ends={ends} run.env_steps=60", "cartpole_dqn")
    assert summary(run)["eval_return"] == 30
    if ends == "going on":
        assert {point.value for point in events(run).Scalars("train/return")} == {30}
    assert json.loads(run_cli("eval", run, "--episodes", 2).stdout)["returns"] == [30, 30]
    assert "return 30.0" in run_cli("collect", run, "--episodes", 2, "--out", tmp_path / "data").stdout
