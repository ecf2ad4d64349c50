"""The nodes as a table, and the pool in a sentence."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import to_builtins

from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import Column, Row, Table
from condor_gpu_monitor.pool.reports.pool.nodes import GpuUse, Node

_SHOWN = (
    GpuUse.BUSY,
    GpuUse.IDLE,
    GpuUse.UNMEASURED,
    GpuUse.LEASED,
    GpuUse.FREE,
    GpuUse.CLOSED,
    GpuUse.SICK,
    GpuUse.BLOCKED,
)


def needs_attention(node: Node) -> bool:
    return bool(node.sick or node.problems)


def _count(value: int) -> str:
    return f"{value:,}" if value else "."


def pool_table(nodes: Sequence[Node], form: str) -> Table:
    """A row for each node. Those that need attention come last, where a long table leaves them in sight."""
    columns = [
        Column("Machine", "MACHINE"),
        Column("Models", "MODEL"),
        Column("GPUs", "GPUS", _count),
        *(Column(str(use), use.upper(), _count) for use in _SHOWN[:-1]),
        Column("Monitor", "MONITOR", missing=""),
        Column("MonitorVersions"),
        Column("NeedsAttention"),
        Column("Detail", "DETAIL"),
        *[Column("SickGPUs")] * (form == "json"),
    ]
    # Scripts count the columns of the CSV, so the newest is its last.
    columns.insert(len(_SHOWN) + 2 if form == "text" else len(columns), Column("Blocked", "BLOCKED", _count))
    rows = [_row(node) for node in sorted(nodes, key=needs_attention)]
    sums = {field: sum(row[field] for row in rows) for field in ("GPUs", *_SHOWN)}
    return Table("GPU nodes", columns, rows, {"Machine": "total", "Models": "", **sums}, "None.")


def _row(node: Node) -> Row:
    return {
        "Machine": node.machine,
        "Models": node.models,
        "GPUs": sum(node.counts.values()),
        **{str(use): node.counts[use] for use in _SHOWN},
        "Monitor": str(node.monitor),
        "MonitorVersions": node.versions,
        "NeedsAttention": needs_attention(node),
        "Detail": "; ".join([*node.problems, *_ailments(node)]) or None,
        "SickGPUs": to_builtins(node.sick),
    }


def _ailments(node: Node) -> list[str]:
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for gpu in node.sick:
        since = gpu.quarantined_since
        standing = "not in quarantine" if since is None else f"in quarantine since {show_time(since)}"
        alike[f"{standing}: {gpu.detail} [{gpu.cause}]"].append(gpu.id)
    return [f"{', '.join(ids)}, {words}" for words, ids in alike.items()]


def summary(nodes: Sequence[Node]) -> str:
    if not nodes:
        return "The collector knows no machine with GPUs."
    counts: Counter[GpuUse] = sum((node.counts for node in nodes), Counter())
    uses = ", ".join(f"{counts[use]:,} {use.lower()}" for use in _SHOWN if counts[use])
    troubled = sum(map(needs_attention, nodes))
    verdict = "No node needs attention."
    if troubled:
        verdict = f"{troubled:,} node(s) need attention: run `condor_gpu_monitor diagnose` there."
    return f"{sum(counts.values()):,} GPU(s) on {len(nodes):,} node(s): {uses}. {verdict}"
