"""The evaluator: scores the deterministic policy, on the same seeds each time."""

import math
import time

import numpy as np
import torch

from distreplay.envs.build import EnvFactory
from distreplay.envs.randomness import GlobalRandom, seed_globals
from distreplay.envs.rendering import can_render, frame_rate, lower_quality
from distreplay.loops.env_runner import EnvRunner, env_actions
from distreplay.loops.messages import AgentPlan, Outcome, Score, Snapshot
from distreplay.loops.settings import EvalSettings
from distreplay.loops.tensors import TorchStream, for_acting, make_agent, stack_obs


class Evaluator:
    """Call `begin`, and then `advance` until it returns a score. Short calls tell a hung env from a slow one."""

    def __init__(
        self, factory: EnvFactory, agent: AgentPlan, settings: EvalSettings, seed: np.random.SeedSequence
    ) -> None:
        torch.set_num_threads(1)
        self._plan, self._settings = agent, settings
        self._agent = for_acting(make_agent(agent, TorchStream(0)))
        self._seeds = [int(n) for n in seed.generate_state(settings.episodes)]
        count = min(settings.envs, settings.episodes)
        self._global_random, self._stream = GlobalRandom(self._seeds[0]), TorchStream(self._seeds[0])
        with self._global_random, self._stream:
            self._runners = [
                EnvRunner(factory, f"evaluator, env {i}", bool(settings.video) and not i) for i in range(count)
            ]
            may_see_frames = any(len(leaf.shape) > 1 for leaf in agent.obs.leaves.values())
            if settings.video and not (may_see_frames or factory.has_wrappers or factory.rendered_wrapper):
                lower_quality(self._runners[0].env)
            self.can_film = bool(settings.video) and can_render(self._runners[0].env)

    def begin(self, snapshot: Snapshot, frames: int = 0, side: int | None = None) -> bool:
        """Start to score a snapshot, or return False if its weights are lost.

        Up to `frames` frames of the first episode are filmed, thinned to at most `side` pixels a side.
        """
        if (weights := snapshot.fetch(critics=True)) is None:  # all of it, as it may be saved as the best
            return False
        self._weights = weights
        self._agent.load_weights(weights.arrays)
        self._wanted, self._side = frames * self.can_film, side
        self._frames: list[np.ndarray] = []
        self._outcomes: dict[int, Outcome] = {}
        self._playing: dict[EnvRunner, int] = {}
        self._started = 0
        with self._global_random, self._stream:
            for runner in self._runners:
                self._next_episode(runner)
        return True

    def advance(self, seconds: float = math.inf) -> Score | None:
        """Play for about `seconds`. Returns the score, or None if some episodes have not ended yet."""
        with self._global_random, self._stream:
            self._play(time.monotonic() + seconds)
        if self._playing:
            return None
        fps = frame_rate(self._runners[0].env)
        return Score([self._outcomes[i] for i in range(len(self._seeds))], self._frames, fps, self._weights)

    def progress(self) -> str:
        """Say how far the present evaluation has come."""
        frames = f", {len(self._frames):,} frames drawn" if self._wanted else ""
        return f"{len(self._outcomes):,} of {len(self._seeds):,} episodes played{frames}"

    def close(self) -> None:
        for runner in self._runners:
            runner.env.close()

    def _play(self, deadline: float) -> None:
        while self._playing:
            runners = list(self._playing)
            with torch.no_grad():
                chosen = self._agent.act(stack_obs(self._plan.obs, [runner.obs for runner in runners]), False)
            actions = env_actions(self._plan.action, chosen, self._weights.updates)
            for runner, action in zip(runners, actions, strict=True):
                _, _, terminated, truncated, _ = runner.step(action)
                self._film(runner)
                if terminated or truncated or runner.length >= self._settings.max_steps:
                    self._outcomes[self._playing.pop(runner)] = runner.outcome()
                    self._next_episode(runner)
            if time.monotonic() >= deadline:
                return

    def _next_episode(self, runner: EnvRunner) -> None:
        if self._started < len(self._seeds):
            seed = self._seeds[self._started]
            seed_globals(seed)
            torch.default_generator.manual_seed(seed)
            runner.reset(seed)
            self._playing[runner] = self._started
            self._started += 1
            self._film(runner)

    def _film(self, runner: EnvRunner) -> None:
        if self._playing[runner] == 0 and len(self._frames) < self._wanted:
            frame = np.asarray(runner.call("in render", runner.env.render))
            step = math.ceil(max(frame.shape[:2]) / self._side) if self._side else 1
            self._frames.append(frame[::step, ::step].copy())
