"""A resume continues the same task: a change takes effect, or is refused with a command that starts a new run."""

import json
import math
import random
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import distreplay
from distreplay import load_policy
from distreplay.agents.algorithms.registry import ALGORITHMS
from distreplay.agents.build import make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.prior.file import read_prior, write_prior
from distreplay.agents.random_stream import TorchStream
from distreplay.config.fields import is_section, settings_of, union_members
from distreplay.config.reader import read_config
from distreplay.config.schema import Config, load_config
from distreplay.core.errors import InputError
from distreplay.core.imports import Plugin
from distreplay.core.schedule import Schedule
from distreplay.core.spaces import Space
from distreplay.core.weights import read_weights
from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from distreplay.runtime.resuming import new_run
from distreplay.runtime.resuming.differences import differences
from distreplay.runtime.resuming.table import KINDS, Kind, keys_of, kind_of
from tests.support.cli import run_cli
from tests.support.envs.odd import Odd
from tests.support.runs import ODD, files, newest, scores, settings, summary, train

STORED = Path(__file__).parents[1] / "checkpoint/stored"
PAGE = Path(__file__).parents[2] / "docs/resuming.md"
QUICK = "run.env_steps=60 replay.min_size=20 eval.every_steps=30 eval.episodes=1 env.max_episode_steps=10"
SERIAL = "runtime.mode=serial"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    train(folder, QUICK)
    return folder


@pytest.fixture
def run(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "moved"))


def refused(run, *words):
    """Return the message of a command that must be refused with nothing on disk changed."""
    before = files(run.parent)
    result = run_cli(*words)
    assert result.returncode == 2, result.stdout + result.stderr
    assert files(run.parent) == before
    return result.stderr


def follow(message):
    """Run the command with which a refusal ends, and return the new run's config."""
    program, *words = shlex.split(message.splitlines()[-1])
    result = run_cli(*words)
    assert program == "distreplay" and result.returncode == 0, result.stderr
    return read_config(Config, Path(re.search("Run folder: (.*)", result.stdout)[1], "config.yaml"))


def rewards(folder):
    return {float(reward) for episode in read_dataset(folder) for reward in episode.reward}


def schema_keys(section, prefix="", agent=""):
    """Yield each setting and each optional section, with the name of the agent that has it."""
    for name, field in settings_of(section).items():
        members = union_members(field.annotation)
        inner = [kind for kind in members if is_section(kind) and kind not in (Schedule, Plugin)]
        if not inner or type(None) in members:
            yield prefix + name, agent
        for kind in inner:
            own = getattr(kind, "name", "own") if prefix + name == "agent" else agent
            yield from schema_keys(kind, f"{prefix}{name}.", own)


def test_every_setting_is_in_exactly_one_class():
    keys = set(schema_keys(Config))
    unclassified = []
    for key, agent in keys:
        try:
            kind_of(key, agent)
        except KeyError:
            unclassified.append(key)
    assert not unclassified, "Enter these in distreplay/runtime/resuming/table.py and docs/resuming.md."
    assert sum(len(keys_of(kind)) for kind in Kind) == len(KINDS)
    known = {re.sub(r"resources\.\w+", "resources.ROLE", key) for key, _ in keys}
    assert set(KINDS) <= known | {f"{key}@{agent}" for key, agent in keys}


def test_the_manual_has_the_same_table():
    listed = {}
    table = PAGE.read_text().partition("## Settings by class")[2].partition("\n## ")[0]
    for heading, part in re.findall(r"^### (.*)\n\n((?:\|.*\n)+)", table, re.MULTILINE):
        for section, names in re.findall(r"^\| (?:`(\S+)`|sections) \| (.*) \|$", part, re.MULTILINE):
            for name, agent in re.findall(r"`([\w.]+)`(?: \((\w+)\))?", names):
                listed[f"{section}.{name}".lstrip(".") + f"@{agent}" * bool(agent)] = heading
    headings = {kind: f"Refused: {kind.value}" for kind in Kind} | {Kind.FREE: "Takes effect"}
    assert listed == {key: headings[kind] for key, kind in KINDS.items()}


def test_a_solved_run_is_not_called_solved_on_another_task(run):
    assert "is finished" in run_cli("resume", run, "run.stop_at=-1e6").stdout and summary(run)["status"] == "solved"
    message = refused(run, "resume", run, "run.stop_at=-1e6", "env.kwargs.g=30")
    assert "env.kwargs.g: not set → 30" in message and "--same-task" in message

    new = follow(message)
    assert new.env.kwargs == {"g": 30} and new.run.stop_at == -1e6 and new.workers.random_steps == 0
    assert rewards(run) < rewards(new.run.dir)


def test_the_new_run_starts_from_the_old_weights(run):
    new = follow(refused(run, "resume", run, "replay.gamma=0.5", "run.env_steps=10"))
    old, started = load_policy(run).weights.arrays, load_policy(new.run.dir).weights.arrays
    assert new.replay.gamma == 0.5 and summary(Path(new.run.dir))["updates"] == 0
    for name in ("actor.weight0", "critic.weight0", "log_temperature"):
        np.testing.assert_array_equal(started[name], old[name])


@pytest.mark.parametrize(
    ("change", "carried"),
    [
        ("env.max_episode_steps=5", "weights and steps"),
        ("env.reward=tests.support.own_parts:step_count", "weights"),
        ("env.frame_stack=2", ""),
        ("agent.name=td3", "steps"),
        ("agent.hidden=[9]", "steps"),
        ("replay.capacity=30", "weights"),
        ("replay.reward_clip.low=-2", "weights and steps"),
        ("run.seed=1", "weights and steps"),
    ],
)
def test_the_printed_command_takes_what_can_carry_over(run, change, carried):
    message = refused(run, "resume", run, change, "run.env_steps=30")
    new = follow(message)
    assert bool(new.run.init_from) == ("weights" in carried) != ("weights cannot carry over" in message)
    assert bool(new.demos) == ("steps" in carried) != ("steps cannot carry over" in message)
    assert summary(Path(new.run.dir))["replay_size"] > 60 or not new.demos
    assert change.partition("=")[0].removesuffix(".low") in message
    if change == "agent.name=td3":
        assert (new.agent.hidden, new.agent.lr, new.workers.epsilon) == ((8,), 1e-3, 0.4)
    else:
        assert not list(differences(load_config(Path(new.run.dir, "config.yaml"), [change]), new))


def test_what_the_config_says_of_its_dataset_does_not_hold_for_the_carried_steps(run):
    train(second := run.with_name("second"), f"{QUICK} demos.path={run} demos.share=0 demos.reward=dataset")
    new = follow(refused(second, "resume", second, "run.seed=1", "run.env_steps=1"))
    assert (Path(new.demos.path), new.demos.reward) == (second, "auto")


def test_a_full_buffer_carries_over_whole(tmp_path):
    train(run := tmp_path / "run", f"{QUICK} replay.capacity=60 replay.shards=2 workers.envs=1")
    new = follow(refused(run, "resume", run, "run.seed=1", "run.env_steps=1"))
    assert newest(Path(new.run.dir)).replay.added == summary(run)["replay_size"] + 1


def test_one_refusal_names_every_change_and_no_harmless_one(run):
    changes = "env.success=any replay.gamma=0.5 run.stop_metric=return eval.max_steps=5 agent.temperature=0.2"
    message = refused(run, "resume", run, *changes.split(), "replay.capacity=30", "agent.lr=0.01")
    named = message.partition("Undo")[0]
    for text in ("env.success", "replay.gamma: 0.98 → 0.5", "eval.max_steps", "agent.temperature", "would drop some"):
        assert text in named
    assert "agent.lr" not in named and "stop_metric" not in named and "--same-task" not in message


def test_a_new_temperature_holds_in_the_new_run(run):
    new = follow(refused(run, "resume", run, "agent.temperature=0.02", "agent.temperature_lr=0"))
    assert load_policy(new.run.dir, "last").weights.arrays["log_temperature"] == pytest.approx(math.log(0.02))


def test_the_command_works_in_a_shell_with_odd_paths_and_values(tmp_path):
    run = tmp_path / "it's $HOME; #1 `x` é: {y}" / "run"
    train(run, f"{QUICK} {ODD} env.kwargs.length=5")
    text = "a 'b' \"c\" $(d) 1e-4"
    message = refused(run, "resume", run, f"env.kwargs={{once: {json.dumps(text)}, fault: 'null', after: -1}}")
    words = subprocess.run(
        ["sh", "-c", f"distreplay() {{ printf '%s\\0' \"$@\"; }}\n{message.splitlines()[-1]}"],
        capture_output=True,
        text=True,
        check=True,
    ).stdout.split("\0")[:-1]
    new = follow(shlex.join(["distreplay", *words]))
    assert new.env.kwargs == {"once": text, "fault": "null", "after": -1} and new.run.dir == f"{run}-2"
    assert rewards(run) < rewards(new.run.dir)


WORDS = ["1e-4", "no", "null", "010", "a:b", "a.b", "a=b", "-", "~", "0x1f", "1_0", "/x/y", "", "g"]
NUMBERS = [None, True, 0, -3, 10**20, 1e16, 1e-5, 2.0, -math.inf]


def random_value(rng, depth):
    kind = rng.randrange(5 if depth else 3)
    if kind < 2:
        return rng.choice((WORDS, NUMBERS)[kind])
    if kind == 2:
        return "".join(rng.choices("a1 '\"\\#:,{}[]&*!|>%@\n\té“”\x07", k=rng.randrange(5)))
    if kind == 3:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {word: random_value(rng, depth - 1) for word in rng.sample(WORDS, rng.randrange(3))}


def test_printed_overrides_read_back_as_the_values_they_were_made_from():
    rng = random.Random(0)
    for _ in range(300):
        names = rng.choice([["g", "h"], WORDS])
        before, after = ({name: random_value(rng, 2) for name in rng.sample(names, 2)} for _ in range(2))
        base = {"env": {"id": "Pendulum-v1", "kwargs": before}, "agent": {"name": "sac"}}
        config = load_config(base)
        wanted = config.with_settings(env={"kwargs": after})
        words = [word for difference in differences(config, wanted) for word in difference.overrides()]
        assert load_config(base, words).env.kwargs == after, words


def test_a_run_in_a_bucket_gets_a_command_that_works(run):
    message = refused(run, "resume", run.as_uri(), "env.kwargs.g=3")
    assert run_cli(*shlex.split(message.splitlines()[-1])[1:]).returncode == 0
    new = read_config(Config, run.with_name("moved-2") / "config.yaml")
    assert (new.run.dir, new.run.init_from, new.env.kwargs) == (f"{run.as_uri()}-2", run.as_uri(), {"g": 3})
    assert rewards(run) < rewards(run.with_name("moved-2"))


def test_a_job_prints_the_submit_command(run, tmp_path, monkeypatch):
    typed = ["distreplay", "submit", "my config.yaml", "--address", "http://127.0.0.1:8265", "env.kwargs.g=3"]
    (tmp_path / new_run.SUBMITTED).parent.mkdir()
    (tmp_path / new_run.SUBMITTED).write_text(json.dumps(typed))
    monkeypatch.setattr(new_run, "in_job", lambda: True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError) as error:
        launch.resume(run, ["env.kwargs.g=3"])
    words = shlex.split(str(error.value).splitlines()[-1])
    assert words[:6] == typed and {f"run.dir={run}-2", f"run.init_from={run}", f"demos.path={run}"} < set(words)


def test_an_edited_config_is_refused_by_resume_and_by_eval(run):
    config = run / "config.yaml"
    unedited = config.read_text()
    config.write_text(unedited.replace("kwargs: {}", "kwargs: {g: 2}", 1))
    message = refused(run, "resume", run)
    scored = run_cli(*shlex.split(refused(run, "eval", run).splitlines()[-1])[1:], "--repeat")
    config.write_text(unedited)
    assert scored.stdout == run_cli("eval", run, "env.kwargs.g=2", "--repeat").stdout
    assert scored.stdout != run_cli("eval", run, "--repeat").stdout
    assert follow(message).env.kwargs == {"g": 2}


def test_an_edited_config_of_an_earlier_release_is_refused(tmp_path):
    run = shutil.copytree(STORED / "0.3.0/runs/xqc", tmp_path / "run")
    (run / ".lock").touch()
    text = re.sub(r"reward_scale: .*", "reward_scale: 7.0", (run / "config.yaml").read_text())
    (run / "config.yaml").write_text(re.sub(r"gamma: .*", "gamma: 0.5", text))
    message = refused(run, "resume", run, "env.success=any")
    assert all(f"  {key}: " in message for key in ("agent.reward_scale", "replay.gamma", "env.success"))


def test_same_task_covers_env_settings_and_is_remembered(run):
    start = ["pendulum_sac", *settings(run, f"{QUICK} {SERIAL} env.kwargs.g=9.9 run.env_steps=70")]
    assert "--same-task" in refused(run, "train", "--resume", *start)
    assert "Add --resume" in refused(run, "train", "--same-task", *start)
    assert run_cli("train", "--resume", "--same-task", *start).returncode == 0
    assert run_cli("resume", run, "run.env_steps=80").returncode == 0
    assert run_cli("resume", run, "run.env_steps=90", "env.kwargs.g=9.8", "--same-task").returncode == 0
    assert summary(run)["replay_size"] == 90 and read_config(Config, run / "config.yaml").env.kwargs == {"g": 9.8}


@pytest.mark.parametrize(("change", "named"), [("env.frame_stack=2", "the observation"), ("replay.gamma=0", "gamma")])
def test_same_task_covers_no_spaces_and_no_other_section(run, change, named):
    message = refused(run, "resume", run, change, "env.kwargs.g=3", "--same-task")
    assert named in message and "add --same-task" not in message and follow(message).env.kwargs == {"g": 3}


def test_from_python_the_refusal_gives_overrides_for_the_call(tmp_path):
    call = ["pendulum_sac", *settings(tmp_path / "run", f"{QUICK} {SERIAL}")]
    distreplay.train(*call, env=Odd)
    with pytest.raises(ValueError, match="add these overrides") as error:
        distreplay.train(*call, "env.kwargs.length=4", env=Odd, resume=True)
    added = json.loads(f"[{str(error.value).splitlines()[-1]}]")
    assert distreplay.train(*call, "env.kwargs.length=4", *added, env=Odd)["replay_size"] == 120
    done = distreplay.train(*call, "env.kwargs.pause=0", "run.env_steps=70", env=Odd, resume=True, same_task=True)
    assert done["replay_size"] == 70


def test_a_rotated_secret_is_no_change_and_is_never_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBOT_KEY", "first-secret")
    train(run := tmp_path / "run", f"{QUICK} {ODD} env.kwargs.once=${{env:ROBOT_KEY}}")
    monkeypatch.setenv("ROBOT_KEY", "second-secret")
    assert launch.resume(run, ["run.env_steps=70"]) == 0
    message = refused(run, "resume", run, "env.kwargs.once=key ${env:ROBOT_KEY}")
    assert "-secret" not in message and follow(message).env.kwargs == {"once": "key ${env:ROBOT_KEY}"}


def test_other_words_for_the_same_task_are_no_change(tmp_path):
    train(tmp_path, "run.env_steps=10 eval.episodes=1")
    same = "env.id=Pendulum env.max_episode_steps=200 env.action_mask=false eval.max_steps=200"
    assert launch.resume(tmp_path, [*same.split(), "run.env_steps=20"]) == 0


def test_a_new_registration_of_the_env_is_noticed(tmp_path, monkeypatch):
    spec = gymnasium.spec("Pendulum-v1")
    monkeypatch.setitem(gymnasium.registry, "Swing-v0", replace(spec, id="Swing-v0", max_episode_steps=5))
    train(run := tmp_path / "run", "env.id=Swing run.env_steps=10")
    gymnasium.registry["Swing-v0"] = replace(spec, id="Swing-v0", max_episode_steps=7)
    assert "registered step limit: 5 → 7" in refused(run, "resume", run)
    monkeypatch.setitem(gymnasium.registry, "Swing-v1", replace(spec, id="Swing-v1", max_episode_steps=5))
    assert "Swing-v0 → Swing-v1" in refused(run, "resume", run)


def test_the_metric_can_change_only_until_the_first_score(tmp_path):
    reach = "env.id=distreplay/Dot-v0 env.kwargs.size=8 agent.images=[] run.env_steps=10 env.max_episode_steps=5"
    assert train(run := tmp_path / "run", f"{reach} run.max_seconds=1e-9") == 75
    assert launch.resume(run, ["run.stop_metric=success", "run.max_seconds=null"]) == 0
    assert "run.stop_metric: success → return" in refused(run, "resume", run, "run.stop_metric=return")


def test_a_solved_run_is_scored_again_with_more_episodes(run):
    before = scores(run)
    assert launch.resume(run, ["run.stop_at=-1e6", "eval.episodes=4"]) == 0
    rescored = json.loads(run_cli("eval", run, "--repeat", "--which", "last", "--episodes", 4).stdout)["eval_return"]
    assert float(scores(run)[-1]["eval_return"]) == pytest.approx(rescored) != float(before[-1]["eval_return"])


@pytest.mark.parametrize(
    "change", ["agent.lr=0.1", "agent.weight_decay=5", "agent.adam_eps=1", "agent.tau=1", "replay.priority.alpha=1"]
)
def test_a_harmless_change_takes_effect(run, change):
    """Serial runs repeat bit for bit, so any difference is the change's."""
    twin = shutil.copytree(run, run.with_name("twin"))
    assert launch.resume(run, ["run.env_steps=80", change]) == launch.resume(twin, ["run.env_steps=80"]) == 0
    changed, same = (newest(folder).learner().arrays for folder in (run, twin))
    assert any(not np.array_equal(changed[name], same[name]) for name in same if "critic" in name)


def other_values(agent):
    """Yield each harmless setting of an agent that is a number or a switch, with another value."""
    for name in settings_of(type(agent)):
        value = getattr(agent, name)
        if name not in ("augment", "encoder", "sequences") and kind_of(f"agent.{name}", agent.name) is Kind.FREE:
            yield name, not value if isinstance(value, bool) else value + 1 if isinstance(value, int) else 0.25


@pytest.mark.parametrize("kind", ALGORITHMS, ids=lambda kind: kind.name)
def test_no_harmless_setting_lies_in_the_state_that_a_checkpoint_overwrites(kind):
    obs = Space.of(spaces.Box(0, 255, (8, 8, 3), np.uint8))
    action = Space.of(spaces.Discrete(2) if kind.action_kind == "discrete" else spaces.Box(-1, 1, (1,)), "action")
    agent = kind(hidden=(4,), encoder=replace(kind().encoder, channels=(2,), kernels=(3,), strides=(2,), latent=4))
    changed = replace(agent, **dict(other_values(agent)))
    states = [make_agent(AgentPlan(one, obs, action), TorchStream(0)).state() for one in (agent, changed)]
    assert len(list(differences(agent, changed))) >= 6
    np.testing.assert_equal(*states)


def test_files_are_known_by_their_content_and_none_stands_in_for_another(tmp_path):
    first, job = tmp_path / "first", tmp_path / "job"
    first.mkdir()
    shutil.copy(STORED / "0.1.0/priors/dot.safetensors", first / "prior")
    prior = read_prior(first / "prior")
    dot = "env.id=distreplay/Dot-v0 env.kwargs.size=8 agent.images=[]"
    train(first / "source", f"{QUICK} {dot}")
    named = "agent.prior.path={0}/prior demos.path={0}/source run.init_from={0}/source"
    run = tmp_path / "runs/run"
    train(run, f"{QUICK} {dot} {named.format(first)}")

    shutil.move(first, job)
    assert train(run, f"{QUICK} {dot} {named.format(job)} run.env_steps=70", resume=True) == 0

    assert train(run, f"{QUICK} {dot} {named.format('gone')} run.env_steps=70", resume=True) == 0

    write_prior(job / "prior", replace(prior, arrays={name: x + 1 for name, x in prior.arrays.items()}))
    train(tmp_path / "other/source", f"{QUICK} {dot} run.seed=1")
    assert launch.resume(run, ["run.env_steps=80"]) == 0
    for change in (f"agent.prior.path={job}/prior", *named.format(tmp_path / "other").split()[1:]):
        key, _, path = change.partition("=")
        message = refused(run, "resume", run, change)
        assert f"  {key}: {path} is not" in message
        assert path in Path(follow(message).run.dir, "config.yaml").read_text()
    (run / "prior.safetensors").unlink()
    assert "agent.prior.path" in refused(run, "resume", run, "run.env_steps=90")


def test_a_run_without_a_sound_best_policy_hands_on_its_last_weights(run):
    for path in run.rglob("*best.safetensors"):
        path.write_bytes(b"torn")
    for words in (("eval", run), ("train", "pendulum_sac", f"run.init_from={run}", f"run.dir={run}-new")):
        assert "The best policy" in refused(run, *words)
    new = follow(refused(run, "resume", run, "run.seed=1", "run.env_steps=10"))
    last = read_weights(newest(run).learner_file())[0]
    np.testing.assert_array_equal(load_policy(new.run.dir).weights.arrays["actor.weight0"], last["actor.weight0"])


@pytest.mark.parametrize("lost", ["checkpoints/chunks", "checkpoints"])
def test_a_run_that_cannot_go_on_gives_a_new_one_its_best_policy(run, lost):
    shutil.rmtree(run / lost)
    message = refused(run, "resume", run, "run.env_steps=10")
    best, started = (load_policy(folder).weights.arrays for folder in (run, follow(message).run.dir))
    assert "steps cannot carry over" in message and np.array_equal(best["actor.weight0"], started["actor.weight0"])


def test_a_run_that_starts_again_does_not_keep_another_tasks_best_policy(run):
    """As after a kill before the first checkpoint, with the journal off."""
    shutil.rmtree(run / "checkpoints")
    (run / "summary.json").unlink()
    assert follow(refused(run, "resume", run, "env.kwargs.g=3", "run.env_steps=10")).env.kwargs == {"g": 3}
    assert launch.resume(run, ["run.seed=1", "run.env_steps=10"]) == 0
