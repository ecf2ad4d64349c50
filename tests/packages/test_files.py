"""What the packages hold, and what the deb does on machines that are no execute node."""

import os
import re
import shutil
import tarfile

import pytest

from condor_gpu_monitor.cli.main import COMMANDS
from condor_gpu_monitor.cli.pool.report import REPORTS
from tests.packages import machines
from tests.packages.machines import Machine, install, package, processes
from tests.support.cache import CHECKOUT
from tests.support.nvidia import A100
from tests.support.waiting import wait_for

pytestmark = pytest.mark.platform

DROP_IN = "/etc/condor/config.d/99-gpu-monitor.conf"
UNITS = sorted(file.name for file in CHECKOUT.glob("condor_gpu_monitor/share/*.service"))


@pytest.fixture(scope="module")
def machine():
    with Machine(machines.debian_with_tools()) as machine:
        shutil.copy(package("rpm"), machine.path("/tmp"))
        install(machine, package("deb"))
        yield machine


def test_make_packages_writes_all_three(machine):
    (bundle,) = machines.dist().glob("*pilot*.tar.gz")
    assert set(machines.dist().iterdir()) == {bundle, package("deb"), package("rpm")}
    assert tarfile.is_tarfile(bundle)


def test_lintian_finds_no_error(machine):
    machine.run("lintian", "--fail-on", "error", "--no-override", f"/tmp/{package('deb').name}", timeout=400)


def test_rpmlint_finds_no_error_but_that_a_site_has_yet_to_sign_it(machine):
    said = machine.run("rpmlint", f"/tmp/{package('rpm').name}", timeout=400, check=False)
    assert re.findall(": E: (.*)", said.stdout) == ["no-signature"], said.stdout + said.stderr


def test_each_bundled_library_comes_with_its_licence(machine):
    assert "NVIDIA Corporation" in machine.path(f"/usr/share/doc/{machines.NAME}/copyright").read_text()
    rpm = f"/tmp/{package('rpm').name}"
    bundled = re.findall(r"bundled\(python3dist\((.*)\)\) = (.*)", machine.shell(f"rpm -qp --provides {rpm}"))
    licences = machine.shell(f"rpm2archive - < {rpm} | tar -xzO --wildcards '*/LICENSES-bundled'")
    assert {"msgspec", "nvidia-ml-py", "rich"} <= dict(bundled).keys()
    assert not {"htcondor", "numpy"} & dict(bundled).keys()
    assert re.findall(r"^==== (\S+) (\S+) ====\n\n.", licences, re.M) == bundled


def test_the_manual_has_each_command(machine):
    page = machine.run("man", "--warnings", "condor_gpu_monitor", env={"MANWIDTH": "200"})
    assert not page.stderr
    for command in *COMMANDS, *(f"report {name}" for name in REPORTS):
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
    install(machine, machines.next_package("deb"))
    assert not machine.path(DROP_IN).exists()


def test_removal_disables_the_units_and_leaves_nothing_where_there_is_no_store(machine):
    machine.run("systemctl", "enable", *UNITS)
    machines.remove(machine, "deb")
    assert not machine.shell("find /etc /usr -name '*gpu?monitor*'")


def test_it_is_harmless_on_an_access_point():
    with Machine(machines.debian("forky")) as machine:
        config = (
            "use role : Submit\nuse feature : GPUs\nCONDOR_HOST = 127.0.0.1\nNETWORK_INTERFACE = 127.0.0.1\n"
        )
        machine.write("/etc/condor/config.d/50-site.conf", config + "STARTER_NESTED_SCRATCH = false\n")
        daemons = machine.run("condor_config_val", "-subsystem", "MASTER", "DAEMON_LIST").stdout
        assert "Warning" not in install(machine, package("deb"))
        assert machine.run("condor_config_val", "-subsystem", "MASTER", "DAEMON_LIST").stdout == daemons
        machine.run("condor_master")
        wait_for(lambda: not machine.run("condor_q", user="user1", check=False).returncode, "the schedd")
        assert not processes(machine, "gpu.monitor")


def test_it_refuses_an_old_htcondor_and_needs_none():
    with Machine(machines.debian("trixie"), [A100]) as machine:
        machine.shell(
            r"sed -i '/^Package: condor$/,/^$/ s/^Version: .*/Version: 23.0.8-1/' /var/lib/dpkg/status"
        )
        assert "needs HTCondor 23.9 or later" in install(machine, package("deb"), check=False)
        assert not machine.path("/usr/bin/condor_gpu_monitor").exists()

        machine.run("dpkg", "--purge", "condor", timeout=300)
        assert "Warning" not in install(machine, package("deb"))
        state = "--state-dir", "/home/user1/state"
        machine.spawn("condor_gpu_monitor", "run", "--standalone", *state, user="user1")
        wait_for(
            lambda: "A100" in machine.run("condor_gpu_monitor", "status", *state, check=False).stdout, "it"
        )
        said = machine.run("condor_gpu_monitor", "report", "usage", check=False).stderr
        assert "HTCondor" in said and "Traceback" not in said
