"""A real OpenSearch on loopback, and a proxy before it that asks for TLS and a password."""

import base64
import contextlib
import http.client
import http.server
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from opensearchpy import OpenSearch

from tests.support.cache import CACHE, cached
from tests.support.waiting import wait_for

PREFIX = CACHE / "opensearch"  # tests/set_up.sh installs it
HOME = PREFIX / "libexec/opensearch"
LOGIN = "reader:pass wörd:1"

SETTINGS = """
discovery.type: single-node
network.host: 127.0.0.1
http.port: 0
transport.port: 0
node.portsfile: true
cluster.routing.allocation.disk.threshold_enabled: false
"""
JVM_OPTIONS = """
-Xmx512m
-XX:+UseSerialGC
-XX:TieredStopAtLevel=1
-Djava.io.tmpdir=${OPENSEARCH_TMPDIR}
-javaagent:agent/opensearch-agent.jar
"""


@contextlib.contextmanager
def server():
    """Yields the port and a client. OpenSearch refuses to run as root."""
    with tempfile.TemporaryDirectory(prefix="opensearch-", dir=CACHE) as name:
        folder = Path(name)
        shutil.copytree(HOME / "config", folder / "config")
        paths = "".join(f"path.{kind}: {folder / kind}\n" for kind in ("data", "logs"))
        (folder / "config/opensearch.yml").write_text(SETTINGS + paths)
        (folder / "config/jvm.options").write_text(JVM_OPTIONS)
        (HOME / "plugins").mkdir(exist_ok=True)
        become = []
        if os.geteuid() == 0:
            subprocess.run(["chown", "-R", "65534:65534", folder], check=True)
            become = ["--reuid", "65534", "--regid", "65534", "--clear-groups"]
        environment = {
            "PATH": os.defpath,
            "OPENSEARCH_JAVA_HOME": str(PREFIX / "lib/jvm"),
            "OPENSEARCH_PATH_CONF": str(folder / "config"),
            "OPENSEARCH_TMPDIR": name,
        }
        with open(folder / "output", "w") as output:
            command = ["setpriv", *become, "--pdeathsig", "KILL", HOME / "bin/opensearch"]
            # The kernel shares the CPU among sessions, and each pool beside this has several.
            process = subprocess.Popen(
                command, env=environment, cwd=name, stdout=output, stderr=output, start_new_session=True
            )
        try:
            ports, said = folder / "logs/http.ports", (folder / "output").read_text
            wait_for(lambda: ports.exists() or process.poll() is not None, said, 300)
            assert process.poll() is None, said()
            port = int(ports.read_text().split()[0].rpartition(":")[2])
            client = OpenSearch(f"http://127.0.0.1:{port}", timeout=120)
            client.cluster.health(wait_for_status="yellow")
            yield port, client
        finally:
            process.kill()
            process.wait()


def client_library():
    """A folder with the clients that condor_adstash imports. That of 23.9 needs both for OpenSearch."""

    def install(folder):
        pip = sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", folder
        subprocess.run([*pip, "opensearch-py>=2.4,<3", "elasticsearch>=7,<8"], check=True)

    return cached("adstash-clients", install)


@contextlib.contextmanager
def tls_proxy(port, folder):
    """Yields its port and its certificate's file. It serves LOGIN alone, as localhost, under /search."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = 401, b"{}"
            if self.headers["Authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}":
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as behind:
                    path = self.path.removeprefix("/search")
                    behind.request(self.command, path, body, {"Content-Type": "application/json"})
                    reply = behind.getresponse()
                    status, answer = reply.status, reply.read()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST = do_DELETE = forward

        def log_message(self, *arguments):
            pass

    certificate, key = folder / "certificate.pem", folder / "key.pem"
    subject = "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"
    new_key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key
    subprocess.run(["openssl", "req", "-x509", *subject, *new_key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy.server_port, certificate
        finally:
            proxy.shutdown()
