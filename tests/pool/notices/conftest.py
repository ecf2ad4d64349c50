import pytest

from tests.pool.notices.site import Site
from tests.pool.reports.conftest import command  # noqa: F401


@pytest.fixture
def site(command, monkeypatch):  # noqa: F811
    return Site(command, monkeypatch)
