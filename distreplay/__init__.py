"""Off-policy reinforcement learning on Ray, with exact sharded prioritized and hindsight replay."""
