"""One script a contender. Each runs in its own environment, and imports nothing of distreplay unless it is ours."""
