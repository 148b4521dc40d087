"""A shard's rows on disk, as a log of segments. Saves, checkpoints and the journal all write the same log."""
