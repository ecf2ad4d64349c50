import pytest

from condor_gpu_monitor.node.runtime.log import Log


@pytest.fixture
def log(loop, tmp_path):
    log = Log(str(tmp_path / "log"))
    log.text = (tmp_path / "log").read_text
    return log


def caught(action):
    with pytest.raises(Exception) as raised:
        action()
    return raised.value


def divide():
    return 1 / 0


def test_a_flapping_fault_does_not_flood_the_log(log, loop):
    for number in range(1000):
        log.problem("GPU 0", f"error {number}\nsecond line")
    log.problem("GPU 1", "lost")
    lines = log.text().splitlines()
    assert len(lines) == 7 and lines[-1].endswith("GPU 1: lost")
    assert log.problems["GPU 0"].startswith("error 999")
    loop.advance(600)
    log.problem("GPU 0", None)
    assert log.text().endswith("GPU 0: working again (994 earlier lines left out)\n")


def test_an_internal_error_is_logged_with_its_frames_and_its_cause(log):
    def wrap():
        try:
            divide()
        except ZeroDivisionError as error:
            raise ValueError("two\nlines") from error

    log.internal_error(caught(wrap))
    first, *rest = log.text().splitlines()
    assert first.endswith("internal error: ValueError: two lines")
    assert rest.index("    ZeroDivisionError: division by zero") < rest.index("    ValueError: two lines")
    assert f'File "{__file__}", line {divide.__code__.co_firstlineno + 1}, in divide' in log.text()


def test_a_repeated_error_is_counted_but_hides_no_other(log, loop):
    for number in range(500):
        log.internal_error(caught(lambda: {}[number]))  # noqa: B023
    log.internal_error('Traceback:\n  File "worker.py", line 3, in poll\nTypeError: no\n', "worker")
    assert log.text().count("internal error") == 2
    when = loop.now + loop.clock.wall_offset
    assert log.internal_errors_entry() == {"count": 501, "last": "worker: TypeError: no", "time": when}


def test_many_different_errors_are_logged_at_a_bounded_rate(log, loop):
    for number in range(600):
        log.internal_error(f'  File "a.py", line {number}, in f\n' * 1000 + "x" * 10_000)
        loop.advance(1)
    assert 20 <= log.text().count("internal error") <= 30 and len(log.text()) < 100_000
