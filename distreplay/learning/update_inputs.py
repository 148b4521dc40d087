"""The batches of one update as one value, for whatever records an update or stands in for it."""

from distreplay.agents.base import Agent, AnyBatch, Transitions, Update

Batches = tuple[Transitions, dict[str, AnyBatch]]  # the main batch, and any further ones by name


def eager_update(agent: Agent, batches: Batches) -> Update:
    """Make an update that reports only its own metrics. Earlier ones may be stale, and a record would freeze them."""
    agent.metrics.clear()
    main, further = batches
    return agent.update(main, **further)
