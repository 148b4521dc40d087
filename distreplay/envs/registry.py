"""Finding the `EnvSpec` of an env id, and importing whatever registers it."""

import contextlib
import inspect
import io
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from importlib.metadata import entry_points
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from distreplay.core.errors import InputError
from distreplay.core.imports import described, import_module, import_path, searched
from distreplay.core.validation import suggestion
from distreplay.envs.settings import ADAPTERS, ENVPOOL, names_simulator
from distreplay.envs.simulators.egl import load_egl_first

FACTORIES = "python"  # the namespace of the functions that `register_factory` is given
# Packages that register envs on import, and the ids that are known to be theirs.
_PROVIDERS = {
    "gymnasium_robotics": re.compile("Fetch|Hand|PointMaze|AntMaze|Adroit|FrankaKitchen"),
    "ale_py": re.compile(r"ALE/|\w+NoFrameskip-"),
}
# The extra that brings each optional module.
_EXTRAS = {
    "gymnasium_robotics": "robotics",
    "ale_py": "atari",
    "mujoco": "mujoco",
    "imageio": "mujoco",
    "pygame": "video",
    "cv2": "video",
    "envpool": "envpool",
}


def find_env(env_id: str) -> tuple[EnvSpec, list[str]]:
    """Return the id's spec, in a form that another process can build, and the modules that it must import first."""
    prefix, colon, name = env_id.strip().rpartition(":")
    if colon and not all(part.isidentifier() for part in prefix.split(".")):
        raise InputError(f"env.id is {env_id!r}. Write Name-v0, or module:Name-v0 with a module to import.")
    modules = [prefix] if prefix else []
    if prefix:
        module = load_module(prefix, env_id)
        if name.isidentifier() and (hasattr(module, name) or _lookup(name) is None):
            make = import_path(env_id.strip(), "env.id")
            entry, needed = (make, []) if prefix == "__main__" else (env_id.strip(), modules)
            return EnvSpec(name, entry, disable_env_checker=True), needed
    for provider, ids in _PROVIDERS.items():
        if ids.match(name) and (_lookup(name) is None or provider in sys.modules):
            load_module(provider, env_id)
            modules.append(provider)
    if _lookup(name) is None and not modules:
        # The providers have more ids than the patterns know, and a mistyped one matches none.
        for provider in filter(find_spec, _PROVIDERS):
            load_module(provider, env_id)
            if _lookup(name):
                modules.append(provider)
                break
    if _lookup(name) is None:
        # Some packages, such as MinAtar, register their namespace only through an entry point, which Gymnasium ignores.
        for plugin in entry_points(group="gymnasium.envs", name=name.partition("/")[0]):
            plugin.load()()
    if (spec := _lookup(name)) is None:
        raise InputError(f"env.id {env_id!r} is not a registered env. {_suggest(name)}")
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # A worker has another __main__. cloudpickle sends the class itself.
        spec = replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    return spec, [module for module in modules if module != "__main__"]


def find_vector_env(env_id: str) -> tuple[EnvSpec, list[str]]:
    """Like `find_env`, for `env.vector`. The spec has a `vector_entry_point` if the env has a vector form."""
    if env_id.strip().startswith(ENVPOOL):
        return _envpool_spec(env_id), []
    if names_simulator(env_id):
        return _adapter_spec(env_id.strip()), []
    spec, modules = find_env(env_id)
    if spec.id not in gymnasium.registry or spec.namespace == FACTORIES or spec.entry_point == env_id.strip():
        return replace(spec, vector_entry_point=spec.entry_point), modules  # type: ignore[arg-type]
    if isinstance(spec.vector_entry_point, str) and spec.vector_entry_point.startswith("__main__:"):
        spec = replace(spec, vector_entry_point=load_env_creator(spec.vector_entry_point))  # type: ignore[arg-type]
    return spec, modules


def is_vector_only(env_id: str) -> bool:
    """Whether an id is a vector env: it is a simulator's, is registered only so, or its factory needs `num_envs`."""
    if names_simulator(env_id) or (entry := find_env(env_id)[0].entry_point) is None:
        return True
    if entry != env_id.strip():
        return False
    count = inspect.signature(import_path(env_id.strip(), "env.id")).parameters.get("num_envs")
    return count is not None and count.default is count.empty


def register_factory(make: Callable[..., Any]) -> str:
    """Register a function that builds an env, and return its id. The id also works in this process's actors."""
    name = f"{FACTORIES}/" + re.sub(r"\W", "", getattr(make, "__name__", type(make).__name__))
    gymnasium.registry[name] = EnvSpec(name, make, disable_env_checker=True)
    return name


def load_module(module: str, env_id: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        with contextlib.ExitStack() as quiet:
            if package in _PROVIDERS:
                quiet.enter_context(contextlib.redirect_stderr(io.StringIO()))
                quiet.enter_context(warnings.catch_warnings(action="ignore"))
            imported = import_module(module)
    except Exception as error:
        if advice := install_advice(error):
            raise InputError(f"env.id {env_id!r} needs {advice}") from None
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise InputError(
                f"env.id {env_id!r} needs the module {module}, which is not installed or in {searched()}. "
                "Install it on every node, or put it beside the config."
            ) from None
        raise InputError(f"env.id {env_id!r} cannot be imported: {described(error)}") from None
    if module == "ale_py":  # its banner comes from C++, when the first emulator starts
        imported.ALEInterface.setLoggerMode(imported.LoggerMode.Error)
    return imported


def install_advice(error: BaseException) -> str | None:
    """Say which package is missing and how to get it, to follow the word "needs". None for any other error."""
    cause = error if isinstance(error, ImportError) else error.__cause__ or error.__context__
    module = (cause.name or "").partition(".")[0] if isinstance(cause, ModuleNotFoundError) else ""
    if extra := _EXTRAS.get(module):
        return f'{module}, from the {extra} extra. Run `pip install ".[{extra}]"` in the distreplay clone.'
    if isinstance(error, gymnasium.error.DependencyNotInstalled):
        return f"a package that is missing: {error}"
    return None


def _envpool_spec(env_id: str) -> EnvSpec:
    task = env_id.strip().removeprefix(ENVPOOL)
    load_egl_first()
    envpool = load_module("envpool", env_id)
    if task not in (tasks := envpool.list_all_envs()):
        advice = suggestion(task, tasks) or " envpool.list_all_envs() lists them."
        raise InputError(f"env.id {env_id!r} is not one of EnvPool's tasks.{advice}")
    try:
        defaults = envpool.make_spec(task).config
    except ImportError as error:
        raise InputError(f"env.id {env_id!r} needs a package that is missing: {error}") from None
    except RuntimeError:  # it needs env.kwargs, as VizdoomCustom-v1 does
        defaults = None
    spec = EnvSpec(
        "envpool/task",
        reward_threshold=getattr(defaults, "reward_threshold", None),
        max_episode_steps=getattr(defaults, "max_episode_steps", None),
        kwargs={"task": task},
        vector_entry_point="distreplay.envs.simulators.envpool:Pool",
    )
    spec.id = f"{ENVPOOL}{task}"  # which Gymnasium would refuse, if it has a slash or a space
    return spec


def _adapter_spec(env_id: str) -> EnvSpec:
    """The adapter looks for its simulator and the task as it is built, since some cannot be imported before."""
    name, _, task = env_id.partition(":")
    entry = f"distreplay.envs.simulators.{name}:{ADAPTERS[name]}"
    spec = EnvSpec(f"{name}/task", kwargs={"task": task}, vector_entry_point=entry)
    spec.id = env_id
    return spec


def _lookup(name: str) -> EnvSpec | None:
    """Look an id up in the registry. As in Gymnasium, an id without a version means the newest."""
    versions = (spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == name)
    return gymnasium.registry.get(name) or max(versions, key=lambda spec: spec.version or 0, default=None)


def _suggest(name: str) -> str:
    def stem(env_id: str) -> str:
        return re.sub(r"^.*/|-v\d+$", "", env_id.lower())

    close = get_close_matches(stem(name), {stem(known) for known in gymnasium.registry}, n=2, cutoff=0.7)
    if stem(name) in close:
        close = [stem(name)]
    guesses = [known for match in close for known in gymnasium.registry if stem(known) == match]
    if guesses:
        return f"Did you mean {' or '.join(guesses[:4])}?"
    return "For an env of your own, write module:Class, or module:Name-v0 with the module that registers it."
