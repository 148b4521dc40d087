"""Lets an update take a path without NumPy or host reads while it is recorded for the compiler."""

import torch


def tracing() -> bool:
    """Whether this thread's update is being recorded, so that only its torch operations will be repeated."""
    return torch._C._len_torch_dispatch_stack() > 0
