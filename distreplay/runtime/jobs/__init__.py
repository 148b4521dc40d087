"""Runs as jobs: on a cluster, in a sweep, or under SLURM."""
