"""summary.json: how a run ended."""

import contextlib
import json
import shlex
from collections.abc import Sequence
from typing import Any

from distreplay.checkpoint.folder import RunFolder
from distreplay.config.schema import Config
from distreplay.core.files import replace_file
from distreplay.replay.journal.segment import Entry
from distreplay.runtime.driver.best_policy import BestPolicy
from distreplay.runtime.driver.counters import Counters
from distreplay.runtime.jobs.status import RunStatus


def write_summary(
    folder: RunFolder,
    config: Config,
    counters: Counters,
    best: BestPolicy,
    stores: Sequence[Entry],
    status: RunStatus,
    keep_if_current: bool = False,
) -> dict[str, Any]:
    score = counters.last_score or {}
    summary: dict[str, Any] = {
        "status": status.value,
        "env_steps": counters.env_steps,
        "updates": counters.updates,
        "episodes": counters.episodes,
        "seconds": round(counters.seconds, 2),
        "first_update_seconds": counters.first_update_seconds,
        "updates_per_second": counters.updates / counters.learning_seconds if counters.learning_seconds else 0.0,
        "eval_return": score.get("eval_return"),
        "eval_success": score.get("eval_success"),
        "eval_at": score.get("updates" if config.offline else "env_steps"),
        **_test_entries(folder, config, best),
        "replay_size": sum(entry["size"] for entry in stores),
        "restarts": sum(counters.restarts.values()),
        "restarts_by_role": counters.restarts,
        "lost_steps": counters.lost_steps,
        "set_aside_steps": counters.set_aside + sum(entry.get("set_aside", 0) for entry in stores),
        "failed_saves": counters.failed_saves,
        "skipped_evaluations": counters.skipped_evaluations,
    }
    if keep_if_current:  # the run may have been killed between its last checkpoint and its summary
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            written = json.loads(folder.summary.read_bytes())
            same = all(written[name] == summary[name] for name in ("status", "env_steps", "updates", "eval_at"))
            if same and written.get("test_return") == summary["test_return"]:
                return summary | written
    replace_file(folder.summary, (json.dumps(summary, indent=2) + "\n").encode())
    return summary


def _test_entries(folder: RunFolder, config: Config, best: BestPolicy) -> dict[str, Any]:
    test = best.test or {}
    names = "return", "return_interval", "success", "success_interval", "episodes"
    entries = {f"test_{name}": test.get(name) for name in names}
    entries["test_at"] = best.row["updates" if config.offline else "env_steps"] if best.row and test else None
    entries["test_note"] = None if test else _how_to_test(folder, config)
    return entries


def _how_to_test(folder: RunFolder, config: Config) -> str:
    command = f"distreplay eval {shlex.quote(folder.name)}"
    if config.env.spaces:
        command += " env.spaces=null env.id=YOUR_ENV"
    return f"The best policy has had no test on fresh episodes. Play one with: {command}"
