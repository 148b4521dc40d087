"""Recording a policy's episodes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from distreplay.collecting.env_runner import EnvRunner
from distreplay.core.errors import InputError
from distreplay.core.scorer import Outcome
from distreplay.core.spaces import Space
from distreplay.core.values import as_numbers, from_torch, reshape_scalars
from distreplay.envs.action_mask import DEFAULT_KEY, fits
from distreplay.replay.episode import Episode


def record(
    runner: EnvRunner,
    policy: Callable[[Any], Any],
    episodes: int,
    seed: int,
    noise: float,
    max_steps: int,
    film: bool = False,
    on_step: Callable[[], None] = lambda: None,
) -> Iterator[tuple[Episode, Outcome]]:
    """Play episodes, and yield each with its outcome.

    For Box actions, `noise` is the deviation of Gaussian noise, as a share of half their range. For choices it is the
    rate of random ones. Each numeric entry that the info has at every step of an episode is kept, and any action
    mask there. With `film`, `extra["frames"]` holds the T+1 rendered frames.
    """
    obs, action = Space.of(runner.env.observation_space), Space.of(runner.env.action_space, "action")
    obs = obs.without(obs.non_arrays)
    parts, rng = runner.parts, np.random.default_rng(seed)
    leaf, noisy = parts.leaf, np.isin(np.arange(parts.leaf.low.size), parts.box_columns).reshape(parts.leaf.shape)
    scale = np.where(np.isfinite(leaf.high - leaf.low), (leaf.high - leaf.low) / 2, 1) * noisy
    runner.env.action_space.seed(seed)

    def act(now: Any) -> np.ndarray:
        chosen = reshape_scalars(as_numbers("The policy's action", parts.join(policy(now))), leaf.shape)
        if chosen.shape != leaf.shape or not np.isfinite(chosen).all():
            raise InputError(f"The policy returned {chosen!r}, but the env's action is {action}.")
        if noise and parts.continuous:
            chosen = np.clip(chosen + noise * scale * rng.standard_normal(leaf.shape), leaf.low, leaf.high)
        if (parts.choices or not noise) and rng.random() < noise:
            random = parts.join(runner.allowed(parts.random(1, rng)[0]))
            chosen = np.where(noisy, chosen, random) if parts.continuous else random
        return np.asarray(leaf.as_actions(chosen))

    def snapshot() -> dict[str, np.ndarray]:
        return {path: np.array(value) for path, value in obs.flatten(runner.obs).items()}

    for _ in range(episodes):
        runner.reset(int(rng.integers(2**32)))
        seen, actions, rewards, infos = [snapshot()], [], list[float](), []
        frames = [np.array(runner.env.render())] if film else []
        terminated = truncated = False
        masks: list[np.ndarray] | None = [] if fits(runner.env.action_space, runner.info.get(DEFAULT_KEY)) else None
        while not (terminated or truncated or len(rewards) >= max_steps):
            actions.append(act(runner.obs))
            _, reward, terminated, truncated, info = runner.step(parts.for_env(actions[-1].copy()))
            seen.append(snapshot())
            rewards.append(reward)
            on_step()
            if film and (frame := runner.env.render()) is not None:  # None: it has reset itself already
                frames.append(np.array(frame))
            if masks is not None and (fits(runner.env.action_space, mask := info.get(DEFAULT_KEY)) or terminated):
                masks.append(np.ones(parts.choices, np.int8) if mask is None else runner.flags(mask))
            values = {name: from_torch(value) for name, value in info.items()}
            infos.append(
                {k: np.array(v) for k, v in values.items() if isinstance(v, int | float | np.generic | np.ndarray)}
            )
        kept_info = [
            name
            for name, first in infos[0].items()
            if first.dtype.kind in "biuf" and all(name in i and i[name].shape == first.shape for i in infos)
        ]
        episode = Episode(
            obs=obs.nest({path: np.array([step[path] for step in seen]) for path in obs.leaves}),
            action=parts.for_env(np.array(actions)),
            reward=np.array(rewards),
            terminated=terminated,
            extra={"frames": frames} if film else {},
            info=({DEFAULT_KEY: np.array(masks)} if masks and len(masks) == len(rewards) else {})
            | {name: np.array([info[name] for info in infos]) for name in kept_info},
        )
        yield episode, runner.outcome()
