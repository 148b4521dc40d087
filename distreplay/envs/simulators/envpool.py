"""EnvPool's tasks, which `env.id` names as `envpool:ID`."""

import warnings
from typing import Any

from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space


class Pool(VectorEnv):
    """An EnvPool that takes a seed in `reset`. EnvPool takes one only as it is built, so a seed builds it anew."""

    def __init__(
        self, task: str, num_envs: int, render_mode: str | None = None, rendered: int = 1, **kwargs: Any
    ) -> None:
        """`render` draws only the first `rendered` envs."""
        self._options = {"task_id": task, "env_type": "gymnasium", "num_envs": num_envs, **kwargs}
        if render_mode:
            self._options["render_mode"] = render_mode
        self._rendered = max(rendered, 1)
        self._pool = self._build()
        self.num_envs = num_envs
        self.config = self._pool.config
        self.metadata = self._pool.metadata
        self.render_mode = render_mode
        self.single_observation_space = self._pool.single_observation_space
        self.single_action_space = self._pool.single_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._pool.close()
            self._pool = self._build(seed=seed)
        return self._pool.reset()

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        return self._pool.render(list(range(self._rendered)))

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()

    def _build(self, **more: Any) -> Any:
        import envpool

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of the bounds in its own spaces
            pool = envpool.make(**self._options, **more)
            _ = pool.single_observation_space, pool.single_action_space
        return pool
