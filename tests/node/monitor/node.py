"""The monitor's job side on a made-up node: its processes, startd and driver follow the test's clock.

    node = Node(loop, monkeypatch, tmp_path)
    job = node.start_job(busy=0.5, memory=1000)
    node.advance(10)
    assert node.end(job)["GPUsMemoryUsage"] == 1000

The files are real, and are read with HTCondor's own parser.
"""

import itertools
import os

import classad2

from condor_gpu_monitor.common.host import proc, signals
from condor_gpu_monitor.common.model import Device, GpuProcess, ProcessId, Reading, Span
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.monitor.delivery.publisher import Publisher
from condor_gpu_monitor.node.monitor.delivery.slot_ads import SlotAds
from condor_gpu_monitor.node.monitor.delivery.update_ad_writers import DirectWriter
from condor_gpu_monitor.node.monitor.jobs import Jobs
from condor_gpu_monitor.node.monitor.state import saved
from condor_gpu_monitor.node.monitor.tracking import runs
from condor_gpu_monitor.node.monitor.tracking.stale import StaleContexts
from condor_gpu_monitor.node.monitor.tracking.startd import Startd
from condor_gpu_monitor.node.monitor.tracking.tracer import Tracer
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.startd import slots
from condor_gpu_monitor.node.startd.config import NodeConfig

STARTD, GPU, WATTS = 10, "GPU-00000001", 200.0
DEVICE = Device(f"{GPU}-aaaa-bbbb-cccc-dddddddddddd", "Tesla T4", "nvidia", memory_total=16000)


def parsed(text):
    """An ad's values. Undefined is None."""
    ad = classad2.parseOne(text, classad2.ParserType.Old)
    return {name: None if (value := ad.eval(name)) is classad2.Value.Undefined else value for name in ad}


class Output:
    """What the startd has taken: each tag's constraint and text, and the times of all ads and updates."""

    def __init__(self, loop):
        self.loop, self.ads, self.times, self.updates = loop, {}, [], []

    def send(self, tag, constraint, text, update=False):
        self.ads[tag] = constraint, text
        self.times.append(self.loop.now)
        self.updates += [self.loop.now] * update

    def retire(self, tag):
        self.ads.pop(tag, None)


class Job:
    def __init__(self, starter, folder, ad):
        self.starter, self.ad, self.pid = starter, ad, None
        self.folder, self.file = folder, folder / ".update.ad"

    def figures(self):
        """What its starter would forward now."""
        return parsed(self.file.read_text()) if self.file.exists() else None


class Node:
    def __init__(self, loop, monkeypatch, folder, **knobs):
        self.loop, self.folder = loop, folder
        self.processes, self.arguments, self.halted, self.slots = {}, {}, set(), {}
        self.queries, self.records, self.output = 0, [], Output(loop)
        self.busy, self.memory, self.gpu_pid = 0.0, 0.0, None
        self._pids, self._exits, self._samples = itertools.count(100), {}, []
        self.start_log = folder / "StartLog"
        self.start_log.touch()
        known = {"EXECUTE": str(folder), "STARTD_LOG": str(self.start_log), "CONDOR_VERSION": "25.14.1"}
        self.config = NodeConfig({**known, **knobs})
        self._patch(monkeypatch)
        self.processes[STARTD] = proc.Stat(ProcessId(STARTD, 1.0), "condor_startd", 1, STARTD)
        self.jobs = None
        self.start_monitor()
        self.advance(1)

    def _patch(self, patch):
        node = self

        class Exits:
            def __init__(self, loop):
                self.watch, self.forget = node._exits.__setitem__, lambda p: node._exits.pop(p, None)

        def query(*_):
            self.queries += 1
            return [{"name": "slot1@node", "slottype": "Partitionable", "assignedgpus": GPU}] + [
                dict(ad) for ad in self.slots.values()
            ]

        patch.setattr(runs, "Exits", Exits)
        patch.setattr(signals, "signal_new_files", lambda folder: None)
        patch.setattr(slots, "_query_all", query)
        patch.setattr(proc, "stat", self.processes.get)
        patch.setattr(proc, "children", lambda pid: [p for p, s in self.processes.items() if s.parent == pid])
        patch.setattr(proc, "arguments", lambda pid: self.arguments.get(pid, []))
        patch.setattr(proc, "real_uid", lambda pid: 2001)
        patch.setattr(proc, "cgroups", lambda pid: frozenset())
        patch.setattr(proc, "is_halted", lambda pid, files: pid in self.halted)

    def start_monitor(self, state=None):
        loop, log = self.loop, self.loop.log
        self.inventory, self.ledger, self.tracer = Inventory(log, {}, 0.0), Ledger(), Tracer(STARTD)
        self.inventory.set_board("nvml:0", [DEVICE])
        self.inventory.settled = True
        self.startd = Startd(loop, log, self.processes[STARTD].id, self.config, self.inventory)
        self.writer = DirectWriter(log, self.config)
        self.publisher = Publisher(loop, self.output, self.writer, self.config)
        self.slot_ads = SlotAds(self.output, self.startd, self.inventory)
        self.jobs = Jobs(
            loop,
            log,
            self.startd,
            self.publisher,
            self.inventory,
            self.ledger,
            self.tracer,
            StaleContexts(loop, log, self.tracer, self.ledger),
            poll=lambda ids: loop.soon("look", 0.01, self._read),
            on_change=self._save,
            on_finish=self.records.append,
        )
        self.startd.ask()
        for starter in saved.decode(state).starters if state else ():
            self.jobs.restore(starter, self._polled_at)
        self._save()
        self._tick()

    def kill_monitor(self):
        """Returns what it had saved."""
        self.loop._timers.clear()
        self.loop._posted.clear()
        self.loop._threads.clear()
        self._exits.clear()
        self.jobs = None
        return self._saved

    def _save(self):
        self._saved = saved.encode("boot", self.loop.now, 0.0, [], self.jobs.starters, {}, {})

    def _tick(self):
        self.loop.at("tick", self.loop.now + 0.5, self._tick)
        self.jobs.tracker.scan_unless_signalled(self.loop.now)
        self._read()
        self._save()

    def _read(self):
        now = self._polled_at = self.loop.now
        spans, self._samples = tuple(self._samples), []
        power = tuple(span._replace(value=WATTS) for span in spans)
        processes = (GpuProcess(self.gpu_pid, self.memory),) if self.gpu_pid else ()
        gauges = {"memory_used": self.memory, "memory_reserved": 400.0}
        by_metric = {"utilization": spans, "power": power} if spans else {}
        reading = Reading(DEVICE.id, now, by_metric, gauges, processes, "nvml")
        self.inventory.states[DEVICE.id].add(reading)
        self.ledger.add(reading, self.tracer.trace([p.pid for p in processes], now))
        self.jobs.readings_added([DEVICE.id])

    def advance(self, seconds, stalled=False):
        """The GPU works on, also while the monitor stands still or is dead."""
        for _ in range(round(seconds / 0.1)):
            start = self.loop.now
            self.loop.stall(0.1) if stalled else self.loop.advance(0.1)
            self._samples.append(Span(start, self.loop.now, self.busy))

    def spawn(self, parent, name, *arguments, leads_session=True):
        pid = next(self._pids)
        self.processes[pid] = proc.Stat(
            ProcessId(pid, self.loop.now), name, parent, pid if leads_session else 1
        )
        self.arguments[pid] = [name, *arguments]
        return pid

    def kill(self, pid):
        action = self._exits.pop(self.processes.pop(pid).id, None)
        if action:
            self.loop.post(action)

    def start_starter(self, slot="slot1_1", gpus=1, logged=None, **attributes):
        """`logged` is the count of GPUs in StartLog, if that differs; False leaves the line out."""
        pid = self.spawn(STARTD, "condor_starter", "-f", "-a", slot, "ap")
        folder = self.folder / f"dir_{pid}"
        folder.mkdir(mode=0o700)
        (folder / ".job.ad").touch()
        if logged is not False:
            with self.start_log.open("a") as log:
                log.write(
                    f"12/26/26 10:09:07 {slot}: \tCpus: 1.00, GPUs: {gpus if logged is None else logged}\n"
                )
            os.utime(self.start_log, (self.loop.now + self.loop.clock.wall_offset,) * 2)
        ad = {
            "name": f"{slot}@node",
            "slottype": "Dynamic",
            "gpus": gpus,
            "assignedgpus": GPU if gpus else "",
        }
        ad.update(
            globaljobid=f"ap#{pid}.0#1", jobid=f"{pid}.0", remoteuser="user1@ap", jobstart=pid, **attributes
        )
        self.slots[slot] = ad
        return Job(pid, folder, ad)

    def start_process(self, job, busy, memory):
        job.pid = self.spawn(job.starter, "train")
        job.ad.setdefault("jobpid", job.pid)
        self.busy, self.memory, self.gpu_pid = busy, memory, job.pid

    def start_job(self, busy=0.5, memory=1000, **attributes):
        job = self.start_starter(**attributes)
        self.advance(1)
        self.start_process(job, busy, memory)
        return job

    def end_process(self, job):
        self.kill(job.pid)
        self.busy, self.memory, self.gpu_pid = 0.0, 0.0, None

    def end(self, job):
        """Returns what the starter reads 20 ms after the exit."""
        self.end_process(job)
        self.loop.advance(0.02)
        figures = job.figures()
        self.kill(job.starter)
        del self.slots[job.ad["name"].partition("@")[0]]
        self.loop.advance()
        return figures

    def slot_ad(self, slot="slot1_1"):
        """The run's attributes as the slot's policy sees them."""
        return parsed('Activity = "Busy"\n' + self.output.ads[f"Run_{slot}"][1])

    def collector_update(self, job):
        """The startd puts its ads in the job's file."""
        text = self.output.ads[""][1] + self.output.ads.get("Run_slot1_1", ("", ""))[1]
        (job.folder / "new").write_text(text)
        os.replace(job.folder / "new", job.file)
