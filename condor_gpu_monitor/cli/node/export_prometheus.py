"""`export prometheus`: serves the monitor's snapshot as Prometheus metrics."""

from __future__ import annotations

import argparse
import os
import re
import socket
import sys
from contextlib import suppress

from prometheus_client import CollectorRegistry, generate_latest, start_http_server

from condor_gpu_monitor.cli.node.export_service import Service, log
from condor_gpu_monitor.cli.node.state_dir import state_dir
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import remove_file, replace_file
from condor_gpu_monitor.node.exporters.prometheus import NAME_SETS, SnapshotCollector

_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = "9400"  # dcgm-exporter's, so that its scrape jobs keep working
_REFRESH = 5
_CLIENT_TIMEOUT = 30


def run(arguments: argparse.Namespace) -> int:
    name_sets = [name.strip() for text in arguments.names or ["condor"] for name in text.split(",")]
    for name in name_sets:
        if name not in NAME_SETS:
            raise UserError(f"there are no names {name!r}; choose from {', '.join(NAME_SETS)}")
    if {"dcgm", "dcgm-once"} <= set(name_sets):
        raise UserError("dcgm and dcgm-once have the same names, so choose one of them")
    if arguments.once and arguments.listen is not None:
        raise UserError("--once prints and exits, so it takes no --listen")
    if arguments.textfile is not None and not arguments.textfile.endswith(".prom"):
        raise UserError("--textfile must end in .prom, or node_exporter will not read it")
    collector = SnapshotCollector(state_dir(arguments), name_sets)
    registry = CollectorRegistry(auto_describe=False)
    registry.register(collector)
    os.umask(0o022)  # node_exporter runs as another user
    if arguments.once:
        if arguments.textfile:
            _write(arguments.textfile, registry)
        else:
            sys.stdout.buffer.write(generate_latest(registry))
        if collector.problem:
            raise UserError(collector.problem)
    elif arguments.textfile:
        _keep_writing(arguments.textfile, registry, collector)
    else:
        _serve(_DEFAULT_PORT if arguments.listen is None else arguments.listen, registry, collector)
    return 0


def _write(path: str, registry: CollectorRegistry) -> None:
    try:
        replace_file(path, generate_latest(registry))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _keep_writing(path: str, registry: CollectorRegistry, collector: SnapshotCollector) -> None:
    service = Service()
    try:
        while not service.stopping:
            _write(path, registry)
            service.report(collector.problem)
            service.sleep(_REFRESH)
    finally:
        # node_exporter would go on serving the last readings as current.
        with suppress(OSError):
            remove_file(path)


def _serve(address: str, registry: CollectorRegistry, collector: SnapshotCollector) -> None:
    match = re.fullmatch(r"(?:(\[[^\]]+\]|[^:]*):)?([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise UserError(
            f"--listen takes a port or an address such as 0.0.0.0:9400 or [::1]:9400, not {address!r}"
        )
    host = _LOOPBACK if match[1] is None else match[1] or "0.0.0.0"
    service = Service()
    socket.setdefaulttimeout(_CLIENT_TIMEOUT)  # or a silent client would keep its thread for ever
    try:
        server, _ = start_http_server(int(match[2]), host.strip("[]"), registry)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on {host}:{match[2]}: {getattr(error, 'strerror', error)}") from None
    # A client that stalls or leaves is no fault of ours, and needs no traceback.
    server.handle_error = lambda *_: None  # type: ignore[method-assign]
    log.info("serving http://%s:%s/metrics", host, server.server_port)
    collector.collect()
    while not service.stopping:
        service.report(collector.problem)
        service.sleep(_REFRESH)
