"""Frozen weights travel once, and what a run saves is whole without the model that they came from."""

import shutil
import time

import numpy as np
import psutil
import pytest

import distreplay
from distreplay.acting.onnx_actor import open_session
from distreplay.acting.torch_actor import TorchActor
from distreplay.agents.networks.settings import EncoderSettings
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.client.http import Endpoint
from distreplay.collecting.evaluator import Evaluator
from distreplay.config.schema import load_config
from distreplay.core.errors import InputError
from distreplay.core.rpc import Answered
from distreplay.core.snapshot import Snapshot
from distreplay.learning.frozen import FrozenWeights
from distreplay.learning.learner import Learner
from distreplay.runtime import launch
from distreplay.runtime.jobs.sweep import as_started
from tests.support.agents import Case, changed, image
from tests.support.cli import run_cli
from tests.support.envs.camera import SplitDot
from tests.support.outside_runs import TOKEN, free_port, running
from tests.support.pretrained import SPLIT_DOT, tiny_dinov2
from tests.support.runs import newest, on_ray, pids, settings, train

PARTS = "tests.support.pretrained"
SHORT = f"{SPLIT_DOT} run.env_steps=100 eval.every_steps=50 eval.video=false learner.publish_every=4"
CLASS_TOKEN = "inputs.frozen.0.backbone.class_token"


def two_encoders(model):
    front = f"agent.encoders.front={{kind: dinov2, model: {model}, latent: 4}}"
    return f"{front} agent.encoders.wrist.name={PARTS}:backbone"


def spy(monkeypatch, owner, name):
    """Collect a method's arguments and results."""
    calls = []
    method = getattr(owner, name)

    def recorded(self, *args, **kwargs):
        result = method(self, *args, **kwargs)
        calls.append((args, result))
        return result

    recorded.__name__ = name
    monkeypatch.setattr(owner, name, recorded)
    return calls


def test_a_run_sends_them_once_and_needs_its_model_only_at_the_start(tmp_path, monkeypatch):
    model, run = tmp_path / "model", tmp_path / "run"
    token = tiny_dinov2(model).embeddings.cls_token.detach().numpy()
    published = spy(monkeypatch, Learner, "weights")
    states = spy(monkeypatch, Learner, "state")
    begun = spy(monkeypatch, Evaluator, "begin")
    scored = spy(monkeypatch, Evaluator, "advance")
    loads = spy(monkeypatch, TorchActor, "load")
    assert train(run, f"{SHORT} {two_encoders(model)}") == 0

    sent = [part for _, parts in published for part in parts] + [state.arrays for _, state in states[1:]]
    sent += [args[0].policy.result() for args, _ in begun] + [score.weights.arrays for _, score in scored if score]
    assert len(sent) > 10 and not any("frozen" in name for arrays in sent for name in arrays)
    assert len({id(args[0].arrays[CLASS_TOKEN]) for args, _ in loads}) == 1
    saved = newest(run).learner().arrays
    assert np.array_equal(saved[CLASS_TOKEN], token)

    tiny_dinov2(model, seed=1)
    with pytest.raises(InputError, match="would get other features"):
        train(tmp_path / "tuned", f"{SHORT} {two_encoders(model)} run.init_from={run}")
    shutil.rmtree(model)
    assert run_cli("resume", run, "run.env_steps=140").returncode == 0
    moved = changed(saved, newest(run).learner().arrays)
    assert "encoder.towers.0.0.weight" in moved and not any("frozen" in name for name in moved)
    for which in ("best", "last"):
        assert np.array_equal(distreplay.load_policy(run, which).module.state_dict()[CLASS_TOKEN], token)


def test_a_model_is_found_beside_the_config_and_a_policy_is_tuned_on_it(tmp_path):
    tiny_dinov2(tmp_path / "model")
    config = tmp_path / "mine.yaml"
    config.write_text("extends: pendulum_sac\nagent: {encoder: {kind: dinov2, model: model}}")
    assert train(tmp_path / "run", f"{SHORT} run.env_steps=60 workers.on_learner=true", config) == 0
    words = settings(tmp_path / "run", f"runtime.mode=serial {SHORT} run.env_steps=60 workers.on_learner=true")
    stored = load_config(tmp_path / "run/config.yaml")
    assert as_started(load_config(config, words), stored).agent == stored.agent  # so a sweep goes on with it
    assert run_cli("train", config, *words, "run.env_steps=70", "--resume").returncode == 0
    tuning = load_config(config, settings(tmp_path / "tuned", f"{SHORT} run.init_from={tmp_path / 'run'}"))
    first = launch.check(tuning.resolved()).setup.first_weights.arrays
    best = distreplay.load_policy(tmp_path / "run").weights.arrays
    assert all(np.array_equal(x, best[name]) for name, x in first.items())
    assert {CLASS_TOKEN, "encoder.towers.1.0.weight"} <= first.keys()


def test_a_weight_that_own_code_changes_reaches_the_actors_also_from_a_new_learner():
    def build(seed):
        encoder = EncoderSettings(name=f"{PARTS}:Headed", args={"creeps": True})
        return Case("sac", image(8, 8, 3), encoder=encoder, seed=seed)

    def publish(case, frozen):
        return Snapshot(0, Answered(case.agent.weights(frozen.unchanged())), Answered({}), Answered(handed_over))

    case = build(0)
    frozen = FrozenWeights(case.agent)
    frozen.watch(None)
    handed_over = frozen.arrays()
    assert {"encoder.module.backbone.1.bias", "encoder.module.backbone.2.running_mean"} <= handed_over.keys()
    first = publish(case, frozen), case.agent.weights()
    case.update()
    second = publish(case, frozen), case.agent.weights()
    new = build(1)
    new.agent.load_state(case.agent.state())
    frozen = FrozenWeights(new.agent)
    frozen.watch(handed_over)
    assert handed_over.keys() - frozen.unchanged() == {"encoder.module.backbone.1.bias"}

    actor = TorchActor(AgentPlan(case.settings, case.obs, case.action), TorchStream(5))
    for snapshot, expected in (first, second, first, (publish(new, frozen), second[1])):
        actor.load(snapshot.fetch(critics=True))
        assert not changed(actor.agent.weights(), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_they_outlast_a_learner_on_ray(tmp_path):
    token = tiny_dinov2(tmp_path / "model").embeddings.cls_token.detach().numpy()
    run, killed = tmp_path / "run", []

    def kill(event):
        if event["event"] == "eval" and not killed:
            killed.append(True)
            psutil.Process(pids(run)["learner"]).kill()

    options = f"{SHORT} run.env_steps=400 learner.slack=10 {two_encoders(tmp_path / 'model')}"
    done = on_ray(run, options, callbacks=[kill])
    assert (done["status"], done["restarts_by_role"]) == ("finished", {"learner": 1})
    best, last = (distreplay.load_policy(run, which).weights.arrays for which in ("best", "last"))
    assert np.array_equal(last[CLASS_TOKEN], token)
    assert all(np.array_equal(x, last[name]) for name, x in best.items() if "frozen" in name)


@pytest.mark.slow
def test_a_robot_fetches_them_once_over_restarts_and_again_for_another_model(tmp_path, monkeypatch):
    for name in ("RETRY_SECONDS", "SEND_SECONDS", "BUSY_SECONDS"):
        monkeypatch.setattr(f"distreplay.client.link.{name}", 0.05)
    answers = spy(monkeypatch, Endpoint, "request")
    model, spool, port = tmp_path / "model", tmp_path / "spool", free_port()
    url, kept = f"http://127.0.0.1:{port}", spool / "frozen.part"
    tiny_dinov2(model)
    config = {"env": {"id": "tests.support.envs.camera:SplitDot-v0"}, "agent": {"name": "sac"}, "workers": {"count": 0}}
    options = f"runtime.mode=serial replay.min_size=10 learner.updates_per_step=0.2 {two_encoders(model)}"
    env = SplitDot()

    def play():
        """As a new client, until it has had two newer policies. Returns the share of each policy that was sent."""
        answers.clear()
        with distreplay.connect(url, TOKEN, spool, refresh_seconds=0.1, timeout=200) as robot:
            seen = set()
            while len(seen - {None}) < 3:
                robot.reset(obs := env.reset()[0])
                for step in range(5):
                    action = robot.act(obs)
                    obs, reward, *_ = env.step(action)
                    robot.step(action, obs, reward, False, step == 4)
                seen.add(robot.policy_updates)
                time.sleep(0.05)
        whole = Endpoint(url, TOKEN, None).request("policy").body  # as an older client asks
        assert open_session(whole).run(None, {path: x[None] for path, x in obs.items()})[0].shape == (1, 2)
        return [len(got.body) / len(whole) for args, got in answers if args[0].startswith("policy?") and got.body]

    with running(tmp_path / "run", port, options, config):
        first, *later = play()
        written = kept.stat().st_mtime_ns
        assert first > 0.99 and max(later) < 0.05 and max(play()) < 0.05
    tiny_dinov2(model, seed=1)
    with running(tmp_path / "run", port, options, config, resume=True):
        assert max(play()) < 0.05 and kept.stat().st_mtime_ns == written
        kept.write_bytes(kept.read_bytes()[:-9] + bytes(range(9)))
        assert play()[0] > 0.99
    with running(tmp_path / "other", port, options, config):
        first, *later = play()
        assert first > 0.99 and max(later) < 0.05
    shutil.rmtree(model)
    assert run_cli("export-policy", tmp_path / "run", "--out", tmp_path / "policy.onnx").returncode == 0
