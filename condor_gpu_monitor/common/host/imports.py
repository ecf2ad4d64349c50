"""Keeps out of a resident process what its libraries import and never use."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any


def defer(name: str, *functions: str) -> None:
    """Load the module `name` at its first use, not at `import`. `functions` are those imported by name.

    This is only for the standard library, since our own package may be replaced or removed meanwhile.
    """
    stub = ModuleType(name)

    def attribute(key: str) -> Any:
        if sys.modules.get(name) is stub:
            sys.modules.pop(name, None)
        return getattr(import_module(name), key)

    def call(function: str, *arguments: Any, **options: Any) -> Any:
        return attribute(function)(*arguments, **options)

    def lookup(key: str) -> Any:
        # `from` asks this of every module.
        if key == "__path__":
            raise AttributeError(key)
        return attribute(key)

    vars(stub).update({function: partial(call, function) for function in functions}, __getattr__=lookup)
    sys.modules.setdefault(name, stub)
