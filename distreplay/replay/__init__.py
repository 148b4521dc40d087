"""The replay buffer. NumPy and Numba only."""
