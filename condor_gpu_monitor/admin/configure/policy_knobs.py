"""The idle policy's knobs, which the startd pastes into expressions without a look."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

_SECONDS = "GPU_MONITOR_IDLE_MARK_AFTER", "GPU_MONITOR_IDLE_HOLD_AFTER"
_EXEMPT = "GPU_MONITOR_IDLE_EXEMPT"


def policy_complaints(knobs: Mapping[str, str]) -> Iterator[str]:
    for name in filter(knobs.get, (*_SECONDS, _EXEMPT)):
        import classad2

        try:
            expression = classad2.ClassAd(f"[ Value = ({knobs[name]}) ]")
            value = expression.eval("Value")
        except Exception:  # The bindings' exceptions differ from version to version.
            value = None
        if name in _SECONDS and (value is None or isinstance(value, (str, bool))):
            yield f"{name} = {knobs[name]!r} must be a number of seconds; the idle policy can't work"
        elif value is None:
            yield f"{name} = {knobs[name]!r} is not a ClassAd expression; the idle policy can't work"
