"""Finds the jobs that a user names: one job, a cluster, a DAG with its sub-DAGs, or a batch."""

from __future__ import annotations

import pickle
import re
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import groupby
from typing import Any, NamedTuple

from condor_gpu_monitor.common.attributes.reading import text, within
from condor_gpu_monitor.common.batching import batched
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.users import person
from condor_gpu_monitor.common.names import owner_key, same_machine
from condor_gpu_monitor.common.sqlite import explained
from condor_gpu_monitor.common.tables.columns import Row
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.queries import quoted
from condor_gpu_monitor.pool.history.job_ad import HOLDING_A_SLOT
from condor_gpu_monitor.pool.history.records import SCHEDULER
from condor_gpu_monitor.pool.history.run import schedd_of

SELECTION_ATTRIBUTES = """
    GlobalJobId ClusterId ProcId Owner JobUniverse JobBatchName JobBatchId DAGManJobId DAGNodeName
    DAG_NodesDone DAG_NodesTotal TotalSubmitProcs
""".split()  # noqa: SIM905
BATCH_JOBS = 100
# Also as condor_submit prints a cluster, "12.", and as an event log names a job, "(012.000.000)".
_ID = re.compile(r"(?:([^#]+)#|\()?(\d{1,10})(?:\.(\d{1,10})(?:\.000)?)?(#\d+)?[.,:)]?", re.ASCII)
# `machine` is where the job runs now, and `original` is the job that another schedd forwarded as this one.
_SCHEMA = """
    CREATE TABLE ads (schedd, cluster, proc, global_id, owner, dag, node, on_scheduler, is_dagman,
        machine, original, chosen, ad);
    CREATE INDEX by_job ON ads (schedd, cluster, proc, global_id);
    CREATE INDEX by_node ON ads (schedd, dag, node, cluster) WHERE dag NOTNULL;
    CREATE INDEX by_original ON ads (original) WHERE original NOTNULL;
"""
_JOB = "schedd, cluster, proc, global_id"  # the columns of a `JobKey`
_SCRATCH = "the temporary file for the jobs' ads (set TMPDIR to a folder with room)"

# Gives the ads that a constraint selects, as `JobHistory.ads` does with these clusters.
Fetch = Callable[[str, Collection[int]], Iterable[Ad]]


class JobKey(NamedTuple):
    schedd: str
    cluster: int
    proc: int
    global_id: str

    @property
    def job_id(self) -> str:
        return f"{self.cluster}.{self.proc}"

    def ids(self) -> Row:
        """The fields that name the job in CSV and JSON."""
        names = "JobId", "GlobalJobId", "ClusterId", "ProcId"
        return dict(zip(names, (self.job_id, self.global_id or None, self.cluster, self.proc)))


class Wanted(NamedTuple):
    cluster: int | None = None
    proc: int | None = None
    schedd: str | None = None
    stamp: str = ""  # the end of a GlobalJobId
    batch: str | None = None
    owner: str | None = None

    @classmethod
    def named(cls, word: str, is_batch: bool = False, owner: str | None = None) -> Wanted:
        """The jobs that a typed word names. A word that is no id is a batch name."""
        found = None if is_batch else _ID.fullmatch(word.strip())
        if not found:
            # Bytes that aren't UTF-8 must come out as they do from an ad.
            return cls(batch=word.encode(errors="surrogateescape").decode(errors="replace"), owner=owner)
        return cls(int(found[2]), int(found[3]) if found[3] else None, found[1], found[4] or "", None, owner)

    @property
    def label(self) -> str:
        return self.batch or f"{self.cluster}{'' if self.proc is None else f'.{self.proc}'}"

    def not_found_in(self, where: str) -> str:
        whose = f" of {self.owner}" if self.owner else ""
        if self.batch is not None:
            return f"{self.batch!r} is not a job id such as 1234.0, nor the name of a batch{whose} in {where}"
        return f"job {self.cluster}.{self.proc or 0}{whose} is not in {where}"


def key_of(ad: Ad) -> JobKey | None:
    """The key of the ad's job, or None for an ad that isn't a job's."""
    cluster = within(ad.get("clusterid"), 1e10)
    if cluster is None or ad.get("epochadtype", "EPOCH") != "EPOCH":
        return None
    global_id = text(ad.get("globaljobid")) or ""
    return JobKey(schedd_of(global_id), int(cluster), int(within(ad.get("procid"), 1e10) or 0), global_id)


def dag_of(ad: Ad) -> int | None:
    """The cluster of the DAGMan that submitted the job."""
    dag = within(ad.get("dagmanjobid"), 1e10)
    return None if dag is None else int(dag)


def is_dagman(ad: Ad) -> bool:
    return ad.get("jobuniverse") == SCHEDULER and ("dag_nodestotal" in ad or "dagman" in str(ad.get("cmd")))


class Selection:
    """The wanted jobs' ads, in the table `ads` of a temporary database, which keeps memory bounded.

    It lasts until `cleanup` closes. `in_files` is None for a pool, else the schedds to keep, or none for all.
    """

    def __init__(
        self, wanted: Wanted, fetch: Fetch, notes: list[str], cleanup: ExitStack, in_files: list[str] | None
    ) -> None:
        self.wanted, self._fetch, self._in_files = wanted, fetch, in_files
        cleanup.enter_context(explained(_SCRATCH))
        self.database = cleanup.enter_context(closing(sqlite3.connect("")))
        self.database.executescript(_SCHEMA)
        if wanted.batch is not None:
            self._load_batch(wanted.batch, notes)
            return
        if wanted.proc is None:
            self._load_cluster_or_dag(wanted.cluster or 0)
        else:
            one_job = f"ClusterId == {wanted.cluster} && ProcId == {wanted.proc}"
            self._load(one_job, lambda key, _: key[1:3] == wanted[:2] or None, wanted.cluster or 0)
        self._refuse_namesakes()

    def __iter__(self) -> Iterator[tuple[JobKey, list[Ad]]]:
        """Each job in order of id, with its ads in the order in which they came."""
        rows = self.database.execute(f"SELECT {_JOB}, ad FROM ads ORDER BY {_JOB}, rowid")
        for key, group in groupby(rows, lambda row: JobKey(*row[:4])):
            yield key, [pickle.loads(row[4]) for row in group]

    def values(self, query: str, *parameters: Any) -> list[Any]:
        """The first column of a query's rows."""
        return [row[0] for row in self.database.execute(query, parameters)]

    def count(self, columns: str = _JOB, where: str = "1", *parameters: Any) -> int:
        """The number of distinct values of the columns, by default the number of jobs."""
        query = f"SELECT count(*) FROM (SELECT DISTINCT {columns} FROM ads WHERE {where})"
        return int(self.values(query, *parameters)[0])

    def _load(self, constraint: str, choose: Callable[[JobKey, Ad], bool | None], *clusters: int) -> None:
        """Stores the fetched ads. `choose` gives None for one to drop, and False if it can't yet tell."""
        for batch in batched(self._rows(self._fetch(constraint, clusters), choose), BATCH_JOBS):
            self.database.executemany(f"INSERT INTO ads VALUES ({', '.join('?' * len(batch[0]))})", batch)

    def _rows(
        self, ads: Iterable[Ad], choose: Callable[[JobKey, Ad], bool | None]
    ) -> Iterator[tuple[Any, ...]]:
        wanted = self.wanted
        schedds = () if self._in_files is None else [wanted.schedd] if wanted.schedd else self._in_files
        for ad in ads:
            key = key_of(ad)
            if not key or (chosen := choose(key, ad)) is None:
                continue
            owner = owner_key(text(ad.get("owner")))
            if (
                (wanted.owner and owner_key(wanted.owner) != owner)
                or (schedds and not any(same_machine(key.schedd, name) for name in schedds))
                or (key.cluster == wanted.cluster and not key.global_id.endswith(wanted.stamp))
            ):
                continue
            is_running = ad.get("jobstatus") in HOLDING_A_SLOT and "epochwritedate" not in ad
            machine = (text(ad.get("remotehost")) or "").rpartition("@")[2] if is_running else None
            node, on_scheduler = text(ad.get("dagnodename")), ad.get("jobuniverse") == SCHEDULER
            in_dag = dag_of(ad), node, on_scheduler, is_dagman(ad)
            row = *key, owner, *in_dag, machine or None, text(ad.get("submitterglobaljobid")), chosen
            yield *row, pickle.dumps(ad)

    def _load_batch(self, name: str, notes: list[str]) -> None:
        """DAGMan names its batch FILE+CLUSTER, so a DAG's file names all its runs, the rescues among them."""
        run_of_dag = re.compile(rf"{re.escape(name)}\+\d+")

        def in_batch(_: JobKey, ad: Ad) -> bool | None:
            batch = text(ad.get("jobbatchname")) or ""
            is_of_dag = run_of_dag.fullmatch(batch) and (dag_of(ad) or is_dagman(ad))
            return True if batch == name or is_of_dag else None

        # Queries don't all read escapes alike, so this one has the name only up to its first escape.
        start = quoted(re.split(r'[^ -~]|["\'?\\]', name)[0])
        has_start = f"substr(JobBatchName, 0, size({start})) =?= {start}"
        self._load("isString(JobBatchName)" if start == '""' else has_start, in_batch)
        owners = self.values("SELECT DISTINCT owner FROM ads ORDER BY 1")
        if len(owners) > 1:
            me, choice = owner_key(person()), f"--owner with one of {', '.join(owners)}"
            if me not in owners:
                raise UserError(f"several owners have a batch {name!r}; give {choice}")
            notes.append(f"these are only your jobs, though others have a batch {name!r} too; see {choice}")
            self.database.execute("DELETE FROM ads WHERE owner != ?", (me,))

    def _load_cluster_or_dag(self, cluster: int) -> None:
        # All of a DAG's jobs inherit this, so it finds those of a sub-DAG whose own ad is missing.
        batch_id = f"{cluster}.0"

        def belongs(key: JobKey, ad: Ad) -> bool | None:
            dag = dag_of(ad)
            is_chosen = cluster in (key.cluster, dag) or bool(dag and ad.get("jobbatchid") == batch_id)
            # A sub-DAG's ad comes after those of its nodes, so any node may yet turn out to belong.
            return is_chosen or (False if dag else None)

        constraint = f'ClusterId == {cluster} || DAGManJobId == {cluster} || JobBatchId =?= "{batch_id}"'
        self._load(constraint, belongs, cluster)
        execute, dags = self.database.execute, set[tuple[str, int]]()
        sub_dags = "SELECT schedd, cluster FROM ads WHERE chosen AND on_scheduler AND cluster != ?"
        while deeper := set(execute(sub_dags, (cluster,))) - dags:
            dags |= deeper
            if self._in_files is None:
                clusters = ", ".join(sorted({str(dag) for _, dag in deeper}))
                constraint = f'member(DAGManJobId, {{{clusters}}}) && JobBatchId =!= "{batch_id}"'
                self._load(constraint, belongs, *(dag for _, dag in deeper))
            self.database.executemany("UPDATE ads SET chosen = 1 WHERE schedd = ? AND dag = ?", deeper)
        execute("DELETE FROM ads WHERE NOT chosen")
        # Anyone can write a DAGManJobId into a job of their own.
        owners = "SELECT schedd, max(owner) FROM ads WHERE cluster = ? GROUP BY 1"
        for schedd, owner in execute(owners, (cluster,)).fetchall():
            forged = "DELETE FROM ads WHERE schedd = ? AND cluster != ? AND ? NOT IN ('', owner)"
            execute(forged, (schedd, cluster, owner))

    def _refuse_namesakes(self) -> None:
        """Each schedd counts its own clusters, and one whose spool was lost counts them again."""
        wanted, schedds = self.wanted, self.values("SELECT DISTINCT schedd FROM ads ORDER BY 1")
        with_first_id = """SELECT DISTINCT global_id FROM ads WHERE schedd = ? AND (cluster, proc) = (
            SELECT cluster, proc FROM ads WHERE schedd = ? ORDER BY 1, 2 LIMIT 1) ORDER BY 1"""
        choices = [job for schedd in schedds for job in self.values(with_first_id, schedd, schedd)]
        if len(choices) > 1:
            if wanted.proc is None and len(choices) == len(schedds) < self.count():
                choices = [f"{schedd}#{wanted.cluster}" for schedd in schedds]
            raise UserError(f"several jobs are {wanted.label}; give one of {', '.join(choices)}")
