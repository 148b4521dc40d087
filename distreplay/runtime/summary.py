"""summary.json: how a run ended."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from distreplay.checkpoint.folder import RunFolder
from distreplay.checkpoint.store import Checkpoint
from distreplay.config.schema import Config
from distreplay.files import replace_file
from distreplay.runtime.ledger import Ledger


def write_summary(
    folder: RunFolder,
    config: Config,
    ledger: Ledger,
    last: Checkpoint | None,
    status: str,
    only_if_behind: bool = False,
) -> dict[str, Any]:
    score = ledger.last_score or {}
    summary: dict[str, Any] = {
        "status": status,
        "env_steps": ledger.env_steps,
        "updates": ledger.updates,
        "episodes": ledger.episodes,
        "seconds": round(ledger.seconds, 2),
        "first_update_seconds": ledger.first_update_seconds,
        "updates_per_second": ledger.updates / ledger.learning_seconds if ledger.learning_seconds else 0.0,
        "eval_return": score.get("eval_return"),
        "eval_success": score.get("eval_success"),
        "eval_at": score.get("updates" if config.offline else "env_steps"),
        "replay_size": sum(entry["size"] for entry in last.replay.stores) if last else 0,
        "restarts": sum(ledger.restarts.values()),
        "restarts_by_role": ledger.restarts,
        "lost_steps": ledger.lost_steps,
        "failed_saves": ledger.failed_saves,
    }
    if only_if_behind:  # the run may have been killed between its last checkpoint and its summary
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            written = json.loads(folder.summary.read_bytes())
            if all(written[name] == summary[name] for name in ("status", "env_steps", "updates", "eval_at")):
                return written
    replace_file(folder.summary, (json.dumps(summary, indent=2) + "\n").encode())
    return summary
