"""NVIDIA GPUs, through NVML."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pynvml

from condor_gpu_monitor.common.host.system import IS_WINDOWS, NVML_LIBRARY
from condor_gpu_monitor.common.model import NO_DRIVER
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.devices import TRACE_VARIABLE
from condor_gpu_monitor.node.devices.nvidia.board import NvmlBoard
from condor_gpu_monitor.node.devices.nvidia.errors import Calls, device_error
from condor_gpu_monitor.node.devices.protocol import DeviceError, SourceAbsent, heartbeat

if TYPE_CHECKING:
    from condor_gpu_monitor.node.devices.nvidia.dcgm import Dcgm

_LIBRARY_NOT_FOUND, _FUNCTION_NOT_FOUND = 12, 13


class NvmlSource:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._driver_version: str | None = None
        self._boards: list[NvmlBoard] = []
        self._dcgm: Dcgm | None = None
        if settings.dcgm and not IS_WINDOWS:
            from condor_gpu_monitor.node.devices.nvidia.dcgm import Dcgm as Client

            self._dcgm = Client(settings.dcgmi)

    @property
    def warning(self) -> str | None:
        if self._dcgm is None:
            return None
        return self._dcgm.error or next((board.warning for board in self._boards if board.warning), None)

    def boards(self) -> list[NvmlBoard]:
        try:
            return self._list_boards()
        except DeviceError as error:
            error.no_hardware = not self._boards and not _has_nvidia_gpu(self._settings.sysfs)
            raise

    def _list_boards(self) -> list[NvmlBoard]:
        try:
            if self._driver_version is None:
                pynvml.nvmlInit()
                heartbeat()
                self._driver_version = Calls().maybe("nvmlSystemGetDriverVersion") or ""
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise _source_error(error) from None
        if not count:
            raise DeviceError("the NVIDIA driver finds no GPU", NO_DRIVER, needs_new_process=True)
        if self._boards and count != len(self._boards):
            # The indexes have shifted under our handles.
            raise DeviceError("the number of NVIDIA GPUs has changed", needs_new_process=True)
        for index in range(len(self._boards), count):
            self._boards.append(NvmlBoard(index, self._driver_version, self._settings.profiling, self._dcgm))
        return list(self._boards)


def _has_nvidia_gpu(sysfs: str) -> bool:
    """Whether the PCI bus has an NVIDIA GPU, with or without a driver."""
    bus = os.path.join(sysfs, "bus/pci/devices")
    for address in os.listdir(bus) if os.path.isdir(bus) else ():
        try:
            with open(os.path.join(bus, address, "modalias")) as file:
                alias = file.read()
        except OSError:
            continue
        if alias.startswith("pci:v000010DE") and "bc03" in alias:
            return True
    return False


def _source_error(error: pynvml.NVMLError) -> DeviceError:
    if error.value == _LIBRARY_NOT_FOUND:
        kind = DeviceError if os.path.exists("/proc/driver/nvidia") else SourceAbsent
        return kind(f"the NVIDIA driver's library, {NVML_LIBRARY}, was not found", NO_DRIVER)
    if error.value == _FUNCTION_NOT_FOUND:
        cause = f"{NVML_LIBRARY} lacks a function that every NVIDIA driver has"
        return DeviceError(cause, NO_DRIVER, needs_new_process=True)
    return DeviceError(str(device_error(error)), NO_DRIVER, needs_new_process=True)


def open_source(settings: Settings) -> NvmlSource:
    if TRACE_VARIABLE in os.environ:
        from condor_gpu_monitor.node.devices.nvidia.call_tracer import trace_calls

        trace_calls(os.environ[TRACE_VARIABLE])
    return NvmlSource(settings)
