"""What a buffer must store and compute to give the batches that an agent declares. Loads no torch."""

from collections.abc import Mapping
from typing import Any

from distreplay.agents.batch_specs import BatchSpec, OfSteps, OfWindows
from distreplay.replay.options import Derived, Prioritized


def buffer_options(
    specs: Mapping[str, BatchSpec], own_priority: Prioritized, *, hindsight: bool = False, past_actions: int = 0
) -> dict[str, Any]:
    """Return options of `Spec.of`, for all but sequences: those also depend on the size of the agent's memory."""
    steps = [spec for spec in specs.values() if isinstance(spec, OfSteps)]
    running_return = any(spec.running_return for spec in steps)
    # A running return knows only the rewards that were stored, and not those of relabelled goals.
    return_to_go = any(spec.return_to_go for spec in steps) or (running_return and hindsight)
    return {
        "further_priorities": {name: own_priority for name, spec in specs.items() if spec.own_priority},
        "masks": next((spec.bootstrap_mask for spec in steps if spec.bootstrap_mask), None),
        "derived": Derived(return_to_go, past_actions),
        "running_return": running_return and not return_to_go,
        "window": max((spec.length for spec in specs.values() if isinstance(spec, OfWindows)), default=1),
    }
