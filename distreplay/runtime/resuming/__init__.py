"""Keeping a resumed run to its task: what may change, what has changed, and how to start a new run instead."""
