import pytest
import torch

from tests.support.fake_cuda import fake_cuda


@pytest.fixture
def fake():
    with fake_cuda() as gpu:
        yield gpu


@pytest.fixture
def is_real():
    """Give the test a GPU: this machine's, or else the fake one."""
    if torch.cuda.is_available():
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield True
    else:
        with fake_cuda():
            yield False
