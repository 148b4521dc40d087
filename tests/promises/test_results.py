"""What runs and commands gave in 0.1.0: exit statuses, files, result keys and metric tags."""

import csv
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distreplay
from distreplay import Labeller, ReplayBuffer
from distreplay.datasets import read_dataset
from tests.promises import parts
from tests.support.cli import run_cli

STORED = Path(__file__).parent.parent / "checkpoint"
PARTS = parts.__name__
TINY = [
    "runtime.mode=serial",
    "run.env_steps=40",
    "run.stop_at=null",
    "run.log_seconds=0.001",
    "agent.hidden=[4]",
    "replay.capacity=1000",
    "replay.min_size=20",
    "learner.batch_size=4",
    "learner.updates_per_step=0.25",
    "env.max_episode_steps=5",
    "eval.episodes=1",
    "eval.confirm_episodes=1",
]

SUMMARY_KEYS = """
    status env_steps updates episodes seconds first_update_seconds updates_per_second eval_return eval_success eval_at
    replay_size restarts restarts_by_role lost_steps failed_saves
"""
EVAL_COLUMNS = "env_steps updates seconds eval_return eval_success eval_length"
EVAL_COMMAND_KEYS = "env_steps updates episodes eval_return eval_return_std eval_success eval_length"
RUN_FILES = """
    config.yaml eval.csv summary.json best.safetensors events.out.tfevents.* checkpoints/chunks
    checkpoints/*/learner.safetensors checkpoints/*/replay.json checkpoints/*/manifest.json
"""
EVERY_RUN_TAGS = """
    eval/return eval/length train/return train/length loss/critic agent/q
    rate/env_steps_per_second rate/updates_per_second rate/balance
    replay/size shard_0/size shard_0/priority_mass replay/sample_age replay/stale_updates workers/policy_lag
    wait/learner_for_replay run/updates run/restarts run/lost_steps run/failed_saves
"""
# For each run: its preset and overrides, and the tags that it adds.
TAGS = {
    "dqn": (
        "bitflip_her env.kwargs.bits=4 workers.count=1 workers.envs=1 checkpoint.every_seconds=0.2",
        "eval/success train/success shard_1/size replay/priorities replay/beta workers/epsilon run/save_seconds",
    ),
    "sac": (
        f"pixels_drq agent.name=sac agent.self_imitation={{}} agent.prior.path={STORED / 'v1-prior.safetensors'}",
        "loss/actor agent/temperature agent/entropy agent/mixing loss/imitation_actor loss/imitation_critic "
        "agent/advantage",
    ),
    "td3": (
        "pendulum_td3 agent.behaviour_cloning=2.5 demos.path=demos",
        "loss/actor loss/cloning demonstrations/size demonstrations/priority_mass",
    ),
    "sunrise": ("pendulum_sunrise", "loss/actor agent/temperature agent/entropy agent/backup_weight"),
    "ksl": (
        f"pixels_ksl reward.path={STORED / 'v1-reward.safetensors'}",
        "loss/latent reward/learned reward/env reward/correlation learner/augmented eval/episode",
    ),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run from Python with every kind of own part: its folder, its summary and its callback's events."""
    folder, events = tmp_path_factory.mktemp("run"), []
    config = {
        "extends": "pendulum_sac",
        "env": {
            "kwargs": {"gravity": 9.81},
            "wrappers": ["gymnasium.wrappers:RecordEpisodeStatistics", {"name": f"{PARTS}:Interrupting", "args": {}}],
            "reward": {"name": f"{PARTS}:constant_reward", "args": {"value": 2}},
        },
        "agent": {
            "encoder": {"name": f"{PARTS}:encoder", "args": {"width": 4}},
            "augment": [{"name": f"{PARTS}:dropout", "args": {"rate": 0.1}, "keys": ["obs"], "shared": True}],
        },
    }
    options = {"env": parts.make_env, "callbacks": [events.append], "resume": True}
    return folder, distreplay.train(config, *TINY, f"run.dir={folder}", **options), events


def test_a_run_leaves_its_files_keys_and_columns(run):
    folder, summary, _ = run
    assert not [pattern for pattern in RUN_FILES.split() if not list(folder.glob(pattern))]
    assert set(SUMMARY_KEYS.split()) <= set(json.loads((folder / "summary.json").read_text())) & set(summary)
    assert (Path(summary["run_dir"]), summary["status"], summary["eval_return"]) == (folder, "finished", 10)
    assert set(EVAL_COLUMNS.split()) <= set(next(csv.reader((folder / "eval.csv").read_text().splitlines())))
    assert distreplay.load_policy(folder, which="last")([1.0, 0.0, 0.0]).shape == (1,)


@pytest.mark.parametrize(
    ("event", "keys"),
    [("metrics", "env_steps updates loss/critic"), ("eval", EVAL_COLUMNS), ("end", f"{SUMMARY_KEYS} run_dir")],
    ids=["metrics", "eval", "end"],
)
def test_a_callback_gets_its_events(event, keys, run):
    assert set(keys.split()) <= {key for found in run[2] if found["event"] == event for key in found}


def test_an_own_agent_is_given_what_the_manual_says(tmp_path):
    own = f"agent.name={PARTS}:OwnAgent", "agent.args.constant=0.5", "replay.priority={}"
    assert run_cli("train", "pendulum_sac", *TINY, *own, f"run.dir={tmp_path}").returncode == 0
    assert distreplay.load_policy(tmp_path)(np.zeros((2, 3))).tolist() == [[0.5], [0.5]]
    assert set(EVAL_COMMAND_KEYS.split()) <= set(json.loads(run_cli("eval", tmp_path).stdout))


@pytest.mark.parametrize("case", TAGS)
def test_a_run_logs_its_tags(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (preset, *overrides), tags = TAGS[case][0].split(" "), TAGS[case][1]
    if "demos.path=demos" in overrides:
        assert run_cli("collect", preset, "--policy=random", "--episodes=1", "--out=demos").returncode == 0
    events, logged = EventAccumulator(str(tmp_path / "run")), set()

    def missing():
        kinds = events.Reload().Tags()
        logged.update(kinds["scalars"], kinds["histograms"], kinds["images"])
        return [tag for tag in f"{EVERY_RUN_TAGS} {tags}".split() if tag not in logged]

    # Some tags are logged by the clock, so the run goes on until it has shown them all.
    until_logged = "run.env_steps=1e6", "run.max_seconds=60", "run.log_seconds=0.05", "eval.every_steps=40"
    (tmp_path / "run").mkdir()
    distreplay.train(preset, *TINY, *until_logged, *overrides, "run.dir=run", callbacks=[lambda _: not missing()])
    assert missing() == []
    assert any(tag.startswith("wait/workers_for_") for tag in logged)


@pytest.mark.parametrize(
    ("override", "status", "recorded"),
    [
        ("run.env_steps=40", 0, "finished"),
        ("run.stop_at=-1e6", 0, "solved"),
        (f"env.wrappers=[{PARTS}:Interrupting]", 1, "failed"),
        ("run.no_such_key=1", 2, None),
        ("run.max_seconds=0.001", 75, "stopped"),
        (f"env.wrappers=[{{name: '{PARTS}:Interrupting', args: {{signal_name: SIGTERM}}}}]", 75, "stopped"),
        (f"env.wrappers=[{{name: '{PARTS}:Interrupting', args: {{signal_name: SIGUSR1}}}}]", 75, "stopped"),
        (f"env.wrappers=[{{name: '{PARTS}:Interrupting', args: {{signal_name: SIGINT}}}}]", 130, "stopped"),
    ],
    ids=["budget", "score", "error", "bad input", "time", "SIGTERM", "SIGUSR1", "SIGINT"],
)
def test_exit_statuses(override, status, recorded, tmp_path):
    slowly = "run.env_steps=2000", "learner.updates_per_step=0.02", "eval.every_steps=400", "run.log_seconds=2"
    result = run_cli("train", "pendulum_sac", *TINY, *slowly, override, cwd=tmp_path)
    assert result.returncode == status, result.stderr
    assert not recorded or json.loads((tmp_path / "runs/pendulum_sac/summary.json").read_text())["status"] == recorded


def test_train_raises_the_promised_errors(tmp_path):
    with pytest.raises(ValueError):
        distreplay.train("pendulum_sac", "run.no_such_key=1")
    with pytest.raises(RuntimeError):
        failing = f"env.wrappers=[{PARTS}:Interrupting]", "run.env_steps=2000", "replay.min_size=900"
        distreplay.train("pendulum_sac", *TINY, *failing, f"run.dir={tmp_path}")


@pytest.mark.parametrize(
    ("preset", "policy"),
    [
        ("cartpole_dqn", "random"),
        ("pendulum_sac", "pendulum"),
        ("maze_sac", "maze"),
        ("pixels_drq", "dot"),
        ("pendulum_sac", f"{PARTS}:idle"),
    ],
)
def test_collect_keeps_its_policies(preset, policy, tmp_path):
    options = "env.max_episode_steps=3", "--policy", policy, "--episodes", 1, "--out", tmp_path / "set"
    assert run_cli("collect", preset, *options).returncode == 0
    assert [len(episode.reward) for episode in read_dataset(tmp_path / "set")] == [3]


def test_a_labeller_keeps_its_kinds_and_field_names(tmp_path):
    run_cli("collect", "pixels_drq", "--policy=dot", "--episodes=6", "--out=set", cwd=tmp_path)
    frozen = "--encoder", f"{PARTS}:mean_colour", "--encoder-arg", "gain=2"
    for name, options in (("frozen", frozen), ("classifier", ("--objective=classifier", "--updates=1"))):
        assert run_cli("fit-reward", "set", "--size=16", "--out", name, *options, cwd=tmp_path).returncode == 0
    encoder = {"encoder": f"{PARTS}:mean_colour", "encoder_args": {"gain": 2}}
    for labeller, fields in (
        (Labeller.load(tmp_path / "frozen", kind="goal", **encoder), {"env_reward"}),
        (Labeller.load(tmp_path / "frozen", kind="subgoal", **encoder), {"env_reward", "subgoal"}),
        (Labeller.load(tmp_path / "classifier", kind="classifier", device="cpu"), {"env_reward"}),
    ):
        env = gymnasium.make("distreplay/Dot-v0", render_mode="rgb_array")
        replay = ReplayBuffer(env.observation_space, env.action_space, 10, extra=labeller.extra)
        writer, action = replay.writer(env, prepare=labeller), np.zeros(2, np.float32)
        writer.reset(env.reset(seed=0)[0])
        writer.step(action, *env.step(action), extra={"frame": env.render()})
        writer.flush()
        assert fields <= set(replay.sample(1).extra)
