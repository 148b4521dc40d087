"""The evaluator: scores the deterministic policy, or samples from it, on the same seeds each time."""

import math
import time

import numpy as np
import torch

from distreplay.acting.memory import Memory
from distreplay.acting.tensors import obs_of
from distreplay.agents.build import for_acting, make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.collecting.env_runner import env_actions
from distreplay.collecting.messages import Score
from distreplay.collecting.settings import EvalSettings
from distreplay.collecting.team_runner import make_runner
from distreplay.core.actions import ActionParts
from distreplay.core.scorer import Outcome
from distreplay.core.snapshot import Snapshot
from distreplay.envs.build import EnvFactory
from distreplay.envs.randomness import GlobalRandom, seed_globals
from distreplay.envs.rendering import can_render, frame_rate, lower_quality


class Evaluator:
    """Call `begin`, and then `advance` until it returns a score. Short calls tell a hung env from a slow one.

    It plays in rounds of one episode for each env, so that short episodes count no more often than long ones.
    """

    def __init__(
        self,
        factory: EnvFactory,
        agent: AgentPlan,
        settings: EvalSettings,
        seed: np.random.SeedSequence,
        sample: bool = False,
    ) -> None:
        torch.set_num_threads(1)
        self._plan, self._settings, self._sample = agent, settings, sample
        self._agent = for_acting(make_agent(agent, TorchStream(0)))
        self._seeds = [int(n) for n in seed.generate_state(settings.episodes)]
        count = min(settings.envs, settings.episodes)
        self._global_random, self._stream = GlobalRandom(self._seeds[0]), TorchStream(self._seeds[0])
        with self._global_random, self._stream:
            rendered = int(bool(settings.video))
            self._runner = make_runner(factory, agent.action, "evaluator", count, rendered, watched=agent.obs)
            may_see_frames = any(len(leaf.shape) > 1 for leaf in agent.obs.leaves.values())
            if settings.video and not (may_see_frames or factory.has_wrappers or factory.rendered_wrapper):
                lower_quality(self._runner.env.first)
            self.can_film = bool(settings.video) and can_render(self._runner.env.first)
        self._parts = ActionParts(agent.action)
        self._memory = Memory(self._agent, len(self._runner.all)) if agent.settings.recurrence else None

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
        self._started, self._playing = 0, self._runner.games[:0]
        with self._global_random, self._stream:
            self._next_round()
        return True

    def advance(self, seconds: float = math.inf) -> Score | None:
        """Play for about `seconds`. Returns the score, or None if some episodes have not ended yet."""
        with self._global_random, self._stream:
            self._play(time.monotonic() + seconds)
        if len(self._playing):
            return None
        fps = frame_rate(self._runner.env.first)
        outcomes = [self._outcomes[i] for i in range(len(self._seeds))]
        guard = self._runner.guard
        absurd, guard.last = guard.last, None
        return Score(outcomes, self._frames, fps, self._weights, self._runner.team_size, absurd)

    def progress(self) -> str:
        """Say how far the present evaluation has come."""
        frames = f", {len(self._frames):,} frames drawn" if self._wanted else ""
        return f"{len(self._outcomes):,} of {len(self._seeds):,} episodes played{frames}"

    def close(self) -> None:
        self._runner.env.close()

    def _play(self, deadline: float) -> None:
        runner = self._runner
        while len(playing := self._playing):
            envs = runner.all if runner.env.steps_together else playing
            steps = runner.step(self._act(envs), envs)
            self._film()
            over = runner.game_lengths >= self._settings.max_steps
            over[runner.finished(steps)] = True
            if len(ended := playing[over[playing]]):
                for env, (score, length, success) in zip(ended.tolist(), runner.outcomes(ended).tolist(), strict=True):
                    said = None if math.isnan(success) else bool(success)
                    self._outcomes[self._first + env] = Outcome(score, length, said)
                self._playing = playing[~over[playing]]
            if not len(self._playing):
                self._next_round()
            elif runner.env.steps_together:  # envs that have had their episode must go on too
                self._forget(runner.restart())
            if time.monotonic() >= deadline:
                return

    @torch.no_grad()
    def _act(self, envs: np.ndarray) -> np.ndarray:
        obs, memory = obs_of(self._plan.obs, self._runner.obs, envs), self._memory
        chosen = memory.act(obs, envs, self._sample) if memory else self._agent.act(obs, self._sample)
        actions = env_actions(self._parts, chosen, self._weights.updates)
        if memory:
            memory.took(envs, actions)
        return actions

    def _forget(self, envs: np.ndarray) -> None:
        if self._memory:
            self._memory.clear(envs)

    def _next_round(self) -> None:
        seeds = self._seeds[self._started : self._started + len(self._runner.games)]
        self._first, self._started = self._started, self._started + len(seeds)  # the episode that env 0 plays
        self._playing = self._runner.games[: len(seeds)]
        if seeds:
            self._forget(self._runner.reset(seeds, _seed_all))
            self._film()

    def _film(self) -> None:
        if len(self._frames) >= self._wanted or 0 in self._outcomes:
            return
        if (drawn := self._runner.call("in render", self._runner.env.first.render)) is not None:
            frame = np.asarray(drawn)
            step = math.ceil(max(frame.shape[:2]) / self._side) if self._side else 1
            self._frames.append(frame[::step, ::step].copy())


def _seed_all(seed: int) -> None:
    seed_globals(seed)
    torch.default_generator.manual_seed(seed)
