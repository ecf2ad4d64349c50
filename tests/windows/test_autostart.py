"""`autostart` under Wine: from one command to known loads at the services, and back to no task."""

import signal
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.node.exporters.cloud_monitoring import CloudMonitoring, make_certificate, metadata
from tests.node.exporters.harness import fetch, free_port, http_server, parse, values_with
from tests.node.exporters.test_otlp import Receiver
from tests.support.waiting import wait_for
from tests.support.wine import VENV
from tests.windows.machine import LOADS, ROOT, Scheduler, causes, loaded_machine, snapshot

pytestmark = pytest.mark.platform
MONITOR = "condor_gpu_monitor"
GCP, OTLP, PROMETHEUS = (f"{MONITOR}-{name}" for name in ("gcp", "otlp", "prometheus"))
BUS_IDS = "00000000:1A:00.0", "00000000:1B:00.0"


@pytest.fixture(scope="module")
def site():
    """The machine, with Google's two services and an OTLP receiver on its loopback."""
    with loaded_machine() as machine, ExitStack() as stack:
        key, certificate = make_certificate(machine.path("C:\\"))
        cloud, receiver = CloudMonitoring(key, certificate), Receiver()
        with machine.network():
            google = f"127.0.0.1:{free_port()}"
            stack.enter_context(cloud.serving(google))
            metadata_server, otlp = (stack.enter_context(http_server(each)) for each in (metadata, receiver))
        settings = {
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), metadata_server),
            "NO_GCE_CHECK": "false",
            "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": rf"C:\{certificate.name}",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{otlp}",
        }
        machine.path(rf"{ROOT}\private").mkdir(parents=True)
        # As PowerShell's > writes it.
        lines = "".join(f"{name}={value}\r\n" for name, value in settings.items())
        machine.path(rf"{ROOT}\private\settings.txt").write_bytes(lines.encode("utf-16"))
        scheduler = stack.enter_context(Scheduler(machine, [MONITOR, GCP, OTLP, PROMETHEUS]))
        yield SimpleNamespace(machine=machine, tasks=scheduler, cloud=cloud, google=google, receiver=receiver)


def logs(site):
    return "".join(log.read_text() for log in site.machine.path(rf"{ROOT}\tasks").glob("*.log"))


def autostart(site, *arguments):
    done = site.machine.command("autostart", *arguments)
    assert (done.returncode, done.stderr) == (0, ""), logs(site)
    return done.stdout


def await_points(site, after):
    def arrived():
        return sum(points[-1][0] > after for points in list(site.cloud.points.values())) == 7 * len(LOADS)

    wait_for(arrived, lambda: f"points. The logs say:\n{logs(site)}", 120)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gcp --interval 1", "from 5 to 600"),
        ("gcp --once", "takes no --once"),
        ("prometheus --textfile gpu.prom", "needs a full path"),
    ],
)
def test_a_wrong_option_registers_nothing(site, arguments, cause):
    done = site.machine.command("autostart", *arguments.split())
    assert done.returncode and cause in done.stderr
    assert site.tasks.registered() == []


def test_an_installation_that_anyone_may_change_is_refused(site):
    site.machine.path(VENV).chmod(0o777)
    done = site.machine.command("autostart")
    site.machine.path(VENV).chmod(0o755)
    assert (done.returncode, site.tasks.registered()) == (1, [])
    assert f"Everyone may change {VENV}" in done.stderr


def test_one_command_brings_the_seven_metrics_of_known_loads_to_cloud_monitoring(site):
    autostart(site, "gcp", "--endpoint", site.google)
    assert site.tasks.registered() == [MONITOR, GCP]
    await_points(site, time.time() + 20)
    expected = {}
    for (board, busy, memory), bus_id in zip(LOADS, BUS_IDS):
        seven = {
            "utilization": pytest.approx(100 * busy, abs=2),
            "memory_utilization": pytest.approx(50 * busy, abs=2),
            "memory_total": board["memory"],
            "memory_used": memory,
            "memory_free": board["memory"] - board["reserve"] - memory,
            "memory_used_percent": pytest.approx(100 * memory / board["memory"]),
            "temperature": pytest.approx(40 + 30 * busy, abs=1),
        }
        expected.update({(name, bus_id): value for name, value in seven.items()})
        assert site.cloud.labels["utilization", bus_id] == {"gpu_type": board["model"], "gpu_bus_id": bus_id}
    for place in -2, -1:
        assert {series: points[place][1] for series, points in site.cloud.points.items()} == expected
    assert (site.cloud.refused, causes(site.machine)) == ([], [])


def test_diagnose_names_a_killed_task_whose_next_start_sends_what_it_missed(site):
    site.tasks.restarts = False
    site.machine.signal_python(site.tasks.processes[GCP], signal.SIGKILL)
    site.tasks.processes[GCP].wait(60)
    killed = time.time()
    assert causes(site.machine) == ["task-down"]
    wait_for(lambda: snapshot(site.machine)["time"] > killed + 20, "readings that no exporter sends")
    site.tasks.restarts = True
    await_points(site, time.time())
    times = [end for end, _ in site.cloud.points["temperature", BUS_IDS[0]]]
    assert {later - earlier for earlier, later in zip(times, times[1:])} == {10}


def test_more_exporters_join_the_first(site):
    autostart(site, "otlp")
    autostart(site, "prometheus", "--listen", "9401")
    assert site.tasks.registered() == [MONITOR, GCP, OTLP, PROMETHEUS]
    await_points(site, time.time() + 10)
    with site.machine.network():
        page = parse(fetch("http://127.0.0.1:9401/metrics"))
    for (_, busy, memory), uuid in zip(LOADS, site.machine.gpus.uuids):
        assert values_with(page, "uuid", uuid)["condor_gpu_memory_used_bytes"] == memory * 2**20
        _, point = wait_for(lambda uuid=uuid: site.receiver.of(uuid), "OTLP points")["hw.temperature"]
        assert point.as_double == pytest.approx(40 + 30 * busy, abs=1)


def test_one_command_ends_and_removes_the_tasks_and_keeps_the_history(site):
    autostart(site, "--remove", "otlp")
    assert site.tasks.registered() == [MONITOR, GCP, PROMETHEUS]
    site.machine.path(rf"{ROOT}\{GCP}.json").unlink()
    assert autostart(site, "--remove").count("Removed the task") == 3
    assert site.tasks.registered() == []
    assert [process.wait(30) for process in site.tasks.processes.values()] == [0] * 4, logs(site)
    assert "Traceback" not in logs(site) and "about to reach" not in logs(site)
    assert "utilization" in site.machine.command("samples", "--summary").stdout
    assert autostart(site, "--remove") == "No such task.\n"
