"""A real OpenSearch, filled from real pools by the condor_adstash of HTCondor 23.9 and 25."""

import json
import shutil
import subprocess

import pytest
from msgspec import structs
from pytest import approx

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.queries import Pool as NoPool
from condor_gpu_monitor.pool.history import opensearch
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.job_ad import SOURCE_ATTRIBUTES
from condor_gpu_monitor.pool.history.opensearch import Index
from condor_gpu_monitor.pool.history.reader import JobHistory
from tests.pool.history.deriving import runs_from_ads
from tests.pool.reports.ads import DAY, MARCH, job
from tests.support import opensearch as support
from tests.support.nvidia import T4
from tests.support.pool import Pool
from tests.support.waiting import wait_for

FILES = {"history": "/var/spool/condor/history", "job_epoch_history": "/var/spool/condor/epoch_history"}
INDEX_SETTINGS = {
    "analysis": {"analyzer": {"analyzer_keyword": {"tokenizer": "keyword"}}},
    "mapping.total_fields.limit": 5000,
}


@pytest.fixture(scope="module")
def server():
    if not support.HOME.exists():
        pytest.skip("OpenSearch is not in the tests' cache: `make test` installs it with micromamba")
    with support.server() as started:
        yield started


def adstash(pool, port, index, *options):
    """Runs it on the pool's machine, but with this process's loopback, where the server is."""
    shutil.copytree(support.client_library(), pool.path("/opt/client"), dirs_exist_ok=True)
    where = "--interface", "opensearch", "--se_host", f"127.0.0.1:{port}", "--se_index_name", index
    enter = "nsenter", "--target", pool.path("/").parent.name, "--mount", "--pid", "--uts"
    program = "env", "-i", "-C", "/tmp", "PYTHONPATH=/opt/client", "/usr/bin/condor_adstash", "--standalone"
    done = subprocess.run([*enter, *program, *where, *options], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def read(index, position=None):
    ads, position = [], position or {}
    for page, after in index.pages(SOURCE_ATTRIBUTES, position):
        ads += page
        position = json.loads(json.dumps(after))
    return ads, position


def in_order(runs):
    return sorted(runs, key=lambda run: (run.job_id, run.number))


def exact_part(run):
    """All but what follows from the dates in GPUsDetailUsage, which a date field keeps in whole seconds."""
    devices = [(gpu.id, gpu.model, gpu.share, gpu.average, gpu.memory) for gpu in run.devices]
    rest = run._replace(figures_start=None, timeline_checks=(), idle_at_end=0, devices=())
    return structs.asdict(rest), devices, run.steps()


@pytest.mark.pool
@pytest.mark.parametrize("kind", ["23.9", "25-nested"])
def test_an_index_gives_the_runs_of_the_history_that_filled_it(server, command, kind):
    """1.0 uses one of its two GPUs for 6 s. 2.0 is held, and then half busy for 4 s. 3.0 has no GPU."""
    port, client = server
    with Pool(kind, [T4] * 3) as pool:
        pool.submit("6:1,0:2048,0", gpus=2, accounting_group="physics")
        pool.shell("install -d -m 777 /sim/marks")
        script = "[ -e /sim/marks/ran ] && exec gpu_load 4:0.5:512; touch /sim/marks/ran; gpu_load 99:1:64"
        pool.submit(script=script, user="user2")
        pool.submit(script="true", gpus=0)
        wait_for(pool.path("/sim/marks/ran").exists, "the first run", 120)
        pool.shell("sleep 3; condor_hold 2.0")
        wait_for(lambda: pool.ads("condor_q", "2.0")[0]["RemoteWallClockTime"], "the shadow's exit")
        pool.run("condor_release", "2.0")
        for name in "1.0", "2.0", "3.0":
            pool.history(name)
        history = JobHistory([str(pool.path(path)) for path in FILES.values()], NoPool(None), Period())
        expected = in_order(run for of_job in history.converted_jobs(list) for run in of_job)
        pool.write(
            "/tmp/fields.json",
            pool.run("condor_gpu_monitor", "configure", "--show", "adstash-fields.json").stdout,
        )
        if kind == "23.9":
            # Each job is there twice, as after a rollover.
            setups = {"old": [("a", "--ad_file", FILES["history"]), ("b", "--ad_file", FILES["history"])]}
        else:
            sources = [(name, "--ad_file", path, "--ad_file_type", name) for name, path in FILES.items()]
            typed = [(*source, "--custom_field_properties", "/tmp/fields.json") for source in sources]
            setups = {"default": sources, "typed": typed}
        for setup, sources in setups.items():
            for name, *options in sources:
                # With OpenSearch, neither release can make its own index, and that of 25 needs an alias.
                body = {"aliases": {f"{setup}-{name}": {"is_write_index": True}}, "settings": INDEX_SETTINGS}
                client.indices.create(index=f"{setup}-{name}-000001", body=body)
                adstash(pool, port, f"{setup}-{name}", *options)
    client.indices.refresh()
    for setup in setups:
        index = Index(f"http://127.0.0.1:{port}/{setup}-*")
        ads, position = read(index)
        runs = in_order(runs_from_ads(ads))
        assert [(run.job_id, run.owner, run.group, run.gpus, run.seconds) for run in runs] == [
            (run.job_id, run.owner, run.group, run.gpus, run.seconds) for run in expected
        ]
        assert [(run.job_id, run.number) for run in runs] == [("1.0", 1), ("2.0", 1), ("2.0", 2)]
        assert [run.average for run in runs[::2]] == approx([1, 0.5], abs=0.15)
        if kind != "23.9":
            assert runs[0].devices[0].model == "Tesla T4" and runs[0].steps()
            assert list(map(exact_part, runs)) == list(map(exact_part, expected))
        assert (read(index, position), index.notes) == (([], position), [])
        assert command("archive", "update", "--archive", setup, "--index", index.url).code == 0
        usage = command("report", "usage", "--json", "--archive", setup).by("Owner", "GPUHoursAllocated")
        held = [2 * expected[0].seconds, expected[1].seconds + expected[2].seconds]
        assert [usage[owner][0] * 3600 for owner in ("user1", "user2")] == approx(held, abs=0.01)


def put(client, index, *ads):
    if not client.indices.exists(index=index):
        dates = {"RecordTime": {"type": "date", "format": "epoch_second"}}
        client.indices.create(index=index, body={"mappings": {"properties": dates}})
    documents = [{"RecordTime": ad.get("CompletionDate"), **ad} for ad in ads]
    assert not client.bulk(
        body=[it for ad in documents for it in ({"index": {}}, ad)], index=index, refresh=True
    )["errors"]


def clusters(ads):
    return sorted(ad["clusterid"] for ad in ads)


@pytest.mark.pool
def test_reading_resumes_after_any_page_and_finds_late_jobs(server, monkeypatch):
    port, client = server
    monkeypatch.setattr(opensearch, "PAGE_ADS", 7)
    monkeypatch.setattr(opensearch, "REQUEST_ADS", 3)
    # Three jobs end in each hour, and then ten in one second.
    put(client, "paged", *(job(n, at=n // 3) for n in range(30)), *(job(n, at=50) for n in range(30, 40)))
    put(client, "paged", job(99, gpus=[]))
    index = Index(f"http://127.0.0.1:{port}/paged")
    pages = list(index.pages(SOURCE_ATTRIBUTES, {}))
    assert [len(ads) for ads, _ in pages] == [6] * 5 + [7, 3]
    stored = []
    for ads, position in pages:
        stored += ads
        rest = read(index, position)[0]
        assert set(clusters(stored + rest)) == set(range(40)) and len(stored + rest) <= 47
    put(client, "paged", job(40, at=1), job(41, at=-900))
    assert clusters(read(index, position)[0]) == [3, 4, 5, 40, 41]


@pytest.mark.pool
def test_an_archive_counts_each_job_once_and_takes_no_index_for_proof(server, command):
    port, client = server

    def update():
        url = f"http://127.0.0.1:{port}/archived-*"
        assert command("archive", "update", "--archive", "archive", "--index", url).code == 0
        return command("report", "usage", "--json", "--archive", "archive")

    put(client, "archived-1", job(1), job(2, at=5, hours=2))
    assert update().by("Owner") == update().by("Owner") == {"user1": (3, 1.5, 1.5, 0)}
    # Job 2 is there again under another time, and job 3 comes late.
    put(client, "archived-2", job(2, at=5, hours=2, RecordTime=MARCH + DAY), job(3, at=1, hours=4))
    assert (result := update()).by("Owner") == {"user1": (7, 3.5, 3.5, 0)} and "PARTIAL" in result.err
    rates = command.file("Model,PerHour\n*,1\n", "rates.csv")
    period = "--since", MARCH + 3600, "--until", MARCH + 7200
    assert command("report", "cost", "--rates", rates, "--archive", "archive", *period).code == 1


@pytest.mark.pool
def test_what_is_left_out_is_counted(server):
    port, client = server
    put(client, "mixed", job(1), job(2, CompletionDate=None), job(3, MyType="Machine"))
    index = Index(f"http://127.0.0.1:{port}/mixed")
    assert clusters(read(index)[0]) == [1]
    assert [note.replace(index.url, "it") for note in index.notes] == [
        "1 document(s) of it have no RecordTime, and are left out",
        "1 document(s) of it are no job ads, and are left out",
    ]
    for name in "absent", "absent-*":
        with pytest.raises(UserError, match="no such index"):
            read(Index(f"http://127.0.0.1:{port}/{name}"))


def login_file(folder, text, mode=0o600):
    (folder / "login").write_text(text, "utf-8")
    (folder / "login").chmod(mode)
    return str(folder / "login")


@pytest.mark.pool
def test_tls_is_checked_and_the_login_comes_from_a_file(server, tmp_path, capfd):
    put(server[1], "guarded", job(1))
    login = login_file(tmp_path, support.LOGIN + "\r\n")
    with support.tls_proxy(server[0], tmp_path) as (port, certificate):
        url = f"https://localhost:{port}/search/guarded"
        capfd.readouterr()
        assert clusters(read(Index(url, login, certificate))[0]) == [1]
        for cause, index in {
            "self.signed": Index(url, login),
            "mismatch": Index(url.replace("localhost", "127.0.0.1"), login, certificate),
            "login is missing": Index(url, None, certificate),
            "or wrong": Index(url, login_file(tmp_path, "reader:other"), certificate),
        }.items():
            with pytest.raises(UserError, match=cause):
                read(index)
    with pytest.raises(UserError, match="did not answer"):
        read(Index(url, login, certificate))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "url, login, mode, cause",
    [
        ("https://reader:secret@localhost/jobs", None, 0, "no user, password"),
        ("https://localhost/jobs?password=secret", None, 0, "no user, password"),
        ("https://localhost:9200", None, 0, "not of the form"),
        ("https://localhost:secret/jobs", None, 0, "not of the form"),
        ("localhost/jobs", None, 0, "not of the form"),
        ("http://search.example.org/jobs", "reader:secret", 0o600, "unencrypted"),
        ("https://localhost/jobs", "reader:secret", 0o644, "everyone may read"),
        ("https://localhost/jobs", "secret", 0o600, "user:password"),
    ],
)
def test_settings_that_are_refused_before_any_connection(tmp_path, url, login, mode, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        Index(url, login and login_file(tmp_path, login, mode))
    assert "secret" not in str(refusal.value).replace(str(tmp_path), "")
