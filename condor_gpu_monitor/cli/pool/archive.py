"""`archive update`, `serve`, `status`, `retire` and `discard`."""

from __future__ import annotations

import argparse
import os
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import closing

from condor_gpu_monitor.cli.pool import report_options as options
from condor_gpu_monitor.cli.pool.archive_serve import serve
from condor_gpu_monitor.cli.pool.report_output import print_json, warn
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import files
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.names import same_machine
from condor_gpu_monitor.common.tables.columns import Column, Row, Table
from condor_gpu_monitor.common.tables.text import printable
from condor_gpu_monitor.common.tables.writers import write_table
from condor_gpu_monitor.pool.ads.queries import knob
from condor_gpu_monitor.pool.allocation.database import temporary_database
from condor_gpu_monitor.pool.archive import coverage, states, store, update
from condor_gpu_monitor.pool.archive.jobs import KNOB, RULES, JobWriter, kept_attributes
from condor_gpu_monitor.pool.archive.manifest import Manifest, Schedd
from condor_gpu_monitor.pool.history.coverage import Period

_INDEX_KNOB = "GPU_MONITOR_ARCHIVE_INDEX"
SCHEDD_COLUMNS = [
    Column("Schedd", "SCHEDD"),
    Column("Since", "FROM", show_time),
    Column("Until", "UNTIL", show_time),
    Column("State", "STATE"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", dest="action", required=True)
    folder = options.archive_option
    summary = "add what is new in the pool, or load history files or a search index"
    adding = options.add_action(actions, "update", summary, _update, folder, options.pool_options)
    source = adding.add_mutually_exclusive_group()
    source.add_argument(
        "--history-file",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="load these history and epoch files",
    )
    source.add_argument("--index", metavar="URL", help="read an index that condor_adstash has filled")
    adding.add_argument("--index-login", metavar="FILE", help="the index's user:password, in one line")
    adding.add_argument(
        "--index-ca", metavar="FILE", help="the certificates to trust (default: the system's)"
    )
    options.add_action(actions, "serve", "update every 5 minutes; condor_master runs this", serve)
    summary = "show what is covered, each gap and each silent schedd, and check every file"
    options.add_action(actions, "status", summary, _status, folder, options.json_option)
    retire = options.add_action(
        actions, "retire", "stop expecting a schedd or a machine that is gone", _retire, folder
    )
    retire.add_argument("retired", metavar="NAME", help="the schedd's or the machine's")
    retire.add_argument(
        "--backdate", action="store_true", help="retire a machine as of when it left the pool"
    )
    discard = options.add_action(actions, "discard", "give up a damaged file", _discard, folder)
    discard.add_argument("file", metavar="FILE", help="as `archive status` names it")


def run(arguments: argparse.Namespace) -> int:
    code: int = arguments.run(arguments)
    return code


def _update(arguments: argparse.Namespace) -> int:
    folder, paths = options.archive_folder(arguments), list(dict.fromkeys(arguments.history_file))
    if (arguments.index_login or arguments.index_ca) and not arguments.index:
        raise UserError("--index-login and --index-ca go with --index")
    if arguments.pool and (paths or arguments.index):
        raise UserError("give only one of --pool, --history-file and --index")
    attributes, pool = kept_attributes(knob(KNOB)), options.pool_of(arguments)
    reads_pool, index = (
        not (paths or arguments.index),
        (arguments.index, arguments.index_login, arguments.index_ca),
    )
    if reads_pool:
        pool.known_collector()
        index = knob(_INDEX_KNOB), knob(f"{_INDEX_KNOB}_LOGIN"), knob(f"{_INDEX_KNOB}_CA")
    _make_folder(folder, arguments)
    with store.writing(folder) as archive:
        jobs, faults = JobWriter(archive, attributes), []
        if paths:
            read = update.add_from_files(jobs, paths)
            _restrict(folder, paths)
            warn(read.notes)
            faults = read.gaps
        elif reads_pool:
            update.add_sample(archive, pool)
            update.add_from_pool(jobs, pool)
            _restrict(folder, filter(None, [knob("HISTORY")]))
            silent = (it._replace(gaps=[]) for it in coverage.schedd_coverages(archive.manifest))
            faults = [sentence for it in silent for sentence in it.gap_sentences(Period())]
            if failure := states.SampleLog.of(archive.manifest).failure:
                faults.append(f"the GPUs were not sampled, because {failure}")
        archive.commit()
        if index[0]:
            _read_index(jobs, *index, arguments.timeout)
        print(f"Added or brought up to date {jobs.changed_jobs:,} job(s) in {printable(folder)}")
        warn([*(reason.sentence(count) for reason, count in (+jobs.refused).items()), *faults])
        while stale := [part for part in archive.parts("ads") if part.rules != RULES]:
            jobs.derive_again(stale[-1:])
            archive.commit()
    return int(bool(faults))


def _read_index(jobs: JobWriter, url: str, login: str | None, ca_file: str | None, timeout: float) -> None:
    from condor_gpu_monitor.pool.history.opensearch import Index

    index = Index(url, login, ca_file, timeout)
    _restrict(jobs.archive.folder, filter(None, [login]))
    for _ in update.add_from_index(jobs, index):
        jobs.archive.commit()
    warn(index.notes)


def _make_folder(folder: str, arguments: argparse.Namespace) -> None:
    """Create the archive's folder so that HTCondor's own updates can write in it, even if root made it."""
    spool = None if arguments.archive else knob("SPOOL")
    try:
        files.make_folder_like(folder, spool if spool and os.path.isdir(spool) else os.path.dirname(folder))
    except OSError as error:
        hint = "; run this once as root" * isinstance(error, PermissionError)
        raise UserError(f"cannot make the folder {folder}: {error.strerror}{hint}") from None


def _restrict(folder: str, sources: Iterable[str]) -> None:
    """Closes the archive to its group and to others, where they can't read one of its sources."""
    for source in filter(os.path.isfile, sources):
        mode, own = stat.S_IMODE(os.stat(folder).st_mode), os.stat(source)
        parent = os.stat(os.path.dirname(os.path.realpath(source)))
        if own.st_mode & stat.S_IROTH and parent.st_mode & stat.S_IXOTH:
            continue
        is_for_group = own.st_mode & stat.S_IRGRP and own.st_gid == os.stat(folder).st_gid
        allowed = mode & (0o7770 if is_for_group and parent.st_mode & 0o011 else 0o7700)
        if allowed != mode:
            files.change_mode(folder, allowed)
            warn([f"not everyone may read {source}, so {folder} now has mode {allowed:o}, until a chmod"])


def _state(schedd: coverage.ScheddCoverage, manifest: Manifest) -> str:
    if schedd.is_retired:
        return "retired"
    return "silent" if schedd.failure else "read" if schedd.name in manifest.schedds else "from files"


def _status(arguments: argparse.Namespace) -> int:
    folder, damage = options.archive_folder(arguments), []
    with temporary_database() as database, closing(store.Archive(folder, database)) as archive:
        manifest, size = archive.manifest, archive.size()
        for part in manifest.parts:
            for table in part.checksums:
                try:
                    archive.check(part, table)
                except store.Damaged as error:
                    damage.append(str(error))
        ads = sum(part.rows for part in archive.parts("ads"))
    schedds = coverage.schedd_coverages(manifest)
    rows: list[Row] = [
        {
            "Schedd": it.name or None,
            "Since": int(it.since) or None,
            "Until": int(it.until) or None,
            "State": _state(it, manifest),
            "Failure": it.failure,
            "Gaps": [{"Since": int(gap.since), "Until": int(gap.until)} for gap in it.gaps],
        }
        for it in schedds
    ]
    problems = [sentence for it in schedds for sentence in it.gap_sentences(Period())]
    problems += [gap for file in manifest.file_warnings.values() for gap in file.gaps] + damage
    samples = states.SampleLog.of(manifest)
    problems += [*samples.gap_sentences(Period()), *samples.absence_sentences()]
    updated = manifest.updated and int(manifest.updated)
    if arguments.form == "json":
        summary: Row = {
            "Folder": folder,
            "Format": manifest.format,
            "Pool": manifest.pool,
            "Updated": updated,
        }
        summary["Samples"] = {
            "Since": samples.first,
            "Until": samples.last,
            "Gaps": [{"Since": since, "Until": until} for since, until in samples.gaps],
            "Absent": [
                {"Machine": name, "State": it[0], "Since": it[1]} for name, it in samples.absent.items()
            ],
        }
        print_json({**summary, "Ads": ads, "Bytes": size, "Schedds": rows, "Problems": problems})
        return int(bool(damage))
    print(f"The archive {printable(folder)} has {ads:,} job ad(s), in {size / 1e6:,.1f} MB.")
    if updated:
        age = show_duration(max(time.time() - updated, 0))
        print(
            f"It was last updated from {printable(manifest.pool or '')} at {show_time(updated)}, {age} ago."
        )
    if samples.first and samples.last:
        print(f"It has the GPUs' states from {show_time(samples.first)} to {show_time(samples.last)}.")
    print()
    write_table(Table("", SCHEDD_COLUMNS, rows, when_empty="It covers no schedd's history."), "text")
    print(
        "", *(printable(f"{it[0].upper()}{it[1:]}.") for it in problems or ["nothing is missing"]), sep="\n"
    )
    return int(bool(damage))


def _named(name: str, known: Collection[str]) -> str | None:
    """The one name in `known` that matches `name`, ignoring case and a longer domain; otherwise None."""
    found = [name] if name in known else [it for it in known if same_machine(it, name)]
    return found[0] if len(found) == 1 else None


def _retire(arguments: argparse.Namespace) -> int:
    folder, name = options.archive_folder(arguments), arguments.retired
    store.read_manifest(folder)
    with store.writing(folder) as archive:
        schedds = {it.name: it for it in coverage.schedd_coverages(archive.manifest)}
        schedd, machine = _named(name, schedds), _named(name, states.SampleLog.of(archive.manifest).absent)
        if not (schedd or machine):
            raise UserError(
                f"{name} is not down as a machine, and the archive has no one schedd of that name; "
                f"its schedds are {', '.join(schedds) or 'none'}"
            )
        # A host may have a working schedd beside GPUs that are gone.
        schedd = None if machine and schedd and not schedds[schedd].failure else schedd
        if schedd:
            archive.manifest.schedds.setdefault(schedd, Schedd()).is_retired = True
        if machine:
            states.retire_machine(archive, machine, arguments.backdate)
        archive.commit()
    if schedd:
        print(f"Retired {printable(schedd)}. Its jobs stay, and it is expected again if it answers again.")
    if machine:
        print(
            f"Retired the absent GPUs of {printable(machine)}. They count as installed again if they return."
        )
    return 0


def _discard(arguments: argparse.Namespace) -> int:
    folder, name = options.archive_folder(arguments), "/".join(arguments.file.split("/")[-2:])
    store.read_manifest(folder)
    with store.writing(folder) as archive:
        table = name.partition("/")[0]
        part = next((part for part in archive.parts(table) if part.file(table) == name), None)
        if not part:
            raise UserError(f"{arguments.file} is no file of the archive {folder}")
        if archive.is_sound(part, table):
            raise UserError(f"{arguments.file} is sound, so it stays")
        if table == "runs":
            JobWriter(archive, ()).derive_again([part])
            outcome = "Its runs were derived again from their ads, and nothing is lost."
        else:
            archive.remove_part(part)
            outcome = f"The archive now has a gap from {show_time(part.since)} to {show_time(part.until)}."
        if table in states.COLUMNS:
            states.record_discard(archive.manifest, table, part)
        elif table == "ads":
            coverage.forget(archive.manifest, Period(part.since, part.until))
            outcome += (
                " The next update reads what the schedds still have; load older history files yourself."
            )
        archive.commit()
    print(f"Discarded {printable(name)}. {outcome}")
    return 0
