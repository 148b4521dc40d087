"""Writing a commented first config for an env, with settings chosen from its spaces."""

import json
import re
from dataclasses import replace

import yaml

from distreplay.agents.preprocessing.images import find_images, image_paths
from distreplay.checks.goals import check_steps
from distreplay.checks.preflight import prepare
from distreplay.checks.trial import open_trial
from distreplay.config.schema import load_config
from distreplay.core.actions import ActionParts
from distreplay.core.errors import InputError
from distreplay.core.scorer import SUCCESS_KEYS
from distreplay.envs.build import EnvFactory, GivesVectorEnv
from distreplay.envs.description import describe
from distreplay.envs.registry import is_vector_only
from distreplay.envs.rendering import use_headless_defaults
from distreplay.envs.settings import EnvSettings
from distreplay.envs.simulators.envpool import needed_settings

SMALL_IMAGE, SMALL_STATE, REPLAY_BYTES = 64, 16, 4_000_000_000
TRIAL_STEPS = 1000  # in which a rare penalty outside the reward function has a chance to show
SMALL_ENCODER = "kind: plain, channels: [16, 16], kernels: [3, 3], strides: [2, 2], latent: 50, layer_norm: true"
AGENTS = {
    "dqn": "for discrete actions from states",
    "btr": "for discrete actions from images and grids",
    "xqc": "for continuous actions",
    "tqc": "for continuous actions toward goals",
    "drq": "SAC for images",
    "sac": "for actions of several parts",
}
PRIORITIES = {"xqc": "null", "btr": "{alpha: 0.2, beta: 0, beta_final: 0}"}  # as in their papers
REWARD_OPTIONS = {  # of hindsight, in the order in which they are tried
    "residual": "the env's reward has a part, such as a penalty, that compute_reward lacks",
    "recompute": "the env's rewards disagree with compute_reward, so train on that function's alone",
}


def starter_config(env_id: str) -> str:
    """Return the text of a config that has passed the start-up checks."""
    use_headless_defaults()
    try:
        return _checked_text(env_id, is_vector_only(env_id))
    except GivesVectorEnv:
        return _checked_text(env_id, vector=True)


def _checked_text(env_id: str, vector: bool) -> str:
    errors = []
    for reward_option in (None, *REWARD_OPTIONS):
        text = _config_text(env_id, vector, reward_option)
        config = load_config(yaml.safe_load(text)).resolved()
        try:
            setup = prepare(config)
            if config.replay.hindsight and not reward_option:
                with open_trial(setup.factory) as trial:
                    check_steps(setup.replay, trial, TRIAL_STEPS)
            return text
        except InputError as error:
            errors.append(error)
            if not config.replay.hindsight:
                break
    raise errors[0]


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


def _factory(env_id: str, vector: bool) -> EnvFactory:
    """With the settings that some of EnvPool's tasks need, to have bounded actions or only legal ones."""
    factory = EnvFactory(EnvSettings(id=env_id, vector=vector))
    if not factory.settings.is_envpool:
        return factory
    return EnvFactory(replace(factory.settings, **needed_settings(factory.spec.kwargs["task"])))


def _config_text(env_id: str, vector: bool, reward_option: str | None) -> str:
    factory = _factory(env_id, vector)
    atari = "ale_py" in str(factory.spec.entry_point)
    with open_trial(factory) as trial:
        env = trial.description
        success = not trial.first_info().keys().isdisjoint(SUCCESS_KEYS)
    obs = env.obs
    action = env.action
    if action.action_mask and action.action_mask.from_info:
        obs = describe(factory.with_options(action_mask=None), "start-up check").obs
    goals = "compute_reward" in env.goal_functions and {"achieved_goal", "desired_goal"} <= obs.leaves.keys()
    kind = ActionParts(action).kind
    stored = obs.without(obs.non_arrays)
    images = find_images(stored, "auto", image_paths(stored))
    grids = any(image.is_grid for image in images.values())  # a random shift would change their meaning
    vectors = any(leaf.kind == "box" for path, leaf in stored.leaves.items() if path not in images)
    row = 84 * 84 if atari else max(sum(leaf.low.size * leaf.dtype.itemsize for leaf in stored.leaves.values()), 1)
    if images:
        small = not grids and min(min(image.size) for image in images.values()) < SMALL_IMAGE
    else:
        small = row <= 8 * SMALL_STATE
    if kind == "discrete":
        agent = "btr" if images else "dqn"
    elif kind == "mixed":
        agent = "sac"
    else:
        agent = "drq" if images and not grids else "tqc" if goals else "xqc"
    cameras = bool(images) and not grids
    dropped = ", ".join(f"{json.dumps(path)}: drop" for path in obs.non_arrays)
    quoted = env_id if re.fullmatch(r"[A-Za-z][\w./:-]*\w", env_id) else json.dumps(env_id)
    pictured = goals and {"desired_image", "observation"} <= obs.leaves.keys()
    gamma = 0.95 if goals or (images and small) else 0.99
    if agent == "xqc" and (limit := factory.spec.max_episode_steps):
        gamma = min(max(1 - 5 / limit, 0.95), gamma)  # as in its paper: a fifth of an episode ahead
    updates = 0.25 if atari or grids else 0.5 if kind == "discrete" else 2 if agent == "xqc" else 1
    mask = factory.settings.action_mask
    lines = [
        ("env:", f"observes {obs}; acts in {action}"),
        (f"  id: {quoted}", ""),
        vector and ("  vector: true", "one call steps all of a worker's envs"),
        (f"  kwargs: {json.dumps(factory.settings.kwargs)}", "for its constructor"),
        mask and (f"  action_mask: {mask}", "the legal actions"),
        mask is False and ("  action_mask: false", "its mask may allow no action, so it is only observed"),
        atari and ("  atari: true", "the standard preprocessing"),
        atari and ("  frame_stack: 4", ""),
        not (atari or vector or factory.spec.max_episode_steps)
        and ("  max_episode_steps: 1000", "it registers no limit"),
        ("agent:", ""),
        *_agent_lines(agent, small, cameras),
        vectors and agent == "tqc" and ("  normalize: true", "scale states by their running mean and deviation"),
        images and small and (f"  encoder: {{{SMALL_ENCODER}}}", "for small images"),
        images and small and ("  augment: [{name: shift, args: {pad: 2}}]", ""),
        ("run:", ""),
        (f"  env_steps: {100_000 if small else 1_000_000:_}", "the budget"),
        success and ("  stop_metric: success", "from the env's info"),
        (f"  stop_at: {0.95 if success else factory.spec.reward_threshold or 'null'}", "a score at which to stop"),
        ("replay:", ""),
        (f"  capacity: {max(min(REPLAY_BYTES // row // 1000, 1000), 2) * 1000:_}", "observations, over all shards"),
        ("  shards: 1", ""),
        (f"  gamma: {gamma:.3g}", "looks about 1 / (1 - gamma) steps ahead"),
        (f"  n_step: {1 if goals else 2 if agent == 'xqc' else 3}", ""),
        atari and ("  reward_clip: {low: -1, high: 1}", "so that one set of settings serves all games"),
        (f"  priority: {PRIORITIES.get(agent, '{}')}", "{} draws by TD error, and null uniformly"),
        dropped and (f"  storage: {{{dropped}}}", "only arrays can be stored"),
        goals and ("  hindsight:", "the env has goals, so learn from those that were reached too"),
        goals and ("    strategy: future", ""),
        reward_option and (f"    {reward_option}: true", REWARD_OPTIONS[reward_option]),
        pictured and ("    further_keys: {desired_image: observation}", "relabelled with the goal"),
        ("workers:", ""),
        ("  count: 1", "add more if the learner waits for env steps"),
        (f"  envs: {1 if agent == 'xqc' and not vector else 4}", "in each worker"),
        agent == "btr"
        and (f"  epsilon: {{start: 1, end: 0.01, steps: {5000 if small else 50_000:_}}}", "random actions"),
        ("learner:", ""),
        (f"  batch_size: {64 if images else 128 if small or agent == 'xqc' else 256}", ""),
        (f"  updates_per_step: {updates}", "null for no limit"),
        agent == "xqc" and ("  slack: 400", "the learner goes on while the worker collects"),
        ("eval:", ""),
        (f"  every_steps: {2000 if small else 20_000:_}", ""),
        (f"  episodes: {40 if success else 10}", ""),
    ]
    return "".join(
        f"{line[0]}  # {line[1]}\n" if line[1] else f"{line[0]}\n" for line in lines if isinstance(line, tuple)
    )
