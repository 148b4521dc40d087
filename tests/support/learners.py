"""A learner of each agent, on random steps. It needs torch and numba alone."""

from dataclasses import replace

import numpy as np

from distreplay import Episode, Prioritized, ReplayBuffer, SequenceSpec
from distreplay.agents.algorithms.btr_settings import BTRSettings
from distreplay.agents.algorithms.dqn_settings import DQNSettings
from distreplay.agents.algorithms.drq_settings import DrQSettings
from distreplay.agents.algorithms.ksl_settings import KSLSettings
from distreplay.agents.algorithms.recurrent_settings import R2D2Settings, RecurrentSACSettings
from distreplay.agents.algorithms.sac_settings import SACSettings, SelfImitationSettings
from distreplay.agents.algorithms.sunrise_settings import SunriseSettings
from distreplay.agents.algorithms.td3_settings import TD3Settings
from distreplay.agents.algorithms.tqc_settings import TQCSettings
from distreplay.agents.algorithms.xqc_settings import XQCSettings
from distreplay.agents.batch_specs import SequenceSettings
from distreplay.agents.networks.settings import EncoderSettings
from distreplay.agents.plan import AgentPlan
from distreplay.core.spaces import Space
from distreplay.learning.buffer_options import buffer_options
from distreplay.learning.settings import LearnerSettings
from distreplay.runtime.learner_assembly import make_learner

ATARI_SEQUENCES = SequenceSettings(length=80, burn_in=40, stride=40, stored_state=False)
LOADS = {  # the agent, its observation and its batch
    "SAC 256 × 256": (SACSettings(), (17,), 256),
    "SAC with self-imitation": (SACSettings(self_imitation=SelfImitationSettings()), (17,), 256),
    "TD3 256 × 256": (TD3Settings(), (17,), 256),
    "SUNRISE of 5": (SunriseSettings(), (17,), 256),
    "KSL on 9 × 84 × 84": (KSLSettings(hidden=(1024, 1024)), (9, 84, 84), 128),
    "DrQ on 9 × 84 × 84": (DrQSettings(hidden=(1024, 1024)), (9, 84, 84), 128),
    "DQN on 4 × 84 × 84": (DQNSettings(hidden=(), tau=1, target_every=2500, grad_clip=40), (4, 84, 84), 512),
    "XQC 4 × 512": (XQCSettings(hidden=(512,) * 4, actor_hidden=(256,) * 4), (17,), 256),
    "TQC 3 × 512": (TQCSettings(hidden=(512,) * 3), (17,), 2048),
    "BTR on 4 × 84 × 84": (BTRSettings(), (4, 84, 84), 256),
    "R2D2 on 1 × 84 × 84": (R2D2Settings(cell_width=512, hidden=(512,), sequences=ATARI_SEQUENCES), (1, 84, 84), 64),
    "recurrent SAC, GRU": (RecurrentSACSettings(cell="gru"), (17,), 32),
}


def plans(settings, shape, steps, draws_seed=0):
    """An agent's plan, and a buffer of random steps for it."""
    rng, image, discrete = np.random.default_rng(0), len(shape) > 1, settings.action_kind == "discrete"
    obs = Space(box(shape, "uint8", 0, 255) if image else box(shape, "float32", -9, 9))
    action = Space(
        {**box((), "int64", 0, 5), "kind": "discrete"} if discrete else box((6,), "float32", -1, 1), "action"
    )
    options = buffer_options(settings.batch_specs, Prioritized())
    if cut := settings.recurrence:
        options["sequences"] = SequenceSpec(cut.length, cut.burn_in, cut.stride)
    replay = ReplayBuffer(obs, action, 2 * steps, priority=Prioritized(), n_step=3, seed=draws_seed, **options)
    for _ in range(steps // 100):
        seen = rng.integers(256, size=(101, *shape), dtype=np.uint8) if image else rng.random((101, *shape))
        taken = rng.integers(6, size=100) if discrete else rng.random((100, 6))
        replay.add(Episode(obs=seen, action=taken, reward=rng.random(100), terminated=False))
    return AgentPlan(settings, obs, action), replay


def box(shape, dtype, low, high):
    return {"kind": "box", "shape": list(shape), "dtype": dtype, "low": low, "high": high}


def learner_on(replay, plan, settings, **options):
    """A learner that draws from the shards of a buffer."""
    seed = np.random.SeedSequence(0)
    return make_learner(
        agent=plan, settings=settings, replay=replay.plan, shards=replay.router.handles, seed=seed, **options
    )


def shrunk(settings, shape):
    """The same agent with tiny networks, images and sequences."""
    changes = {"hidden": (8,) * min(len(settings.hidden), 2)}
    if len(shape) > 1:
        shape = (shape[0], 20, 20)
        layers = {} if settings.encoder.kind == "residual" else {"kernels": (3,), "strides": (3,)}
        changes["encoder"] = EncoderSettings(kind=settings.encoder.kind, channels=(2,), **layers)
    if getattr(settings, "actor_hidden", None):
        changes["actor_hidden"] = (8,)
    if settings.recurrence:
        changes |= {"cell_width": 4, "sequences": replace(settings.sequences, length=2, burn_in=1, stride=2)}
    return replace(settings, **changes), shape


def learner(load, device, state=None, small=False, on_ray=False, **options):
    settings, shape, size = LOADS[load]
    if small:
        settings, shape = shrunk(settings, shape)
    plan, replay = plans(settings, shape, 200 if small else 1000)
    options = LearnerSettings(**{"device": device, "batch_size": size, "threads": 1, **options})
    return learner_on(replay, plan, options, state=state, on_ray=on_ray), replay
