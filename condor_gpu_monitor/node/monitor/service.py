"""The resident monitor: it polls, charges, publishes and saves."""

from __future__ import annotations

import os
import signal
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.host import clock, proc, signals, system
from condor_gpu_monitor.common.model import OK, ProcessId, Reading
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node import snapshot
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.monitor.delivery.output import Output
from condor_gpu_monitor.node.monitor.delivery.publisher import Publisher
from condor_gpu_monitor.node.monitor.delivery.slot_ads import SlotAds
from condor_gpu_monitor.node.monitor.delivery.states import CronState, Route, StartdEvent, choose_route
from condor_gpu_monitor.node.monitor.delivery.update_ad_writers import writer_for
from condor_gpu_monitor.node.monitor.delivery.views import device_entries
from condor_gpu_monitor.node.monitor.jobs import Jobs
from condor_gpu_monitor.node.monitor.phase import Event, Phase, next_phase
from condor_gpu_monitor.node.monitor.quarantine import SWITCH as HAS_QUARANTINE
from condor_gpu_monitor.node.monitor.shutdown_handoff import on_termination, start_detached_monitor
from condor_gpu_monitor.node.monitor.state import folder as state_dir
from condor_gpu_monitor.node.monitor.state import saved as state
from condor_gpu_monitor.node.monitor.state.state_store import StateStore
from condor_gpu_monitor.node.monitor.tracking.entries import run_entry
from condor_gpu_monitor.node.monitor.tracking.missed_runs import MissedRuns
from condor_gpu_monitor.node.monitor.tracking.process_scanner import ProcessScanner
from condor_gpu_monitor.node.monitor.tracking.stale import Outsiders, StaleContexts
from condor_gpu_monitor.node.monitor.tracking.startd import Startd
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.monitor.tracking.tracer import Tracer
from condor_gpu_monitor.node.monitor.upgrade import UpgradeWatch
from condor_gpu_monitor.node.runtime.exits import Exits
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.sampler import Sampler
from condor_gpu_monitor.node.startd import cron
from condor_gpu_monitor.node.startd.config import NodeConfig, read_node_config

if TYPE_CHECKING:
    from condor_gpu_monitor.node.monitor.quarantine.controller import QuarantineController

# The startd may have noted a starter's exit this many seconds before we saw it.
_HISTORY_SLACK = 30.0


class Monitor:
    """The monitor's main object.

    Under a `startd` it accounts for jobs. Without one it only keeps the snapshot and the store.
    """

    def __init__(
        self, log: Log, settings: Settings, config: NodeConfig, startd: ProcessId | None, is_detached: bool
    ) -> None:
        # Before the first thread starts.
        signals.hold(signal.SIGTERM)
        self.wants_restart = False
        self._log, self._settings = log, settings
        self._loop = loop = Loop(log)
        self._lifetime = f"{system.boot_id()} {tuple(startd) if startd else None}"
        self._inventory = Inventory(log, settings.device_map, startd.started if startd else clock.now())
        self._ledger, self._tracer = Ledger(), Tracer(startd.pid if startd else None, config.is_pilot)
        self._stale = StaleContexts(loop, log, self._tracer, self._ledger)
        self._process_scanner = ProcessScanner(loop, self._tracer)
        self._upgrade = UpgradeWatch()
        self._sampler = Sampler(loop, log, settings, self._inventory, self)
        self._state_store = StateStore(loop, log, settings, required=startd is None)
        self._phase = Phase.STARTING
        self._round_began = clock.now()
        self._wall_offset = clock.wall_offset()
        self._startd = Startd(loop, log, startd, config, self._inventory) if startd else None
        self._jobs: Jobs | None = None
        self._route: Route | None = None
        self._quarantine: QuarantineController | None = None
        if self._startd:
            self._serve(self._startd, is_detached)
        self._restore()

    def _serve(self, startd: Startd, is_detached: bool) -> None:
        loop, log = self._loop, self._log
        output = Output(loop, log)
        output.discard_half_ad()
        config, as_root = startd.config, proc.real_uid(startd.process.pid) == 0
        self._route = route = choose_route(config.nested_scratch, as_root, self._settings.courier)
        self._writer = writer_for(route, loop, log, config)
        self._publisher = publisher = Publisher(loop, output, self._writer, config)
        if is_detached:
            log.problem("shutdown", "the startd is shutting down, and takes no more ads")
            publisher.take(StartdEvent.CRON_JOB_ENDED)
        startd.request_update = lambda slot: output.send("Update", cron.named(slot), "", update=True)
        self._missed_runs = MissedRuns(
            loop, startd, self._inventory, lambda run: self._state_store.add_run(run, replace=False)
        )
        self._slot_ads = SlotAds(output, startd, self._inventory)
        self._jobs = Jobs(
            loop,
            log,
            startd,
            publisher,
            self._inventory,
            self._ledger,
            self._tracer,
            self._stale,
            poll=self._sampler.look_at,
            on_change=self._save_soon,
            on_finish=self._record_run,
        )
        if not config.is_true(HAS_QUARANTINE):
            state_dir.forget_xid_alarms(self._settings.state_dir)
        elif not is_detached:
            from condor_gpu_monitor.node.monitor.quarantine import controller

            self._quarantine = controller.QuarantineController(
                loop, log, startd, self._inventory, self._settings.state_dir
            )
        Exits(loop).watch(startd.process, loop.stop)
        startd.ask()

    def run(self) -> None:
        for number in signals.QUIT:
            self._loop.on_signal(number, self._loop.stop)
        on_termination(self._loop, self._terminate)
        for number in signals.HANG_UP:
            self._loop.on_signal(number, self._reconfigure)
        self._sampler.start()
        self._loop.run()
        self._sampler.close()
        if self._jobs:
            self._loop.attempt(self._jobs.close)
            self._loop.attempt(self._writer.close)
        self._loop.attempt(self._save)
        self._state_store.close()

    def _terminate(self, sender: int) -> None:
        self._loop.stop()
        if not (self._startd and self._jobs) or sender != self._startd.process.pid:
            return
        if self._jobs.starters:
            self._publisher.take(StartdEvent.SHUTDOWN_BEGAN)
            self._jobs.republish()
            # The startd's SIGKILL may come before the save at our end.
            self._save()
            start_detached_monitor(self._startd.process)

    def _reconfigure(self) -> None:
        """Restart if a reconfig has changed our settings.

        Otherwise go on, since a restart is a gap in the readings.
        """
        startd = self._startd
        if startd is None or self._upgrade.has_begun():
            self._restart()
            return

        def compare(config: NodeConfig | None) -> None:
            if config and config.knobs != startd.config.knobs:
                self._restart()
            else:
                startd.reconfigured()
                if self._quarantine:
                    self._quarantine.reconfigured()

        startd.thread.submit("configuration", lambda: read_node_config(startd.config.local_name), compare)

    def _restart(self) -> None:
        self.wants_restart = True
        self._loop.stop()

    def _check_upgrade(self) -> None:
        if self._upgrade.is_complete():
            self._log.note("monitor", "its package was replaced; restarting")
            self._restart()

    def before_worker_starts(self) -> None:
        self._check_upgrade()

    def before_poll(self, now: float) -> None:
        self._follow_pause(now)
        self._follow_wall_clock()
        if self._jobs:
            self._jobs.tracker.scan_unless_signalled(now)

    def job_starts(self) -> Mapping[str, float]:
        return self._jobs.starts() if self._jobs else {}

    def job_count(self) -> int:
        return len(self._jobs.starters) if self._jobs else 0

    def expectations(self, tolerance: float) -> Mapping[str, tuple[float, float]]:
        return self._ledger.expectations(self._inventory.states, tolerance)

    def _follow_pause(self, now: float) -> None:
        paused = state_dir.is_paused(self._settings.state_dir)
        if paused != self._sampler.paused:
            self._log.note("monitor", "paused" if paused else "resumed")
            self._sampler.set_paused(paused)
            self._phase = next_phase(self._phase, Event.PAUSE_ASKED if paused else Event.RESUME_ASKED)
        if self._phase.is_gap:
            self._inventory.not_before = now

    def _follow_wall_clock(self) -> None:
        offset = clock.wall_offset()
        step, self._wall_offset = offset - self._wall_offset, offset
        if abs(step) > 1:
            self._log.note("clock", f"stepped by {step:+.0f} s; durations are not affected")
            if self._jobs:
                self._jobs.republish()

    def take_as_expected(self, looks: Mapping[str, float]) -> None:
        for device_id, time in looks.items():
            self._ledger.note_as_expected(device_id, time)

    def forget_device(self, device_id: str) -> None:
        self._ledger.forget_device(device_id)

    def poll_ended(self) -> None:
        self._state_store.note_poll()

    def take_readings(self, readings: Sequence[Reading]) -> None:
        for reading in readings:
            origins = self._tracer.trace([process.pid for process in reading.processes or ()], reading.time)
            self._ledger.add(reading, origins)
            self._process_scanner.follow(self._ledger.holders(reading.device_id))
        if self._jobs and (readings or not self._inventory.states):
            self._jobs.readings_added({reading.device_id for reading in readings})
            self._stale.look_up_owners(self._tracer.origins.values())

    def round_ended(self) -> None:
        """Write the snapshot, the store, the slots' ads and the saved state."""
        now, states = clock.now(), self._inventory.states.values()
        if self._sampler.paused and not self._sampler.holds_driver:
            self._phase = next_phase(self._phase, Event.DRIVER_LET_GO)
        elif self._sampler.warmed_up or self._phase is Phase.RESUMING:
            self._phase = next_phase(self._phase, Event.ROUND_MEASURED)
        starters = self._jobs.starters if self._jobs else ()
        live = {starter.key for starter in starters}
        for device in states:
            device.close_window(self._round_began)
        if all(device.health == OK for device in states) or len(self._tracer.origins) > 4096:
            self._tracer.keep_only({process.pid for device in states for process in device.processes})
        outsiders = self._outsiders(live, now)
        if self._quarantine:
            self._quarantine.round_ended({name: found.stale for name, found in outsiders.items()})
        self._state_store.add_snapshot(self._snapshot(starters, outsiders, now))
        self._round_began = now
        if (
            self._jobs
            and self._phase is not Phase.STARTING
            and self._publisher.cron_state is CronState.RUNNING
        ):
            self._slot_ads.update({name: found.stale for name, found in outsiders.items()})
        self._save()
        self._check_upgrade()

    def _outsiders(self, live_runs: Collection[str], now: float) -> dict[str, Outsiders]:
        states = self._inventory.states
        if not self._startd:
            return {name: Outsiders([], [], False) for name in states}
        offline = list(map(self._inventory.resolve, self._startd.slots.offline))
        # What an admin runs on an offline GPU is not stale, but a stale context may be why we took it out.
        ours = list(map(self._inventory.resolve, self._quarantine.ids)) if self._quarantine else []
        return {
            name: self._stale.of(s, live_runs, False, now)._replace(offline=True)
            if s in ours
            else self._stale.of(s, live_runs, s in offline, now)
            for name, s in states.items()
        }

    def _snapshot(
        self, starters: Collection[Starter], outsiders: dict[str, Outsiders], now: float
    ) -> snapshot.Snapshot:
        offset, inventory = self._wall_offset, self._inventory
        condor_ids = dict.fromkeys(
            [*self._startd.gpu_ids, *self._startd.slots.offline] if self._startd else ()
        )
        return {
            "version": snapshot.VERSION,
            "time": round(now + offset, 3),
            "interval": round(now - self._round_began, 3),
            "host": system.host_name(),
            "pid": os.getpid(),
            "program_version": __version__,
            "mode": "startd" if self._startd else "standalone",
            "delivery": self._route and self._route.value,
            "paused": self._phase is Phase.PAUSED,
            "sources": {
                name: {"health": f.health, "error": f.error} for name, f in inventory.sources.items()
            },
            "devices": device_entries(inventory, condor_ids, starters, outsiders, offset),
            "runs": [run_entry(starter, now, offset) for starter in starters if starter.run],
            "quarantine": self._quarantine.entries if self._quarantine else [],
            "problems": dict(self._log.problems),
            "internal_errors": self._log.internal_errors_entry(),
        }

    def _record_run(self, starter: Starter) -> None:
        if starter.run is None:
            self._missed_runs.look(clock.now() + self._wall_offset - _HISTORY_SLACK)
            return
        # A second record of a run keeps the first one's dates.
        starter.recorded_offset = starter.recorded_offset or self._wall_offset
        self._state_store.add_run(run_entry(starter, clock.now(), starter.recorded_offset), starter.key)

    def _save_soon(self) -> None:
        self._loop.soon("save", 0.05, self._save)

    def _save(self) -> None:
        self._loop.cancel("save")
        inventory, starters = self._inventory, self._jobs.starters if self._jobs else ()
        parts = inventory.states.values(), starters, self._tracer.origins, self._stale.job_ids
        self._state_store.save(state.encode(self._lifetime, clock.now(), inventory.not_before, *parts))

    def _restore(self) -> None:
        found = self._state_store.load(self._lifetime)
        if self._jobs and self._state_store.last_saved:
            self._missed_runs.look(self._state_store.last_saved - _HISTORY_SLACK)
        if found is None:
            return
        saved, last_poll = found
        self._inventory.states.update({device.device.id: device for device in saved.devices})
        if self._jobs:
            self._jobs.tracker.follows_a_monitor = True
            self._inventory.not_before = saved.not_before
            self._tracer.origins.update(saved.origins)
            self._stale.job_ids.update(saved.job_ids)
            for starter in saved.starters:
                self._jobs.restore(starter, last_poll)
