"""The env loop, and its users: the worker, the evaluator and `collect`."""
