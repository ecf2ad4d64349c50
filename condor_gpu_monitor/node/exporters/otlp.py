"""OpenTelemetry's protocol over HTTP, under its semantic conventions for hardware."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.model import CHECKED_UP, JOB_COUNTERS, METRICS, MIB
from condor_gpu_monitor.node.exporters.relay import Point, Postponed, TooLarge, Window
from condor_gpu_monitor.node.exporters.series import valid_text

_PROGRAM = "condor_gpu_monitor"
_MOST_WINDOWS = 12
_GROW_AFTER = 20  # requests that were taken, since one was too large
_LONGEST_POSTPONEMENT = 3600.0
# The protocol repeats a request after the first four. The others say that our address or account is wrong.
_TRY_AGAIN = (429, 502, 503, 504, *range(300, 400), 401, 403, 404, 405, 407)


class _Instrument(NamedTuple):
    name: str
    unit: str
    kind: str = "gauge"
    factor: int = 1


_HEALTH_UNITS: dict[str, tuple[str, str, int]] = {
    "C": ("Cel", "gauge", 1),
    "MHz": ("Hz", "gauge", 10**6),
    "W": ("W", "gauge", 1),
    "count": ("{error}", "counter", 1),
    "rows": ("{row}", "gauge", 1),
    **dict.fromkeys(("ratio", "flag", "code"), ("1", "gauge", 1)),
}
_INSTRUMENTS = {
    "utilization": _Instrument("hw.gpu.utilization", "1"),
    "memory_used": _Instrument("hw.gpu.memory.usage", "By", "updowncounter", MIB),
    "memory_total": _Instrument("hw.gpu.memory.limit", "By", "updowncounter", MIB),
    "memory_fullness": _Instrument("hw.gpu.memory.utilization", "1"),
    "power": _Instrument("hw.power", "W"),
    "energy": _Instrument("hw.energy", "J", "counter"),
    "temperature": _Instrument("hw.temperature", "Cel"),
    **{name: _Instrument(f"condor.gpu.{name}", "1") for name in JOB_COUNTERS},
    **{
        name: _Instrument(f"condor.gpu.{name}", *_HEALTH_UNITS[METRICS[name].unit])
        for name in CHECKED_UP
        if name != "temperature"
    },
}


def connect(endpoint: str | None) -> OtlpReceiver:
    return OtlpReceiver(_metrics_url(endpoint))


def _metrics_url(endpoint: str | None) -> str:
    """The URL for metrics: from `endpoint`, or else from the SDK's own variables and default."""
    protocol = _variable("PROTOCOL") or "http/protobuf"
    if not endpoint and protocol != "http/protobuf":
        raise UserError(f"the OTLP protocol is set to {protocol}, and only http/protobuf is supported")
    exact = None if endpoint else os.environ.get("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT")
    url = exact or endpoint or _variable("ENDPOINT") or "http://localhost:4318"
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise UserError("the endpoint must be a URL such as http://collector.example:4318") from None
    path = parts.path.rstrip("/")
    if exact or path.endswith("/v1/metrics"):
        return url
    return parts._replace(path=f"{path}/v1/metrics").geturl()


def _variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_METRICS_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}"
    )


class _Answered(Exception):
    """Raised to end the SDK's export at a reply.

    Some of its releases would repeat any 5xx, and ignore Retry-After.
    """


class _Session(requests.Session):
    """Keeps the last reply, since the SDK says only whether an export succeeded."""

    outcome: requests.Response | Exception | None = None

    def request(self, *arguments: Any, **options: Any) -> requests.Response:
        options["allow_redirects"] = False  # most would turn the POST into a GET, and lose the points
        try:
            self.outcome = super().request(*arguments, **options)
        except Exception as error:
            self.outcome = error
            raise
        raise _Answered


class OtlpReceiver:
    metrics: Sequence[str] = tuple(name for name in _INSTRUMENTS if name in METRICS)
    max_age = 10.0**9  # the protocol sets no limit
    windows_per_send = _MOST_WINDOWS

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"  # without secrets
        self._session = _Session()
        self._taken = 0
        try:
            self._exporter = OTLPMetricExporter(endpoint=url, session=self._session)
        except ValueError as error:
            raise UserError(f"an OTEL_EXPORTER_OTLP variable is wrong: {error}") from None
        # It would log each try, and we report each outage once.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)

    def send(self, windows: Sequence[Window]) -> str | None:
        data = _metrics_data(windows)
        if not data.resource_metrics:
            return None
        reply = self._post(data)
        if reply.status_code == 413 and len(windows) > 1:
            self.windows_per_send, self._taken = len(windows) // 2, 0
            raise TooLarge
        if not _is_taken(reply):
            # It means never to send these again, unless the fault is not in them: then no request passes.
            is_final = reply.status_code >= 400 and reply.status_code not in _TRY_AGAIN
            last = self._post(sdk.MetricsData([])) if is_final else reply
            if _is_taken(last):
                return f"{self.name} refused the points of {len(windows)} interval(s): {_explanation(reply)}"
            raise Postponed(f"cannot write to {self.name}: {_explanation(reply)}", _retry_after(last))
        self._taken += 1
        if self._taken % _GROW_AFTER == 0:
            self.windows_per_send = min(2 * self.windows_per_send, _MOST_WINDOWS)
        try:
            partial = ExportMetricsServiceResponse.FromString(reply.content).partial_success
        except DecodeError:
            return None
        if partial.rejected_data_points:
            return f"{self.name} refused {partial.rejected_data_points} points: {partial.error_message}"
        return None

    def _post(self, data: sdk.MetricsData) -> requests.Response:
        self._session.outcome = None
        try:
            self._exporter.export(data)
        except _Answered:
            pass
        except (OSError, ValueError) as error:
            self._session.outcome = error
        outcome = self._session.outcome
        if isinstance(outcome, requests.Response):
            return outcome
        cause: BaseException | None = outcome
        while cause and (deeper := cause.__cause__ or cause.__context__):
            cause = deeper
        raise UserError(f"cannot reach {self.name}: {cause or 'the SDK sent nothing'}")


def _is_taken(reply: requests.Response) -> bool:
    # A proxy's sign-in page answers 200 too.
    return 200 <= reply.status_code < 300 and "html" not in reply.headers.get("Content-Type", "")


def _retry_after(reply: requests.Response) -> float:
    try:
        return min(Retry().parse_retry_after(reply.headers.get("Retry-After", "0")), _LONGEST_POSTPONEMENT)
    except (InvalidHeader, ValueError, OverflowError):
        return 0.0


def _explanation(reply: requests.Response) -> str:
    kind, detail = reply.headers.get("Content-Type", ""), ""
    if "protobuf" in kind:
        try:
            detail = Status.FromString(reply.content).message
        except DecodeError:
            detail = "with a damaged body"
    elif "html" in kind:
        detail = "with a web page"
    else:
        detail = reply.text[:300]
    return f"HTTP {reply.status_code} {reply.reason} {detail}".strip()


def _metrics_data(windows: Sequence[Window]) -> sdk.MetricsData:
    scope, resources = InstrumentationScope(_PROGRAM, __version__), []
    timed = [(window.end, point) for window in windows for point in window.points]
    for host, group in groupby(timed, lambda pair: valid_text(pair[1].device["host"])):
        points = list(group)
        metrics = [metric for name in _INSTRUMENTS if (metric := _metric(name, points))]
        ours = {"service.name": _PROGRAM, "service.instance.id": host, "host.name": host}
        resource = Resource(ours).merge(OTELResourceDetector().detect())
        if metrics:
            resources.append(sdk.ResourceMetrics(resource, [sdk.ScopeMetrics(scope, metrics, "")], ""))
    return sdk.MetricsData(resources)


def _metric(name: str, points: Sequence[tuple[int, Point]]) -> sdk.Metric | None:
    instrument = _INSTRUMENTS[name]
    data_points = [
        # A start of 0 says that we don't know when the driver's counter began.
        sdk.NumberDataPoint(_attributes(point, name), 0, end * 10**6, value)
        for end, point in points
        if (value := _value(point, name)) is not None
    ]
    if not data_points:
        return None
    data: sdk.Gauge | sdk.Sum = sdk.Gauge(data_points)
    if instrument.kind != "gauge":
        data = sdk.Sum(data_points, sdk.AggregationTemporality.CUMULATIVE, instrument.kind == "counter")
    description = METRICS[name].description if name in METRICS else "Part of the memory in use"
    return sdk.Metric(instrument.name, description, instrument.unit, data)


def _value(point: Point, name: str) -> float | None:
    metrics = point.metrics
    if name == "memory_fullness" and "memory_used" in metrics and metrics.get("memory_total"):
        return metrics["memory_used"] / metrics["memory_total"]
    if name not in metrics:
        return None
    instrument = _INSTRUMENTS[name]
    return metrics[name] if instrument.factor == 1 else round(metrics[name] * instrument.factor)


def _attributes(point: Point, name: str) -> dict[str, str]:
    device = point.device
    found = {
        "hw.id": device["id"],
        "hw.type": "gpu",
        "hw.model": device["model"],
        "hw.vendor": device["vendor"],
        "hw.driver_version": device["driver_version"],
        "hw.parent": device["parent_id"],
        "hw.gpu.task": "general" if name == "utilization" else None,
    }
    # A counter must stay one series from job to job.
    if point.job and _INSTRUMENTS[name].kind != "counter":
        job = point.job
        found.update(
            {"condor.job.id": job["job_id"], "condor.job.owner": job["owner"], "condor.slot": job["slot"]}
        )
    return {key: valid_text(value) for key, value in found.items() if value}
