"""`export gcp` through Google's client. Its metadata server and endpoint are both ours, on loopback."""

import pytest
from google.rpc import code_pb2
from grpc import StatusCode

from tests.node.exporters.cloud_monitoring import CloudMonitoring, make_certificate, metadata
from tests.node.exporters.harness import Exporter, free_port, http_server, recently
from tests.node.exporters.node import node
from tests.node.exporters.ramp import ramp_points, store_ramp
from tests.node.store.snapshots import fill
from tests.support.waiting import wait_for

pytestmark = pytest.mark.node
FIRST = "temperature", "00000000:3B:00.0"


@pytest.fixture
def offline(tmp_path):
    """The exporter, the service, and the address at which the service has yet to start."""
    key, certificate = make_certificate(tmp_path)
    address = f"127.0.0.1:{free_port()}"
    with http_server(metadata) as server:
        environment = dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), server)
        environment["GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"] = str(certificate)
        yield (
            Exporter(tmp_path, "gcp", "--endpoint", address, **environment),
            CloudMonitoring(key, certificate),
            address,
        )


@pytest.fixture
def online(offline):
    exporter, service, address = offline
    with service.serving(address):
        yield exporter, service


def test_the_seven_metrics_under_googles_names(tmp_path, online):
    exporter, service = online
    end = recently(20)
    fill(tmp_path, [node(end - 15), node(end - 10), node(end - 5), node(end)])
    done = exporter.once()
    assert (done.returncode, done.stderr) == (0, "")
    by_gpu = {}
    for (name, bus_id), points in service.points.items():
        by_gpu.setdefault(bus_id[9:11], {})[name] = points
    seven = {
        "utilization": 61,
        "memory_utilization": 22,
        "memory_total": 8192,
        "memory_used": 2048,
        "memory_free": 5632,
        "memory_used_percent": 25,
        "temperature": 57,
    }
    expected = {"3B": seven, "3C": seven, "3D": {"temperature": 40}, "3F": {"utilization": 30}}
    assert by_gpu == {
        gpu: {name: [(end, value)] for name, value in values.items()} for gpu, values in expected.items()
    }
    assert service.labels[FIRST] == {"gpu_type": "NVIDIA H100 80GB HBM3", "gpu_bus_id": FIRST[1]}


def test_many_gpus_are_split_over_requests_and_nothing_is_sent_twice(tmp_path, online):
    exporter, service = online
    start = recently(600)
    store_ramp(tmp_path, start, 35, gpus=30)
    assert exporter.once("--since", start).returncode == 0
    store_ramp(tmp_path, start, 60, gpus=30, after=35)
    assert "--since is ignored" in exporter.once("--since", start).stderr
    assert (service.sizes, service.refused) == ([200, 10] * 6, [])
    assert service.points["temperature", "00000000:58:00.0"] == ramp_points(start, 60, gpu=29)


def test_outages_and_partial_failures_lose_and_repeat_nothing(tmp_path, offline):
    exporter, service, address = offline
    start = recently(600)
    store_ramp(tmp_path, start, 100, gpus=2)
    service.faults = {
        2: StatusCode.UNAVAILABLE,
        4: "lost reply",
        7: {0: code_pb2.INTERNAL, 5: code_pb2.INTERNAL},
        10: StatusCode.RESOURCE_EXHAUSTED,
    }
    with exporter.service("--since", start) as process:
        wait_for(lambda: "trying again" in exporter.log(), "the outage to be seen")
        with service.serving(address):
            wait_for(lambda: len(service.points.get(FIRST, ())) == 10, exporter.log)
            process.kill()
            process.wait()
            store_ramp(tmp_path, start, 150, gpus=2, after=100)
            assert exporter.once().returncode == 0
    assert service.points[FIRST] == ramp_points(start, 150)
    assert [len(points) for points in service.points.values()] == [15] * 14
    assert set(service.refused) == {"Points must be written in order"}
    assert "of 14 points" not in exporter.log()


def test_a_resend_blocks_nothing_if_the_service_changes_its_words(tmp_path, online):
    exporter, service = online
    start = recently(600)
    store_ramp(tmp_path, start, 40)
    service.out_of_order, service.faults = "E1234", {1: "lost reply", 4: "lost reply"}
    assert exporter.once("--since", start).returncode == 1
    # A new process can't know of the first lost reply. It meets the second itself.
    with exporter.service():
        wait_for(lambda: len(service.points[FIRST]) == 4, exporter.log)
    assert service.points[FIRST] == ramp_points(start, 40)
    assert (len(service.sizes), exporter.log().count("going on past")) == (4 + 2, 1)


def test_a_point_refused_for_good_is_reported_and_blocks_nothing(tmp_path, online):
    exporter, service = online
    start = recently(600)
    store_ramp(tmp_path, start, 30)
    service.faults = {2: {0: code_pb2.INVALID_ARGUMENT}}
    done = exporter.once("--since", start)
    assert (done.returncode, service.sizes) == (1, [7, 7, 7])
    assert "refused 1 of 7 points" in done.stderr
    assert service.points[FIRST] == ramp_points(start, 30)


def test_points_wait_while_our_settings_are_wrong(tmp_path, online):
    exporter, service = online
    start = recently(600)
    store_ramp(tmp_path, start, 30)
    service.faults = {1: StatusCode.PERMISSION_DENIED}
    assert "roles/monitoring.metricWriter" in exporter.once("--since", start).stderr
    assert "unknown resource" in exporter.once("--zone", "nowhere").stderr
    assert exporter.once().returncode == 0
    assert service.points[FIRST] == ramp_points(start, 30)


def test_only_the_last_25_hours_are_sent(tmp_path, online):
    exporter, service = online
    start = recently(26 * 3600)
    store_ramp(tmp_path, start, 20)
    store_ramp(tmp_path, start, 4020, after=4000)
    assert "too old to send" in exporter.once("--since", start).stderr
    assert (service.points[FIRST], service.refused) == (ramp_points(start, 4020, after=4000), [])


def test_what_to_do_without_a_metadata_server_or_credentials(offline):
    exporter = offline[0]
    exporter.environment["GOOGLE_APPLICATION_CREDENTIALS"] = str(exporter.folder / "absent.json")
    assert "cannot load Google credentials" in exporter.once().stderr
    exporter.environment["GCE_METADATA_HOST"] = f"127.0.0.1:{free_port()}"
    assert "give --project, --zone and --instance-id" in exporter.once().stderr
