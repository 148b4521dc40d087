"""Frozen encoders whose output is known."""


def mean_colour(channels=3, gain=1.0):
    return lambda frames: gain * frames.mean((2, 3))[:, :channels]


def shapeless():
    return lambda frames: frames
