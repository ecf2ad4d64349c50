"""Task Scheduler, through schtasks.exe."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from html import escape

from condor_gpu_monitor.common.errors import UserError

_SECONDS = 60
# RestartOnFailure covers only a program that can't be started, and at most 255 times. So the task is also
# due every minute, which IgnoreNew skips while it runs. By default a task ends after 72 hours, needs
# mains power, and has so low a priority that busy CPUs would starve it. S-1-5-19 is LOCAL SERVICE.
_DEFINITION = """\
<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <RegistrationInfo>
    <Description>Made by `condor_gpu_monitor autostart`, whose --remove removes it.</Description>
  </RegistrationInfo>
  <Triggers>
    <BootTrigger>
      <Enabled>true</Enabled>
    </BootTrigger>
    <TimeTrigger>
      <Repetition>
        <Interval>PT1M</Interval>
        <StopAtDurationEnd>false</StopAtDurationEnd>
      </Repetition>
      <StartBoundary>2020-01-01T00:00:00Z</StartBoundary>
      <Enabled>true</Enabled>
    </TimeTrigger>
  </Triggers>
  <Principals>
    <Principal id="Author">
      <UserId>S-1-5-19</UserId>
      <RunLevel>LeastPrivilege</RunLevel>
    </Principal>
  </Principals>
  <Settings>
    <MultipleInstancesPolicy>IgnoreNew</MultipleInstancesPolicy>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <StartWhenAvailable>true</StartWhenAvailable>
    <Enabled>true</Enabled>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>4</Priority>
  </Settings>
  <Actions Context="Author">
    <Exec>
      <Command>"{program}"</Command>
      <Arguments>{arguments}</Arguments>
    </Exec>
  </Actions>
</Task>
"""


def definition(command: Sequence[str]) -> str:
    """A task that runs `command` from the boot on, and again within a minute of its end."""
    program, arguments = command[0], subprocess.list2cmdline(command[1:])
    return _DEFINITION.format(program=escape(program, False), arguments=escape(arguments, False))


def create(name: str, command: Sequence[str], folder: str) -> None:
    """Create a task, in place of any of that name. Only administrators may be able to write `folder`."""
    path = os.path.join(folder, f"{name}.xml")
    with open(path, "w", encoding="utf-16") as file:
        file.write(definition(command))
    try:
        _schtasks("/Create", name, "/XML", path, "/F")
    finally:
        os.unlink(path)


def start(name: str) -> None:
    _schtasks("/Run", name)


def end(name: str) -> None:
    """Kill a task's program at once. A task that isn't running or doesn't exist is left alone."""
    _schtasks("/End", name, must_succeed=False)


def delete(name: str) -> None:
    if _schtasks("/Query", name, must_succeed=False):
        _schtasks("/Delete", name, "/F")


def delete_if_there(name: str) -> bool:
    return _schtasks("/Delete", name, "/F", must_succeed=False)


def _schtasks(action: str, name: str, *options: str, must_succeed: bool = True) -> bool:
    # By its full path, since Windows would look in the working folder first.
    program = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "schtasks.exe")
    try:
        done = subprocess.run(
            [program, action, "/TN", name, *options], input=b"", capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"Task Scheduler did not answer in {_SECONDS} s") from None
    if done.returncode and must_succeed:
        said = " ".join((done.stderr or done.stdout).decode("oem", "replace").split())
        raise UserError(f"schtasks {action} failed for {name}: {said or f'exit status {done.returncode}'}")
    return not done.returncode
