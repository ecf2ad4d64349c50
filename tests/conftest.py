import functools
import os
import sys
import threading
import time

import pytest
from hypothesis import settings

from condor_gpu_monitor.cli import main
from tests.support import schedule
from tests.support.fake_loop import FakeLoop

# Python 3.9 forks to start a command, and gRPC's fork handlers then crash the child of a test with a server.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.known")


# These few stay in `make check`, which has no time for the other tests that run a whole report.
_REPORTS_IN_CHECK = "test_allocation.py", "test_usage.py", "test_job.py"


def _runs_reports(item):
    return ("command" in item.fixturenames or item.path.name == "test_outputs.py") and not (
        item.path.name in _REPORTS_IN_CHECK or _is_in(item, "node", "pool", "platform")
    )


def _is_in(item, *tiers):
    return any(item.get_closest_marker(tier) for tier in tiers)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _runs_reports(item):
            item.add_marker(pytest.mark.reports)
        if os.geteuid() != 0 and _is_in(item, "pool", "platform"):
            item.add_marker(pytest.mark.skip(reason="real pools and packages need root"))
        if (retry := item.get_closest_marker("flaky")) and not retry.kwargs.get("reason"):
            raise pytest.UsageError(f"{item.nodeid} may be retried, but gives no reason=")
    if not hasattr(config, "workerinput"):
        return (yield)
    # The groups must be named before xdist looks, and pytest's own order must not replace ours.
    place = schedule.name_groups(items)
    yield
    items.sort(key=place)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test of the unit tier fails if it sleeps, in its fixtures too."""
    sleep = time.sleep

    def refuse(seconds):
        awaits_a_child = sys._getframe(1).f_globals["__name__"] == "subprocess"
        if seconds > 0 and threading.current_thread() is threading.main_thread() and not awaits_a_child:
            pytest.fail("a unit test must not sleep: use the fixture `loop`, or mark the test `node`")
        sleep(seconds)

    with pytest.MonkeyPatch.context() as patch:
        if not _is_in(item, "node", "pool", "platform"):
            patch.setattr(time, "sleep", refuse)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _parsers_are_made_once():
    """Making them anew would take a third of the time of the tests that run a command."""
    make = main.make_parser
    cached = functools.cache(make)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(main, "make_parser", lambda offered, loaded: cached((*offered,), (*loaded,)))
        yield


@pytest.fixture
def loop(monkeypatch):
    """A loop, a log and a clock that the test moves: see support/fake_loop.py."""
    fake = FakeLoop(monkeypatch)
    yield fake
    fake.close()


@pytest.fixture
def berlin(monkeypatch):
    """Local time is one hour ahead of UTC, and two in summer."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()
