"""Checking a dataset's episodes against a run's task, and converting them as the `demos` settings ask."""
