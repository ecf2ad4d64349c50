"""The dashboard, the alert rules and the units, each against the program that reads it."""

import configparser
import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.node.exporters.harness import SHARE, Exporter, fetch, free_port, running
from tests.node.exporters.node import write_node
from tests.support.waiting import wait_for

pytestmark = pytest.mark.node
UNITS = sorted(SHARE.glob("*.service"))


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Queries a real Prometheus that scrapes us and evaluates our rules."""
    folder = tmp_path_factory.mktemp("prometheus")
    ours, theirs = (f"127.0.0.1:{free_port()}" for _ in range(2))
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(SHARE / "prometheus-alerts.yml")],
        "scrape_configs": [{"job_name": "gpu", "static_configs": [{"targets": [ours]}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(configuration))

    def query(expression):
        def answer():
            write_node(folder)
            reply = fetch(f"http://{theirs}/api/v1/query?{urlencode({'query': expression})}")
            return reply and json.loads(reply)["data"]["result"]

        return wait_for(answer, f"data for {expression}", 40)

    server = [
        "prometheus",
        "--config.file=prometheus.yml",
        f"--web.listen-address={theirs}",
        "--log.level=warn",
    ]
    exporter = Exporter(folder, "prometheus", "--listen", ours, "--names", "condor,dcgm,gpud")
    with exporter.service(), running([*server, f"--storage.tsdb.path={folder}/data"], cwd=folder, env={}):
        yield query


def test_prometheus_takes_all_three_sets_of_names(ask):
    for expression, value in (
        ('condor_gpu_utilization_ratio{owner="user1", job="gpu"}', "0.61"),
        ('DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{hpc_job="7.0"}', "123456000"),
        ('DCGM_FI_DEV_XID_ERRORS{err_code="48", err_msg=~".*ECC.*"}', "48"),
        ("accelerator_nvidia_gpm_gpu_imma_tensor_util_percent", "9"),
    ):
        assert [series["value"][1] for series in ask(expression)] == [value]


def test_every_dashboard_query_returns_data(ask):
    dashboard = json.loads((SHARE / "grafana-dashboard.json").read_text())
    variables = [variable for variable in dashboard["templating"]["list"] if variable["type"] == "query"]

    def filled(text):
        for variable in variables:
            text = text.replace(f"${variable['name']}", variable["allValue"])
        return text

    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert all(label in series["metric"] for series in ask(filled(selector)))
    answers = {}
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            answers[panel["title"]] = found = ask(filled(target["expr"]))
            assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= found[0]["metric"].keys()
    counts = {"GPUs": "5", "Devices held by jobs": "2", "Devices in trouble": "2", "Stale contexts": "1"}
    assert {title: answers[title][0]["value"][1] for title in counts} == counts


def test_the_dashboard_selects_one_job(ask):
    dashboard = json.loads((SHARE / "grafana-dashboard.json").read_text())
    queries = {panel["title"]: panel["targets"][0]["expr"] for panel in dashboard["panels"]}
    assert all("$job_id" in query for query in queries.values() if "$owner" in query)

    def of_job(title, job_id):
        return ask(re.sub(r"\$(instance|owner)", ".*", queries[title]).replace("$job_id", job_id))

    assert [series["value"][1] for series in of_job("Utilization", "7.0")] == ["0.61"]
    for job_id in "7.0", "9.0":
        assert [series["metric"]["job_id"] for series in of_job("Who holds what", job_id)] == [job_id]


def test_the_rules_see_what_we_really_serve(ask):
    assert ask('ALERTS{alertname="CondorGpuIdleAllocation"}')[0]["metric"]["job_id"] == "9.0"
    assert [alert["metric"]["gpu"] for alert in ask('ALERTS{alertname="CondorGpuStaleContext"}')] == ["1"]
    assert [alert["metric"]["gpu"] for alert in ask('ALERTS{alertname="CondorGpuLost"}')] == ["3"]
    assert len(ask('ALERTS{alertname="CondorGpuMonitorInternalError"}')) == 1
    for name in "Unfit", "Throttled", "MemoryHot", "RemapPending":
        assert [alert["metric"]["gpu"] for alert in ask(f'ALERTS{{alertname="CondorGpu{name}"}}')] == ["0"]


def test_promtool_passes_the_rules_and_their_unit_tests():
    subprocess.run(["promtool", "check", "rules", SHARE / "prometheus-alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True)


def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS:
        (tmp_path / unit.name).write_text(unit.read_text().replace("@PROGRAM@", sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert (len(UNITS), done.returncode) == (4, 0), done.stderr
    assert "condor_gpu_monitor" not in done.stderr


@pytest.mark.parametrize("path", UNITS, ids=lambda path: path.stem)
def test_a_unit_starts_at_boot_unprivileged_and_restarts(path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(path)
    service = unit["Service"]
    assert service.get("DynamicUser") == "yes" or service["User"] != "root"
    assert (service["Restart"], unit["Install"]["WantedBy"]) == ("always", "multi-user.target")
