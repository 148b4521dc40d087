"""The rollout worker: steps its envs, and sends their episodes to the replay with their first priorities."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from distreplay.acting.forward import ForwardPasses
from distreplay.acting.memory import Memory
from distreplay.acting.tensors import obs_of
from distreplay.agents.build import for_acting, make_agent
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.goal_audit import GoalAudit
from distreplay.collecting.env_runner import env_actions
from distreplay.collecting.epsilons import epsilons
from distreplay.collecting.messages import Lease, RolloutResult
from distreplay.collecting.settings import WorkerSettings
from distreplay.collecting.team_runner import make_runner
from distreplay.core.actions import ActionParts
from distreplay.core.actor import MEMORY_FIELD
from distreplay.core.errors import RunError, explained
from distreplay.core.rpc import ActorHandle
from distreplay.core.snapshot import Snapshot
from distreplay.core.steps import Steps
from distreplay.core.values import BadValue
from distreplay.core.variables import safe_to_show
from distreplay.envs.build import EnvFactory
from distreplay.envs.randomness import GlobalRandom, seed_globals
from distreplay.learning.batches import transitions
from distreplay.recording.labelling import MAX_WAITING, LabelQueue
from distreplay.replay.batch import Unpacker
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.client.shard_client import ShardClient
from distreplay.replay.plan import BufferPlan
from distreplay.replay.spec import MAIN
from distreplay.replay.storage.layout import IS_STEP
from distreplay.replay.storage.reader import Reader
from distreplay.replay.storage.shard import Shard
from distreplay.replay.storage.store import as_words
from distreplay.replay.vector_recorder import VectorRecorder, split_rows
from distreplay.rewards.labeller import ENV_REWARD
from distreplay.rewards.plan import RewardPlan

PUSH_ROWS, PUSH_BYTES = 256, 2**22  # short episodes share a push of that many rows, or of more up to that many bytes
TD_ROWS, TD_BYTES = (256, 1024), 2**20  # a pass for first priorities: the least and most rows, and between them bytes
ID_BITS = 40  # of an episode's id, that count the episodes of one worker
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
        track: Sequence[str] = (),
    ) -> None:
        torch.set_num_threads(settings.threads)
        self._blas = ThreadpoolController().select(user_api="blas")  # NumPy's, which a `NumpyGraph` uses
        self._plan, self._settings, self._index = agent, settings, index
        mine, masks, network, *env_seeds, shared = (int(n) for n in seed.generate_state(4 + settings.envs))
        self._rng, self._stream = np.random.default_rng(mine), TorchStream(network)
        self._global_random = GlobalRandom(shared)
        self._agent = for_acting(make_agent(agent, self._stream))
        self._updates: int | None = None  # the update count of the weights in use; None until it has any
        self._snapshot: Snapshot | None = None  # newer weights that it has not read yet
        self._sends_priorities = not agent.settings.recurrence and (
            settings.first_priorities and self._agent.gives_first_priorities and MAIN in replay.spec.priorities
        )
        self._replay = ReplayBuffer.attach(replay, ShardClient(shards, replay.shards, supervised=True))
        self._replay.client.turn = life % replay.shards
        self._reader, self._unpack = (
            Reader(replay.layout, replay.hindsight),
            Unpacker(replay.layout, replay.hindsight),
        )

        self._labels = None if reward is None else LabelQueue(reward, labellers, life)
        rendered, info = (
            (settings.envs, replay.spec.info | self._labels.info) if self._labels is not None else (0, replay.spec.info)
        )
        with self._global_random, TorchStream(shared):
            where = f"worker {index}"
            self._runner = make_runner(
                factory, agent.action, where, settings.envs, rendered, info, settings.threads, track, replay.spec.stored
            )
            seed_globals(shared + 1)  # again, as an env's constructor may have set one seed in every worker
            torch.default_generator.manual_seed(shared + 1)
            begun = self._runner.reset(env_seeds)
        self._parts, rows = ActionParts(agent.action), len(self._runner.all)
        self._recorder = VectorRecorder(
            replay, rows, settings.piece_steps, np.random.default_rng(masks), (life + 1) << ID_BITS
        )
        self._past = np.zeros((rows, replay.spec.derived.past_actions, *self._parts.leaf.shape), self._parts.leaf.dtype)
        self._memory = Memory(self._agent, rows) if agent.settings.recurrence else None
        self._paused = self._runner.all[:0]  # envs that go on after an absurd reading, and are not being recorded
        self._set_aside = 0  # steps, since the last report
        with self._global_random, self._stream:
            self._begin(begun)
        self._forward = ForwardPasses(self._agent, agent, rows, self._rng)
        self._audit = GoalAudit(replay, self._runner.name)
        self._next_env, self._failed = 0, False
        self._surplus: Steps | None = None  # what a step of envs that step together brought beyond the last lease
        self._outcomes: list[np.ndarray] = []  # that are yet to be reported
        self._unpushed: deque[np.ndarray] = deque()  # rows, by push; an error leaves them for `finish`

    def collect(self, lease: Lease, snapshot: Snapshot | None = None) -> RolloutResult:
        """Take the lease's steps with the newest weights, and push the episodes that end.

        After an error it takes no more steps, but `finish` still pushes those before.
        """
        start, done = time.monotonic(), RolloutResult(team_size=self._runner.team_size)
        self._snapshot = snapshot or self._snapshot
        try:
            with self._stream, torch.no_grad(), self._blas.limit(limits=self._settings.threads):
                if not self._failed and self._load_weights() and self._has_room(done):
                    with self._global_random:
                        self._take_steps(lease, start + lease.seconds, done)
                self._push(done)
        except Exception as error:
            failure = explained(error, f"Worker {self._index}")
            self._failed = True
            done.error = safe_to_show(failure) or failure
        self._settle(done)
        done.outcomes, self._outcomes = np.concatenate([done.outcomes, *self._outcomes]), []
        done.tracked = self._runner.tracked.take()
        if self._set_aside:
            done.set_aside = self._set_aside
            done.absurd = self._runner.guard.last
            self._set_aside = 0
        done.policy_updates, done.seconds = self._updates or 0, time.monotonic() - start
        return done

    def finish(self) -> RolloutResult:
        """Push the episodes under way as truncated. Call it again while any push is `unsettled`."""
        done = RolloutResult()
        self._recorder.end_all()
        with self._stream, torch.no_grad(), self._blas.limit(limits=self._settings.threads):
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
        self._runner.env.close()

    def _settle(self, done: RolloutResult, everything: bool = False) -> None:
        done.unsettled = self._replay.client.settle(everything) + len(self._labels or ())
        done.held, done.refusal = _steps_in(self._replay.client.held_rows()), self._replay.client.refusal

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
        runner = self._runner
        while (left := lease.steps - done.steps) and (not done.steps or time.monotonic() < deadline):
            steps, self._surplus = self._surplus, None
            if steps is None:
                steps = self._step(self._next_envs(left), lease.first_step + done.steps)
            if len(steps.envs) > left:
                steps, self._surplus = steps.part(slice(left)), steps.part(slice(left, None))
            if len(steps.envs):
                self._record(steps)
                done.steps += len(steps.envs)
            if self._surplus is None:
                envs = runner.restart()
                if len(envs) or len(self._paused):
                    self._begin(envs)

    def _next_envs(self, most: int) -> np.ndarray:
        """Choose the envs to step: all, or if that is over `most` and some can be left out, those whose turn it is."""
        every = self._runner.all
        if most >= len(every) or self._runner.env.steps_together:
            return every
        envs = (self._next_env + every[:most]) % len(every)
        self._next_env = (self._next_env + most) % len(every)
        return envs

    def _step(self, envs: np.ndarray, env_steps: int) -> Steps:
        actions, memory = self._act(envs, env_steps), self._memory
        steps = self._runner.step(actions, envs)
        if memory:
            if MEMORY_FIELD in self._replay.spec.extra:
                steps = steps._replace(extra={MEMORY_FIELD: memory.rows[steps.envs]})
            memory.took(envs, actions)
        if len(self._runner.spoiled) or len(self._paused):
            return self._without_absurd(steps)
        return steps

    def _without_absurd(self, steps: Steps) -> Steps:
        """Cut the episodes that gave an absurd reading before that step, and return the other envs' steps.

        Such an env is reset. One that cannot be reset alone is `_paused`: it acts on its last sound observation, and
        is recorded again from its next.
        """
        runner = self._runner
        dropped = np.isin(steps.envs, np.union1d(runner.spoiled, self._paused))
        self._set_aside += int(np.count_nonzero(dropped))
        self._recorder.cut(steps.envs[dropped])
        going_on = steps.envs[dropped & ~steps.ended]
        if runner.env.steps_together:
            self._paused = going_on
        else:
            runner.abandon(going_on)
        return steps.part(~dropped)

    def _sound_starts(self, envs: np.ndarray) -> np.ndarray:
        """Return those of `envs` and of the paused envs in which an episode can begin. It resets others if it can."""
        runner = self._runner
        envs = np.union1d(envs, self._paused)
        absurd = np.intersect1d(envs, runner.guard.absurd)
        if runner.env.steps_together:
            self._paused = absurd
            return np.setdiff1d(envs, absurd)
        while len(absurd):
            self._set_aside += len(absurd)
            runner.guard.count(1.0)
            runner.abandon(absurd)
            absurd = np.intersect1d(runner.restart(), runner.guard.absurd)
        return envs

    def _act(self, envs: np.ndarray, env_steps: int) -> np.ndarray:
        obs, parts, warming_up = self._runner.obs, self._parts, env_steps < (self._settings.random_steps or 0)
        if self._memory:  # which must follow random steps too
            chosen = self._memory.act(obs_of(self._plan.obs, obs, envs), envs, True)
        elif not warming_up:
            chosen = self._forward.act(obs, envs, self._past)
        if warming_up:
            return self._random_actions(envs)
        actions = env_actions(parts, chosen, self._updates or 0)
        if self._settings.epsilon:
            rates = epsilons(self._settings, self._index, env_steps)[envs // self._runner.team_size]
            # Branches explore apart. Together, each would take the blame for the others' random choices.
            shape = actions.shape if not parts.continuous else (len(envs),) + (1,) * (actions.ndim - 1)
            flags = self._rng.random(shape) < rates.reshape(-1, *[1] * (actions.ndim - 1))
            if len(random := flags.reshape(len(envs), -1).any(1).nonzero()[0]):
                actions[random] = np.where(flags[random], self._random_actions(envs[random]), actions[random])
        return actions

    def _random_actions(self, envs: np.ndarray) -> np.ndarray:
        legal = self._parts.legal(self._runner.obs)
        return self._parts.random(len(envs), self._rng, None if legal is None else legal[envs])

    def _record(self, steps: Steps) -> None:
        runner, envs = self._runner, steps.envs
        notes = None if self._labels is None else runner.call("in render", self._labels.notes, runner.env, steps)
        try:
            self._recorder.add(steps, notes)
        except BadValue as error:
            raise self._cannot_store(error) from None
        if np.count_nonzero(steps.ended):
            self._outcomes.append(runner.outcomes(runner.finished(steps)))
        if self._past.size:
            self._past[envs] = np.concatenate((self._past[envs, 1:], steps.action[:, None]), 1)

    def _begin(self, envs: np.ndarray) -> None:
        if len(self._runner.guard.absurd) or len(self._paused):
            envs = self._sound_starts(envs)
        try:
            self._recorder.begin(envs, self._runner.obs)
        except BadValue as error:
            raise self._cannot_store(error) from None
        if self._past.size:
            self._past[envs] = 0
        if self._memory:
            self._memory.clear(envs)

    def _cannot_store(self, error: BadValue) -> RunError:
        """The error for a value that fits its space, but not `replay.storage`."""
        return RunError(f"{self._runner.name} returned a value that cannot be stored: {error}")

    def _push(self, done: RolloutResult, wait: float = 0.0, audit: bool = True) -> None:
        """Push the episodes that have ended, once they have any learned rewards. It waits `wait` seconds for those."""
        recorded = self._recorder.take()
        blocks = [recorded.rows] if recorded else []
        if self._labels is not None:
            start = time.monotonic()
            if recorded:
                self._labels.put(recorded)
            blocks = self._labels.take(wait)
            done.labelling += time.monotonic() - start
            labelled = (rows[rows["ahead"] > 0] for rows in blocks)
            done.rewards += [np.array([steps["reward"], steps[f"extra/{ENV_REWARD}"]]) for steps in labelled]
        for rows in blocks:
            share = min(-(-len(rows) // self._replay.plan.shards), PUSH_BYTES // rows.itemsize)
            self._unpushed += split_rows(rows, min(max(PUSH_ROWS, share), self._replay.shard_capacity // 8))
        while self._unpushed:
            rows, first_priorities = self._unpushed[0], self._sends_priorities and not self._failed
            self._replay.add_rows([rows], [self._td_errors(rows)[:-1]] if first_priorities else None)
            done.pushed += _steps_in([self._unpushed.popleft()])
        if audit and not self._failed:  # after the push, so that an error loses no step
            for rows in blocks:
                self._audit(rows)

    def _td_errors(self, rows: np.ndarray) -> np.ndarray:
        """Compute |δ| of each row's n-step transition, which is built just as a shard builds it. A last row gets 0."""
        words, slots, errors = as_words(rows), np.flatnonzero(rows["ahead"]), np.zeros(len(rows))
        size = min(max(TD_BYTES // rows.itemsize, TD_ROWS[0]), TD_ROWS[1])
        for start in range(0, len(slots), size):
            part = slots[start : start + size]
            columns = {**self._reader.steps(words, part), "key": part, "probability": np.ones(len(part))}
            batch = self._unpack(columns, None, 0.0, decode=False)
            errors[part] = self._forward.td_error(transitions(batch, self._plan.obs, self._parts), len(part) == size)
        if not np.isfinite(errors).all():
            raise RunError(f"The critic of update {self._updates:,} gave a NaN error. Lower agent.lr.")
        return errors


def _steps_in(packed: Sequence[np.ndarray]) -> int:
    return sum(int(np.count_nonzero(rows["flags"] & IS_STEP)) for rows in packed)
