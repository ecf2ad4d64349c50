"""The jobs that a user's word names: one job, a cluster, a DAG with its sub-DAGs, or a batch."""

from __future__ import annotations

import pickle
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import text, within
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.users import person
from condor_gpu_monitor.common.sqlite import explained
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.queries import quoted
from condor_gpu_monitor.pool.history.records import SCHEDULER
from condor_gpu_monitor.pool.history.run import schedd_of
from condor_gpu_monitor.pool.history.runs import SCRATCH
from condor_gpu_monitor.pool.reports.job.finding import FoundJob

SELECTION_ATTRIBUTES = """
    GlobalJobId ClusterId ProcId Owner JobUniverse JobBatchName JobBatchId DAGManJobId DAGNodeName
    DAG_NodesDone DAG_NodesTotal TotalSubmitProcs
""".split()  # noqa: SIM905
_ID = re.compile(r"(?:([^#]+)#)?(\d{1,10})(?:\.(\d{1,10}))?(#\d+)?", re.ASCII)

# The ads that a constraint selects. Files give all of theirs.
Fetch = Callable[[str], Iterable[Ad]]


class Key(NamedTuple):
    schedd: str
    cluster: int
    proc: int
    global_id: str

    @property
    def job_id(self) -> str:
        return f"{self.cluster}.{self.proc}"


Jobs = dict[Key, FoundJob]


class Wanted(NamedTuple):
    cluster: int | None = None
    proc: int | None = None
    schedd: str | None = None
    stamp: str = ""  # the end of a GlobalJobId
    batch: str | None = None
    owner: str | None = None

    @classmethod
    def named(cls, word: str, is_batch: bool = False, owner: str | None = None) -> Wanted:
        """A word that is no id is a batch name."""
        found = None if is_batch else _ID.fullmatch(word.strip())
        if not found:
            # Bytes that aren't UTF-8 must come out as they do from an ad.
            return cls(batch=word.encode(errors="surrogateescape").decode(errors="replace"), owner=owner)
        return cls(int(found[2]), found[3] and int(found[3]), found[1], found[4] or "", None, owner)  # type: ignore[arg-type]

    @property
    def label(self) -> str:
        return self.batch or f"{self.cluster}{'' if self.proc is None else f'.{self.proc}'}"

    def not_found_in(self, where: str) -> str:
        whose = f" of {self.owner}" if self.owner else ""
        if self.batch is not None:
            return f"{self.batch!r} is not a job id such as 1234.0, nor the name of a batch{whose} in {where}"
        return f"job {self.cluster}.{self.proc or 0}{whose} is not in {where}"


def dag_of(ad: Ad) -> int | None:
    """The cluster of the DAGMan that submitted the job."""
    dag = within(ad.get("dagmanjobid"), 1e10)
    return None if dag is None else int(dag)


def is_dagman(ad: Ad) -> bool:
    return ad.get("jobuniverse") == SCHEDULER and ("dag_nodestotal" in ad or "dagman" in str(ad.get("cmd")))


def select(wanted: Wanted, fetch: Fetch, notes: list[str], in_files: Sequence[str] | None = None) -> Jobs:
    """In order of id. `in_files` is None for a pool, else the schedds to keep, where none means all."""
    names = tuple(f"{name}.".lower() for name in ([wanted.schedd] if wanted.schedd else in_files or ()))

    def keyed(constraint: str) -> Iterator[tuple[Key, Ad]]:
        for ad in fetch(constraint):
            key = key_of(ad)
            is_named = key and (in_files is None or f"{key.schedd}.".lower().startswith(names or ""))
            if key and is_named and wanted.owner in (None, ad.get("owner")):
                yield key, ad

    if wanted.batch is not None:
        found = _of_one_owner(_batch(wanted.batch, keyed), wanted.batch, notes)
    elif wanted.proc is not None:
        ads = keyed(f"ClusterId == {wanted.cluster} && ProcId == {wanted.proc}")
        found = [(key, ad) for key, ad in ads if key[1:3] == (wanted.cluster, wanted.proc)]
    else:
        found = _cluster_or_dag(wanted.cluster or 0, keyed, in_files is not None)
    jobs: defaultdict[Key, list[Ad]] = defaultdict(list)
    for key, ad in found:
        if key.cluster != wanted.cluster or key.global_id.endswith(wanted.stamp):
            jobs[key].append(ad)
    if wanted.batch is None:
        _refuse_namesakes(wanted, sorted(jobs))
    return {key: FoundJob(jobs[key]) for key in sorted(jobs)}


def key_of(ad: Ad) -> Key | None:
    """None for an ad that isn't a job's."""
    cluster = within(ad.get("clusterid"), 1e10)
    if cluster is None or ad.get("epochadtype", "EPOCH") != "EPOCH":
        return None
    global_id = text(ad.get("globaljobid")) or ""
    return Key(schedd_of(global_id), int(cluster), int(within(ad.get("procid"), 1e10) or 0), global_id)


_Keyed = Callable[[str], Iterator[tuple[Key, Ad]]]


def _batch(name: str, keyed: _Keyed) -> list[tuple[Key, Ad]]:
    """DAGMan names its batch FILE+CLUSTER, so a DAG's file names all its runs, the rescues among them."""
    run_of_dag = re.compile(rf"{re.escape(name)}\+\d+")
    # Queries don't all read escapes alike, so this one has the name only up to the first that it would need.
    start = quoted(re.split(r'[^ -~]|["\'?\\]', name)[0])
    found = []
    for key, ad in keyed(
        f"substr(JobBatchName, 0, size({start})) =?= {start}" if start != '""' else "isString(JobBatchName)"
    ):
        batch = text(ad.get("jobbatchname"))
        if batch == name or (batch and run_of_dag.fullmatch(batch) and (dag_of(ad) or is_dagman(ad))):
            found.append((key, ad))
    return found


def _of_one_owner(found: list[tuple[Key, Ad]], name: str, notes: list[str]) -> list[tuple[Key, Ad]]:
    owners = sorted({str(ad.get("owner")) for _, ad in found})
    if len(owners) < 2:
        return found
    me, choice = person(), f"--owner with one of {', '.join(owners)}"
    if me not in owners:
        raise UserError(f"several owners have a batch {name!r}; give {choice}")
    notes.append(f"these are only your jobs, though others have a batch {name!r} too; see {choice}")
    return [(key, ad) for key, ad in found if ad.get("owner") == me]


def _cluster_or_dag(cluster: int, keyed: _Keyed, at_once: bool) -> list[tuple[Key, Ad]]:
    """With `at_once`, the first query gives every ad, and can't be repeated."""
    # All of a DAG's jobs inherit this, so it finds those of a sub-DAG whose own ad is missing.
    batch_id = f"{cluster}.0"
    found: list[tuple[Key, Ad]] = []
    dags: set[tuple[str, int]] = set()
    # A DAGMan's ad comes after those of its nodes, which wait on disk until it is known whose they are.
    with explained(SCRATCH), closing(sqlite3.connect("")) as waiting:
        waiting.execute("CREATE TABLE nodes (dag INTEGER, node BLOB)")
        waiting.execute("CREATE INDEX by_dag ON nodes (dag)")

        def gather(constraint: str) -> None:
            for key, ad in keyed(constraint):
                dag = dag_of(ad)
                if cluster in (key.cluster, dag) or (dag and ad.get("jobbatchid") == batch_id):
                    found.append((key, ad))
                elif dag:
                    waiting.execute("INSERT INTO nodes VALUES (?, ?)", (dag, pickle.dumps((key, ad))))

        gather(f'ClusterId == {cluster} || DAGManJobId == {cluster} || JobBatchId =?= "{batch_id}"')
        while deeper := _sub_dags(found, cluster) - dags:
            dags |= deeper
            clusters = sorted({dag for _, dag in deeper})
            if not at_once:
                gather(f'member(DAGManJobId, {{{str(clusters)[1:-1]}}}) && JobBatchId =!= "{batch_id}"')
            for dag in clusters:
                nodes = (pickle.loads(row[0]) for row in waiting.execute(_NODES_OF, (dag,)))
                found += [(key, ad) for key, ad in nodes if (key.schedd, dag) in deeper]
    # Anyone can write a DAGManJobId into a job of their own.
    owners = {key.schedd: ad.get("owner") for key, ad in found if key.cluster == cluster}
    return [
        (key, ad)
        for key, ad in found
        if key.cluster == cluster or owners.get(key.schedd) in (None, ad.get("owner"))
    ]


_NODES_OF = "SELECT node FROM nodes WHERE dag = ?"


def _sub_dags(found: list[tuple[Key, Ad]], top: int) -> set[tuple[str, int]]:
    return {key[:2] for key, ad in found if key.cluster != top and ad.get("jobuniverse") == SCHEDULER}


def _refuse_namesakes(wanted: Wanted, keys: list[Key]) -> None:
    """Each schedd counts its own clusters, and one whose spool was lost counts them again."""
    firsts = {key.schedd: key for key in reversed(keys)}
    rivals = [key for key in keys if key[:3] == firsts[key.schedd][:3]]
    if len(rivals) < 2:
        return
    if wanted.proc is None and len(rivals) == len(firsts) < len(keys):
        choices = [f"{schedd}#{wanted.cluster}" for schedd in sorted(firsts)]
    else:
        choices = [key.global_id for key in rivals]
    raise UserError(f"several jobs are {wanted.label}; give one of {', '.join(choices)}")
