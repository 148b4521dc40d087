"""An agent that does nothing, which shows what the rest of a run can deliver, and timing it beside a yardstick."""

import argparse
import tempfile
import time

import torch

import distreplay
from distreplay.agents.base import Agent, Update
from distreplay.core.actions import ActionParts

IDLE = f"agent.name={__name__}:Idle"
UNENDING = "run.env_steps=1e12 run.stop_at=null run.log_seconds=1 eval.every_steps=1e12 eval.episodes=1"
UNENDING += " eval.confirm_episodes=0"
SECONDS = 20
WARM_UP_SECONDS = 5  # from the first update


class Idle(Agent):
    """Its actions are zeros, and its update returns at once."""

    def __init__(self, settings, obs, action):
        super().__init__()
        leaf = ActionParts(action).leaf
        self._action_shape = leaf.shape
        self._action_dtype = torch.float32 if leaf.kind == "box" else torch.int64
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def act(self, obs, explore, past_actions=None):
        first = next(iter(obs.values()))
        return torch.zeros(len(first), *self._action_shape, dtype=self._action_dtype, device=first.device)

    def update(self, batch):
        return Update(torch.ones_like(batch.reward), {})


def steady_rate(config, overrides, count, seconds, warm_up=WARM_UP_SECONDS, after_steps=0):
    """Train with the idle agent, and return by how much `count` (`env_steps` or `updates`) grows in a second."""
    marks = []  # the time and the count at each report since the first update, and `after_steps`

    def timed():
        return [mark for mark in marks if mark[0] >= marks[0][0] + warm_up]

    def is_enough():
        return bool(timed()) and timed()[-1][0] - timed()[0][0] >= seconds

    def note(event):
        if event["event"] == "metrics" and event["updates"] and event["env_steps"] >= after_steps and not is_enough():
            marks.append((time.perf_counter(), event[count]))
        return is_enough()

    with tempfile.TemporaryDirectory() as folder:
        distreplay.train(config, *f"{IDLE} {UNENDING} {overrides} run.dir={folder}/run".split(), callbacks=[note])
    (start, first), *_, (stop, last) = timed()
    return (last - first) / (stop - start)


def call_rate(function, seconds):
    """Return how often `function` can be called in a second, after a warm-up."""

    def count_for(seconds):
        start = time.perf_counter()
        count = 0
        while time.perf_counter() - start < seconds:
            function()
            count += 1
        return count / (time.perf_counter() - start)

    count_for(WARM_UP_SECONDS)
    return count_for(seconds)


def main(description, run_rate, yardstick, yardstick_rate):
    """Print the rate of the side that the command line names: `run`, or the `yardstick`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("side", choices=["run", yardstick])
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--set", nargs="*", default=[], help="further settings of the run")
    given = parser.parse_args()
    rate = run_rate(given.seconds, " ".join(given.set)) if given.side == "run" else yardstick_rate(given.seconds)
    print("result", rate)
