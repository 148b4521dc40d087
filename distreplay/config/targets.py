"""A return to stop at belongs to one task, so a config that names another task does not inherit it."""

import re
from collections.abc import Iterable
from typing import Any

from distreplay.config.nodes import Node, merge

_REGISTERED_ID = re.compile(r"([^:/]+)-v\d+$")


def merge_layer(root: Node, nodes: Iterable[Node], model: Any, presets_gave: list[Node]) -> None:
    """Merge a file or an override. If it changes the task, drop a return in `run.stop_at` that a preset gave.

    Otherwise an untrained policy would solve `halfcheetah_xqc env.id=HumanoidStandup-v5`, as it passes 5,000.
    """
    task = _task(root)
    target = _setting(root, "run", "stop_at")
    merge(root, nodes, model)
    if not task or _task(root) in (task, None) or target is not _setting(root, "run", "stop_at"):
        return
    metric = _setting(root, "run", "stop_metric")
    if any(node is target for node in presets_gave) and not (metric and metric.value == "success"):
        del root.children["run"].children["stop_at"]


def _task(root: Node) -> str | None:
    """`Hopper` for `envpool:Hopper-v5`. None for a class or a factory, which may build the same task."""
    env_id = _setting(root, "env", "id")
    found = _REGISTERED_ID.search(str(env_id.value).strip()) if env_id else None
    return found[1] if found else None


def _setting(root: Node, section: str, name: str) -> Node | None:
    return root.children[section].children.get(name) if section in root.children else None
