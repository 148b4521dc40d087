"""The rollout worker: steps its envs, and pushes what they did with first priorities."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

import numpy as np
import torch

from distreplay.envs.build import EnvFactory
from distreplay.errors import RunError
from distreplay.loops.env_runner import EnvRunner, random_actions
from distreplay.loops.labelling import MAX_WAITING, LabelQueue
from distreplay.loops.messages import AgentPlan, RewardPlan, RolloutResult, Weights
from distreplay.loops.schedules import epsilons
from distreplay.loops.settings import WorkerSettings
from distreplay.loops.tensors import TorchStream, for_acting, make_agent, stack_obs, transitions
from distreplay.replay.batch import Unpacker
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.episode import Episode
from distreplay.replay.plan import BufferPlan
from distreplay.replay.spec import MAIN
from distreplay.replay.storage.reader import Reader
from distreplay.replay.storage.store import as_words
from distreplay.replay.writer import Recorder
from distreplay.rewards.labeller import ENV_REWARD
from distreplay.rpc import ActorHandle

PUSH_ROWS = 256  # short episodes share a push up to this size
TD_BATCH = 256


class RolloutWorker:
    """`life` numbers every worker that the run ever started. Seeds and episode ids follow from it."""

    def __init__(
        self,
        factory: EnvFactory,
        agent: AgentPlan,
        settings: WorkerSettings,
        replay: BufferPlan,
        shards: Sequence[ActorHandle | None],
        index: int,
        life: int,
        seed: np.random.SeedSequence,
        reward: RewardPlan | None = None,
        labellers: Sequence[ActorHandle] = (),
    ) -> None:
        torch.set_num_threads(settings.threads)
        self._plan, self._settings, self._index = agent, settings, index
        mine, masks, network, *env_seeds = (int(n) for n in seed.generate_state(3 + settings.envs))
        self._rng, self._stream = np.random.default_rng(mine), TorchStream(network)
        self._agent, self._updates = for_acting(make_agent(agent, self._stream)), 0
        self._replay = ReplayBuffer.attach(replay, ShardClient(shards, replay.shards, supervised=True), masks)
        self._replay.client.turn = life % replay.shards
        self._reader, self._unpack = (
            Reader(replay.layout, replay.hindsight),
            Unpacker(replay.layout, replay.hindsight),
        )

        ids = itertools.count((life + 1) << 32)
        self._labels = None if reward is None else LabelQueue(reward, labellers, life)
        self._runners = [
            EnvRunner(factory, f"worker {index}, env {i}", reward is not None) for i in range(settings.envs)
        ]
        self._recorders = [Recorder(self._replay, ids.__next__, settings.piece_steps) for _ in self._runners]
        for runner, recorder, env_seed in zip(self._runners, self._recorders, env_seeds, strict=True):
            recorder.begin(runner.reset(env_seed))
        leaf = agent.action.leaves[agent.action.root]
        self._past = np.zeros((settings.envs, replay.spec.derived.past_actions, *leaf.shape), leaf.dtype)
        self._next_env = 0

    def collect(self, steps: int, env_steps: int, seconds: float, weights: Weights | None = None) -> RolloutResult:
        """Take up to `steps` steps, for about `seconds` at most. `env_steps` is the run's count so far."""
        if weights is not None:
            self._agent.load_weights(weights.arrays)
            self._updates = weights.updates
        done, ready, envs = RolloutResult(policy_updates=self._updates), [], len(self._runners)
        deadline = time.monotonic() + seconds
        with self._stream, torch.no_grad():
            if self._labels is not None and len(self._labels) >= MAX_WAITING:
                self._push([], done, wait=min(seconds, 1.0))
                steps *= len(self._labels) < MAX_WAITING
            while done.steps < steps and (not done.steps or time.monotonic() < deadline):
                which = [(self._next_env + i) % envs for i in range(min(envs, steps - done.steps))]
                self._next_env = (which[-1] + 1) % envs
                for i, action in zip(which, self._act(which, env_steps + done.steps), strict=True):
                    ready.append(self._step(i, action, done))
                done.steps += len(which)
            self._push(ready, done)
        done.unsettled = self._replay.client.settle()
        return done

    def finish(self) -> RolloutResult:
        """Push the episodes under way as truncated, and wait for the shards to acknowledge everything."""
        done = RolloutResult(policy_updates=self._updates)
        with self._stream, torch.no_grad():
            self._push([recorder.end() for recorder in self._recorders], done, wait=1.0)
        done.unsettled = self._replay.client.settle(everything=True) + len(self._labels or ())
        return done

    def set_shard(self, shard: int, handle: ActorHandle | None) -> None:
        self._replay.client.set_shard(shard, handle)

    def set_labeller(self, index: int, handle: ActorHandle) -> None:
        assert self._labels is not None
        self._labels.handles[index] = handle

    def close(self) -> None:
        for runner in self._runners:
            runner.env.close()

    def _act(self, which: list[int], env_steps: int) -> np.ndarray:
        if env_steps < (self._settings.random_steps or 0):
            return random_actions(self._plan.action, len(which), self._rng)
        obs = stack_obs(self._plan.obs, [self._runners[i].obs for i in which])
        past = [torch.from_numpy(self._past[which])] if self._past.size else []
        actions = self._agent.act(obs, True, *past).numpy().astype(self._past.dtype)
        if not np.isfinite(actions).all():
            raise RunError(f"The policy of update {self._updates:,} gave a NaN action. Lower agent.lr.")
        random = self._rng.random(len(which)) < epsilons(self._settings, self._index, env_steps)[which]
        if random.any():
            actions[random] = random_actions(self._plan.action, int(random.sum()), self._rng)
        return actions

    def _step(self, i: int, action: np.ndarray, done: RolloutResult) -> Episode | None:
        runner, recorder = self._runners[i], self._recorders[i]
        obs, reward, terminated, truncated, info = runner.step(action.copy())
        extra = {} if self._labels is None else runner.guarded("in render", self._labels.note, runner.env, info)
        episode = recorder.step(action, obs, reward, terminated, truncated, info, extra)
        if terminated or truncated:
            done.outcomes.append(runner.outcome())
            recorder.begin(runner.reset())
            self._past[i] = 0
        elif self._past.size:
            self._past[i] = np.concatenate((self._past[i, 1:], action[None]))
        return episode

    def _push(self, ended: Sequence[Episode | None], done: RolloutResult, wait: float = 0.0) -> None:
        """`wait` is how long to wait for labels."""
        episodes = [episode for episode in ended if episode is not None]
        if self._labels is not None:
            start = time.monotonic()
            self._labels.put(episodes)
            episodes = self._labels.take(wait)
            done.labelling += time.monotonic() - start
            done.rewards += [np.array([episode.reward, episode.extra[ENV_REWARD]]) for episode in episodes]
        limit = min(PUSH_ROWS, self._replay.shard_capacity // 8)
        groups: list[list[np.ndarray]] = []
        for episode in episodes:
            rows = self._replay.encode(episode)
            if not groups or sum(map(len, groups[-1])) + len(rows) > limit:
                groups.append([])
            groups[-1].append(rows)
            done.pushed += len(episode) - episode.before - episode.after
        sends_priorities = self._settings.first_priorities and self._agent.gives_first_priorities
        sends_priorities &= MAIN in self._replay.spec.priorities
        for group in groups:
            self._replay.add_rows(group, self._td_errors(group) if sends_priorities else None)

    def _td_errors(self, group: list[np.ndarray]) -> list[np.ndarray]:
        """|δ| of each episode's n-step transitions, read by the code that the shards read them with."""
        words = np.concatenate([as_words(rows) for rows in group])
        slots = np.flatnonzero(np.concatenate([rows["ahead"] for rows in group]))
        errors = []
        for start in range(0, len(slots), TD_BATCH):
            part = slots[start : start + TD_BATCH]
            columns = {**self._reader.steps(words, part), "key": part, "probability": np.ones(len(part))}
            batch = self._unpack(columns, None, 0.0, decode=False)
            errors.append(self._agent.td_error(transitions(batch, self._plan.obs)).numpy())
        joined = np.concatenate(errors)
        if not np.isfinite(joined).all():
            raise RunError(f"The critic of update {self._updates:,} gave a NaN error. Lower agent.lr.")
        return np.split(joined, np.cumsum([len(rows) - 1 for rows in group])[:-1])
