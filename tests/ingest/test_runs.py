"""Whole runs with outside actors: every step is stored once, whatever fails."""

import os
import signal
import stat

import gymnasium
import numpy as np
import pytest
import torch
import yaml

import distreplay
from distreplay.client.http import Endpoint, RunAway
from distreplay.core.errors import RunError
from distreplay.datasets import read_dataset
from tests.support.outside_runs import CONFIG, OPEN_ENDED, free_port, marked, running, stored, walk
from tests.support.runs import events, newest, pids, scores, settings, started, summary, train, wait_for


def helped(number):
    return number % 21 in (3, 4, 5)


def lose_answers(monkeypatch):
    """From now on the run stores messages, and the client never hears of it. Returns their paths."""
    request, lost = Endpoint.request, []

    def deaf(self, path, body=None, headers=None):
        answer = request(self, path, body, headers)
        if body:
            lost.append(path)
            raise RunAway("The answer was lost.")
        return answer

    monkeypatch.setattr(Endpoint, "request", deaf)
    return lost


def test_each_step_is_stored_once_through_a_lost_shard_a_killed_run_and_other_shards(ray_session, tmp_path):
    run, spool, port = tmp_path / "run", tmp_path / "spool", free_port()
    url, options = (
        f"http://127.0.0.1:{port}",
        "replay.shards=2 replay.priority={} eval.episodes=3 run.stop_metric=success",
    )
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    words = settings(run, f"{OPEN_ENDED} {options} ingest.port={port} runtime.mode=serial")
    with started("train", tmp_path / "config.yaml", *words) as process:
        wait_for(lambda: (run / "token").exists() and (run / "token").read_text())
        assert stat.S_IMODE((run / "token").stat().st_mode) == 0o600
        token = (run / "token").read_text()
        client = distreplay.connect(url, token, spool, timeout=240, refresh_seconds=0.1)
        taken = walk(client, 0, 210, helped=helped)
        assert client.flush(120)
        client.take_back()
        assert client.flush(120)
        wait_for(lambda: client.policy_updates)
        with pytest.MonkeyPatch.context() as patch:
            lost = lose_answers(patch)
            taken |= walk(client, 210, 70, helped=helped)
            wait_for(lambda: lost)
            process.kill()
            process.wait()
    taken |= walk(client, 280, 31, helped=helped)
    client.close(timeout=0)

    client = distreplay.connect(url, token, spool, timeout=0)  # while the run is away
    taken |= walk(client, 311, 35, helped=helped)
    assert client.waiting == 136 and client.policy_updates is None
    with running(run, port, f"{options} replay.shards=3 run.env_steps=416", resume=True, token=token) as ended:
        assert client.flush(240)
        client.take_back()
        assert client.flush(240)
        with pytest.MonkeyPatch.context() as patch:
            lost = lose_answers(patch)
            taken |= walk(client, 346, 35, helped=helped)
            wait_for(lambda: lost)
            for name in ("shard 0", "shard 1", "shard 2", "shard 3"):
                os.kill(pids(run)[name], signal.SIGKILL)
        taken |= walk(client, 381, 35, helped=helped)
        assert client.flush(240) and ended.result()["status"] == "finished"
    client.close()

    kept = taken.keys() - {*range(203, 210), *range(339, 346)}
    assert stored(run) == sorted((number, taken[number]) for number in kept)
    assert marked(run) == sorted(filter(helped, kept)) and summary(run)["set_aside_steps"] == 14
    assert (summary(run)["env_steps"], summary(run)["lost_steps"], summary(run)["updates"]) == (416, 0, 7)
    for row in scores(run):  # each is of three episodes in a row, which one policy played
        middle = float(row["eval_return"]) / 7
        episodes = np.arange(middle - 10, middle + 11).reshape(3, 7)
        if middle + 10 < 280 or middle - 10 >= 311:  # the episode that was cut off lies between those
            assert set(episodes.flat) <= taken.keys()
            assert float(row["eval_success"]) == pytest.approx(np.mean([not any(map(helped, one)) for one in episodes]))
    assert scores(run)
    assert all(0 <= point.value < 0.5 for point in events(run).Scalars("actors/intervention_rate"))


def test_a_recurrent_masked_actor_works_over_tls_beside_a_worker(tmp_path):
    run, port = tmp_path / "run", free_port()
    options = (
        "runtime.mode=serial ingest.tls=true env.id=Taxi-v4 "
        "run.stop_metric=return agent.lr=1e-30 agent.cell_width=4 agent.cell=gru run.track=[prob] "
        "agent.sequences={length: 4, burn_in: 2} workers.random_steps=0 workers.epsilon_start=0.5 eval.max_steps=5 "
        "workers.piece_steps=5 replay.capacity=1e6 ingest.demo_share=0 eval.every_steps=10_000"
    )
    env, url = gymnasium.make("Taxi-v4", max_episode_steps=30), f"https://127.0.0.1:{port}"
    with running(run, port, options, "memory_r2d2"):
        client = distreplay.connect(url, spool=tmp_path / "a", timeout=240, seed=0)
        obs, info = env.reset(seed=0)
        client.reset(obs, info)
        for step in range(30):
            action = client.act(obs) if step % 7 else info["action_mask"].argmax()
            assert info["action_mask"][action]
            obs, *rest, info = env.step(action)
            client.step(action, obs, *rest, info)
        client.close(timeout=120)

    episodes = list(read_dataset(run))
    (ours,) = [episode for episode in episodes if episode.id < 0]
    assert len(ours) == 30 and len(episodes) > 1 and summary(run)["replay_size"] == summary(run)["env_steps"]
    agent = distreplay.load_policy(run, "last").module
    memory = torch.zeros(1, agent.memory_size)
    for t in range(30):
        assert np.allclose(ours.extra["memory"][t], memory[0], atol=1e-5)
        obs = {key: torch.tensor(x[t : t + 1]) for key, x in ours.obs.items()}
        memory = agent.remember_action(agent.act_recurrent(obs, memory, False)[1], torch.tensor(ours.action[t : t + 1]))


def test_help_is_no_score_and_a_run_that_diverges_keeps_its_confirmed_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("distreplay.core.readings.LIMIT", np.inf)  # so that a reward can make it diverge
    run, port = tmp_path / "run", free_port()
    options = "runtime.mode=serial eval.every_steps=14 learner.updates_per_step=1 ingest.max_requests_per_second=1"
    with pytest.raises(RuntimeError, match="NaN"), running(run, port, f"{options} learner.batch_size=256") as ended:
        client = distreplay.connect(f"http://127.0.0.1:{port}", spool=tmp_path / "a", timeout=240, refresh_seconds=99)
        walk(client, 0, 49, helped=lambda number: number in (3, 30))
        assert client.flush(120)
        client.reset([0, 0])
        client.step([0], [0, 0], 1e30, True, False)
        walk(client, 49, 7)
        ended.exception(120)
    client.close(timeout=0)
    scored = [(int(row["env_steps"]), float(row["eval_return"])) for row in scores(run)]
    assert scored[:2] == [(21, sum(range(7, 21)) / 2), (49, sum(range(35, 49)) / 2)]
    assert newest(run).replay.stores[0]["size"] >= 50


def test_a_model_that_the_exporter_got_wrong_reaches_no_actor(tmp_path, monkeypatch):
    """The fault is that of onnxscript 0.7.0, which applies a GRU's reset gate before the product."""
    export = torch.onnx.export

    def faulty(*args, **options):
        program = export(*args, **options)
        for node in program.model.graph:
            node.attributes.pop("linear_before_reset", None)
        return program

    monkeypatch.setattr(torch.onnx, "export", faulty)
    with pytest.raises(RunError, match="differs from the torch policy"):
        train(tmp_path, f"agent.cell=gru ingest.port={free_port()}", "pendulum_recurrent")
