"""The ids that `benchmarks.envs` tries, from the packages' registries, in families of near-identical ones."""

import re
import warnings
from collections import defaultdict
from typing import NamedTuple

import gymnasium

ONE_GAME_OF = 10
# Words by which a robot's tasks differ in their rewards, sensors, goals or maps alone.
VARIANTS = re.compile(r"Dense|Sparse|_\w+|Rotate[A-Z]\w*|Rotate|Full")


class Task(NamedTuple):
    group: str  # its row of the table
    kind: str  # which plain loop plays it
    env_id: str

    @property
    def name(self):
        return self.env_id + " as a vector env" * (self.kind == "ale vector")


def families():
    """List the families. The first task of each stands for the others."""
    with warnings.catch_warnings(action="ignore"):
        return [*_registered(), *_envpool(), *_pettingzoo()]


def _grouped(tasks, family_of):
    found = defaultdict(list)
    for task in tasks:
        found[family_of(task.env_id)].append(task)
    return list(found.values())


def _registered():
    """A family is the versions of a name, newest first. In Gymnasium-Robotics it also has the `VARIANTS`."""
    own = {name for name in gymnasium.registry if not name.startswith(("distreplay/", "python/"))}
    import gymnasium_robotics  # noqa: F401

    robotics = {name for name in gymnasium.registry if not name.startswith(("distreplay/", "python/"))} - own
    import ale_py  # noqa: F401

    def newest_first(names):
        specs = (spec for name, spec in gymnasium.registry.items() if name in names)
        return [spec.id for spec in sorted(specs, key=lambda spec: -(spec.version or 0))]

    def unversioned(name):
        return re.sub(r"-v\d+$", "", name)

    older = {name for name in robotics if unversioned(name) in map(unversioned, own)}  # of Gymnasium's MuJoCo tasks
    yield from _grouped([Task("Gymnasium", "plain", name) for name in newest_first(own | older)], unversioned)
    tasks = [Task("Gymnasium-Robotics", "plain", name) for name in newest_first(robotics - older)]
    yield from _grouped(tasks, lambda name: VARIANTS.sub("", unversioned(name)))
    games = sorted(name for name in gymnasium.registry if name.startswith("ALE/"))
    for group, kind in (("ALE", "plain"), ("ALE, as vector envs", "ale vector")):
        for first in range(0, len(games), ONE_GAME_OF):
            yield [Task(group, kind, name) for name in games[first : first + ONE_GAME_OF]]


def _envpool():
    """A family is the tasks of one C++ class whose spaces have the same keys, types and numbers of axes."""
    import envpool
    from envpool.registration import registry

    def family_of(env_id):
        task = env_id.removeprefix("envpool:")
        try:
            spec = envpool.make_spec(task)
        except (ImportError, RuntimeError):  # it lacks a library, or needs arguments
            return registry.specs[task][:2]
        arrays = {**spec.state_array_spec, **spec.action_array_spec}
        forms = [(key, str(array.dtype), len(array.shape)) for key, array in arrays.items() if key[:4] != "info"]
        return *registry.specs[task][:2], *forms

    def group_of(task):
        return "EnvPool: " + registry.specs[task][0].removeprefix("envpool.").removeprefix("mujoco.").split(".")[0]

    tasks = [Task(group_of(task), "envpool", f"envpool:{task}") for task in envpool.list_all_envs()]
    return [sorted(family, key=lambda task: -int(task.env_id[-1])) for family in _grouped(tasks, family_of)]


def _pettingzoo():
    """Each parallel env is a family of its own, but for the Atari games, of which ten make one."""
    import mpe2  # noqa: F401
    import pettingzoo

    games = []
    for spec in pettingzoo.parallel_registry.values():
        package = f"pettingzoo.{spec.namespace}" if isinstance(spec.entry_point, str) else "mpe2"
        task = Task("PettingZoo and MPE2", "parallel", f"{package}.{spec.name}_v{spec.version}:parallel_env")
        if spec.namespace == "atari":
            games.append(task)
        else:
            yield [task]
    for first in range(0, len(games), ONE_GAME_OF):
        yield games[first : first + ONE_GAME_OF]
