"""Fuzzers and other long runs that feed the product damaged input."""
