"""One script for each figure in the docs. Run them from the clone, as `python -m benchmarks.NAME`."""
