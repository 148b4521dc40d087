"""Adapters for batched simulators."""
