"""The evaluator: scores the deterministic policy, or samples from it, on the same seeds each time or on fresh ones."""

import math
import time

import numpy as np
import torch

from distreplay.acting.torch_actor import TorchActor
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.collecting.course import Course
from distreplay.collecting.env_loop import EnvLoop
from distreplay.collecting.messages import Score
from distreplay.collecting.settings import EvalSettings
from distreplay.collecting.streams import Streams, seed_all
from distreplay.core.scorer import Outcome
from distreplay.core.snapshot import Snapshot
from distreplay.envs.description import EnvDescription
from distreplay.envs.rendering import can_render, frame_rate, lower_quality
from distreplay.learning.hardware import pick_device


class Evaluator:
    """Call `begin`, and then `advance` until it returns a score. Short calls tell a hung env from a slow one.

    It plays in rounds of one episode for each env, so that short episodes count no more often than long ones.
    """

    def __init__(
        self,
        env: EnvDescription,
        agent: AgentPlan,
        settings: EvalSettings,
        seed: np.random.SeedSequence,
        sample: bool = False,
        device: str = "cpu",
    ) -> None:
        if not env.only:  # or else the process may be a worker's or a learner's
            torch.set_num_threads(1)
        env = env.for_whole_games()
        self._max_steps = settings.max_steps
        self._own_seeds: list[int] = seed.generate_state(settings.episodes).tolist()
        self._seeds = self._own_seeds
        self._streams = Streams(self._seeds[0])
        stream = TorchStream(self._seeds[0] if sample else 0)
        self._actor = TorchActor(agent, stream, explores=sample, device=pick_device(device, setting="workers.device"))
        with self._streams:
            envs = env.open("evaluator", settings.side_by_side, rendered=int(bool(settings.video)))
            self._course = Course(envs, env.factory.settings)
            if settings.video and not _may_see_frames(env, agent):
                lower_quality(envs.env.first)
            self.can_film = bool(settings.video) and can_render(envs.env.first)
        self._envs = envs
        self._playing = envs.games[:0]  # those whose episode of this round has not ended
        self._loop = EnvLoop(
            description=env,
            envs=envs,
            actor=self._actor,
            explore=sample,
            watched=agent.actor_obs,
            device=self._actor.device,
        )

    def begin(
        self, snapshot: Snapshot, frames: int = 0, side: int | None = None, seeds: list[int] | None = None
    ) -> bool:
        """Start to score a snapshot, or return False if its weights are lost.

        Up to `frames` frames of the first episode are filmed, thinned to at most `side` pixels a side. With `seeds`, it
        plays an episode for each of those in the place of its own.
        """
        weights = snapshot.fetch(critics=True)  # all of it, as it may be saved as the best
        if weights is None:
            return False
        self._weights = weights.without_frozen()
        self._seeds = seeds or self._own_seeds
        self._actor.load(weights)
        self._wanted_frames = frames if self.can_film else 0
        self._side = side
        self._frames: list[np.ndarray] = []
        self._outcomes: dict[int, Outcome] = {}  # by episode
        self._started = 0  # episodes
        with self._streams:
            self._course.set()
            self._next_round()
        return True

    def advance(self, seconds: float = math.inf) -> Score | None:
        """Play for about `seconds`. Returns the score, or None if some episodes have not ended yet."""
        deadline = time.monotonic() + seconds
        with self._streams:
            self._course.set()
            while len(self._playing):
                self._step()
                if time.monotonic() >= deadline:
                    break
        if len(self._playing):
            return None
        guard = self._loop.guard
        absurd, guard.last = guard.last, None
        outcomes = [self._outcomes[episode] for episode in range(len(self._seeds))]
        env = self._envs.env
        return Score(outcomes, self._frames, frame_rate(env.first), self._weights, env.team_size, absurd)

    def progress(self) -> str:
        """Say how far the present evaluation has come."""
        frames = f", {len(self._frames):,} frames drawn" if self._wanted_frames else ""
        return f"{len(self._outcomes):,} of {len(self._seeds):,} episodes played{frames}"

    def close(self) -> None:
        self._envs.close()

    def _step(self) -> None:
        loop = self._loop
        playing = self._playing
        env = self._envs.env
        steps = loop.step(None if env.steps_together else playing)  # those that have had their episode must go on
        finished = dict(zip(*loop.take_finished(), strict=True))
        if (0 in steps.envs) if env.holds_actions else len(steps.envs):
            self._film()
        over = loop.scorer.lengths >= self._max_steps
        over[list(finished)] = True
        ended = playing[over[playing]]
        if not len(ended):
            return
        for game, outcome in zip(ended.tolist(), loop.scorer.outcomes(ended), strict=True):
            self._outcomes[self._first + game] = Outcome.of(finished.get(game, outcome))
        self._playing = playing[~over[playing]]
        if not len(self._playing):
            self._next_round()

    def _next_round(self) -> None:
        games = self._envs.games
        seeds = self._seeds[self._started : self._started + len(games)]
        self._first = self._started  # the episode that game 0 plays
        self._started += len(seeds)
        self._playing = games[: len(seeds)]
        if seeds:
            self._loop.reset(seeds, seed_all)
            self._film()

    def _film(self) -> None:
        if len(self._frames) >= self._wanted_frames or 0 in self._outcomes:
            return
        drawn = self._envs.call("in render", self._envs.env.first.render)
        if drawn is not None:
            frame = np.asarray(drawn)
            step = math.ceil(max(frame.shape[:2]) / self._side) if self._side else 1
            self._frames.append(frame[::step, ::step].copy())


def _may_see_frames(env: EnvDescription, agent: AgentPlan) -> bool:
    """Whether the quality of rendering could change what the agent observes, or is paid."""
    has_images = any(len(leaf.shape) > 1 for leaf in agent.obs.leaves.values())
    return has_images or env.has_wrappers or env.factory.outer_layer is not None
