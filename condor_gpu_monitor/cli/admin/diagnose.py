"""`diagnose`: says what is wrong, and what to change."""

from __future__ import annotations

import argparse
import json
from contextlib import nullcontext

from condor_gpu_monitor.admin.diagnose.finding import FAIL
from condor_gpu_monitor.admin.diagnose.job import diagnose_job
from condor_gpu_monitor.admin.diagnose.machine import diagnose_machine
from condor_gpu_monitor.admin.selftest.recording import recording
from condor_gpu_monitor.cli.node.state_dir import add_state_dir_option
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.tables.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "job", metavar="JOB_ID", nargs="?", help="explain this job's figures, on an access point"
    )
    parser.add_argument("--json", "-json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--name", "-name", metavar="SCHEDD", help="the job's schedd, if not the local one")
    parser.add_argument("--pool", "-pool", metavar="COLLECTOR", help="that schedd's pool")
    parser.add_argument(
        "--local-name", "-local-name", metavar="NAME", default="", help="a second startd's local name"
    )
    parser.add_argument("--record", metavar="FILE", help="write each call into NVIDIA's driver to this file")
    add_state_dir_option(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.job is None:
        with nullcontext() if arguments.record is None else recording(arguments.record):
            findings = diagnose_machine(arguments.state_dir, arguments.local_name)
    elif arguments.record is not None:
        raise UserError("--record is for a node's driver: run it on the job's node, without a job id")
    else:
        findings = diagnose_job(arguments.job, arguments.name, arguments.pool)
    faults = sum(finding.level == FAIL for finding in findings)
    if arguments.json:
        rows = [{**finding._asdict(), "level": finding.level.lower()} for finding in findings]
        print(json.dumps({"healthy": not faults, "findings": rows}, indent=2))
        return int(faults > 0)
    for finding in findings:
        cause = f" [{finding.cause}]" if finding.cause else ""
        print(printable(f"{finding.level:<5} {finding.check:<8} {finding.message}{cause}"))
        if finding.fix:
            print(printable(f"{'':<14} fix: {finding.fix}"))
    print(f"\n{faults} fault{'s' * (faults > 1)} found." if faults else "\nNo fault found.")
    return int(faults > 0)
