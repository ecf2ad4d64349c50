"""The services to which the store is relayed. To add one, write its module and list it here.

Each name is a module of this package that has `connect(**options) -> relay.Destination`. It is imported
only when it runs, so it may need packages that we don't.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.system import command_line

if TYPE_CHECKING:
    from condor_gpu_monitor.node.exporters.relay import Destination


class Option(NamedTuple):
    name: str  # of the argument of `connect`, which gets None where the flag is not given
    default: str  # in words, for the help
    metavar: str | None = None


class Registration(NamedTuple):
    summary: str
    packages: str  # its extra in setup.cfg, for a message that works wherever our own package came from
    options: tuple[Option, ...]


# The deb's and the rpm's command looks here, so that pip need not touch the system's own libraries.
_ADDED_LIBRARIES = "/usr/local/lib/condor-gpu-monitor/"
_FROM_METADATA = "this instance's, from the metadata server"
DESTINATIONS = {
    "gcp": Registration(
        "send the history to Google Cloud Monitoring, under the names of Google's GPU agent",
        "google-cloud-monitoring",
        (
            Option("project", _FROM_METADATA),
            Option("zone", _FROM_METADATA),
            Option("instance_id", _FROM_METADATA),
            Option("endpoint", "monitoring.googleapis.com", "HOST[:PORT]"),
        ),
    ),
    "otlp": Registration(
        "send the history to an OpenTelemetry receiver, over HTTP",
        "opentelemetry-sdk opentelemetry-exporter-otlp-proto-http googleapis-common-protos requests",
        (Option("endpoint", "OTEL_EXPORTER_OTLP_ENDPOINT, or http://localhost:4318", "URL"),),
    ),
}


def load(name: str) -> ModuleType:
    """The module of the destination `name`, or advice on what to install."""
    registration = DESTINATIONS[name]
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's failures reach us as errors too
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Google's give several lines on each older Python
            return import_module(f"{__package__}.{name}")
    except ImportError as error:
        target = "".join(
            f"--upgrade --target {path} " for path in sys.path if path.startswith(_ADDED_LIBRARIES)
        )
        raise UserError(
            f"`export {name}` needs the extra [{name}] ({error}). Install it with: "
            f"{command_line([sys.executable])} -m pip install {target}{registration.packages}"
        ) from None


def connect(name: str, given: Mapping[str, object]) -> Destination:
    """The destination `name`, with those of the values `given` that are its options."""
    options = {one.name: given[one.name] for one in DESTINATIONS[name].options}
    destination: Destination = load(name).connect(**options)
    return destination
