"""Runs that take outside actors, and a robot whose steps can be told apart."""

import contextlib
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distreplay
from distreplay.datasets import read_dataset
from distreplay.runtime import launch
from distreplay.runtime.signals import StopSignals
from tests.support.runs import settings

TOKEN = "a token of the tests"
CONFIG = {
    "env": {"spaces": {"obs": {"shape": [2]}, "action": {"low": [-2], "high": [2]}}},
    "agent": {"name": "sac"},
    "workers": {"count": 0},
}
OPEN_ENDED = "run.env_steps=100_000 learner.updates_per_step=0.02 learner.compile=false run.log_seconds=0.05"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextlib.contextmanager
def running(folder, port, overrides="", config=CONFIG, resume=False, token=TOKEN):
    """A run on a thread of this process, which saves and stops when the block ends. Yields its future."""
    signals, words = StopSignals(), settings(folder, f"{OPEN_ENDED} ingest.port={port} {overrides}")
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(launch, "StopSignals", lambda: signals)
        patch.setenv("DISTREPLAY_TOKEN", token)
        future = pool.submit(distreplay.train, config, *words, resume=resume)
        try:
            yield future
        finally:
            signals.received = signal.SIGTERM
            future.result()


def walk(client, first, steps, length=7, helped=lambda number: False):
    """Take the steps from number `first` on. An observation holds its step's number, and so does the reward."""
    taken = {}
    for number in range(first, first + steps):
        if (number - first) % length == 0:
            client.reset(obs := np.array([number, 0]))
        action, info = client.act(obs), {"is_intervention": helped(number), "teleop_action": [1.5]}
        obs, ends = np.array([number + 1, 1]), (number - first + 1) % length == 0
        client.step(action, obs, number, ends, False, info | {"next.success": True} if ends else info)
        taken[number] = 1.5 if helped(number) else float(action[0])
    return taken


def stored(run):
    """The (number, action) of each step in a run's replay, in order of number."""
    found = []
    for episode in read_dataset(run):
        assert np.array_equal(episode.obs[:-1, 0], episode.reward) and np.all(np.diff(episode.obs[:, 0]) == 1)
        found += zip(episode.reward.astype(int).tolist(), episode.action[:, 0].tolist(), strict=True)
    return sorted(found)


def marked(run):
    """The numbers of the steps that a person took, in order."""
    return sorted(int(x) for episode in read_dataset(run) for x in episode.reward[episode.info["is_intervention"]])


ROBOT = {
    "env": {"id": "tests.support.envs.glitching:Robot", "wrappers": ["tests.support.envs.glitching:Gripper"]},
    "agent": {"name": "sac", "hidden": [8]},
    "replay": {"capacity": 5000},
    "workers": {"count": 0},
}
