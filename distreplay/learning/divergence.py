"""Telling a diverged agent from one that rightly holds infinite values."""

import numpy as np

from distreplay.agents.base import LEARNER, OBJECTS, Agent
from distreplay.core.snapshot import Arrays


class DivergenceCheck:
    """Finds NaN and infinity in an agent's state, where the freshly built agent has none.

    Buffers and attached objects may also become infinite later, as a mask or a running minimum does.
    """

    def __init__(self, agent: Agent) -> None:
        built = {name: x for name, x in agent.state_dict().items() if x.is_floating_point()}
        self._nan = {name for name, x in built.items() if x.isnan().any()}
        self._infinite = {name for name, x in built.items() if x.isinf().any()}
        self._infinite |= {name for name, _ in agent.named_buffers(remove_duplicate=False)}

    def first_bad(self, arrays: Arrays) -> str | None:
        """The name of the first array that has diverged, in a result of `weights()` or `state()`."""
        for name, array in arrays.items():
            if np.isfinite(array).all() or name.startswith(OBJECTS):
                continue
            short = name.removeprefix(LEARNER)
            if (short not in self._nan and np.isnan(array).any()) or (
                short not in self._infinite and np.isinf(array).any()
            ):
                return name
        return None
