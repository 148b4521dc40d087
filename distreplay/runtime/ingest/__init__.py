"""Taking steps from outside actors, and serving them the policy."""
