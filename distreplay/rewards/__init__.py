"""Rewards learned from video, and their pretraining."""
