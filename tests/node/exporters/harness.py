"""Running exporters, and the servers beside them, on loopback alone."""

import os
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.node.store.commands import COMMAND
from tests.support.cache import CHECKOUT

SHARE = CHECKOUT / "condor_gpu_monitor/share"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch(url):
    """The body, or None while nothing answers."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=20) as reply:
            return reply.read().decode()
    except OSError:
        return None


def parse(text):
    """By name, each series' labels and value."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            found.setdefault(sample.name, []).append((sample.labels, sample.value))
    return found


def values_with(found, label, value):
    """By name, the value of the one series that has the label."""
    pairs = [(name, number) for name in found for labels, number in found[name] if labels.get(label) == value]
    return dict(pairs)


def recently(seconds_ago):
    """A whole Unix time."""
    return int(time.time()) - seconds_ago


@contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def http_server(answer, port=0):
    """`answer(request)` returns the status, the headers and the body. It gives `HOST:PORT`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Exporter:
    """`export DESTINATION`, in an environment with no proxy or credentials of the machine's own."""

    def __init__(self, folder, destination, *arguments, **environment):
        self.folder = Path(folder)
        self._command = [*COMMAND, "export", destination, "--state-dir", folder, *arguments]
        self.environment = {
            "HOME": str(self.folder / "home"),
            "PATH": os.environ["PATH"],
            "PYTHONPATH": f"{Path(__file__).with_name('loopback_only')}:{CHECKOUT}",
            **environment,
        }

    def once(self, *arguments):
        return self.run("--once", *arguments)

    def run(self, *arguments):
        command = list(map(str, [*self._command, *arguments]))
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=90)
        assert done.returncode in (0, 1, 2), done.stderr
        assert "Traceback" not in done.stderr
        return done

    @contextmanager
    def service(self, *arguments):
        command = [*self._command, *arguments]
        with (
            open(self.folder / "log", "a") as log,
            running(command, env=self.environment, stderr=log) as process,
        ):
            yield process
        assert "about to reach" not in self.log()
        assert "Traceback" not in self.log()

    def log(self):
        return (self.folder / "log").read_text()
