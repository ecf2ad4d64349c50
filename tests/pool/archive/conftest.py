import pytest

from tests.pool.reports.conftest import command  # noqa: F401


@pytest.fixture
def load(command):  # noqa: F811
    """Loads ads into the folder `archive`, as a history file of this name."""

    def load(ads, name="history"):
        return command("archive", "update", "--archive", "archive", "--history-file", command.file(ads, name))

    return load


@pytest.fixture
def report(command):  # noqa: F811
    """A report from the folder `archive`, as JSON."""
    return lambda *words: command("report", *words, "--json", "--archive", "archive")
