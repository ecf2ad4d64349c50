"""One HTML page that needs no other file."""

from __future__ import annotations

import base64
import hashlib
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import percent
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.pool.reports.job import report as job
from condor_gpu_monitor.pool.reports.page.timeline import timeline_plots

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
        timeline=timeline_plots(report.timeline) if report.timeline else [],
        facts=job.facts(report),
        meters=[("Latest run", job.bars(report)), ("Use of each GPU", each_gpu)],
        advice=report["Advice"],
        tables=job.tables(report),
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
    script += loader.get_source(environment, "strips.js")[0] if values.get("strips") else ""
    # The browser runs this script and no other, whatever gets into the page.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    footer = f"Written {show_time(now)} by condor_gpu_monitor {__version__}."
    return environment.get_template(template).render(
        script=script, style=style, digest=digest, footer=footer, **values
    )
