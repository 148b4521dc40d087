"""Putting a rollout worker together from its parts, in the process that hosts it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from distreplay.acting.torch_actor import TorchActor
from distreplay.agents.plan import AgentPlan
from distreplay.agents.random_stream import TorchStream
from distreplay.checks.goal_audit import GoalAudit
from distreplay.collecting.beside import LiveWeights, UnwrittenSteps
from distreplay.collecting.course import Course
from distreplay.collecting.env_loop import EnvLoop
from distreplay.collecting.random_actions import RandomActions
from distreplay.collecting.settings import EvalSettings, WorkerSettings
from distreplay.collecting.streams import Streams, seed_all
from distreplay.collecting.turns import Turns
from distreplay.collecting.worker import RolloutWorker
from distreplay.core.rpc import ActorHandle
from distreplay.envs.description import EnvDescription
from distreplay.envs.stepper import Stepper
from distreplay.learning.hardware import pick_device
from distreplay.learning.learner import Learner
from distreplay.recording.device_rows import DeviceRows
from distreplay.recording.first_priorities import FirstPriorities
from distreplay.recording.labelling import LabelQueue, labelling_info
from distreplay.recording.rows import RowAdder
from distreplay.recording.shard_adder import ShardAdder
from distreplay.replay.buffer import ReplayBuffer
from distreplay.replay.plan import BufferPlan
from distreplay.replay.routing.shard_router import ShardRouter
from distreplay.replay.spec import MAIN
from distreplay.replay.storage.shard import Shard
from distreplay.rewards.plan import RewardPlan

ID_BITS = 40  # of an episode's id, that count the episodes of one worker


def make_worker(
    *,
    env: EnvDescription,
    agent: AgentPlan,
    settings: WorkerSettings,
    replay: BufferPlan,
    piece_steps: int | None,
    shards: Sequence[ActorHandle[Shard] | None],
    seed: np.random.SeedSequence,
    index: int = 0,
    life: int = 0,
    env_steps: int = 0,
    eval_max_steps: int = EvalSettings.max_steps,
    reward: RewardPlan | None = None,
    labellers: Sequence[ActorHandle] = (),
    track: Sequence[str] = (),
    learner: ActorHandle[Learner] | None = None,
    own_shard: int | None = None,
    on_ray: bool = False,
) -> RolloutWorker:
    """`life` is this worker's number among all that the run has started, replacements too. It sets episode ids.
    `env_steps` is the run's count so far, which sets the levels of its first reset.

    In a `learner`'s process, it acts on that one's device with its weights, and pushes to any `own_shard` alone.
    """
    if learner:
        device = learner.call(Learner.hardware).result().device
    else:
        device = pick_device(settings.device, setting="workers.device")
        torch.set_num_threads(settings.threads)
    action_seed, bootstrap_seed, network_seed, *env_seeds, global_seed = seed.generate_state(4 + settings.envs).tolist()
    rng = np.random.default_rng(action_seed)
    network_stream = TorchStream(network_seed)
    actor = TorchActor(agent, network_stream, explores=True, device=device)
    info = replay.spec.info | labelling_info(reward)
    streams = Streams(global_seed, network_stream)
    with streams:
        envs = env.open(
            f"worker {index}",
            settings.envs,
            rendered=settings.envs if reward and not reward.image else 0,
            info=[*info, *track],
            threads=settings.threads,
        )
    actor.passes.use_graphs(len(envs.all), rng)

    if own_shard is None:
        router = ShardRouter(shards, replay.shards, supervised=True)
        router.turn = life % replay.shards
    else:
        router = ShardRouter([shards[own_shard]], 1, supervised=True)
    first_id = (life + 1) << ID_BITS
    render = partial(envs.call, "in render", envs.env.frames)
    # Whole episodes would wait there in any number, and labelled ones come back from another process.
    on_device = _device_rows(envs, router, device) if own_shard is not None and piece_steps and not reward else None
    adder = ShardAdder(
        rows=RowAdder(replay, len(envs.all), piece_steps, np.random.default_rng(bootstrap_seed), first_id, on_device),
        replay=ReplayBuffer.attach(replay, router),
        labels=LabelQueue(reward, labellers, life, render) if reward else None,
        priorities=FirstPriorities(actor, replay) if _sends_priorities(actor, settings, replay) else None,
        audit=GoalAudit(replay, envs.name),
    )
    loop = EnvLoop(
        description=env,
        envs=envs,
        actor=actor,
        explore=True,
        adder=adder,
        watched=replay.spec.stored,
        info=info,
        track=track,
        device=actor.device,
        stagger=settings.staggers,
    )
    course = Course(envs, env.factory.settings) if env.factory.settings.schedule or env.only else None
    limit = env.stagger_span or env.step_limit
    most_steps = 2 * (limit + 1) * env.factory.settings.action_repeat if limit else eval_max_steps
    with streams:
        if course:
            course.set(env_steps)
        seed_all(global_seed + 1)  # again, as an env's constructor may have set one seed in every worker
        loop.reset(env_seeds)
    return RolloutWorker(
        index=index,
        loop=loop,
        actor=actor,
        adder=adder,
        random_actions=RandomActions(settings, index, env, rng),
        streams=streams,
        threads=settings.threads,
        course=course,
        turns=Turns(loop, most_steps, rng) if env.only else None,
        live_weights=LiveWeights(learner, actor) if learner else None,
        unwritten=UnwrittenSteps(router.handles[0]) if on_ray and own_shard is not None else None,
    )


def _device_rows(envs: Stepper, router: ShardRouter, device: torch.device) -> DeviceRows | None:
    """What takes the envs' tensors to the shard in this process, if that has any fields on their device."""
    fields = router.handles[0].call(Shard.mirrored_fields).result()
    return DeviceRows(fields, lambda: envs.env.as_given(envs.obs, device), device) if fields else None


def _sends_priorities(actor: TorchActor, settings: WorkerSettings, replay: BufferPlan) -> bool:
    can = actor.agent.gives_first_priorities and not actor.plan.settings.recurrence
    return can and settings.first_priorities and MAIN in replay.spec.priorities
