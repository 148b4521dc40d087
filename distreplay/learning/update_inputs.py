"""The batches of one update as one value, for whatever records an update or stands in for it."""

from distreplay.agents.base import Agent, AnyBatch, Transitions, Update

Batches = tuple[Transitions, dict[str, AnyBatch]]  # the main batch, and any further ones by name


def eager_update(agent: Agent, batches: Batches) -> Update:
    main, further = batches
    return agent.update(main, **further)
