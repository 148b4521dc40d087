"""Pendulum for the soak. Every worker imports this, and so keeps a journal of what the shards acknowledged."""

import json
import logging
import os
from pathlib import Path

import gymnasium

from benchmarks.soak import fingerprints

gymnasium.register("SoakPendulum-v0", gymnasium.spec("Pendulum-v1").entry_point, max_episode_steps=200)


class Journal(logging.Handler):
    def emit(self, record):
        line = {"shard": record.shard, "key": record.key, "sent_at": record.sent_at, "rows": fingerprints(record.rows)}
        with Path(os.environ["SOAK_JOURNALS"], f"{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")


receipts = logging.getLogger("distreplay.receipts")
receipts.setLevel(logging.DEBUG)
receipts.propagate = False
receipts.addHandler(Journal())
