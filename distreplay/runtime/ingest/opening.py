"""Making a run's ingest server from its setup."""

import os
from functools import partial

from distreplay.agents.critic_only import paths_under
from distreplay.checks.ingest_limits import IngestLimits
from distreplay.checks.preflight import Setup
from distreplay.client.protocol import RunDescription, tensor_name
from distreplay.rewards.episodes import label_episode
from distreplay.rewards.labeller import embedder
from distreplay.runtime.ingest.messages import MessageReader
from distreplay.runtime.ingest.served_policy import ServedPolicy
from distreplay.runtime.ingest.server import IngestServer
from distreplay.runtime.ingest.site import Site


def make_server(setup: Setup, site: Site, folder: os.PathLike[str]) -> IngestServer:
    assert setup.config.ingest
    policy = ServedPolicy(setup.agent, check=not site.life)
    limits = IngestLimits(setup)
    run = describe(setup, site, limits, policy.memory_size)
    label = partial(label_episode, plan=setup.reward, embed=embedder(setup.reward)) if setup.reward else None
    reader = MessageReader(setup.replay, run, label)
    return IngestServer(
        setup.config.ingest, site=site, run=run, limits=limits, reader=reader, policy=policy, folder=folder
    )


def describe(setup: Setup, site: Site, limits: IngestLimits, memory_size: int) -> RunDescription:
    spec = setup.replay.spec
    fields = {
        tensor_name(space, path): setup.replay.layout.fields[f"{space.root}/{path}"]
        for space in (spec.stored, spec.action)
        for path in space.leaves
    }
    return RunDescription(
        obs=spec.stored,
        action=setup.agent.action,
        info={name: shape for name, (shape, _) in spec.info.items()},
        track=setup.config.run.track,
        memory_size=memory_size,
        piece_steps=limits.piece_steps,
        history=spec.history,
        lookahead=spec.lookahead,
        success=setup.config.env.success,
        max_message_bytes=limits.request_bytes,
        id=site.run_id,
        began_without_id=site.began_without_id,
        max_episode_steps=limits.max_episode_steps,
        storage={name: one.dtype.name for name, one in fields.items() if one.leaf and one.dtype != one.leaf.dtype},
        stacks=tuple(name for name, one in fields.items() if one.stack),
        may_lack_masks=setup.may_lack_masks,
        takes_compressed=True,
        critic_only=paths_under(setup.agent.settings.critic_only, setup.agent.obs),
    )
