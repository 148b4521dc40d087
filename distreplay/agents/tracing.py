"""Lets an update take a path without NumPy or host reads while it is recorded for the compiler."""

from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def tracing() -> bool:
    """Whether the running update is being recorded, so that only its torch operations will be repeated."""
    return is_in_torch_dispatch_mode()
