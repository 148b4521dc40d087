"""What a run leaves in its folder. The formats are in docs/checkpoints.md."""
