import signal
import threading

import pytest

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.runtime.backoff import Backoff, TokenBucket
from condor_gpu_monitor.node.runtime.loop import Loop, WorkerThread
from tests.support.fake_loop import FakeLog


def raising(error):
    def action():
        raise error

    return action


def test_timers_run_at_their_times_and_soon_never_delays_one(loop):
    start, seen = loop.now, []
    for name, delay in ("a", 5), ("b", 2), ("a", 9), ("b", 1), ("c", 3), ("d", 11):
        loop.soon(name, delay, lambda name=name: seen.append((name, clock.now() - start)))
    loop.cancel("c")
    loop.advance(10)
    assert seen == [("b", 1), ("a", 5)] and clock.now() == start + 10


def test_a_failing_action_is_an_internal_error_and_the_others_go_on(loop):
    loop.log.expects_errors, seen = True, []
    loop.post(raising(KeyError("slot1")))
    loop.on_signal(signal.SIGHUP, lambda: seen.append("hup"))
    loop.signal(signal.SIGHUP)
    assert (seen, loop.log.internal_errors) == (["hup"], 1)
    assert any(line.endswith("in action") for line in loop.log.lines)


@pytest.mark.parametrize(
    ("error", "internal"), [(UserError("no"), 0), (OSError(28, "full"), 0), (KeyError(), 1)]
)
def test_a_worker_threads_failure_is_a_problem_until_it_works(loop, error, internal):
    loop.log.expects_errors, results = True, []
    thread = WorkerThread(loop, loop.log)
    thread.submit("disk", raising(error), results.append)
    loop.advance()
    assert (list(loop.log.problems), loop.log.internal_errors) == (["disk"], internal)
    thread.submit("disk", lambda: 7, results.append)
    loop.advance()
    assert (results, loop.log.problems) == ([None, 7], {})


def test_of_waiting_tasks_with_one_name_and_key_only_the_latest_runs(loop):
    loop.task_seconds, results = 2, []
    thread = WorkerThread(loop, loop.log)
    for key, value in ("a", 1), ("b", 2), ("a", 3):
        thread.submit("write", lambda value=value: value, results.append, key)
    loop.advance(3)
    assert results == [3]
    loop.advance(1)
    assert results == [3, 2]


def test_a_real_worker_thread_works_apart_and_answers_on_the_loops():
    log, threads = FakeLog(), []
    loop = Loop(log)
    WorkerThread(loop, log).submit(
        "ask",
        threading.get_ident,
        lambda theirs: (threads.extend([theirs, threading.get_ident()]), loop.stop()),
    )
    loop.soon("give up", 30, loop.stop)
    loop.run()
    assert threads[0] != threads[1] == threading.get_ident()


def test_a_backoff_doubles_to_its_limit_and_starts_again():
    backoff = Backoff(0.5, 3)
    assert [backoff.failed() for _ in range(5)] == [0.5, 1, 2, 3, 3]
    backoff.reset()
    assert (backoff.wait, backoff.failed()) == (0, 0.5)


def test_a_budget_allows_a_burst_then_its_rate_and_saves_no_more_than_a_burst():
    budget = TokenBucket(3, 8)
    assert [second for second in range(25) if budget.take(second)] == [0, 1, 2, 8, 16, 24]
    assert budget.wait(26) == 6
    assert sum(budget.take(10_000) for _ in range(10)) == 3
