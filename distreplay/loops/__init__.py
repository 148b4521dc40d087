"""Rollout, learning and evaluation: plain classes that know nothing of Ray."""
