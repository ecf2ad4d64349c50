"""Google Cloud Monitoring, under the names of Google's own GPU agent."""

from __future__ import annotations

import os
import urllib.request
from collections.abc import Iterator, Sequence
from http.client import HTTPException
from typing import Any, NamedTuple

import google.auth.exceptions
from google.api_core.exceptions import GoogleAPICallError
from google.cloud import monitoring_v3
from google.rpc import code_pb2

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.node.exporters.relay import Declined, Point, Window
from condor_gpu_monitor.node.exporters.series import nvidia_bus_id, valid_text

MAX_SERIES_PER_REQUEST = 200
_PREFIX = "custom.googleapis.com/instance/gpu/"
# By our metric: Google's name, and the factor to its unit.
_NAMES = {
    "utilization": ("utilization", 100),
    "memory_activity": ("memory_utilization", 100),
    "memory_total": ("memory_total", 1),
    "memory_used": ("memory_used", 1),
    "memory_free": ("memory_free", 1),
    "temperature": ("temperature", 1),
}
_TIMEOUT = 20
# With any other code, the same point may be taken later.
_FINAL_CODES = (code_pb2.INVALID_ARGUMENT, code_pb2.FAILED_PRECONDITION, code_pb2.OUT_OF_RANGE)
# With these, nothing was taken. With the rest, we can't know.
_TURNED_AWAY = (code_pb2.PERMISSION_DENIED, code_pb2.UNAUTHENTICATED, code_pb2.NOT_FOUND)
# The service tells these causes apart only in words. Should those change, the codes still settle a resend.
_ALREADY_THERE = ("written in order", "written more frequently")
_TOO_OLD = "in the past"


class Instance(NamedTuple):
    """The labels of the resource `gce_instance`."""

    project_id: str
    zone: str
    instance_id: str


def connect(
    project: str | None, zone: str | None, instance_id: str | None, endpoint: str | None
) -> CloudMonitoring:
    """Connect to Cloud Monitoring. The metadata server is asked only for what is not given."""
    if endpoint and "/" in endpoint:
        raise UserError("--endpoint takes a host and port, not a URL")
    instance = Instance(
        project or _metadata("project/project-id"),
        zone or _metadata("instance/zone").rpartition("/")[2],
        instance_id or _metadata("instance/id"),
    )
    return CloudMonitoring(instance, endpoint)


def _metadata(path: str) -> str:
    host = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Metadata-Flavor", "Google")]
    try:
        with opener.open(f"http://{host}/computeMetadata/v1/{path}", timeout=5) as reply:
            if reply.headers["Metadata-Flavor"] != "Google":
                raise ValueError("the reply is not Google's")
            return str(reply.read(1024).decode().strip())
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(
            f"cannot read {path} from the metadata server {host}: {error}. "
            "Outside Compute Engine, give --project, --zone and --instance-id"
        ) from None


class CloudMonitoring:
    metrics: Sequence[str] = tuple(_NAMES)
    max_age = 25 * 3600 - 60.0
    windows_per_send = 1  # a request may hold only one point of a series

    def __init__(self, instance: Instance, endpoint: str | None) -> None:
        self._instance = instance
        # True where the service may have some of the points already. The last process may have sent them.
        self._resending = True
        self._outcome_unknown = False  # of one of this process's tries since the last that was settled
        self.name = f"Cloud Monitoring project {instance.project_id}"
        try:
            self._client = monitoring_v3.MetricServiceClient(client_options={"api_endpoint": endpoint})
        except (google.auth.exceptions.GoogleAuthError, ValueError) as error:
            raise UserError(f"cannot load Google credentials: {error}") from None

    def send(self, windows: Sequence[Window]) -> str | None:
        (window,) = windows
        # Google's labels can't tell a slice from its board.
        boards = [point for point in window.points if point.device["parent_id"] is None]
        series = [one for point in boards for one in self._series(point, window.end)]
        starts = range(0, len(series), MAX_SERIES_PER_REQUEST)
        try:
            refusals = [self._write(series[start : start + MAX_SERIES_PER_REQUEST]) for start in starts]
        except UserError:
            self._resending = True
            raise
        self._resending = self._outcome_unknown = False
        return "; ".join(filter(None, refusals)) or None

    def _series(self, point: Point, end: int) -> Iterator[monitoring_v3.TimeSeries]:
        device, metrics = point.device, point.metrics
        values = {name: metrics[ours] * factor for ours, (name, factor) in _NAMES.items() if ours in metrics}
        if "memory_used" in metrics and metrics.get("memory_total"):
            values["memory_used_percent"] = 100 * metrics["memory_used"] / metrics["memory_total"]
        bus_id = nvidia_bus_id(device["pci_address"]) or device["id"]
        labels = {"gpu_type": valid_text(device["model"]), "gpu_bus_id": valid_text(bus_id)}
        interval = {"end_time": {"seconds": end // 1000, "nanos": end % 1000 * 10**6}}
        for name, value in values.items():
            yield monitoring_v3.TimeSeries(
                metric={"type": _PREFIX + name, "labels": labels},
                resource={"type": "gce_instance", "labels": self._instance._asdict()},
                points=[{"interval": interval, "value": {"double_value": round(value, 6)}}],
            )

    def _write(self, series: list[monitoring_v3.TimeSeries]) -> str | None:
        project = f"projects/{self._instance.project_id}"
        try:
            self._client.create_time_series(name=project, time_series=series, retry=None, timeout=_TIMEOUT)
        except GoogleAPICallError as error:
            return self._judge(error, len(series))
        except google.auth.exceptions.GoogleAuthError as error:
            raise UserError(f"cannot sign in to {self.name}: {error}") from None
        return None

    def _judge(self, error: GoogleAPICallError, count: int) -> str | None:
        """Decide from an error whether to send the points again.

        The service doesn't say which points it took, but takes none twice: so resend all, or none.
        """
        summary = _summary(error)
        code = error.grpc_status_code.value[0] if error.grpc_status_code else code_pb2.UNKNOWN
        causes = [(entry.status.code, entry.status.message) for entry in summary.errors] or [(code, "")]
        texts = [text or error.message for _, text in causes]
        repeated = [any(sign in text for sign in _ALREADY_THERE) for text in texts]
        problem = f"cannot write to {self.name}: {error.message}"
        if any(cause not in _FINAL_CODES for cause, _ in causes):
            self._outcome_unknown |= code not in _TURNED_AWAY
            advice = " The account needs roles/monitoring.metricWriter."
            raise UserError(problem + advice * (code == code_pb2.PERMISSION_DENIED))
        if all(repeated) and self._resending:
            return None
        if not (self._outcome_unknown or summary.success_point_count or any(repeated) or _TOO_OLD in problem):
            raise Declined(problem)
        return f"{self.name} refused {count - summary.success_point_count} of {count} points: {error.message}"


def _summary(error: GoogleAPICallError) -> Any:
    summary = monitoring_v3.CreateTimeSeriesSummary.pb()()
    for detail in error.details:
        if hasattr(detail, "Unpack"):
            detail.Unpack(summary)
    return summary
