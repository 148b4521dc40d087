"""What the adapters of Isaac Lab, ManiSkill and MuJoCo Playground share."""

import re
from collections.abc import Callable, Collection, Mapping
from importlib import metadata
from types import ModuleType
from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from distreplay.core.errors import InputError
from distreplay.core.imports import described, import_module, searched
from distreplay.core.validation import suggestion


class Simulator(VectorEnv):
    """A batched simulator as a vector env. It takes and gives torch tensors, on the simulator's device."""

    max_episode_steps: int | None
    attribute_owners: list[Any]  # in each of which `env.schedule` sets its attributes

    def _describe(self, num_envs: int, obs: Space, action: Space, autoreset: AutoresetMode, dt: float) -> None:
        """`obs` and `action` are the spaces of one env, and `dt` the seconds of a step."""
        self.num_envs = num_envs
        self.single_observation_space = obs
        self.single_action_space = action
        self.action_space = batch_space(action, num_envs)
        self.observation_space = batch_space(obs, num_envs)
        self.metadata = {**self.metadata, "autoreset_mode": autoreset, "render_fps": 1 / dt}


def import_simulator(module: str, package: str, extra: str, least: str, below: str) -> ModuleType:
    """Import a simulator's module. Its `package` must be installed, in a version from `least` and under `below`."""
    way_out = f'Run `pip install ".[{extra}]"` in the distreplay clone.'
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InputError(
            f"An env.id that starts with {extra}: needs {package}, which is not installed. {way_out}"
        ) from None
    if not _release(least) <= _release(version) < _release(below):
        raise InputError(
            f"An env.id that starts with {extra}: needs {package} from {least} and below {below}, but {version} is "
            f"installed. {way_out}"
        )
    try:
        return import_module(module)
    except Exception as error:
        raise InputError(f"{package} {version} cannot be imported: {described(error)}. {way_out}") from None


def registered_name(task: str) -> str:
    """Return a task's name. For `module:name`, it first imports the module, which registers a task of the user's."""
    module, _, name = task.rpartition(":")
    try:
        if module:
            import_module(module)
    except Exception as error:
        raise InputError(
            f"env.id names the module {module}, which cannot be imported: {described(error)}. It is looked for among "
            f"the installed ones, and in {searched()}."
        ) from None
    return name


def require_task(name: str, tasks: Collection[str], simulator: str) -> None:
    if name not in tasks:
        advice = suggestion(name, tasks) or " For your own, write module:name, with the module that registers it."
        raise InputError(f"env.id names {name!r}, which is not one of the tasks of {simulator}.{advice}")


def map_leaves(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to the leaves of values that are dicts nested alike, or are leaves themselves."""
    if isinstance(values[0], Mapping):
        return {key: map_leaves(function, *(value[key] for value in values)) for key in values[0]}
    return function(*values)


def by_dotted_name(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts: `{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    flat = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        flat.update(by_dotted_name(value, f"{name}.") if isinstance(value, Mapping) else {name: value})
    return flat


def _release(version: str) -> list[int]:
    """The numbers that a version starts with: those of 3.0.0b22 are 3, 0 and 0."""
    return [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
