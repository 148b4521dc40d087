"""Algorithms and their networks. Importing this package, or its `settings`, loads no torch."""
