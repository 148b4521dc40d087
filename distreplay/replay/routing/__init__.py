"""Talking to many shards as to one buffer."""
