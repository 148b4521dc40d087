"""Watching an update for a count in Python, which stands still once the update is compiled or captured.

Two traces would not tell: a copy to the target in every 1,000th update is in neither.
"""

from typing import Any

import numpy as np

from distreplay.agents.base import Agent

NUMBERS = int, float, np.number
MOST_ENTRIES = 64  # of a list or an array among the attributes, that are looked at


class PythonState:
    """Make it just before an update. Each method returns the reason that no record can stand for it, or None."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._before = _numbers(agent)

    def after_reading_the_count(self) -> str | None:
        """Call it when the update reads `updates`. The package's `phase` covers only `QAgent.due`, which is unseen."""
        has_own_phase = not self._agent.phase.__module__.startswith("distreplay.")
        return None if has_own_phase else "it reads `updates` in Python, with no `phase` of its own,"

    def after_the_update(self) -> str | None:
        now = _numbers(self._agent)
        changed = (name for name, value in now.items() if self._before.get(name, value) != value)
        name = next(changed, None)
        return name and f"it changes the number `{name}` in Python"


def _numbers(agent: Agent) -> dict[str, str]:
    """The numbers among the attributes of the agent's modules, and one level within those, as text by name."""
    values: dict[str, Any] = {}
    for prefix, module in agent.named_modules():
        for attribute, value in vars(module).items():
            name = f"{prefix}.{attribute}".lstrip(".")
            values[name] = value
            values |= {f"{name}.{key}": entry for key, entry in _entries(value).items()}
    return {name: repr(value) for name, value in values.items() if isinstance(value, NUMBERS)}


def _entries(value: Any) -> dict[Any, Any]:
    if isinstance(value, np.ndarray):
        return dict(enumerate(value.flat[:MOST_ENTRIES]))
    if isinstance(value, list):
        return dict(enumerate(value[:MOST_ENTRIES]))
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})
