"""One HTML page that needs no other file."""

from __future__ import annotations

import base64
import hashlib
import math
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import hours, money, percent
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.pool.billing.cost import Bill
from condor_gpu_monitor.pool.billing.invoice import Invoice
from condor_gpu_monitor.pool.history.coverage import Coverage
from condor_gpu_monitor.pool.reports.job import report as job
from condor_gpu_monitor.pool.reports.page.course import course_plots

_SPELLING = {"Gpus": "GPUs", "Gpu": "GPU", "Sm": "SM", "Kwh": "kWh", "Co2": "CO₂"}


def job_page(report: job.JobReport, now: float) -> str:
    each_gpu = [
        job.Bar(gpu["Id"], gpu["Utilization"], percent(gpu["Utilization"]))
        for gpu in report["Devices"]
        if gpu["Utilization"] is not None and len(report["Devices"]) > 1
    ]
    return render(
        "job.html",
        now,
        title=f"Job {report['JobId']}",
        statement=report["GlobalJobId"] or "",
        warnings=report.warnings,
        course=course_plots(report.timeline) if report.timeline else [],
        facts=job.facts(report),
        meters=[("Latest run", job.bars(report)), ("Use of each GPU", each_gpu)],
        advice=report["Advice"],
        tables=job.tables(report),
    )


def invoice_page(invoice: Invoice, bill: Bill, coverage: Coverage, now: float) -> str:
    """It names no other payer, and so has none of the bill's warnings."""
    figures, covered = invoice.figures, coverage.complete() or bill.period
    ends = [asked if math.isfinite(asked) else found for asked, found in zip(bill.period, covered)]
    facts = [
        (bill.payer.field, invoice.payer),
        ("Period", " to ".join(map(show_time, ends)) if all(map(math.isfinite, ends)) else "undated"),
        ("GPU-hours", hours(figures["GPUHoursCharged"])),
    ]
    if figures["EnergyKWh"]:
        co2 = f", or {hours(figures['CO2Kg'])} kg of CO₂" if figures["CO2Kg"] is not None else ""
        facts.append(("Measured energy", f"{hours(figures['EnergyKWh'])} kWh{co2}"))
    return render(
        "invoice.html",
        now,
        title=f"GPU invoice for {invoice.payer}",
        statement="",
        warnings=["this invoice is partial: the history has gaps"] if coverage.gaps else [],
        facts=facts,
        total=f"{money(figures['CostTotal'])} {bill.rates.currency or ''}".strip(),
        tables=[invoice.lines],
    )


def _heading(title: str) -> str:
    return re.sub(r"^(Gpus|Gpu|Sm|Kwh|Co2)\b", lambda word: _SPELLING[word[0]], title.capitalize())


def _printable(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def render(template: str, now: float, **values: Any) -> str:
    # EL9's Jinja2 needs setuptools for its PackageLoader.
    loader = FileSystemLoader(Path(__file__).parents[1] / "templates")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["heading"] = _heading
    environment.finalize = _printable
    script, style = (loader.get_source(environment, name)[0] for name in ("sort.js", "page.css"))
    # The browser runs this script and no other, whatever gets into the page.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    footer = f"Written {show_time(now)} by condor_gpu_monitor {__version__}."
    return environment.get_template(template).render(
        script=script, style=style, digest=digest, footer=footer, **values
    )
