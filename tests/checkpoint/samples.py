"""Makes a sample of everything that distreplay stores, and records what this version reads from each.

Before a release that changes a format, add its samples beside the older ones. Runs record absolute paths, so make them
in a folder whose name says nothing about your machine:

    python -m tests.checkpoint.samples /tmp/samples
    mv /tmp/samples tests/checkpoint/stored/VERSION

Names after the folder, such as `runs/dqn buffers/frames`, keep only those samples.
"""

import contextlib
import hashlib
import json
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import distreplay
from distreplay import (
    Derived,
    Episode,
    Hindsight,
    Labeller,
    Masks,
    Prioritized,
    ReplayBuffer,
    RewardClip,
    ShardedReplay,
)
from distreplay.agents.prior.file import read_prior
from distreplay.agents.prior.flow import Flow
from distreplay.config.schema import load_config
from distreplay.datasets import read_dataset
from tests.support.cli import run_cli
from tests.support.outside_runs import TOKEN, free_port, running, walk
from tests.support.runs import wait_for

TINY = """
    runtime.mode=serial run.env_steps=30 run.stop_at=null env.max_episode_steps=6 agent.hidden=[4] agent.lr=0.01
    replay.capacity=200 replay.min_size=10 workers.count=1 workers.envs=1 learner.batch_size=4
    learner.updates_per_step=0.5 learner.publish_every=1 eval.every_steps=18 eval.episodes=1 eval.video=false
"""
IMAGES = """
    env.kwargs.size=8 agent.encoder.channels=[2] agent.encoder.kernels=[3] agent.encoder.strides=[3]
    agent.encoder.latent=3
"""
# A DQN's actions say nothing about its weights if they are all the same. With these settings they differ.
VARIED = "agent.hidden=[16] agent.lr=1e-4 run.seed=5"
DATA = [
    "collect pendulum_sac env.max_episode_steps=6 --policy pendulum --noise 0.2 --episodes 2 --out datasets/swings-v0",
    "collect pixels_drq env.kwargs.size=8 --policy dot --noise 0.2 --episodes 6 --out dots-v0",
    "fit-prior dots-v0 --history 2 --updates 20 --out priors/dot.safetensors",
    "fit-reward dots-v0 --size 8 --updates 20 --out rewards/tcc.safetensors",
    "fit-reward dots-v0 --size 8 --updates 20 --objective classifier --out rewards/classifier.safetensors",
    "fit-reward dots-v0 --size 8 --encoder tests.promises.parts:mean_colour --encoder-arg gain=9 "
    "--out rewards/frozen.safetensors",
]
# Each run's preset and overrides. Between them they have every built-in agent and every kind of stored field.
RUNS = {
    "dqn": f"cartpole_dqn {VARIED} replay.shards=2 replay.capacity=30 env.max_episode_steps=12 workers.piece_steps=4",
    "dqn-goals": f"bitflip_her {VARIED} env.kwargs.bits=4 agent.dueling=false replay.info=[is_success]",
    "dqn-images": f"pixels_dqn {IMAGES} {VARIED} env.grayscale=true env.frame_stack=3",
    "dqn-frames": f"pixels_dqn {IMAGES} {VARIED} env.kwargs.size=32 env.frame_stack=2 replay.shards=2",
    "sac": "pendulum_sac agent.normalize=true agent.self_imitation={} replay.priority={} replay.reward_clip={}",
    "sac-prior-reward": f"pixels_drq {IMAGES} agent.name=sac agent.prior.path=priors/dot.safetensors "
    "agent.prior.hidden=[4] reward.path=rewards/tcc.safetensors reward.kind=subgoal",
    "td3-demos": "pendulum_td3 demos.path=datasets/swings-v0 replay.priority={} replay.storage.obs=float16",
    "td3-offline": "pendulum_offline demos.path=datasets/swings-v0",
    "sunrise": "pendulum_sunrise agent.members=3",
    "drq-goals": f"pixels_her {IMAGES} env.frame_stack=2 replay.priority={{}}",
    "ksl-reward": f"pixels_ksl {IMAGES} agent.model_hidden=[4] reward.path=rewards/tcc.safetensors",
    "r2d2": f"cartpole_dqn agent.name=r2d2 {VARIED} agent.cell_width=3 "
    "agent.sequences.length=3 agent.sequences.burn_in=2",
    "dqn-masks": f"cartpole_dqn {VARIED} agent.hidden=[2] env.id=tests.promises.parts:Doors",
    "dqn-branches": f"cartpole_dqn {VARIED} env.id=tests.promises.parts:Levers",
    "sac-mixed": "pendulum_sac env.id=tests.promises.parts:Levers env.kwargs.mixed=true",
    "recurrent-sac": "pendulum_recurrent agent.cell_width=3 agent.sequences.length=3 agent.sequences.burn_in=2",
    "xqc": "pendulum_sac agent.name=xqc",
    "tqc": "pendulum_sac agent.name=tqc agent.quantiles=4 agent.drop=1",
    "btr": f"cartpole_dqn agent.name=btr {VARIED} agent.hidden=[8] run.seed=7 replay.priority={{}}",
    "own-agent": "pendulum_sac agent.name=tests.promises.parts:OwnAgent agent.args.constant=0.5",
}
SEARCH = f"sweep pendulum_sac {TINY} --range=agent.tau=log:0.001..0.1 --grid=agent.critics=1,2 --seeds=1"
ROBOT_RUN = "runtime.mode=serial replay.capacity=200 replay.min_size=10 workers.piece_steps=4 agent.hidden=[4]"
REWARD_SETTINGS = {
    "tcc": [{"kind": "goal"}, {"kind": "subgoal"}],
    "classifier": [{"kind": "classifier"}],
    "frozen": [{"kind": "goal", "encoder": "tests.promises.parts:mean_colour", "encoder_args": {"gain": 9}}],
}


def command(*args):
    result = run_cli(*args)
    assert result.returncode == 0, result.stderr
    return result.stdout


def make_buffers():
    """Save one buffer with every option and kind of space, and one with hindsight."""
    space = spaces.Dict(
        state=spaces.Box(-1, 1, (2,)),
        camera=spaces.Box(0, 1, (2, 8, 8)),
        parts=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
        junk=spaces.Box(0, 1, (1,)),
    )
    replay = ReplayBuffer(
        space,
        spaces.Discrete(3),
        24,
        shards=2,
        seed=0,
        n_step=2,
        gamma=0.9,
        priority=Prioritized(alpha=0.7),
        further_priorities={"advantage": Prioritized()},
        storage={"state": "float16", "camera": "uint8", "junk": "drop"},
        frame_stack={"camera": 2},
        extra={"subgoal": ((2,), "float32")},
        info={"cost": float},
        masks=Masks(3, 0.5),
        derived=Derived(return_to_go=True, past_actions=2),
        reward_clip=RewardClip(-1, 1),
        demo_share=0.25,
    )
    rng = np.random.default_rng(0)
    for number in range(7):
        steps = 3 + number % 3
        rows = steps + 1
        parts = rng.integers(1, 4, rows), rng.integers(0, 2, (rows, 2)), rng.integers(0, 2, (rows, 2))
        obs = {"state": rng.random((rows, 2)), "camera": rng.random((rows, 8, 8)), "junk": rng.random((rows, 1))}
        episode = Episode(
            obs=obs | {"parts": parts},
            action=rng.integers(0, 3, steps),
            reward=rng.normal(size=steps),
            terminated=number % 2 == 0,
            extra={"subgoal": rng.random((steps, 2))},
            info={"cost": rng.random(steps)},
        )
        replay.add(episode, rng.random(steps), demo=number == 0)
        replay.save("buffers/options")  # each save adds a chunk
    replay.update_priorities(replay.keys(), rng.random(len(replay)), by="advantage")
    replay.save("buffers/options")

    env = gymnasium.make("distreplay/BitFlip-v0", bits=4)
    hindsight = Hindsight(env.unwrapped.compute_reward)
    replay = ReplayBuffer(env.observation_space, env.action_space, 50, hindsight=hindsight, seed=0)
    writer = replay.writer(env)
    for number in range(3):
        writer.reset(env.reset(seed=number)[0])
        writer.step(number, *env.step(number))
        writer.flush()
    replay.save("buffers/hindsight")


def make_frames():
    """Save images under each codec: some that compress against a base, some noise, and a stack that was evicted."""
    rng = np.random.default_rng(0)
    for name, compress in (("frames", "auto"), ("frames-zstd", "zstd")):
        space = spaces.Dict(camera=spaces.Box(0, 255, (2, 32, 32), np.uint8), state=spaces.Box(0, 1, (2,)))
        options = {"frame_stack": {"camera": 2}, "priority": Prioritized(), "compress": compress}
        replay = ReplayBuffer(space, spaces.Discrete(3), 18, seed=0, **options)
        for number in range(3):
            camera = rng.integers(0, 256, (1 if number < 2 else 7, 32, 32), np.uint8) | np.zeros((7, 1, 1), np.uint8)
            camera[range(7), range(7)] = number
            obs = {"camera": camera, "state": rng.random((7, 2))}
            replay.add(Episode(obs=obs, action=rng.integers(0, 3, 6), reward=rng.random(6), terminated=True))
            replay.save(f"buffers/{name}")


def make_journals():
    """Copy a live run and a live buffer, as a kill would leave them: with segments that no manifest lists."""

    def copy(event):
        if event["event"] == "eval" and event["env_steps"] == 36:
            wait_for(lambda: sum(map(len, read_dataset("live"))) >= 36, 30)
            shutil.copytree("live", "killed/run")
            return True

    line = f"{TINY} {RUNS['dqn-frames'].partition(' ')[2]} run.env_steps=90 learner.slack=3 run.dir=live"
    distreplay.train("pixels_dqn", *line.split(), callbacks=[copy])
    shutil.rmtree("live")
    with ShardedReplay(spaces.Box(0, 9, (1,)), spaces.Discrete(2), 50, priority=Prioritized(), journal="live") as live:
        for number in range(4):
            obs = np.full((3, 1), number)
            live.add(Episode(obs=obs, action=[0, 1], reward=[number, 1], terminated=False), [number, 2])
            live.flush()
        shutil.copytree("live", "buffers/journal")
    shutil.rmtree("live")


def make_robot():
    """A stopped run with steps 0 to 20 of an outside actor, and its spool with steps 14 to 34, which overlap."""
    port, spool = free_port(), Path("robots/walk/spool")
    with contextlib.ExitStack() as stack:
        with running("robots/walk/run", port, ROBOT_RUN):
            client = stack.enter_context(distreplay.connect(f"http://127.0.0.1:{port}", TOKEN, "live"))
            walk(client, 0, 14, helped=robot_is_helped)
            assert client.flush(30)
        walk(client, 14, 7, helped=robot_is_helped)
        shutil.copytree("live", spool)  # as if the run's answer to these had been lost
        with running("robots/walk/run", port, ROBOT_RUN, resume=True):
            assert client.flush(30)
        walk(client, 21, 14, helped=robot_is_helped)
        client.close(0)
    shutil.copytree("live", spool, dirs_exist_ok=True)
    shutil.rmtree("live")


def robot_is_helped(number):
    return number in (3, 4, 16, 30)


def make(folder, only=()):
    folder.mkdir()
    with contextlib.chdir(folder):
        for line in DATA:
            command(*line.split())
        for name, line in RUNS.items():
            preset, *overrides = line.split()
            distreplay.train(preset, *TINY.split(), *overrides, f"run.dir=runs/{name}")
        # This run is stopped before its budget, and has two checkpoints that share chunks.
        for resume in (False, True):
            options = {"resume": resume, "callbacks": [lambda event: event["event"] == "eval"]}
            distreplay.train("pendulum_sac", *TINY.split(), "run.env_steps=90", "run.dir=runs/stopped", **options)
        make_buffers()
        make_frames()
        make_journals()
        make_robot()
        command(*SEARCH.split(), "--trials=2", "--out=searches/tau")
        command("export", "runs/drq-goals", "--out", "datasets/goals-v0")
        command("export", "runs/sunrise", "--out", "datasets/masks-v0")
    shutil.rmtree(folder / "dots-v0")
    # Locks and event files name the host, and distreplay never reads plots.
    for pattern in (".lock", "actors.json", "events.out.*", "*.png", "seed-*.log"):
        for path in folder.rglob(pattern):
            path.unlink()
    for kind, reader in READERS.items():
        for path in (folder / kind).iterdir():
            if only and f"{kind}/{path.name}" not in only:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not any((folder / kind).iterdir()):
            (folder / kind).rmdir()
            continue
        expected = {path.name: reader(path) for path in sorted((folder / kind).iterdir())}
        lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in expected.items()]
        (folder / f"{kind}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def leaves(value, path):
    """The arrays of a nested value, by path."""
    if not isinstance(value, dict | tuple):
        return {path: np.asarray(value)}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: array for key, part in parts for name, array in leaves(part, f"{path}/{key}").items()}


def digest(array):
    """A short text that changes with the array's dtype, its shape or any of its bits."""
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:12]}"


def numbers(values):
    if isinstance(values, dict):
        return {key: numbers(part) for key, part in values.items()}
    return np.asarray(values, float).round(6).tolist()


def read_episodes(path):
    """A digest of each field over all episodes of a dataset, a buffer or a run."""
    episodes = sorted(read_dataset(path), key=lambda episode: (episode.id or 0, episode.start))
    fields = "obs", "action", "reward", "terminated", "extra", "info"
    arrays = [leaves({name: getattr(episode, name) for name in fields}, "episodes") for episode in episodes]
    return {
        "lengths": [len(episode) for episode in episodes],
        **{name: digest(np.concatenate([np.atleast_1d(one[name]) for one in arrays])) for name in arrays[0]},
    }


def read_replay(folder):
    """What a saved buffer or a checkpoint holds, and a batch of all its steps in the order of their identities."""
    about = json.loads(command("inspect", folder, "--verify"))
    described = about.get("replay", about)
    del described["on_disk"]  # a wording, and not a stored value
    replay = ReplayBuffer.load(folder, hindsight=Hindsight(np.dot) if described["hindsight"] else None)
    unsorted = replay.get(keys := replay.keys())
    batch = replay.get(keys := keys[np.lexsort((unsorted.step, unsorted.episode))])
    exact = {name: getattr(batch, name) for name in ("episode", "step", "obs", "action", "next_obs", "terminated")}
    found = {
        "inspect": about,
        "priorities": {by: numbers(replay.get_priorities(keys, by=by)) for by in described["priorities"]},
        "reward": numbers(batch.reward),
        "discount": numbers(batch.discount),
        **{name: digest(array) for name, array in leaves(exact, "batch").items()},
    }
    return found, batch


def read_buffer(folder):
    return read_replay(folder)[0] | read_episodes(folder)


def newest_checkpoint(run):
    return max(run.glob("checkpoints/[0-9]*"))


def read_run(run):
    found, batch = read_replay(newest_checkpoint(run))
    actions = {which: numbers(distreplay.load_policy(run, which)(batch.obs)) for which in ("best", "last")}
    return found | read_episodes(run) | actions


def read_action_prior(path):
    actions = torch.linspace(-0.9, 0.9, 30).reshape(5, 6)
    return {"log_prob": numbers(Flow.frozen(read_prior(path)).log_prob(actions[:, :2], actions[:, 2:]))}


def read_reward(path):
    """The rewards, by each formula that the file serves, of a red square that moves along the diagonal."""
    frames = np.zeros((6, 8, 8, 3), np.uint8)
    for t, frame in enumerate(frames):
        frame[t : t + 2, t : t + 2] = 250, 40 * t, 0
    episode = Episode(obs=np.zeros(7), action=np.zeros(6), reward=np.zeros(6), terminated=True, extra={"frame": frames})
    labellers = {each["kind"]: Labeller.load(path, **each) for each in REWARD_SETTINGS[path.stem]}
    return {kind: numbers(next(iter(labeller.label([episode]))).reward) for kind, labeller in labellers.items()}


READERS = {
    "runs": read_run,
    "killed": read_episodes,
    "buffers": read_buffer,
    "datasets": read_episodes,
    "priors": read_action_prior,
    "rewards": read_reward,
    "robots": lambda folder: read_buffer(newest_checkpoint(folder / "run")),
    "searches": lambda folder: {"tau": load_config(folder / "best.yaml").agent.tau},
}

if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve(), sys.argv[2:])
