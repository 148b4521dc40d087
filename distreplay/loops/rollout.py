"""The rollout worker: steps its envs, and sends their episodes to the replay with their first priorities."""

import itertools
import time
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from distreplay.envs.build import EnvFactory
from distreplay.envs.randomness import GlobalRandom, seed_globals
from distreplay.errors import RunError, explained
from distreplay.loops.env_runner import EnvRunner, env_actions, random_actions
from distreplay.loops.goal_audit import GoalAudit
from distreplay.loops.labelling import MAX_WAITING, LabelQueue
from distreplay.loops.messages import AgentPlan, Lease, RewardPlan, RolloutResult, Snapshot
from distreplay.loops.schedules import epsilons
from distreplay.loops.settings import WorkerSettings
from distreplay.loops.tensors import TorchStream, for_acting, make_agent, stack_obs, transitions
from distreplay.replay.batch import Unpacker
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.episode import Episode
from distreplay.replay.plan import BufferPlan
from distreplay.replay.spec import MAIN
from distreplay.replay.storage.layout import IS_STEP
from distreplay.replay.storage.reader import Reader
from distreplay.replay.storage.shard import Shard
from distreplay.replay.storage.store import as_words
from distreplay.replay.writer import Recorder
from distreplay.rewards.labeller import ENV_REWARD
from distreplay.rpc import ActorHandle
from distreplay.values import BadValue

PUSH_ROWS = 256  # short episodes share a push up to this size
TD_BATCH = 256
WEIGHTS_SECONDS = 4.0  # that a lease waits for new weights, before it uses the old ones
PAUSE_SECONDS = 0.1  # before it reports that it can do nothing


class RolloutWorker:
    """`life` is this worker's number among all that the run has started, replacements too. It sets episode ids."""

    def __init__(
        self,
        factory: EnvFactory,
        agent: AgentPlan,
        settings: WorkerSettings,
        replay: BufferPlan,
        shards: Sequence[ActorHandle[Shard] | None],
        index: int,
        life: int,
        seed: np.random.SeedSequence,
        reward: RewardPlan | None = None,
        labellers: Sequence[ActorHandle] = (),
    ) -> None:
        torch.set_num_threads(settings.threads)
        self._plan, self._settings, self._index = agent, settings, index
        mine, masks, network, *env_seeds, shared = (int(n) for n in seed.generate_state(4 + settings.envs))
        self._rng, self._stream = np.random.default_rng(mine), TorchStream(network)
        self._global_random = GlobalRandom(shared)
        self._agent = for_acting(make_agent(agent, self._stream))
        self._updates: int | None = None  # the update count of the weights in use; None until it has any
        self._snapshot: Snapshot | None = None  # newer weights that it has not read yet
        self._sends_priorities = (
            settings.first_priorities and self._agent.gives_first_priorities and MAIN in replay.spec.priorities
        )
        self._replay = ReplayBuffer.attach(replay, ShardClient(shards, replay.shards, supervised=True), masks)
        self._replay.client.turn = life % replay.shards
        self._reader, self._unpack = (
            Reader(replay.layout, replay.hindsight),
            Unpacker(replay.layout, replay.hindsight),
        )

        ids = itertools.count((life + 1) << 32)
        self._labels = None if reward is None else LabelQueue(reward, labellers, life)
        self._name = f"{factory.spec.id} (worker {index})"
        self._recorders = [Recorder(replay, ids.__next__, settings.piece_steps) for _ in env_seeds]
        with self._global_random, TorchStream(shared):
            self._runners = [
                EnvRunner(factory, f"worker {index}, env {i}", reward is not None) for i in range(settings.envs)
            ]
            seed_globals(shared + 1)  # again, as an env's constructor may have set one seed in every worker
            torch.default_generator.manual_seed(shared + 1)
            for runner, recorder, env_seed in zip(self._runners, self._recorders, env_seeds, strict=True):
                recorder.begin(runner.reset(env_seed))
        leaf = agent.action.leaves[agent.action.root]
        self._past = np.zeros((settings.envs, replay.spec.derived.past_actions, *leaf.shape), leaf.dtype)
        self._audit = GoalAudit(replay, self._runners[0].name)
        self._next_env, self._failed = 0, False
        self._ended: list[Episode] = []  # episodes and pieces that are yet to be pushed
        self._groups: deque[list[np.ndarray]] = deque()  # their rows, by push; an error leaves them for `finish`

    def collect(self, lease: Lease, snapshot: Snapshot | None = None) -> RolloutResult:
        """Take the lease's steps with the newest weights, and push the episodes that end.

        After an error it takes no more steps, but `finish` still pushes those before.
        """
        start, done = time.monotonic(), RolloutResult()
        self._snapshot = snapshot or self._snapshot
        try:
            with self._stream, torch.no_grad():
                if not self._failed and self._load_weights() and self._has_room(done):
                    with self._global_random:
                        self._take_steps(lease, start + lease.seconds, done)
                self._push(done)
        except Exception as error:
            self._failed, done.error = True, explained(error, f"Worker {self._index}")
        self._settle(done)
        done.policy_updates, done.seconds = self._updates or 0, time.monotonic() - start
        return done

    def finish(self) -> RolloutResult:
        """Push the episodes under way as truncated. Call it again while any push is `unsettled`."""
        done = RolloutResult()
        self._ended += [episode for recorder in self._recorders if (episode := recorder.end()) is not None]
        with self._stream, torch.no_grad():
            self._push(done, wait=1.0, audit=False)
        self._settle(done, everything=True)
        if done.unsettled:
            time.sleep(PAUSE_SECONDS)
        return done

    def set_shard(self, shard: int, handle: ActorHandle[Shard] | None) -> None:
        self._replay.client.set_shard(shard, handle)

    def set_labeller(self, index: int, handle: ActorHandle) -> None:
        assert self._labels is not None
        self._labels.handles[index] = handle

    def close(self) -> None:
        for runner in self._runners:
            runner.env.close()

    def _settle(self, done: RolloutResult, everything: bool = False) -> None:
        done.unsettled = self._replay.client.settle(everything) + len(self._labels or ())
        done.held = _steps_in(self._replay.client.held_rows())

    def _load_weights(self) -> bool:
        """Take over the newest snapshot, if it arrives in time. Returns whether there are weights to act with."""
        if self._snapshot and (weights := self._snapshot.fetch(self._sends_priorities, WEIGHTS_SECONDS)):
            self._agent.load_weights(weights.arrays, critics=self._sends_priorities)
            self._updates, self._snapshot = weights.updates, None
        if self._updates is None:
            time.sleep(PAUSE_SECONDS)
        return self._updates is not None

    def _has_room(self, done: RolloutResult) -> bool:
        """Whether the labellers and the shards are keeping up. If not, wait a moment for them."""
        if self._labels is not None and len(self._labels) >= MAX_WAITING:
            self._push(done, wait=1.0)
        if self._replay.client.backlogged:
            time.sleep(PAUSE_SECONDS)
            self._replay.client.settle()
        return len(self._labels or ()) < MAX_WAITING and not self._replay.client.backlogged

    def _take_steps(self, lease: Lease, deadline: float, done: RolloutResult) -> None:
        envs = len(self._runners)
        while done.steps < lease.steps and (not done.steps or time.monotonic() < deadline):
            which = [(self._next_env + i) % envs for i in range(min(envs, lease.steps - done.steps))]
            self._next_env = (which[-1] + 1) % envs
            for i, action in zip(which, self._act(which, lease.first_step + done.steps), strict=True):
                self._step(i, action, done)

    def _act(self, which: list[int], env_steps: int) -> np.ndarray:
        if env_steps < (self._settings.random_steps or 0):
            return random_actions(self._plan.action, len(which), self._rng)
        obs = stack_obs(self._plan.obs, [self._runners[i].obs for i in which])
        past = [torch.from_numpy(self._past[which])] if self._past.size else []
        actions = env_actions(self._plan.action, self._agent.act(obs, True, *past), self._updates or 0)
        random = self._rng.random(len(which)) < epsilons(self._settings, self._index, env_steps)[which]
        if random.any():
            actions[random] = random_actions(self._plan.action, int(random.sum()), self._rng)
        return actions

    def _step(self, i: int, action: np.ndarray, done: RolloutResult) -> None:
        runner, recorder = self._runners[i], self._recorders[i]
        obs, reward, terminated, truncated, info = runner.step(action.copy())
        extra = {} if self._labels is None else runner.call("in render", self._labels.note, runner.env, info)
        episode = runner.call("in step", recorder.step, action, obs, reward, terminated, truncated, info, extra)
        if episode is not None:
            self._ended.append(episode)
        done.steps += 1
        if terminated or truncated:
            done.outcomes.append(runner.outcome())
            recorder.begin(runner.reset())
            self._past[i] = 0
        elif self._past.size:
            self._past[i] = np.concatenate((self._past[i, 1:], action[None]))

    def _push(self, done: RolloutResult, wait: float = 0.0, audit: bool = True) -> None:
        """Push the episodes that have ended, once they have any learned rewards. It waits `wait` seconds for those."""
        episodes, self._ended = self._ended, []
        if self._labels is not None:
            start = time.monotonic()
            self._labels.put(episodes)
            episodes = self._labels.take(wait)
            done.labelling += time.monotonic() - start
            done.rewards += [np.array([episode.reward, episode.extra[ENV_REWARD]]) for episode in episodes]
        limit = min(PUSH_ROWS, self._replay.shard_capacity // 8)
        packed, refused = [], None
        for episode in episodes:
            try:
                rows = self._replay.encode(episode)
            except BadValue as error:  # it fits its space, but not replay.storage
                refused = refused or RunError(f"{self._name} returned a value that cannot be stored: {error}")
                continue
            if not self._groups or sum(map(len, self._groups[-1])) + len(rows) > limit:
                self._groups.append([])
            self._groups[-1].append(rows)
            packed.append(rows)
        while self._groups:
            group, first_priorities = self._groups[0], self._sends_priorities and not self._failed
            self._replay.add_rows(group, self._td_errors(group) if first_priorities else None)
            done.pushed += _steps_in(self._groups.popleft())
        if refused and not self._failed:
            raise refused
        if audit and not self._failed:  # after the push, so that an error loses no step
            for rows in packed:
                self._audit(rows)

    def _td_errors(self, group: list[np.ndarray]) -> list[np.ndarray]:
        """Compute |δ| for each episode's n-step transitions, which are built just as a shard builds them."""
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


def _steps_in(packed: Sequence[np.ndarray]) -> int:
    return sum(int(np.count_nonzero(rows["flags"] & IS_STEP)) for rows in packed)
