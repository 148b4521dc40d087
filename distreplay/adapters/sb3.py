"""This buffer as the `replay_buffer_class` of Stable-Baselines3's SAC, TD3, DDPG and DQN."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers, type_aliases

from distreplay.errors import InputError
from distreplay.replay import buffer
from distreplay.replay.writer import Recorder

PIECE_STEPS = 16


class ReplayBuffer(buffers.ReplayBuffer):
    """Stores a model's steps in a `distreplay.ReplayBuffer`, whose options go in `replay_buffer_kwargs`.

    Give `gamma` there too, the same as the model's, for an `n_step` above 1. `kind=ShardedReplay` puts it on Ray.
    Stable-Baselines3 uses no importance weights and sends no priorities, so draws are uniform.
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
        **options: Any,
    ) -> None:
        if options.get("priority"):
            raise InputError("Stable-Baselines3 sends no priorities back, so they would never change. Remove priority.")
        if options.get("n_step", 1) > 1 and "gamma" not in options:
            raise InputError("n_step sums rewards in the buffer. Give the model's gamma in replay_buffer_kwargs too.")
        buffers.BaseBuffer.__init__(self, buffer_size, observation_space, action_space, device, n_envs)
        if isinstance(action_space, spaces.Box):  # the model stores its actions scaled
            action_space = spaces.Box(-1, 1, action_space.shape)
        self.optimize_memory_usage, self.handle_timeout_termination = False, True
        self.replay = kind(observation_space, action_space, buffer_size, **options)
        self._recorders = [Recorder(self.replay.plan, self.replay.new_episode_id, PIECE_STEPS) for _ in range(n_envs)]
        self._last: list[Any] = [None] * n_envs  # each env's newest observation

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        actions = np.reshape(action, (self.n_envs, *(self.action_space.shape or ())))
        for i, recorder in enumerate(self._recorders):
            now, then, ended = _of(obs, i), _of(next_obs, i), []
            if not recorder.is_open or not _equal(now, self._last[i]):  # a new `learn` resets the envs unannounced
                ended.append(recorder.end())
                recorder.begin(now)
            truncated = bool(done[i] and infos[i].get("TimeLimit.truncated"))
            ended.append(recorder.step(actions[i], then, reward[i], done[i] and not truncated, truncated, infos[i], {}))
            self._last[i] = then
            for episode in filter(None, ended):
                self.replay.add(episode)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if not self.size():
            if self.replay.hindsight:
                raise InputError("Hindsight needs a whole episode first. Raise learning_starts above n_envs episodes.")
            for episode in filter(None, [recorder.end() for recorder in self._recorders]):
                self.replay.add(episode)  # learning starts before any env has filled a piece
        batch = self.replay.sample(batch_size)
        is_dict, tensor = isinstance(batch.obs, dict), self.to_torch

        def observations(obs: Any) -> Any:
            obs = self._normalize_obs(obs, env)
            return {key: tensor(_rows(x), False) for key, x in obs.items()} if is_dict else tensor(_rows(obs), False)

        return (type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples)(
            observations=observations(batch.obs),
            actions=tensor(batch.action.reshape(batch_size, -1), False),
            next_observations=observations(batch.next_obs),
            dones=tensor(batch.terminated.astype(np.float32)[:, None], False),
            rewards=tensor(self._normalize_reward(batch.reward[:, None], env), False),
            discounts=tensor(batch.discount[:, None], False) if self.replay.spec.n_step > 1 else None,
        )

    def size(self) -> int:
        return len(self.replay)

    def reset(self) -> None:
        raise InputError("This buffer cannot be emptied. Give the model a new one.")


def _of(obs: Any, i: int) -> Any:
    return {key: np.array(value[i]) for key, value in obs.items()} if isinstance(obs, dict) else np.array(obs[i])


def _equal(first: Any, second: Any) -> bool:
    return (
        all(map(_equal, first.values(), second.values())) if isinstance(first, dict) else np.array_equal(first, second)
    )


def _rows(x: np.ndarray) -> np.ndarray:
    return x[:, None] if x.ndim == 1 else x
