"""`export prometheus` on a known snapshot."""

import io
import json
import re
import socket
import subprocess
import time
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import psutil
import pytest

from condor_gpu_monitor.cli.main import main
from tests.node.exporters.harness import Exporter, fetch, free_port, parse, running, values_with
from tests.node.exporters.node import AMD, H100, LOST, SLICE, SLICED, T4, node, write_node
from tests.node.store.snapshots import write_snapshot
from tests.support.waiting import wait_for

MIB = 2**20


def export(folder, *arguments):
    """In this process, which keeps its own umask and signals."""
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), patch("os.umask"), patch("signal.signal"):
        code = main(["export", "prometheus", "--state-dir", str(folder), *arguments])
    return subprocess.CompletedProcess(arguments, code, out.buffer.getvalue().decode(), err.getvalue())


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("node"), {}
    for names in "condor", "dcgm", "gpud":
        write_node(folder)
        done = export(folder, "--once", "--names", names)
        assert (done.returncode, done.stderr) == (0, "")
        found[names] = done.stdout
    return found


def test_our_names_are_in_base_units_and_carry_the_job(texts):
    found = parse(texts["condor"])
    held = values_with(found, "job_id", "7.0")
    expected = {
        "condor_gpu_utilization_ratio": 0.61,
        "condor_gpu_memory_used_bytes": 2048 * MIB,
        "condor_gpu_memory_size_bytes": 8192 * MIB,
        "condor_gpu_power_watts": 201.5,
        "condor_gpu_temperature_celsius": 57,
        "condor_gpu_sm_clock_hertz": 1.41e9,
        "condor_gpu_pcie_rx_bytes_per_second": 2e6,
        "condor_gpu_memory_temperature_celsius": 97,
        "condor_gpu_power_instant_watts": 233.5,
        "condor_gpu_remapped_uncorrected_rows": 4,
        "condor_gpu_throttle_thermal_ratio": 1,
        "condor_gpu_job_average_busy_devices": 0.6,
        "condor_gpu_job_recent_busy_devices": 0.55,
        "condor_gpu_job_memory_peak_bytes": 2048 * MIB,
        "condor_gpu_job_energy_joules": 5000,
        "condor_gpu_job_idle_seconds": 40,
    }
    assert {name: held.get(name) for name in expected} == expected
    device = {"gpu": "0", "uuid": H100, "model": "NVIDIA H100 80GB HBM3"}
    job = {"job_id": "7.0", "owner": "user1", "slot": "slot1_1"}
    assert found["condor_gpu_utilization_ratio"][0][0] == {**device, **job}
    assert found["condor_gpu_energy_joules_total"][0] == (device, 123456)
    assert found["condor_gpu_pcie_replays_total"] == [(device, 17)]
    assert found["condor_gpu_unfit"] == [({**device, "cause": "recovery-action"}, 1)]
    assert found["condor_gpu_last_xid"] == [(device, 48)]
    assert found["condor_gpu_monitor_source_up"] == [({"source": "nvml"}, 1)]
    assert values_with(found, "job_id", "6.0") == {}


def test_a_shared_gpu_is_counted_once_and_charged_to_no_one(texts):
    found = parse(texts["condor"])
    assert [
        labels.get("job_id") for labels, _ in found["condor_gpu_power_watts"] if labels["uuid"] == T4
    ] == [None]
    owners = [labels["owner"] for labels, _ in found["condor_gpu_allocation_info"] if labels["uuid"] == T4]
    assert owners == ['user2"} 1\n\\x\\udcff', "user3"]
    assert "condor_gpu_job_average_busy_devices" not in values_with(found, "job_id", "9.0")
    assert values_with(found, "uuid", T4)["condor_gpu_stale_context_memory_bytes"] == 300 * MIB
    assert values_with(found, "uuid", H100)["condor_gpu_stale_contexts"] == 0
    assert "condor_gpu_stale_contexts" not in values_with(found, "uuid", AMD)


def test_a_lost_gpu_has_its_health_and_no_readings(texts):
    found = parse(texts["condor"])
    assert values_with(found, "uuid", LOST).keys() == {
        "condor_gpu_info",
        "condor_gpu_health",
        "condor_gpu_jobs",
        "condor_gpu_quarantined",
    }
    assert [
        labels["state"] for labels, on in found["condor_gpu_health"] if on and labels["uuid"] == LOST
    ] == ["lost"]
    assert values_with(found, "uuid", SLICE)["condor_gpu_utilization_ratio"] == 0.9


def test_dcgm_names_labels_and_units(texts):
    found = parse(texts["dcgm"])
    assert {name.removeprefix("DCGM_FI_"): v for name, v in values_with(found, "UUID", H100).items()} == {
        "DEV_GPU_UTIL": 61,
        "DEV_MEM_COPY_UTIL": 22,
        "DEV_FB_USED": 2048,
        "DEV_FB_FREE": 5632,
        "DEV_FB_RESERVED": 512,
        "DEV_FB_TOTAL": 8192,
        "DEV_GPU_TEMP": 57,
        "DEV_POWER_USAGE": 201.5,
        "DEV_SM_CLOCK": 1410,
        "DEV_TOTAL_ENERGY_CONSUMPTION": 123456000,
        "DEV_ECC_DBE_VOL_TOTAL": 2,
        "DEV_XID_ERRORS": 48,
        "DEV_MEMORY_TEMP": 97,
        "DEV_POWER_USAGE_INSTANT": 233.5,
        "DEV_PCIE_REPLAY_COUNTER": 17,
        "DEV_CORRECTABLE_REMAPPED_ROWS": 3,
        "DEV_UNCORRECTABLE_REMAPPED_ROWS": 4,
        "DEV_ROW_REMAP_PENDING": 1,
        "DEV_ROW_REMAP_FAILURE": 0,
        "DEV_GET_GPU_RECOVERY_ACTION": 2,
        "DEV_CLOCKS_EVENT_REASONS": 36,
        "DEV_CLOCK_THROTTLE_REASONS": 36,
        "PROF_GR_ENGINE_ACTIVE": 0.62,
        "PROF_SM_ACTIVE": 0.31,
        "PROF_SM_OCCUPANCY": 0.03,
        "PROF_PIPE_TENSOR_ACTIVE": 0.05,
        "PROF_DRAM_ACTIVE": 0.10,
        "PROF_PIPE_FP64_ACTIVE": 0.11,
        "PROF_PIPE_FP32_ACTIVE": 0.12,
        "PROF_PIPE_FP16_ACTIVE": 0.13,
        "PROF_PCIE_TX_BYTES": 1e6,
        "PROF_PCIE_RX_BYTES": 2e6,
        "PROF_NVLINK_TX_BYTES": 3e6,
        "PROF_NVLINK_RX_BYTES": 4e6,
    }
    assert found["DCGM_FI_DEV_GPU_UTIL"][0][0] == {
        "gpu": "0",
        "UUID": H100,
        "pci_bus_id": "00000000:3B:00.0",
        "device": "nvidia5",
        "modelName": "NVIDIA H100 80GB HBM3",
        "Hostname": "node1.example",
        "hostname": "node1.example",
        "DCGM_FI_DRIVER_VERSION": "550.54.15",
        "hpc_job": "7.0",
    }
    assert [labels["hpc_job"] for labels, _ in found["DCGM_FI_DEV_GPU_UTIL"]] == ["7.0", "8.0", "9.0"]
    assert not any("PROF" in name for name in values_with(found, "UUID", T4))
    assert values_with(found, "UUID", AMD) == values_with(found, "UUID", LOST) == {}


def test_dcgm_shows_a_slice_under_its_board(texts):
    found = parse(texts["dcgm"])
    assert values_with(found, "UUID", SLICED) == values_with(found, "GPU_I_ID", "3")
    assert values_with(found, "GPU_I_PROFILE", "3g.40gb") == {
        "DCGM_FI_DEV_FB_USED": 100,
        "DCGM_FI_DEV_GPU_TEMP": 40,
        "DCGM_FI_DEV_POWER_USAGE": 90,
        "DCGM_FI_PROF_GR_ENGINE_ACTIVE": 0.9,
    }


def test_dcgm_once_repeats_nothing_for_jobs_or_slices(tmp_path):
    full = node(time.time())
    full["devices"].append({**full["devices"][3], "id": "MIG-2", "instance_id": 4})
    write_snapshot(tmp_path, full)
    usual, once = (parse(export(tmp_path, "--once", "--names", n).stdout) for n in ("dcgm", "dcgm-once"))
    assert [watts for _, watts in usual["DCGM_FI_DEV_POWER_USAGE"]] == [201.5, 201.5, 201.5, 90, 90]
    assert [watts for _, watts in once["DCGM_FI_DEV_POWER_USAGE"]] == [201.5, 201.5, 90]
    assert [labels.get("GPU_I_ID") for labels, _ in once["DCGM_FI_DEV_FB_USED"]] == [None, None, "3", "4"]
    assert once.keys() == usual.keys() and "hpc_job" not in str(once)
    assert "choose one" in export(tmp_path, "--once", "--names", "dcgm,dcgm-once").stderr


def test_gpud_has_all_nine_each_under_its_own_name(texts):
    found = parse(texts["gpud"])
    # In the snapshot, each counter's percentage is its GPM id.
    stems = "sm_occupancy int_util any_tensor_util dfma_tensor_util hmma_tensor_util imma_tensor_util"
    ids = zip([*stems.split(), "fp64_util", "fp32_util", "fp16_util"], [3, 4, 5, 6, 7, 9, 11, 12, 13])
    assert {name: series for name, series in found.items() if name.endswith("percent")} == {
        f"accelerator_nvidia_gpm_gpu_{stem}_percent": [({"gpu_id": H100}, number)] for stem, number in ids
    }
    updated = found["accelerator_nvidia_gpm_last_update_unix_seconds"]
    assert updated == found["condor_gpu_monitor_last_update_timestamp_seconds"]


@pytest.mark.node
def test_promtool_passes_the_metrics(texts):
    def complaints(text):
        done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
        assert done.returncode in (0, 3), done.stderr
        return {line.split(" ", 1)[1] for line in done.stderr.splitlines()}

    assert complaints(texts["condor"]) == complaints(texts["gpud"]) == set()
    # `modelName` and `PCIE_REPLAY_COUNTER` are dcgm-exporter's choices.
    assert complaints(texts["dcgm"]) == {
        "label names should be written in 'snake_case' not 'camelCase'",
        "metric name should not include type 'counter'",
    }


@pytest.mark.parametrize(("age", "words"), [(60, "s old"), (-600, "s ahead")])
def test_a_silent_monitor_has_no_readings(tmp_path, age, words):
    write_node(tmp_path, age)
    done = export(tmp_path, "--once", "--names", "condor,dcgm", "--names", "gpud")
    found = parse(done.stdout)
    assert found.keys() == {"condor_gpu_monitor_up", "condor_gpu_monitor_last_update_timestamp_seconds"}
    assert (done.returncode, found["condor_gpu_monitor_up"]) == (1, [({}, 0)])
    assert words in done.stderr


def test_old_readings_in_a_fresh_snapshot_are_left_out(tmp_path):
    content = node(time.time())
    content["devices"][0]["updated"] -= 60
    write_snapshot(tmp_path, content)
    out = export(tmp_path, "--once", "--names", "dcgm,gpud").stdout
    assert values_with(parse(out), "UUID", H100).keys() == {"DCGM_FI_DEV_XID_ERRORS"}
    assert "accelerator" not in out


@pytest.mark.node
def test_it_serves_on_loopback_through_a_missing_or_damaged_snapshot(tmp_path):
    exporter = Exporter(tmp_path, "prometheus")
    with exporter.service("--listen", 0) as process:
        url = wait_for(lambda: re.search(r"http://\S+", exporter.log()), "the address").group()
        sockets = psutil.Process(process.pid).net_connections()
        assert [connection.laddr.ip for connection in sockets] == ["127.0.0.1"]
        assert parse(fetch(url)) == {"condor_gpu_monitor_up": [({}, 0)]}
        with socket.create_connection(sockets[0].laddr):  # a client that says nothing
            write_node(tmp_path)
            assert values_with(parse(fetch(url)), "uuid", H100)["condor_gpu_utilization_ratio"] == 0.61
        for text in "{", json.dumps({**node(time.time()), "devices": [{}]}):
            (tmp_path / "snapshot.json").write_text(text)
            assert parse(fetch(url)) == {"condor_gpu_monitor_up": [({}, 0)]}
        assert "Address already in use" in exporter.run("--listen", sockets[0].laddr.port).stderr
        process.terminate()
        assert process.wait(20) == 0


@pytest.mark.node
def test_node_exporter_reads_the_text_file_until_we_stop(tmp_path):
    write_node(tmp_path)
    address, file = f"127.0.0.1:{free_port()}", tmp_path / "gpu.prom"
    options = (
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={tmp_path}",
    )
    with running(["prometheus-node-exporter", f"--web.listen-address={address}", *options]):
        with Exporter(tmp_path, "prometheus").service(
            "--textfile", file, "--names", "condor,dcgm"
        ) as process:
            wait_for(file.exists, "the text file")
            found = parse(wait_for(lambda: fetch(f"http://{address}/metrics"), "node_exporter"))
            assert found["node_textfile_scrape_error"] == [({}, 0)]
            assert values_with(found, "uuid", T4)["condor_gpu_utilization_ratio"] == 0.61
            assert values_with(found, "UUID", T4)["DCGM_FI_DEV_GPU_UTIL"] == 61
            process.terminate()
            assert process.wait(20) == 0
        assert "condor_gpu" not in fetch(f"http://{address}/metrics")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--names", "nvml"], "choose from condor, dcgm, dcgm-once, gpud"),
        (["--listen", "99999"], "--listen takes a port"),
        (["--listen", "0", "--once"], "takes no --listen"),
        (["--textfile", "gpu.txt"], "must end in .prom"),
        (["--textfile", "/absent/gpu.prom"], "cannot write /absent/gpu.prom: No such file"),
    ],
)
def test_bad_arguments(tmp_path, arguments, message):
    done = export(tmp_path, *arguments)
    assert done.returncode == 1
    assert message in done.stderr
