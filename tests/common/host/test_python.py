import subprocess

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.host.python import module_command


def test_nothing_in_the_working_folder_is_run(tmp_path):
    for name in "condor_gpu_monitor.py", "argparse.py", "runpy.py":
        (tmp_path / name).write_text("print('planted')")
    printed = subprocess.check_output(
        module_command("condor_gpu_monitor", "--version"), cwd=tmp_path, text=True
    )
    assert printed == f"condor_gpu_monitor {__version__}\n"
