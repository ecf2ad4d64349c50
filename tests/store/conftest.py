import time

import pytest


@pytest.fixture
def berlin(monkeypatch):
    """Local time is one hour ahead of UTC, and two in summer."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()
