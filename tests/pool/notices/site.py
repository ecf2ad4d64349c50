"""An access point without daemons: the test gives its queue, its slots, its clock and its mail program."""

import email
import email.policy
from types import SimpleNamespace

import htcondor2

from condor_gpu_monitor.cli.pool import notify
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.notices.idle import marked_jobs
from tests.pool.reports.ads import DAY, HOUR, MARCH, gpu

NOW = MARCH + 9 * DAY + 10 * HOUR  # Tuesday, 10 March
# It sends nothing. Each message is a file, numbered in order.
FAKE_SENDMAIL = '#!/bin/sh\ncat > "$0.$(ls "$0".* 2>/dev/null | wc -l | xargs printf %04d)"\n'


def lowered(ad):
    return {name.lower(): value for name, value in ad.items() if value is not None}


class Site:
    def __init__(self, command, monkeypatch):
        self.command, self.folder, self._monkeypatch = command, command.folder, monkeypatch
        self.now, self._running, self._read = NOW, {}, 0
        self.state = self.folder / "state/notices.db"
        # Both mail knobs are always set, so that no test can reach this machine's own mail program.
        self.configure(
            SENDMAIL=self.program("fake-sendmail", FAKE_SENDMAIL),
            MAIL="/bin/false",
            EMAIL_DOMAIN="example.org",
            CONDOR_ADMIN="admin@example.org",
            GPU_MONITOR_NOTIFY_STATE=self.state,
        )
        monkeypatch.setattr(notify, "time", SimpleNamespace(time=lambda: self.now))
        monkeypatch.setattr(notify, "own_schedd", lambda timeout: {"name": "ap1"})
        monkeypatch.setattr(notify, "find_marked", lambda *_: marked_jobs(*self._ads()))

    def configure(self, **knobs):
        for name, value in knobs.items():
            self._monkeypatch.setenv(f"_CONDOR_{name}", str(value))
        htcondor2.reload_config()

    def program(self, name, script):
        (self.folder / name).write_text(script)
        (self.folder / name).chmod(0o755)
        return self.folder / name

    def rates(self, text="Model,PerHour,Currency\n*,2,USD\n"):
        self.configure(GPU_MONITOR_RATES=self.folder / self.command.file(text, "rates.csv"))

    def mark(
        self,
        job="1.0",
        owner="user1",
        idle=HOUR / 2,
        hold=2 * HOUR,
        gpus=1,
        slot=None,
        detail=(),
        **attributes,
    ):
        """The job runs, and has been idle for `idle` seconds. `slot` changes its slot's ad."""
        cluster, proc = map(int, job.split("."))
        since, name = self.now - idle, f"ap1#{job}#1"
        ad = {"GlobalJobId": name, "ClusterId": cluster, "ProcId": proc, "Owner": owner, "Cmd": "/bin/train"}
        ad.update({"QDate": since - 60, "JobCurrentStartDate": since, "RequestGpus": gpus, **attributes})
        devices = [gpu(0.0, number) for number in range(gpus)]
        claim = {
            "Machine": "node1",
            "State": "Claimed",
            "Activity": "Busy",
            "GlobalJobId": name,
            "AssignedGPUs": ",".join(device["Id"] for device in devices),
            "GPUsIdleMarked": True,
            "GPUsIdleHoldTime": hold and since + hold,
            **(slot or {}),
        }
        self._running[job] = (
            lowered(ad),
            lowered(claim),
            {"Start": since, "IdleSince": since, "Devices": devices, **dict(detail)},
        )

    def end(self, job):
        del self._running[job]

    def _ads(self):
        slots = [
            LiveSlot({**claim, "mycurrenttime": self.now, "gpusdetailusage": {**detail, "Updated": self.now}})
            for _, claim, detail in self._running.values()
        ]
        return [ad for ad, _, _ in self._running.values()], slots

    def notify(self, *options, after=0):
        self.now += after
        return self.command("notify", *options)

    def mail(self, *options, after=0):
        """The messages of one run, which must succeed in silence."""
        assert self.notify(*options, after=after) == (0, "", "")
        return self.received()

    def received(self):
        files = sorted(self.folder.glob("fake-sendmail.*"))
        new, self._read = files[self._read :], len(files)
        return [parsed(file.read_bytes()) for file in new]


def parsed(content):
    return email.message_from_bytes(content, policy=email.policy.default)


def words(message):
    return " ".join(message.get_content().split())
