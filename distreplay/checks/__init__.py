"""What is tried before a run starts."""
