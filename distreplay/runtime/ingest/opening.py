"""Making a run's ingest server from its setup."""

import ipaddress
import logging

from distreplay.checkpoint.folder import RunFolder
from distreplay.client.protocol import RunDescription
from distreplay.runtime.checks.preflight import Setup
from distreplay.runtime.ingest.messages import MessageReader
from distreplay.runtime.ingest.served_policy import ServedPolicy
from distreplay.runtime.ingest.server import IngestServer
from distreplay.runtime.ingest.token import find_token

log = logging.getLogger(__name__)


def make_server(setup: Setup, folder: RunFolder) -> IngestServer:
    config, plan, spec, policy = setup.config, setup.replay, setup.replay.spec, ServedPolicy(setup.agent)
    assert config.ingest
    step_bytes = 4 * policy.memory_size + 64
    step_bytes += sum(
        leaf.low.size * leaf.dtype.itemsize for space in (spec.stored, spec.action) for leaf in space.leaves.values()
    )
    fitting = config.ingest.max_message_bytes // 2 // step_bytes - spec.history - spec.lookahead
    run = RunDescription(
        obs=spec.stored,
        action=setup.agent.action,
        info={name: shape for name, (shape, _) in spec.info.items()},
        track=config.run.track,
        memory_size=policy.memory_size,
        piece_steps=plan.piece_steps(min(config.workers.piece_steps, fitting)),
        history=spec.history,
        lookahead=spec.lookahead,
        success=config.env.success,
        max_message_bytes=config.ingest.max_message_bytes,
    )
    server = IngestServer(config.ingest, run, MessageReader(plan, run), policy, find_token(folder))
    if not config.ingest.certificate and not _is_loopback(config.ingest.host):
        log.warning("The token and the steps reach %s unencrypted. Set ingest.certificate and ingest.key.", server.url)
    return server


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
