"""The text of a first config, a section at a time."""

import json
import re
from dataclasses import dataclass
from typing import Any

from distreplay.agents.critic_only import find_keys
from distreplay.agents.preprocessing.images import find_images, image_paths
from distreplay.core.actions import ActionParts
from distreplay.runtime.resuming.differences import as_data, as_yaml
from distreplay.runtime.starter.look import Look
from distreplay.runtime.starter.sizes import FEW, Sizes, scaled, taking_turns
from distreplay.runtime.starter.wishes import Wishes

Line = Any  # its text and its comment, or anything else for a line that is left out

SMALL_IMAGE = 64
SMALL_STATE = 16
GPU_ENVS = 1024  # by default, of a simulator on a GPU
SMALL_ENCODER = "kind: plain, channels: [16, 16], kernels: [3, 3], strides: [2, 2], latent: 50, layer_norm: true"
AGENTS = {
    "dqn": "for discrete actions from states",
    "btr": "for discrete actions from images and grids",
    "xqc": "for continuous actions",
    "tqc": "for continuous actions toward goals",
    "drq": "SAC for images",
    "sac": "for actions of several parts, or discrete ones with a privileged critic",
}
PRIORITIES = {"xqc": "null", "btr": "{alpha: 0.2, beta: 0, beta_final: 0}"}  # as in their papers
REWARD_OPTIONS = {  # of hindsight, in the order in which they are tried
    "residual": "the env's reward has a part, such as a penalty, that compute_reward lacks",
    "recompute": "the env's rewards disagree with compute_reward, so train on that function's alone",
}


@dataclass(frozen=True)
class _Choice:
    agent: str
    images: bool  # whether the observation has any, of a camera or a grid
    grids: bool
    vectors: bool
    small: bool  # whether the task looks so
    row_bytes: int  # of an observation


def config_text(look: Look, wishes: Wishes, reward_option: str | None) -> str:
    choice = _choose(look)
    workers = _workers(look, wishes, choice)
    envs = workers["count"] * workers["envs"] * look.env.team_size
    own = _own_sizes(look, choice)
    sizes = scaled(
        own,
        envs=envs,
        row_bytes=choice.row_bytes,
        images=choice.images,
        episode=look.env.step_limit,
        whole=look.has_goals,
    )
    why = f"for {envs:,} envs" if envs > FEW else ""
    success = look.has_success
    episodes = 40 if success else 10
    if look.settings.is_exclusive:  # all its envs step in an evaluation, whether they are scored or not
        episodes = max(episodes, workers["envs"])
        sizes = taking_turns(sizes, episodes, look.env.step_limit)
    falling_steps = (5000 if choice.small else 50_000) * sizes.env_steps // own.env_steps
    lines = [
        *_env_lines(look, wishes),
        *_agent_section(look, choice),
        ("run:", ""),
        (f"  env_steps: {sizes.env_steps:_}", "the budget"),
        success and ("  stop_metric: success", "from the env's info"),
        (
            f"  stop_at: {0.95 if success else look.env.factory.spec.reward_threshold or 'null'}",
            "a score at which to stop",
        ),
        ("replay:", ""),
        (f"  capacity: {sizes.capacity:_}", "observations, over all shards"),
        why and (f"  min_size: {sizes.min_size:_}", f"steps before the first update, {why}"),
        ("  on_learner: true", "beside the envs") if workers.get("on_learner") else ("  shards: 1", ""),
        *_replay_lines(look, choice, reward_option),
        ("workers:", ""),
        *((f"  {name}: {as_yaml(value)}", _worker_comment(look, name)) for name, value in workers.items()),
        choice.agent == "btr" and (f"  epsilon: {{start: 1, end: 0.01, steps: {falling_steps:_}}}", "random actions"),
        ("learner:", ""),
        (f"  batch_size: {sizes.batch_size}", why),
        (f"  updates_per_step: {sizes.updates_per_step}", f"{why}; null for no limit".removeprefix("; ")),
        choice.agent == "xqc" and not why and ("  slack: 400", "the learner goes on while the worker collects"),
        ("eval:", ""),
        (f"  every_steps: {sizes.every_steps:_}", ""),
        (f"  episodes: {episodes}", ""),
        look.settings.vector
        and not look.settings.is_exclusive
        and (f"  envs: {episodes}", "all episodes side by side"),
    ]
    return "".join(
        f"{line[0]}  # {line[1]}\n" if line[1] else f"{line[0]}\n" for line in lines if isinstance(line, tuple)
    )


def _choose(look: Look) -> _Choice:
    leaves = look.stored.leaves
    images = find_images(look.stored, "auto", image_paths(look.stored))
    grids = any(image.is_grid for image in images.values())  # a random shift would change their meaning
    vectors = any(leaf.kind == "box" for path, leaf in leaves.items() if path not in images)
    row = 84 * 84 if look.is_atari else max(sum(leaf.low.size * leaf.dtype.itemsize for leaf in leaves.values()), 1)
    if images:
        small = not grids and min(min(image.size) for image in images.values()) < SMALL_IMAGE
    else:
        small = row <= 8 * SMALL_STATE
    kind = ActionParts(look.env.action).kind
    if kind == "discrete" and not find_keys(look.stored):
        agent = "btr" if images else "dqn"
    elif kind != "box":
        agent = "sac"
    else:
        agent = "drq" if images and not grids else "tqc" if look.has_goals else "xqc"
    return _Choice(agent, bool(images), grids, vectors, small, row)


def _own_sizes(look: Look, choice: _Choice) -> Sizes:
    """Those that suit the agent with a few envs."""
    is_discrete = ActionParts(look.env.action).kind == "discrete"
    is_xqc = choice.agent == "xqc"
    return Sizes(
        batch_size=64 if choice.images else 128 if choice.small or is_xqc else 256,
        updates_per_step=0.25 if look.is_atari or choice.grids else 0.5 if is_discrete else 2 if is_xqc else 1,
        env_steps=100_000 if choice.small else 1_000_000,
        every_steps=2000 if choice.small else 20_000,
    )


def _workers(look: Look, wishes: Wishes, choice: _Choice) -> dict[str, Any]:
    """The settings of `workers`: the user's, and for the others what suits the env."""
    settings = look.settings
    if _simulates_on_gpu(look):
        placed = wishes.workers.get("device", "cpu") != "cpu"
        gpu = {"device": "cuda"} if wishes.workers.get("on_learner") is False else {"on_learner": True}
        return {"count": 1, "envs": GPU_ENVS} | ({} if placed else gpu) | wishes.workers
    if look.simulator in ("isaaclab", "playground"):  # a step of a few envs takes as long as one of more
        return {"count": 1, "envs": FEW} | wishes.workers
    alone = not settings.vector and (choice.agent == "xqc" or settings.is_exclusive)
    return {"count": 1, "envs": 1 if alone else 4} | wishes.workers


def _simulates_on_gpu(look: Look) -> bool:
    if not look.settings.has_adapter:
        return False
    import torch

    asked = look.settings.kwargs.get("device") or look.settings.kwargs.get("sim_backend")
    return torch.cuda.is_available() and "cpu" not in str(asked)


def _worker_comment(look: Look, name: str) -> str:
    if name == "count":
        return "the env is exclusive" if look.settings.is_exclusive else "add more if the learner waits for env steps"
    comments = {"envs": "in each worker; init scales the other sizes to it", "on_learner": "in the learner's process"}
    return comments.get(name, "")


def _env_lines(look: Look, wishes: Wishes) -> list[Line]:
    settings = look.settings
    action = look.env.action
    env_id = wishes.env.id
    kwargs = dict(settings.kwargs)
    about_kwargs = "for its constructor"
    if look.simulator == "maniskill" and look.has_success and "ignore_terminations" not in kwargs:
        kwargs["ignore_terminations"] = True
        about_kwargs += "; if success ended an episode, it would end its rewards too"
    chosen: dict[str, tuple[Any, str]] = {}
    if settings.action_mask:
        chosen["action_mask"] = settings.action_mask, "the legal actions"
    elif settings.action_mask is False:
        chosen["action_mask"] = False, "its mask may allow no action, so it is only observed"
    if look.simulator == "isaaclab" and not all(leaf.bounded for leaf in action.leaves.values()):
        chosen["action_bounds"] = [-1, 1], "the task has none; widen them if its joints need more"
    if look.is_atari:
        chosen |= {"atari": (True, "the standard preprocessing"), "frame_stack": (4, "")}
    elif not settings.vector and not look.env.factory.spec.max_episode_steps:
        chosen["max_episode_steps"] = 1000, "it registers no limit"
    for name in sorted(wishes.env_keys - {"vector", "kwargs"}):
        chosen[name] = as_data(getattr(wishes.env, name)), ""
    quoted = env_id if re.fullmatch(r"[A-Za-z][\w./:-]*\w", env_id) else json.dumps(env_id)
    return [
        ("env:", f"observes {look.obs}; acts in {action}"),
        (f"  id: {quoted}", ""),
        settings.vector and ("  vector: true", "one call steps all of a worker's envs"),
        (f"  kwargs: {json.dumps(kwargs)}", about_kwargs),
        *((f"  {name}: {as_yaml(value)}", comment) for name, (value, comment) in chosen.items()),
    ]


def _agent_section(look: Look, choice: _Choice) -> list[Line]:
    small_images = choice.images and choice.small
    privileged = list(find_keys(look.stored))
    return [
        ("agent:", ""),
        *_agent_lines(choice.agent, choice.small, choice.images and not choice.grids),
        privileged and (f"  critic_only: {as_yaml(privileged)}", "the policy acts without these"),
        choice.vectors
        and choice.agent == "tqc"
        and ("  normalize: true", "scale states by their running mean and deviation"),
        small_images and (f"  encoder: {{{SMALL_ENCODER}}}", "for small images"),
        small_images and ("  augment: [{name: shift, args: {pad: 2}}]", ""),
    ]


def _agent_lines(agent: str, small: bool, cameras: bool) -> list[tuple[str, str]]:
    """The name and the main settings of an agent. Those of xqc, and of btr on grids, are their presets'."""
    if agent == "xqc":
        rate = "  lr: {start: 5e-3, end: 1e-3, steps: 76_000}", "falls over that many updates"
        return [("  name: xqc", AGENTS[agent]), rate, ("  hidden: [128, 128]", "")]
    large_cameras = cameras and not small
    lr = {"btr": "5e-4", "dqn": "1e-3" if small else "3e-4"}.get(agent, "1e-3")
    hidden = {"tqc": [128, 128, 128], "btr": [512] if large_cameras else [64]}
    lines = [
        (f"  name: {agent}", AGENTS[agent]),
        (f"  lr: {'1e-4' if large_cameras else lr}", "lower it if the loss blows up"),
        (f"  hidden: {hidden.get(agent, [128, 128] if small else [256, 256])}", ""),
    ]
    if agent == "btr":
        return [*lines, (f"  target_every: {500 if large_cameras else 250}", "updates between copies to the target")]
    if agent == "tqc":
        lines += [("  quantiles: 16", "of each critic"), ("  drop: 1", ""), ("  temperature: 0.1", "at the start")]
    return [*lines, (f"  tau: {0.02 if small or agent == 'tqc' else 0.005}", "how fast the target network follows")]


def _replay_lines(look: Look, choice: _Choice, reward_option: str | None) -> list[Line]:
    agent = choice.agent
    goals = look.has_goals
    gamma = 0.95 if goals or (choice.images and choice.small) else 0.99
    if agent == "xqc" and (limit := look.env.step_limit):
        gamma = min(max(1 - 5 / limit, 0.95), gamma)  # as in its paper: a fifth of an episode ahead
    dropped = ", ".join(f"{json.dumps(path)}: drop" for path in look.obs.non_arrays)
    pictured = goals and {"desired_image", "observation"} <= look.obs.leaves.keys()
    return [
        (f"  gamma: {gamma:.3g}", "looks about 1 / (1 - gamma) steps ahead"),
        (f"  n_step: {1 if goals else 2 if agent == 'xqc' else 3}", ""),
        look.is_atari and ("  reward_clip: {low: -1, high: 1}", "so that one set of settings serves all games"),
        (f"  priority: {PRIORITIES.get(agent, '{}')}", "{} draws by TD error, and null uniformly"),
        dropped and (f"  storage: {{{dropped}}}", "only arrays can be stored"),
        goals and ("  hindsight:", "the env has goals, so learn from those that were reached too"),
        goals and ("    strategy: future", ""),
        reward_option and (f"    {reward_option}: true", REWARD_OPTIONS[reward_option]),
        pictured and ("    further_keys: {desired_image: observation}", "relabelled with the goal"),
    ]
