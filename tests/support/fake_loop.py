"""The monitor's loop on a clock that the test moves. Ask for the fixture `loop`.

    def test_it(loop):
        part = Part(loop, loop.log)
        loop.advance(30)

While the fixture lasts, `host.clock` is this clock, and a `WorkerThread` has no thread: its work runs inside
`advance`, each task `loop.task_seconds` after the one before. Watched descriptors are really polled.
"""

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop, WorkerThread

_MOST_TURNS_AT_ONE_TIME = 10_000


class FakeClock:
    def __init__(self, monkeypatch, now=1000.0, wall_offset=1_700_000_000.0):
        self.now, self.wall_offset = now, wall_offset
        monkeypatch.setattr(clock, "now", lambda: self.now)
        monkeypatch.setattr(clock, "wall_offset", lambda: self.wall_offset)


class FakeLog(Log):
    """It keeps its lines. An internal error fails the test, unless the test sets `expects_errors`."""

    def __init__(self):
        super().__init__()
        self.lines, self.expects_errors = [], False

    def internal_error(self, error, place=""):
        if not self.expects_errors:
            raise AssertionError(error) if isinstance(error, str) else error
        super().internal_error(error, place)

    def _write(self, text, *details):
        self.lines += [text, *details]


class FakeLoop(Loop):
    """Where a fixture won't do, as in a property test: `with pytest.MonkeyPatch.context() as patch`."""

    def __init__(self, monkeypatch):
        self.clock, self.log = FakeClock(monkeypatch), FakeLog()
        self.task_seconds = 0.0
        self.signals = {}
        self._threads = {}  # when each one's next task is done
        super().__init__(self.log)
        self._pipe = [open(self._wake_read, "rb", 0), open(self._wake_write, "wb", 0)]  # noqa: SIM115
        monkeypatch.setattr(
            WorkerThread, "_start", lambda thread: thread._loop._threads.setdefault(thread, None)
        )
        monkeypatch.setattr(WorkerThread, "drain", lambda thread, seconds: thread._loop._drain(thread))

    @property
    def now(self):
        return self.clock.now

    @property
    def running(self):
        return self._running

    def advance(self, seconds=0.0):
        """Run all that falls due in the next `seconds`, each at its own time."""
        end, turns = self.now + seconds, 0
        while self._running:
            self._turn(0)
            self._run_threads()
            due = [time for time, _ in self._timers.values()] + [t for t in self._threads.values() if t]
            first = self.now if self._posted else min(due, default=end + 1)
            if first > end:
                break
            turns = 0 if first > self.now else turns + 1
            assert turns < _MOST_TURNS_AT_ONE_TIME, f"the loop spins on {list(self._timers)}"
            self.clock.now = max(self.now, first)
        self.clock.now = max(self.now, end)

    def stall(self, seconds):
        """Time passes, and nothing runs."""
        self.clock.now += seconds

    def step_wall_clock(self, seconds):
        self.clock.wall_offset += seconds

    def on_signal(self, number, action):
        self.signals[number] = action

    def signal(self, number):
        self.post(self.signals[number])
        self.advance()

    def close(self):
        for end in self._pipe:
            end.close()

    def _run_threads(self):
        for thread, due in list(self._threads.items()):
            if due is not None and due <= self.now:
                self._run_task(thread)
            if self._threads[thread] is None and thread._tasks:
                self._threads[thread] = self.now + self.task_seconds

    def _run_task(self, thread):
        self._threads[thread] = None
        thread._tasks.pop(next(iter(thread._tasks)))()

    def _drain(self, thread):
        while thread._tasks:
            self._run_task(thread)
