"""Printing or saving a report, with its warnings and what it covers."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import save_output
from condor_gpu_monitor.common.tables.columns import Table
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.common.tables.writers import json_encoder, write_table
from condor_gpu_monitor.pool.history.coverage import Coverage


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"condor_gpu_monitor: warning: {printable(warning)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json_encoder(indent=2).encode(value))


def print_report(table: Table, form: str, statement: str, coverage: Coverage | None = None) -> None:
    if coverage:
        warn([*coverage.gaps, *coverage.notes])
        if form == "json" and coverage.skipped:
            print(json_encoder(indent=None).encode({"SetAside": coverage.skipped}), file=sys.stderr)
    if form == "text":
        print(f"{printable(table.title)}\n")
    write_table(table, form)
    print("\n" * (form == "text") + printable(statement), file=sys.stdout if form == "text" else sys.stderr)


def save(path: str, content: bytes) -> None:
    """Nobody sees half of the file. An older file's mode stays, and a new one's follows the umask."""
    try:
        save_output(path, content)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def print_item(text: str) -> None:
    """Print one item of a list, wrapped to the terminal's width."""
    width = min(shutil.get_terminal_size().columns, 100)
    print(
        textwrap.fill(
            printable(text), width, initial_indent="  * ", subsequent_indent="    ", break_on_hyphens=False
        )
    )
