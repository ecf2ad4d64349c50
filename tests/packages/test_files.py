"""What the packages hold, and what the debs do on machines that are no execute node."""

import os
import re
import shutil
import tarfile

import pytest

from condor_gpu_monitor.cli.main import COMMANDS
from condor_gpu_monitor.cli.pool.report import REPORTS as REPORT_NAMES
from tests.packages import machines
from tests.packages.machines import NODE, REPORTS, Machine, install, packages, processes
from tests.support.cache import CHECKOUT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.platform

DROP_IN = "/etc/condor/config.d/99-gpu-monitor.conf"
UNITS = sorted(file.name for file in CHECKOUT.glob("condor_gpu_monitor/share/*.service"))


@pytest.fixture(scope="module")
def machine():
    with Machine(machines.debian_with_tools()) as machine:
        for file in packages("rpm"):
            shutil.copy(file, machine.path("/tmp"))
        install(machine, *packages("deb"))
        yield machine


def test_make_packages_writes_all_five(machine):
    (bundle,) = machines.dist().glob("*pilot*.tar.gz")
    assert set(machines.dist().iterdir()) == {bundle, *packages("deb"), *packages("rpm")}
    assert len(packages("deb")) == len(packages("rpm")) == 2


def test_a_node_and_a_pilot_get_nothing_compiled_and_no_reports(machine):
    deb, rpm = packages("deb")[0], packages("rpm")[0]
    assert deb.name.endswith("_all.deb") and rpm.name.endswith(".noarch.rpm")
    with tarfile.open(next(machines.dist().glob("*pilot*"))) as bundle:
        listings = machine.shell(f"dpkg -L {NODE}"), machine.shell(f"rpm -qpl /tmp/{rpm.name}")
        for listing in *listings, "\n".join(bundle.getnames()):
            assert "/courier.py" in listing and "/pynvml.py" in listing
            assert not re.findall(r".*(?:\.so|\.pyc|/pool|/duckdb|/jinja2)$", listing, re.M)


@pytest.mark.parametrize(
    "library, newest", [("GLIBC", (2, 28)), ("GLIBCXX", (3, 4, 25)), ("CXXABI", (1, 3, 11))]
)
def test_compiled_libraries_ask_no_more_than_el8_has(machine, library, newest):
    needs = machine.shell(f"find /usr/lib/{REPORTS} -name '*.so*' -exec readelf --version-info {{}} +")
    versions = re.findall(rf"Name: {library}_([\d.]+)", needs)
    assert max(tuple(map(int, version.split("."))) for version in versions) <= newest


def test_lintian_finds_no_error_but_that_libraries_are_bundled_as_they_came(machine):
    files = (f"/tmp/{file.name}" for file in packages("deb"))
    said = machine.run("lintian", "--no-override", *files, timeout=900, check=False)
    errors = set(re.findall(r"^E: (\S+): (\S+)", said.stdout, re.M))
    assert said.returncode in (0, 2), said.stderr
    assert errors <= {(REPORTS, "unstripped-binary-or-object"), (REPORTS, "embedded-library")}, said.stdout


def test_rpmlint_finds_no_error_but_that_a_site_has_yet_to_sign_them(machine):
    said = machine.run(
        "rpmlint", *(f"/tmp/{file.name}" for file in packages("rpm")), timeout=900, check=False
    )
    # Each Python's copy of a compiled library has the same few modules beside it.
    errors = set(re.findall(r": E: (\S+)", said.stdout)) - {"files-duplicated-waste"}
    assert errors == {"no-signature"}, said.stdout + said.stderr


@pytest.mark.parametrize("number, some", [(0, {"nvidia-ml-py"}), (1, {"duckdb", "msgspec", "rich"})])
def test_each_bundled_library_comes_with_its_licence(machine, number, some):
    rpm = f"/tmp/{packages('rpm')[number].name}"
    bundled = re.findall(r"bundled\(python3dist\((.*)\)\) = (.*)", machine.shell(f"rpm -qp --provides {rpm}"))
    assert some <= dict(bundled).keys() and not {"htcondor", "numpy"} & dict(bundled).keys()
    of_rpm = machine.shell(
        f"rpm2archive -n - < {rpm} | tar -xO --wildcards '*/LICENSES-bundled'", timeout=300
    )
    for licences in of_rpm, machine.path(f"/usr/share/doc/{(NODE, REPORTS)[number]}/copyright").read_text():
        assert sorted(re.findall(r"^==== (\S+) (\S+) ====\n\n.", licences, re.M)) == sorted(bundled)


def test_the_manual_has_each_command(machine):
    page = machine.run("man", "--warnings", "condor_gpu_monitor", env={"MANWIDTH": "200"})
    assert not page.stderr
    for command in *COMMANDS, *(f"report {name}" for name in REPORT_NAMES):
        assert f"'condor_gpu_monitor {command}'" in page.stdout
    assert "--config-dir DIR" in page.stdout and "%(" not in page.stdout


@pytest.mark.parametrize(
    "typed, offered",
    [
        ("conf", "configure"),
        ("report cap", "capacity"),
        ("configure --with hist", "history"),
        ("report usage --history-file /etc/debian_v", "/etc/debian_version"),
    ],
)
def test_bash_completes(machine, typed, offered):
    script = f"""
        . /usr/share/bash-completion/completions/condor_gpu_monitor
        COMP_WORDS=(condor_gpu_monitor {typed}) COMP_CWORD={len(typed.split())}
        $(complete -p condor_gpu_monitor | sed -E 's/.* -F ([^ ]+).*/\\1/')
        echo "${{COMPREPLY[@]}}"
    """
    assert machine.run("bash", "-c", script).stdout.split() == [offered]


def test_zsh_finds_its_completion(machine):
    script = "autoload compinit; compinit -D; autoload +X $_comps[condor_gpu_monitor] && echo loaded"
    assert machine.run("zsh", "-c", script).stdout == "loaded\n"


def test_the_units_are_sound_and_not_enabled(machine):
    assert not machine.run("systemd-analyze", "verify", *UNITS).stderr
    states = machine.run("systemctl", "is-enabled", *UNITS, check=False).stdout.split()
    assert states == ["disabled"] * len(UNITS)
    assert machine.run("id", "-un", "condor_gpu_monitor").stdout == "condor_gpu_monitor\n"


def test_a_new_python_renews_the_couriers_line(machine):
    right = machine.path(DROP_IN).read_text()
    machine.write(DROP_IN, re.sub(r"/usr/bin/python3\.\d+", "/usr/bin/python3.0", right))
    assert machine.path(DROP_IN).read_text() != right
    machine.shell("dpkg-trigger --no-await /usr/bin/python3; dpkg --triggers-only --pending")
    assert machine.path(DROP_IN).read_text() == right


def test_a_cloud_exporter_says_where_to_put_its_libraries(machine):
    said = machine.run("condor_gpu_monitor", "export", "otlp", "--once", check=False).stderr
    folder = re.search(r"pip install .*--target (/usr/local/\S+)", said)[1]
    machine.write(f"{folder}/requests.py", "raise SystemExit('found it')")
    assert machine.run("condor_gpu_monitor", "export", "otlp", "--once", check=False).stderr == "found it\n"
    machine.run("rm", "-r", os.path.dirname(folder))


def test_an_upgrade_leaves_out_a_drop_in_that_the_admin_removed(machine):
    machine.run("condor_gpu_monitor", "configure", "--remove")
    install(machine, *machines.next_packages("deb"))
    assert not machine.path(DROP_IN).exists()


def test_removal_disables_the_units_and_leaves_only_the_history_where_there_is_no_store(machine):
    machine.run("systemctl", "enable", *UNITS)
    machines.remove(machine, "deb", NODE, REPORTS)
    left = machine.shell("find /etc /usr -name '*gpu?monitor*'").split()
    assert left == ["/etc/condor/config.d/99-gpu-monitor-history.conf"]


def test_the_nodes_package_is_harmless_on_an_access_point_and_names_the_other():
    with Machine(machines.debian("forky")) as machine:
        config = (
            "use role : Submit\nuse feature : GPUs\nCONDOR_HOST = 127.0.0.1\nNETWORK_INTERFACE = 127.0.0.1\n"
        )
        machine.write("/etc/condor/config.d/50-site.conf", config + "STARTER_NESTED_SCRATCH = false\n")
        daemons = machine.run("condor_config_val", "-subsystem", "MASTER", "DAEMON_LIST").stdout
        said = install(machine, packages("deb")[0])
        assert "Warning" not in said and f"need the package {REPORTS}" in said
        assert machine.run("condor_config_val", "-subsystem", "MASTER", "DAEMON_LIST").stdout == daemons
        machine.run("condor_master")
        wait_for(lambda: not machine.run("condor_q", user="user1", check=False).returncode, "the schedd")
        assert not processes(machine, "gpu.monitor")
        said = machine.run("condor_gpu_monitor", "diagnose", check=False)
        assert REPORTS in said.stdout + said.stderr and "Traceback" not in said.stderr


def test_it_refuses_an_old_htcondor():
    with Machine(machines.debian("trixie")) as machine:
        machine.shell(
            r"sed -i '/^Package: condor$/,/^$/ s/^Version: .*/Version: 23.0.8-1/' /var/lib/dpkg/status"
        )
        assert "needs HTCondor 23.9 or later" in install(machine, packages("deb")[0], check=False)
        assert not machine.path("/usr/bin/condor_gpu_monitor").exists()
