"""`export otlp` through the SDK, against a receiver that answers as the protocol prescribes."""

import configparser
import json
import re
import time
from email.utils import formatdate

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as otlp

from condor_gpu_monitor.node.exporters.destinations import DESTINATIONS, connect
from condor_gpu_monitor.node.exporters.relay import Point, Postponed, TooLarge, Window
from tests.node.exporters.harness import Exporter, free_port, http_server, recently
from tests.node.exporters.node import H100, LOST, SLICE, SLICED, T4, node
from tests.node.exporters.ramp import ramp_points, store_ramp
from tests.node.store.commands import python
from tests.node.store.snapshots import device, fill, job, snapshot
from tests.support.cache import CHECKOUT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.node
PROTOBUF = {"Content-Type": "application/x-protobuf"}


def as_dict(attributes):
    return {pair.key: pair.value.string_value for pair in attributes}


class Receiver:
    """`faults` maps a request's number, from 1, to its reply. It keeps repeats, so that tests see them."""

    def __init__(self):
        self.points, self.faults, self.count, self.most_bytes = [], {}, 0, 4 * 2**20
        self.times = []

    def __call__(self, request):
        self.count += 1
        self.times.append(time.monotonic())
        self.headers = request.headers
        if request.path != "/v1/metrics":
            return 200, {}, b""  # as a site that knows nothing of OTLP might
        if self.count in self.faults:
            return self.faults[self.count]
        if len(request.body) > self.most_bytes:
            return 413, {}, b""
        for resource in otlp.ExportMetricsServiceRequest.FromString(request.body).resource_metrics:
            self.resource = as_dict(resource.resource.attributes)
            for metric in resource.scope_metrics[0].metrics:
                self.points += [(metric, p) for p in getattr(metric, metric.WhichOneof("data")).data_points]
        return 200, PROTOBUF, b""

    def of(self, device_id):
        return {m.name: (m, p) for m, p in self.points if as_dict(p.attributes)["hw.id"] == device_id}

    def temperatures(self):
        return [(p.time_unix_nano / 1e9, p.as_double) for m, p in self.points if m.name == "hw.temperature"]


@pytest.fixture
def online(tmp_path):
    receiver = Receiver()
    with http_server(receiver) as address:
        yield Exporter(tmp_path, "otlp", OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{address}"), receiver


def test_names_units_and_attributes(tmp_path, online):
    exporter, receiver = online
    exporter.environment.update(OTEL_EXPORTER_OTLP_HEADERS="api-key=abc", OTEL_RESOURCE_ATTRIBUTES="site=one")
    fill(tmp_path, [node(recently(20))])
    done = exporter.once()
    assert (done.returncode, done.stderr, receiver.headers["api-key"]) == (0, "", "abc")
    assert (receiver.resource["host.name"], receiver.resource["site"]) == ("node1.example", "one")
    found = receiver.of(H100)
    assert {n: (p.as_double or p.as_int, m.unit, m.WhichOneof("data")) for n, (m, p) in found.items()} == {
        "hw.gpu.utilization": (0.61, "1", "gauge"),
        "hw.gpu.memory.usage": (2 * 2**30, "By", "sum"),
        "hw.gpu.memory.limit": (8 * 2**30, "By", "sum"),
        "hw.gpu.memory.utilization": (0.25, "1", "gauge"),
        "hw.power": (201.5, "W", "gauge"),
        "hw.energy": (123456, "J", "sum"),
        "hw.temperature": (57, "Cel", "gauge"),
        "condor.gpu.sm_activity": (0.31, "1", "gauge"),
        "condor.gpu.sm_occupancy": (0.03, "1", "gauge"),
        "condor.gpu.tensor_activity": (0.05, "1", "gauge"),
        "condor.gpu.bandwidth": (0.10, "1", "gauge"),
        "condor.gpu.sm_clock": (1.41e9, "Hz", "gauge"),
        "condor.gpu.ecc_uncorrected": (2, "{error}", "sum"),
        "condor.gpu.memory_temperature": (97, "Cel", "gauge"),
        "condor.gpu.power_instant": (233.5, "W", "gauge"),
        "condor.gpu.pcie_replays": (17, "{error}", "sum"),
        "condor.gpu.remapped_corrected": (3, "{row}", "gauge"),
        "condor.gpu.remapped_uncorrected": (4, "{row}", "gauge"),
        "condor.gpu.remap_pending": (1, "1", "gauge"),
        "condor.gpu.remap_failed": (0, "1", "gauge"),
        "condor.gpu.recovery_action": (2, "1", "gauge"),
        "condor.gpu.clock_events": (36, "1", "gauge"),
        "condor.gpu.throttle_power_cap": (1, "1", "gauge"),
        "condor.gpu.throttle_thermal": (1, "1", "gauge"),
        "condor.gpu.throttle_hardware": (0, "1", "gauge"),
    }
    assert [name for name, (metric, _) in found.items() if metric.sum.is_monotonic] == [
        "hw.energy",
        "condor.gpu.ecc_uncorrected",
        "condor.gpu.pcie_replays",
    ]
    assert as_dict(found["hw.gpu.utilization"][1].attributes) == {
        "hw.id": H100,
        "hw.type": "gpu",
        "hw.model": "NVIDIA H100 80GB HBM3",
        "hw.vendor": "nvidia",
        "hw.driver_version": "550.54.15",
        "hw.gpu.task": "general",
        "condor.job.id": "7.0",
        "condor.job.owner": "user1",
        "condor.slot": "slot1_1",
    }
    assert as_dict(receiver.of(SLICE)["hw.gpu.utilization"][1].attributes)["hw.parent"] == SLICED
    assert not any(name.endswith(("activity", "replays")) for name in receiver.of(T4))
    assert receiver.of(LOST) == {}


def test_a_window_that_spans_two_jobs_names_neither(tmp_path, online):
    exporter, receiver = online
    start = recently(600)
    holders = zip(range(0, 31, 5), ["1.0"] * 4 + ["2.0"] * 3)
    fill(tmp_path, [snapshot(start + s, [device(0, {"power": 9}, jobs=[job(name)])]) for s, name in holders])
    exporter.once("--since", start)
    assert [as_dict(p.attributes).get("condor.job.id") for _, p in receiver.points] == ["1.0", None, "2.0"]


def test_outages_and_restarts_lose_and_repeat_nothing(tmp_path):
    receiver, port, start = Receiver(), free_port(), recently(3600)
    receiver.faults = {2: (503, {"Retry-After": 3}, b""), 4: (502, {}, b""), 5: (429, {}, b"")}
    receiver.most_bytes = 8000
    exporter = Exporter(
        tmp_path, "otlp", "--endpoint", f"http://127.0.0.1:{port}", OTEL_EXPORTER_OTLP_TIMEOUT="2"
    )
    with exporter.service("--since", start) as process:
        wait_for(lambda: "does not exist" in exporter.log(), "the exporter to start before the monitor")
        assert "another exporter is using" in exporter.once().stderr
        store_ramp(tmp_path, start, 400)
        with http_server(receiver, port):
            wait_for(lambda: len(receiver.temperatures()) == 40, exporter.log)
        process.terminate()
        assert process.wait(30) == 0
    store_ramp(tmp_path, start, 500, after=400)
    done = exporter.once()
    assert (done.returncode, "Connection refused" in done.stderr) == (1, True)
    with http_server(receiver, port):
        assert exporter.once().returncode == 0
    assert receiver.temperatures() == ramp_points(start, 500)
    assert receiver.times[2] - receiver.times[1] >= 3


@pytest.fixture
def direct(monkeypatch):
    """The destination in this process, and its receiver."""
    receiver = Receiver()
    monkeypatch.setenv("no_proxy", "*")
    with http_server(receiver) as address:
        yield connect("otlp", {"endpoint": f"http://{address}"}), receiver


def windows(count):
    return [
        Window(10_000 * n, [Point({**device(), "host": "node1"}, None, {"power": 9})]) for n in range(count)
    ]


def test_points_wait_only_where_the_protocol_or_our_settings_say_so(direct):
    destination, receiver = direct
    for status in 429, 502, 503, 504, 401, 403, 404, 307:
        number = receiver.count + 1
        receiver.faults[number] = status, {}, b""
        with pytest.raises(Postponed, match=f"HTTP {status}"):
            destination.send(windows(1))
        assert receiver.count == number
    for status in 400, 413, 422, 500, 501:
        receiver.faults[receiver.count + 1] = status, {}, b""
        assert f"refused the points of 1 interval(s): HTTP {status}" in destination.send(windows(1))
    receiver.faults.update(dict.fromkeys((receiver.count + 1, receiver.count + 2), (500, {}, b"")))
    with pytest.raises(Postponed):
        destination.send(windows(1))
    assert receiver.points == []


def test_retry_after_in_seconds_or_as_a_date(direct):
    destination, receiver = direct
    soon, past = (formatdate(time.time() + seconds, usegmt=True) for seconds in (600, -600))
    for header, seconds in ("300", 300), (soon, 600), (past, 0), ("soon", 0), ("-5", 0), ("9" * 400, 3600):
        receiver.faults[receiver.count + 1] = 429, {"Retry-After": header}, b""
        with pytest.raises(Postponed) as raised:
            destination.send(windows(1))
        assert raised.value.seconds == pytest.approx(seconds, rel=0.1)


def test_requests_shrink_when_one_is_too_large_and_grow_again(direct):
    destination, receiver = direct
    receiver.faults[1] = 413, {}, b""
    with pytest.raises(TooLarge):
        destination.send(windows(12))
    sizes = [destination.send(windows(1)) or destination.windows_per_send for _ in range(20)]
    assert sizes == [6] * 19 + [12]


def test_a_first_window_that_begins_before_the_stores_first_minute_is_sent(tmp_path, online):
    exporter, receiver = online
    start = recently(600) // 60 * 60 - 2
    store_ramp(tmp_path, start, 20)
    assert exporter.once("--since", start).stderr == ""
    assert receiver.temperatures() == ramp_points(start, 20)


def test_refused_points_are_reported_and_not_sent_again(tmp_path, online):
    exporter, receiver = online
    start = recently(3600)
    store_ramp(tmp_path, start, 360)
    partial = otlp.ExportMetricsServiceResponse(
        partial_success={"rejected_data_points": 3, "error_message": "odd"}
    )
    receiver.faults = {
        1: (200, PROTOBUF, partial.SerializeToString()),
        2: (400, PROTOBUF, Status(message="too old").SerializeToString()),
    }
    done = exporter.once("--since", start)
    assert done.returncode == 1
    assert "refused 3 points: odd" in done.stderr
    assert "HTTP 400 Bad Request too old" in done.stderr
    assert receiver.temperatures() == ramp_points(start, 360, after=240)


def test_points_wait_while_our_settings_are_wrong(tmp_path, online):
    exporter, receiver = online
    start = recently(600)
    store_ramp(tmp_path, start, 30)
    wrong_scheme = 400, {}, b"this port needs TLS"
    receiver.faults = {
        1: (401, {}, b""),
        2: wrong_scheme,
        3: wrong_scheme,
        4: (302, {"Location": "/sign-in"}, b""),
        5: (200, {"Content-Type": "text/html"}, b"Please sign in"),
    }
    for words in "HTTP 401", "this port needs TLS", "HTTP 302", "with a web page":
        done = exporter.once("--since", start)
        assert (done.returncode, words in done.stderr) == (1, True)
    assert exporter.once().returncode == 0
    assert receiver.temperatures() == ramp_points(start, 30)


def test_the_position_file(tmp_path, online):
    exporter, receiver = online
    start, file = recently(600), tmp_path / "otlp-position.json"
    exporter.environment["STATE_DIRECTORY"] = str(tmp_path)
    store_ramp(tmp_path, start, 40)
    file.write_text("{")
    assert "is not a position file" in exporter.once().stderr
    file.write_text(
        json.dumps({"version": 1, "sent_until_ms": (start + 20) * 1000, "destination": "another"})
    )
    assert "was for another" in exporter.once().stderr
    assert receiver.temperatures() == ramp_points(start, 40, after=20)
    file.write_text(json.dumps({**json.loads(file.read_text()), "sent_until_ms": (start + 86400) * 1000}))
    store_ramp(tmp_path, start, 50, after=40)
    assert "the clock was set back" in exporter.once().stderr
    assert receiver.temperatures() == ramp_points(start, 50, after=20)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--interval", "4"], {}, "must be from 5 to 600 seconds"),
        (["--endpoint", "127.0.0.1:1"], {}, "must be a URL"),
        ([], {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "only http/protobuf"),
    ],
)
def test_bad_settings(online, arguments, variables, message):
    exporter = online[0]
    exporter.environment.update(variables)
    done = exporter.once(*arguments)
    assert done.returncode
    assert message in done.stderr


@pytest.mark.parametrize("extra", DESTINATIONS)
def test_a_missing_extra_says_what_to_install(tmp_path, extra):
    script = """
import sys
from condor_gpu_monitor.cli.main import main
sys.modules["google"] = sys.modules["opentelemetry"] = None
sys.stderr = sys.stdout
print(main(["export", sys.argv[1], "--state-dir", sys.argv[2], "--endpoint", "http://127.0.0.1:1", "--once"]))
"""
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    listed = re.findall(r"^[\w-]+", setup["options.extras_require"][extra], re.MULTILINE)
    assert sorted(DESTINATIONS[extra].packages.split()) == sorted(listed)
    out = python(script, extra, tmp_path).communicate(timeout=60)[0]
    assert out.endswith(f"-m pip install {DESTINATIONS[extra].packages}\n1\n")
