import pytest


@pytest.fixture
def hurried(monkeypatch):
    """A client that tries again at once."""
    for name in ("RETRY_SECONDS", "SEND_SECONDS", "BUSY_SECONDS"):
        monkeypatch.setattr(f"distreplay.client.link.{name}", 0.01)
