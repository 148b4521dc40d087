"""One script for each figure in docs/benchmarks.md. Run them from the clone, as `python -m benchmarks.NAME`."""
