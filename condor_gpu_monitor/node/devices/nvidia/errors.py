"""NVML's errors, sorted into those that cost one figure and those that cost the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pynvml

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import FAILING, LOST, NO_DRIVER
from condor_gpu_monitor.node.devices.protocol import DeviceError, heartbeat
from condor_gpu_monitor.node.fitness import NEEDS_RESET, UNRESPONSIVE

NOT_FOUND = 6
_NO_PERMISSION = 4
_INSUFFICIENT_SIZE = 7
# A stale MIG handle or an empty buffer gives this too, so the call is made again.
_INVALID_ARGUMENT = 2
_FUNCTION_NOT_FOUND = 13
_UNSUPPORTED = {3, _FUNCTION_NOT_FOUND, 25}
# What a device supports can depend on its state, such as whether it has MIG instances.
ASK_AGAIN_SECONDS = 180.0
# The driver took its value at some moment of the call, so a longer call can't be dated.
_DATABLE_SECONDS = 0.25

# A client that met one of these must start again, in a process that loads the library afresh.
_DRIVER_FAULTS = {
    1: "the NVIDIA driver was reloaded",
    9: "the NVIDIA driver is not loaded",
    18: "the NVIDIA driver and its library differ in version",
}
_DEVICE_FAULTS = {
    15: (LOST, "the GPU is lost: it has fallen off the bus"),
    16: (FAILING, NEEDS_RESET),
    28: (LOST, "the GPU is lost: the driver no longer finds it"),
}


# TIMEOUT and UNKNOWN. From one call they cost one figure, but a dead GPU may give them to every call.
_NO_ANSWER = 10, 999


def device_error(error: Any) -> DeviceError:
    code = error.value
    if code in _DRIVER_FAULTS:
        return DeviceError(f"{_DRIVER_FAULTS[code]} (NVML error {code})", NO_DRIVER, needs_new_process=True)
    if code in _NO_ANSWER:
        return DeviceError(f"{UNRESPONSIVE} (NVML error {code})")
    health, cause = _DEVICE_FAULTS.get(code, (FAILING, f"the driver answers: {error}"))
    return DeviceError(f"{cause} (NVML error {code})", health)


class Unavailable(Exception):
    """One figure can't be had. `reason` is its code."""

    def __init__(self, reason: str, code: int) -> None:
        super().__init__(reason)
        self.reason = reason
        self.code = code


class Calls:
    """One device's calls. A call that the driver doesn't support is not made again for a while."""

    def __init__(self) -> None:
        self._unsupported: dict[tuple[str, int], tuple[int, float]] = {}  # the code, and until when
        self.answered = False
        self.last_error = 0  # NVML's code

    def maybe(self, name: str, *arguments: Any) -> Any:
        """The result of pynvml's function `name`, or None if the figure can't be had, or DeviceError."""
        return self._call(name, arguments)[1]

    def need(self, name: str, *arguments: Any) -> Any:
        """Return the result of pynvml's function `name`. Raises Unavailable or DeviceError."""
        code, result = self._call(name, arguments)
        if not code:
            return result
        if code in _UNSUPPORTED or code == _INVALID_ARGUMENT:
            raise Unavailable("no-counters", code)
        raise Unavailable("no-permission" if code == _NO_PERMISSION else FAILING, code)

    def _call(self, name: str, arguments: tuple[Any, ...]) -> tuple[int, Any]:
        """NVML's code, and the result. Some calls fail at every round, so that costs no exception of ours."""
        # With another number of arguments, a function may be another version of the call.
        form = name, len(arguments)
        if form in self._unsupported:
            code, until = self._unsupported[form]
            if clock.now() < until:
                return code, None
            del self._unsupported[form]
        function: Callable[..., Any] | None = getattr(pynvml, name, None)
        if function is None:
            return _FUNCTION_NOT_FOUND, None
        # A list can outgrow its buffer between pynvml's two calls.
        for _ in 1, 2:
            try:
                result = function(*arguments)
            except pynvml.NVMLError as error:
                # pynvml raises SUCCESS where the call for a list's size finds no rows.
                code = error.value or NOT_FOUND
                if code in _DRIVER_FAULTS or code in _DEVICE_FAULTS:
                    raise device_error(error) from None
                if code != _INSUFFICIENT_SIZE:
                    break
            else:
                self.answered = True
                return 0, result
            finally:
                heartbeat()
        self.last_error = code
        if code in _UNSUPPORTED:
            self._unsupported[form] = code, clock.now() + ASK_AGAIN_SECONDS
        return code, None

    def dated(self, name: str, *arguments: Any) -> tuple[Any, float]:
        """Return a counter's value, as `need` does, and the time of that value."""
        began = clock.now()
        result = self.need(name, *arguments)
        if clock.now() - began > _DATABLE_SECONDS:
            result = self.need(name, *arguments)
        return result, clock.now()

    def forget(self) -> None:
        """Try every call again: what a device supports changes with its MIG mode."""
        self._unsupported.clear()
