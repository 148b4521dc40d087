"""This buffer as the `replay_buffer_class` of Stable-Baselines3's SAC, TD3, DDPG and DQN."""

import inspect
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers, type_aliases
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import get_device

from distreplay.agents.tensors import each_tensor
from distreplay.core.errors import InputError
from distreplay.replay import buffer
from distreplay.replay.options import Hindsight
from distreplay.replay.storage.drawing import DrawRequest
from distreplay.replay.writer import Writer

PIECE_STEPS = 16
HER_OPTIONS = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict", "env")


class ReplayBuffer(buffers.ReplayBuffer):
    """Stores a model's steps in a `distreplay.ReplayBuffer`, whose options go in `replay_buffer_kwargs`.

    It follows the `n_steps` and `gamma` of the model that builds it.
    `kind=ShardedReplay` puts the buffer on Ray. Stable-Baselines3 uses no importance weights and sends no
    priorities, so draws are uniform.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        kind: type[buffer.ReplayBuffer] = buffer.ReplayBuffer,
        *,
        handle_timeout_termination: bool = True,
        n_steps: int | None = None,
        **options: Any,
    ) -> None:
        if options.get("priority"):
            raise InputError("Stable-Baselines3 sends no priorities back, so they would never change. Remove priority.")
        if n_steps is not None and options.setdefault("n_step", n_steps) != n_steps:
            raise InputError("n_steps and n_step are two names for one option, and their values differ. Give one.")
        if her := [name for name in HER_OPTIONS if name in options]:
            raise InputError(
                f"{her[0]} is an option of HerReplayBuffer. Give this buffer hindsight=Hindsight(compute_reward, "
                "strategy, fraction), where n_sampled_goal=4 is a fraction of 0.8."
            )
        if model := _calling_model("_setup_model"):
            options.setdefault("n_step", model.n_steps)
            options.setdefault("gamma", model.gamma)
            _check_returns(model, options["n_step"], options["gamma"])
        if options.get("n_step", 1) != 1 and "gamma" not in options:
            raise InputError("n_step sums rewards in the buffer. Give the model's gamma in replay_buffer_kwargs too.")
        # The base classes' constructors would allocate arrays of their own, and refuse nested spaces and text.
        self.buffer_size, self.n_envs, self.device = buffer_size, n_envs, get_device(device)
        self.observation_space, self.action_space = observation_space, action_space
        self.pos, self.full, self.optimize_memory_usage = 0, False, False
        self.handle_timeout_termination = handle_timeout_termination
        if isinstance(action_space, spaces.Box):  # the model stores its actions scaled
            if (hindsight := options.get("hindsight")) and hindsight.compute_rewards:
                options["hindsight"] = _in_env_units(hindsight, action_space)
            action_space = spaces.Box(-1, 1, action_space.shape)
        self.replay = kind(observation_space, action_space, buffer_size, **options)
        self._writer = Writer(self.replay, n_envs, piece_steps=PIECE_STEPS)
        self._open = np.zeros(n_envs, bool)  # whether each env has an episode under way
        self._last: list[np.ndarray] = []  # the newest observations, from `_leaves`

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        continues, self._open = self._open, np.zeros(self.n_envs, bool)
        if continues.any():  # a new `learn` resets the envs unannounced
            for now, last in zip(self._leaves(obs), self._last, strict=True):
                continues &= (now == last).all(1)
        self._writer.reset(obs, ~continues)
        done = np.reshape(done, self.n_envs).astype(bool)
        timeout = [self.handle_timeout_termination and info.get("TimeLimit.truncated", False) for info in infos]
        truncated = done & np.array(timeout, bool)
        stored = [name for name in self.replay.spec.info if all(name in info for info in infos)]
        by_name = {name: [info[name] for info in infos] for name in stored}
        action = np.reshape(action, (self.n_envs, *(self.action_space.shape or ())))
        self._writer.step(action, next_obs, reward, done & ~truncated, truncated, by_name)
        self._open, self._last = ~done, self._leaves(next_obs)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        model = _calling_model("train")
        if model and model.replay_buffer is self:  # it may have been loaded, or assigned
            _check_returns(model, self.replay.spec.n_step, self.replay.spec.gamma)
        if not self.size():
            if self.replay.hindsight:
                raise InputError("Hindsight needs a whole episode first. Raise learning_starts above n_envs episodes.")
            self._open[:] = False
            self._writer.flush()  # learning starts before any env has filled a piece
        # VecNormalize divides each reward by a scale and clips it. Clipping at scale × bound first, and dividing the
        # n-step sum afterwards, gives the same, and lets the shards do the summing.
        scale, max_reward = 1.0, np.inf
        if env is not None and env.norm_reward:
            scale = float(env.unnormalize_reward(1.0))
            max_reward = scale * env.clip_reward
        batch = self.replay.draw(DrawRequest(max_reward=max_reward), batch_size, 0.0)

        def tensors(arrays: Any) -> Any:
            return each_tensor(lambda x: self.to_torch(x[:, None] if x.ndim == 1 else x, False), arrays, np.ndarray)

        is_dict = isinstance(batch.obs, dict)
        return (type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples)(
            observations=tensors(self._normalize_obs(batch.obs, env)),
            actions=tensors(batch.action.reshape(batch_size, -1)),
            next_observations=tensors(self._normalize_obs(batch.next_obs, env)),
            dones=tensors(batch.terminated.astype(np.float32)),
            rewards=tensors(batch.reward / scale),
            discounts=tensors(batch.discount) if self.replay.spec.n_step > 1 else None,
        )

    def size(self) -> int:
        return len(self.replay)

    def reset(self) -> None:
        raise InputError("This buffer cannot be emptied. Give the model a new one.")

    def _leaves(self, obs: Any) -> list[np.ndarray]:
        """Copy each stored array of the envs' observations, with one row for each env."""
        return [np.asarray(x).reshape(self.n_envs, -1).copy() for x in self.replay.spec.stored.flatten(obs).values()]


def hide_false_warning() -> None:
    """A model warns that a custom buffer ignores its `n_steps`, which is untrue of this one."""
    ReplayBuffer.__name__ = "distreplay.ReplayBuffer"  # the warning has the name, which their own class shares
    warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored .*`distreplay\.ReplayBuffer`")


hide_false_warning()


def _calling_model(method: str) -> OffPolicyAlgorithm | None:
    """Return the model whose method of that name has led to this call. It passes a buffer none of its settings."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == method and isinstance(model := frame.f_locals.get("self"), OffPolicyAlgorithm):
            return model
    return None


def _check_returns(model: OffPolicyAlgorithm, n_step: int, gamma: float) -> None:
    """Refuse returns that are not the model's. Its `n_steps` of 1 is the default, which leaves that to the buffer."""
    if model.n_steps not in (1, n_step):
        raise InputError(f"The model has n_steps={model.n_steps}, and its buffer {n_step}. Give both the same.")
    if n_step != 1 and gamma != model.gamma:
        raise InputError(
            f"The model has gamma={model.gamma}, and its buffer would discount n-step returns by {gamma}. "
            "Give both the same."
        )


def _in_env_units(hindsight: Hindsight, space: spaces.Box) -> Hindsight:
    """Give the functions that take actions the env's, and not the model's in -1..1."""
    functions = {name: getattr(hindsight, name) for name in ("compute_rewards", "compute_terminated")}
    unscaled: dict[str, Any] = {name: partial(_unscaled, call, space) for name, call in functions.items() if call}
    return replace(hindsight, **unscaled)


def _unscaled(function: Callable[..., Any], space: spaces.Box, actions: np.ndarray, next_obs: Any) -> Any:
    return function(space.low + (actions + 1) / 2 * (space.high - space.low), next_obs)
