"""A worker's steps on their way to the shards: rows, learned rewards and first priorities."""
