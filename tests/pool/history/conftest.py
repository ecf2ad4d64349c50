from tests.pool.reports.conftest import command  # noqa: F401
