"""A simulated metadata server, and a Cloud Monitoring that enforces the service's limits."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.cloud import monitoring_v3
from google.protobuf import any_pb2, empty_pb2
from google.rpc import code_pb2, status_pb2
from grpc_status import rpc_status

TOKEN = "made-up-token"
INSTANCE = {"project_id": "project-1", "zone": "europe-west4-a", "instance_id": "1234567890"}
_METADATA = {
    "project/project-id": INSTANCE["project_id"],
    "instance/zone": f"projects/42/zones/{INSTANCE['zone']}",
    "instance/id": INSTANCE["instance_id"],
}


def metadata(request):
    """For `harness.http_server`."""
    path = request.path.partition("?")[0].removeprefix("/computeMetadata/v1/")
    flavor = {"Metadata-Flavor": "Google"}
    if request.headers["Metadata-Flavor"] != "Google":
        return 403, flavor, b""
    if path in _METADATA or path == "/":
        return 200, {**flavor, "Content-Type": "text/plain"}, _METADATA.get(path, "").encode()
    if path.startswith("instance/service-accounts/"):
        # With an address that looks like a service account's, google-auth would call Google about it.
        account = {"email": "writer@example.invalid", "scopes": []}
        body = {"access_token": TOKEN, "expires_in": 3600} if path.endswith("token") else account
        return 200, {**flavor, "Content-Type": "application/json"}, json.dumps(body).encode()
    return 404, flavor, b""


def make_certificate(folder):
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), *names, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    return key, certificate


class CloudMonitoring:
    """`faults` maps a request's number, from 1, to a status code for the whole request, to "lost reply",
    or to a dict from a series' place in the request to a code for that series alone."""

    def __init__(self, key, certificate):
        self._credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
        self.points = {}  # by metric and bus id: (time, value)
        self.labels = {}
        self.sizes, self.refused, self.faults = [], [], {}
        self.out_of_order = "Points must be written in order"

    @contextmanager
    def serving(self, address):
        method = grpc.unary_unary_rpc_method_handler(
            self._create,
            monitoring_v3.CreateTimeSeriesRequest.pb().FromString,
            empty_pb2.Empty.SerializeToString,
        )
        service = grpc.method_handlers_generic_handler(
            "google.monitoring.v3.MetricService", {"CreateTimeSeries": method}
        )
        server = grpc.server(ThreadPoolExecutor(1), [service])
        server.add_secure_port(address, self._credentials)
        server.start()
        try:
            yield
        finally:
            server.stop(0).wait()

    def _create(self, request, context):
        self.sizes.append(len(request.time_series))
        fault = self.faults.get(len(self.sizes), {})
        if dict(context.invocation_metadata()).get("authorization") != f"Bearer {TOKEN}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "no token")
        if isinstance(fault, grpc.StatusCode):
            context.abort(fault, "a simulated fault")
        keys = [
            (s.metric.type.rpartition("/")[2], s.metric.labels["gpu_bus_id"]) for s in request.time_series
        ]
        if not 0 < len(keys) <= 200 or len(set(keys)) < len(keys):
            self.refused.append("size")
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "1 to 200 distinct series may be written")
        errors = []
        for place, (key, series) in enumerate(zip(keys, request.time_series)):
            if isinstance(fault, dict) and place in fault:
                errors.append((fault[place], "a simulated fault"))
            elif reason := self._take(key, series, request.name):
                errors.append((code_pb2.INVALID_ARGUMENT, reason))
                self.refused.append(reason)
        if fault == "lost reply":
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "a simulated fault")
        if errors:
            context.abort_with_status(_partial_failure(len(keys), errors))
        return empty_pb2.Empty()

    def _take(self, key, series, project):
        resource = series.resource.type, dict(series.resource.labels), project
        if resource != ("gce_instance", INSTANCE, f"projects/{INSTANCE['project_id']}"):
            return "unknown resource"
        if series.metric.type != f"custom.googleapis.com/instance/gpu/{key[0]}":
            return "unknown metric"
        if [point.value.WhichOneof("value") for point in series.points] != ["double_value"]:
            return "one double is needed"
        end = series.points[0].interval.end_time.ToMilliseconds() / 1000
        last = self.points[key][-1][0] if key in self.points else 0
        if not -300 < time.time() - end < 25 * 3600:
            return "more than 25h in the past, or in the future"
        if end <= last:
            return self.out_of_order
        if end < last + 5:
            return "written more frequently than allowed"
        self.points.setdefault(key, []).append((end, series.points[0].value.double_value))
        self.labels[key] = dict(series.metric.labels)
        return None


def _partial_failure(total, errors):
    counts = [
        {"status": {"code": e[0], "message": e[1]}, "point_count": errors.count(e)} for e in set(errors)
    ]
    summary = monitoring_v3.CreateTimeSeriesSummary.pb()(
        total_point_count=total, success_point_count=total - len(errors), errors=counts
    )
    detail = any_pb2.Any()
    detail.Pack(summary)
    message = "; ".join(sorted({text for _, text in errors}))
    return rpc_status.to_status(status_pb2.Status(code=errors[0][0], message=message, details=[detail]))
