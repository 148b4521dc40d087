"""The config keys of every release. A key keeps its name and default if writing that default out changes nothing."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml

from distreplay import Episode, ReplayBuffer
from tests.support.cli import run_cli

STORED = Path(__file__).parent.parent / "checkpoint"
PENDULUM = "env.id=Pendulum-v1 agent.name=sac"
DOT = "env.id=distreplay/Dot-v0 env.kwargs.size=40 replay.capacity=2000"
BITS = "env.id=distreplay/BitFlip-v0 env.kwargs.bits=4 agent.name=dqn replay.hindsight={}"
REWARD = f"{DOT} agent.name=sac reward.path=reward.safetensors"

GENERAL = """
    env.kwargs={} env.wrappers=[] env.reward=null env.max_episode_steps=null env.success=last env.pixels=false
    env.resize=null env.grayscale=false env.action_repeat=1 env.frame_stack=1 env.atari=false env.vector=false

    run.dir=null run.code=null run.seed=0 run.env_steps=100_000 run.stop_at=null run.stop_metric=return
    run.max_seconds=null run.max_restarts=5 run.log_seconds=2.0

    replay.capacity=1_000_000 replay.shards=1 replay.n_step=1 replay.gamma=0.99 replay.min_size=1000
    replay.priority=null replay.hindsight=null replay.reward_clip=null replay.storage={} replay.info=[]
    replay.max_staleness=256 demos=null reward=null

    workers.count=1 workers.envs=1 workers.threads=1 workers.random_steps=null workers.epsilon=null
    workers.epsilon_start=1.0 workers.epsilon_final=0.05 workers.epsilon_steps=null workers.first_priorities=true
    workers.piece_steps=200 workers.hang_seconds=120.0

    learner.count=1 learner.device=auto learner.threads=null learner.precision=auto learner.cuda_graph=true
    learner.batch_size=256 learner.updates_per_step=1.0 learner.slack=null learner.publish_every=25 learner.compile=auto

    eval.every_steps=5000 eval.episodes=10 eval.envs=5 eval.max_steps=30_000 eval.video=null eval.video_every=5
    checkpoint.every_seconds=300.0 checkpoint.keep=3
    runtime.mode=ray runtime.address=null runtime.wait_for_nodes=false runtime.node_seconds=10.0
"""
RESOURCES = " ".join(
    f"runtime.resources.{role}.{setting}"
    for role in ("learner", "shard", "worker", "evaluator", "labeller")
    for setting in ("cpus=null", "gpus=null", "memory=null", "custom={}", "labels=null")
)


def under(section, settings):
    return " ".join(f"{section}.{setting}" for setting in settings.split())


def agent(*groups):
    common = "hidden=[256,256] grad_clip=null normalize=false images=null image_layout=auto encoder.name=null"
    return under("agent", " ".join([common, "encoder.args={}", "critic_only=null", *groups]))


NATURE_ENCODER = under("encoder", "channels=[32,64,64] kernels=[8,4,3] strides=[4,2,1] latent=512 layer_norm=false")
DRQ_ENCODER = under("encoder", "channels=[32,32,32,32] kernels=[3,3,3,3] strides=[2,1,1,1] latent=50 layer_norm=true")
PLAIN = "lr=0.0003 tau=0.005 target_every=1 augment=[]"
SOFT = f"{DRQ_ENCODER} critics=2 actor_lr=null temperature_lr=null target_entropy=null"
SAC = f"{SOFT} {PLAIN} actor_every=1 temperature=1.0"
DRQ = f"{SOFT} lr=0.001 tau=0.01 target_every=2 actor_every=2 temperature=0.1 target_views=2 loss_views=2"
SHIFT = 'augment=[{"name":"shift","args":{},"keys":null,"shared":null}]'
TD3 = "lr=0.001 tau=0.005 target_every=2 augment=[] critics=2 actor_lr=null actor_every=2 behaviour_cloning=null"
PARTS = "weight_decay=0 adam_eps=1e-8 activation=relu"
CORE = "cell=lstm cell_width=128 " + under("sequences", "length=32 burn_in=8 stride=null stored_state=true")

# For each case: the least that a config must say, and the defaults that it then gets.
DEFAULTS = {
    "general": (PENDULUM, GENERAL),
    "resources": (PENDULUM, RESOURCES),
    "dqn": ("env.id=CartPole-v1 agent.name=dqn", agent(PLAIN, NATURE_ENCODER, "double=true dueling=true huber=true")),
    "sac": (PENDULUM, agent(SAC, "self_imitation=null prior=null")),
    "td3": (
        "env.id=Pendulum-v1 agent.name=td3",
        agent(TD3, DRQ_ENCODER, "explore_noise=0.1 target_noise=0.2 target_noise_clip=0.5"),
    ),
    "sunrise": (
        "env.id=Pendulum-v1 agent.name=sunrise",
        agent(SAC, "members=5 mask_rate=0.5 backup_temperature=20.0 ucb=1.0"),
    ),
    "drq": (f"{DOT} agent.name=drq", agent(DRQ, SHIFT)),
    "ksl": (f"{DOT} agent.name=ksl", agent(DRQ, SHIFT, "window=3 momentum=0.05 model_hidden=[256] model_lr=null")),
    "xqc": (
        "env.id=Pendulum-v1 agent.name=xqc",
        agent(PLAIN, DRQ_ENCODER, PARTS, "torso=batch_norm critics=2 actor_hidden=null actor_every=3 temperature=0.01")
        + " "
        + under("agent", "atoms=101 value_limit=5 reward_scale=bounded weight_norm=true log_std=clip")
        + " agent.joint_actor_batch=false agent.noise_repeat=1",
    ),
    "tqc": ("env.id=Pendulum-v1 agent.name=tqc", agent(SAC, PARTS, "torso=mlp quantiles=25 drop=2")),
    "btr": (
        "env.id=CartPole-v1 agent.name=btr",
        under("agent", "lr=1e-4 adam_eps=2e-5 hidden=[512] tau=1 target_every=500 grad_clip=10 quantiles=8 noise=0.5")
        + " agent.munchausen=0.9 agent.softmax_temperature=0.03",
    ),
    "r2d2": (
        "env.id=CartPole-v1 agent.name=r2d2",
        under("agent", f"{CORE} lr=1e-3 hidden=[128] tau=0.02 grad_clip=40 rescale=true"),
    ),
    "recurrent_sac": (
        "env.id=Pendulum-v1 agent.name=recurrent_sac",
        under("agent", f"{CORE} {PLAIN} hidden=[128,128] critics=2 temperature=1 choice_entropy=0.3"),
    ),
    "own agent": (
        "env.id=Pendulum-v1 agent.name=examples.own_agent.ddpg:DDPG",
        agent(PLAIN, DRQ_ENCODER, "args={}"),
    ),
    "self-imitation": (
        f"{PENDULUM} agent.self_imitation={{}}",
        under("agent.self_imitation", "actor_weight=1.0 critic_weight=0.1"),
    ),
    "prior": (
        f"{DOT} agent.name=sac agent.prior.path=prior.safetensors",
        under("agent.prior", "mixing=0.95 lr=3e-05 hidden=[64,64]") + " workers.random_steps=0",
    ),
    "priority": (
        f"{PENDULUM} replay.priority={{}}",
        under("replay.priority", "alpha=0.6 eps=1e-05 normalize=batch beta=0.4 beta_final=1.0 beta_steps=null"),
    ),
    "what null stands for": (
        f"{PENDULUM} replay.priority={{}}",
        "replay.priority.beta_steps=100_000 workers.random_steps=1000 workers.epsilon_steps=20_000",
    ),
    "hindsight": (
        BITS,
        under("replay.hindsight", "strategy=future fraction=0.8 mix=null achieved_key=achieved_goal recompute=false")
        + " "
        + under("replay.hindsight", "desired_key=desired_goal further_keys={} internal_keys=[]"),
    ),
    "achieved goals": (f"{BITS} replay.hindsight.mix.achieved=1", under("replay.hindsight.mix", "rollout=0.0 env=0.0")),
    "rollout goals": (f"{BITS} replay.hindsight.mix.rollout=1", "replay.hindsight.mix.achieved=0.0"),
    "reward clip": (f"{PENDULUM} replay.reward_clip={{}}", under("replay.reward_clip", "low=-1.0 high=1.0 on=step")),
    "tracking": (
        PENDULUM,
        "run.init_from=null run.init_except=[] "
        "run.track=[] run.loggers=[] run.include=[] env.spaces=null env.action_mask=null ingest=null",
    ),
    "ingest": (
        f"{PENDULUM} ingest.port=7100",
        under("ingest", "host=127.0.0.1 certificate=null key=null demo_share=0.5 max_message_bytes=64_000_000")
        + " ingest.max_requests_per_second=200 ingest.tls=auto ingest.random_steps=null ingest.epsilon=null"
        + " ingest.info={}",
    ),
    "demos": (f"{PENDULUM} demos.path=demos", "demos.share=0.5"),
    "reward": (
        REWARD,
        under("reward", "kind=goal encoder=null encoder_args={} size=null frames_per_pass=64 scale=null")
        + " reward.subgoal_radius=null reward.actors=0 reward.device=cpu",
    ),
}
# The values besides the defaults that the manual names, each after a config that it suits.
CHOICES = [
    (PENDULUM, "env.success=any run.stop_metric=return runtime.mode=serial learner.device=cpu workers.count=2"),
    (PENDULUM, "learner.precision=float32 learner.precision=bfloat16 learner.updates_per_step=null"),
    (PENDULUM, "replay.priority.normalize=buffer replay.reward_clip.on=sum"),
    (PENDULUM, "replay.storage.obs=float32 replay.storage.obs=float16"),
    (f"{PENDULUM} demos.path=demos", "demos.share=0 workers.count=0"),
    (BITS, "run.stop_metric=success " + under("replay.hindsight", "strategy=final strategy=episode strategy=random")),
    (f"{DOT} agent.name=sac", "agent.image_layout=channels_last"),
    (f"{DOT} agent.name=sac env.grayscale=true env.frame_stack=3", "agent.image_layout=channels_first"),
    (REWARD, "reward.kind=subgoal"),
]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """A function from overrides to the config that `distreplay check` prints for them."""
    folder, env = tmp_path_factory.mktemp("settings"), gymnasium.make("Pendulum-v1")
    (folder / "config.yaml").write_text("{}")
    for name in ("prior", "reward"):
        (folder / f"{name}.safetensors").symlink_to(STORED / f"v1-{name}.safetensors")
    demos = ReplayBuffer(env.observation_space, env.action_space, 10)
    demos.add(Episode(obs=np.zeros((2, 3)), action=np.zeros((1, 1)), reward=[0], terminated=True))
    demos.save(folder / "demos")

    def resolved(overrides):
        result = run_cli("check", "config.yaml", *overrides.split(), cwd=folder)
        assert result.returncode == 0, result.stderr
        return yaml.safe_load(result.stdout)

    return resolved


@pytest.mark.parametrize("case", DEFAULTS)
def test_keys_keep_their_names_and_defaults(case, check):
    required, defaults = DEFAULTS[case]
    assert check(f"{required} {defaults}") == check(required)


@pytest.mark.parametrize(("config", "choices"), CHOICES, ids=[choices.split()[0] for _, choices in CHOICES])
def test_keys_keep_their_choices(config, choices, check):
    for choice in choices.split():
        check(f"{config} {choice}")


def test_a_config_extends_presets_and_files(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: bitflip_her\nenv: {kwargs: {bits: 3}}")
    (tmp_path / "config.yaml").write_text("extends: [cartpole_dqn, base.yaml]\nreplay: {priority: null}")
    config = yaml.safe_load(run_cli("check", tmp_path / "config.yaml").stdout)
    assert (config["env"]["kwargs"], config["agent"]["grad_clip"], config["replay"]["priority"]) == (
        {"bits": 3},
        10,
        None,
    )
