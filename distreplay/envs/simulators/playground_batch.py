"""The JAX side of MuJoCo Playground's adapter: the states of many envs, and the compiled functions that move them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distreplay.core.errors import InputError

BROKEN = 3e38  # stands for NaN where the physics has blown up. It is an absurd reading, so that step is set aside.
POSE = ("qpos", "mocap_pos", "mocap_quat")

State = Any  # Playground's, with the envs on the first axis of its arrays
Levels = Mapping[str, Any]  # entries of the task's config, by dotted name


class Batch:
    """Episode k of env i begins from the key `fold_in(fold_in(PRNGKey(seed), i), k)`, whatever the other envs do.

    One call computes the next first state of every env, so most resets only pick from those.
    A `randomizer` gives each env a model of its own, at each seed.
    """

    _key: Any
    _episodes: np.ndarray  # that each env has begun
    _has_first: np.ndarray  # for each env, whether `_firsts` has its next first state
    _model: Any  # with a row for each env along `_model_axes`; None: the task's own
    _model_axes: Any

    def __init__(self, task: Any, config: Any, count: int, randomizer: Callable[..., Any] | None) -> None:
        self._task = task
        self._config = config
        self._count = count
        self._randomizer = randomizer
        self._levels: Levels = {}
        self._state: State = None
        self._firsts: State = None
        self._reset = jax.jit(self._first_states)
        self._step = jax.jit(self._next_states)
        self._pick = jax.jit(self._picked)
        self._seed(0)

    def obs_shapes(self) -> Any:
        return self._reset.eval_shape(self._key, self._episodes, self._model, self._levels).obs

    def reset(self, mask: np.ndarray, seed: int | None) -> Any:
        """Begin an episode in the envs of a mask. Returns the observations of all."""
        if seed is not None:
            self._seed(seed)
        if not self._has_first[mask].all():
            self._firsts = self._reset(self._key, self._episodes, self._model, self._levels)
            self._has_first = np.ones(self._count, bool)
        self._state = self._firsts if mask.all() else self._pick(mask, self._firsts, self._state)
        self._has_first = self._has_first & ~mask
        self._episodes = self._episodes + mask
        return self._state.obs

    def step(self, actions: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
        """Take actions that support DLPack. Returns the observations, rewards, terminations and metrics."""
        self._state, terminated = self._step(self._state, jnp.from_dlpack(actions), self._model, self._levels)
        return self._state.obs, self._state.reward, terminated, self._state.metrics

    def set(self, levels: Levels) -> None:
        """Change entries of the config. They become arguments of the compiled functions: only a new name compiles."""
        new = [name for name in levels if name not in self._levels]
        self._levels = {**self._levels, **{name: jnp.asarray(x, float) for name, x in levels.items()}}
        self._has_first = np.zeros(self._count, bool)
        for name in new:
            self._require_effect(name)

    def poses(self, count: int) -> dict[str, np.ndarray]:
        """What a renderer needs of the first envs."""
        return {name: np.asarray(getattr(self._state.data, name))[:count] for name in POSE}

    def _seed(self, seed: int) -> None:
        self._key = jax.random.PRNGKey(seed)
        self._episodes = np.zeros(self._count, np.uint32)
        self._has_first = np.zeros(self._count, bool)
        self._model = None
        self._model_axes = None
        if self._randomizer:
            keys = jax.random.split(jax.random.fold_in(self._key, self._count), self._count)
            self._model, self._model_axes = self._randomizer(self._task.mjx_model, keys)

    def _require_effect(self, name: str) -> None:
        """Refuse an entry that the task reads only as it is built, or reads as a Python number."""

        def play(level: Any) -> Any:
            levels = {**self._levels, name: level}
            state = self._first_states(self._key, self._episodes, self._model, levels)
            return self._next_states(state, jnp.zeros((self._count, self._task.action_size)), self._model, levels)

        try:
            traced = jax.make_jaxpr(play)(self._levels[name]).jaxpr
            is_read = any(variable is traced.invars[0] for equation in traced.eqns for variable in equation.invars)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            is_read = False
        if not is_read:
            raise InputError(
                f"env.schedule sets {name}, but the task fixes that as it is built or compiled. Set it in env.kwargs."
            )

    def _first_states(self, key: Any, episodes: Any, model: Any, levels: Levels) -> State:
        def first(env: Any, episode: Any, model: Any) -> State:
            with self._using(model, levels):
                return self._task.reset(jax.random.fold_in(jax.random.fold_in(key, env), episode))

        return _strongly_typed(jax.vmap(first, (0, 0, self._model_axes))(jnp.arange(self._count), episodes, model))

    def _next_states(self, states: State, actions: Any, model: Any, levels: Levels) -> tuple[State, Any]:
        repeats = self._config.get("action_repeat", 1)

        def step(state: State, action: Any, model: Any) -> State:
            reward = 0.0
            done = False
            with self._using(model, levels):
                for _ in range(repeats):
                    state = self._task.step(state, action)
                    reward += state.reward
                    done |= state.done != 0
            obs, reward = jax.tree.map(lambda x: _without_nan(x, done, BROKEN), (state.obs, reward))
            metrics = jax.tree.map(lambda x: _without_nan(x, done, 0.0), state.metrics)
            return state.replace(obs=obs, reward=reward, metrics=metrics), done

        return _strongly_typed(jax.vmap(step, (0, 0, self._model_axes))(states, actions, model))

    def _picked(self, mask: Any, firsts: State, states: State) -> State:
        def pick(first: Any, present: Any) -> Any:
            if present.shape[:1] != mask.shape:  # MuJoCo Warp's contacts, which all envs share and each step finds anew
                return present
            return jnp.where(mask.reshape(-1, *[1] * (present.ndim - 1)), first, present)

        return jax.tree.map(pick, firsts, states)

    @contextmanager
    def _using(self, model: Any, levels: Levels) -> Iterator[None]:
        """Inside, the task reads these traced values in the place of its own."""
        own_model = self._task.mjx_model
        own_levels = {name: self._config[name] for name in levels}
        with self._config.ignore_type():
            self._config.update_from_flattened_dict(levels)
            self._task._mjx_model = own_model if model is None else model
            try:
                yield
            finally:
                self._config.update_from_flattened_dict(own_levels)
                self._task._mjx_model = own_model


def _without_nan(values: Any, done: Any, instead: float) -> Any:
    """Playground ends an episode whose state has turned NaN."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    return jnp.where(done & ~jnp.isfinite(values), instead, values)


def _strongly_typed(values: Any) -> Any:
    """A state whose Python numbers have become arrays would compile the step a second time."""
    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype), values)
