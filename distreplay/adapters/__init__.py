"""The replay buffer in the shape that other libraries expect."""
