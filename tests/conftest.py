import os
import time

import pytest
from hypothesis import settings

# Python 3.9 forks to start a command, and gRPC's fork handlers then crash the child of a test with a server.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.known")


def pytest_collection_modifyitems(items):
    if os.geteuid() != 0:
        for item in items:
            if item.get_closest_marker("pool"):
                item.add_marker(pytest.mark.skip(reason="a real pool needs root"))


@pytest.fixture
def berlin(monkeypatch):
    """Local time is one hour ahead of UTC, and two in summer."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()
