"""Job ads from an OpenSearch or Elasticsearch index that condor_adstash has filled.

No field of a document says when it was indexed, and jobs arrive late and out of order. So we remember how
many documents we have read for each hour of `RecordTime`, and read an hour again when its count has changed.
"""

from __future__ import annotations

import logging
import os
import ssl
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from opensearchpy import OpenSearch, exceptions, helpers

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad, AdParser
from condor_gpu_monitor.pool.history.documents import ad_from_document
from condor_gpu_monitor.pool.history.job_ad import is_job_ad

# The documents that have been read, by the start of their hour in milliseconds. It is fit for JSON.
Position = dict[str, int]

PAGE_ADS = 20_000  # the most that `pages` yields at once
REQUEST_ADS = 1000
REQUEST_HOURS = 500  # A query may have 1024 clauses.

_HOUR = 3_600_000
_TIME = "RecordTime"
# A field's name has a case, which depends on the release of condor_adstash and on the job.
_HAS_GPUS = {
    "bool": {
        "should": [
            *({"range": {f"Request{gpus}": {"gt": 0}}} for gpus in ("Gpus", "GPUs")),
            *({"range": {f"{gpus}Provisioned": {"gt": 0}}} for gpus in ("Gpus", "GPUs")),
            *({"exists": {"field": name}} for name in ("AssignedGPUs", "assignedgpus")),
        ]
    }
}
_EXAMPLE = "https://search.example.org:9200/htcondor-*"
_LOOPBACK = "localhost", "127.0.0.1", "::1"

# The client would log a traceback for each failure that we report in one line.
logging.getLogger("opensearch").addHandler(logging.NullHandler())


class Index:
    """`url` ends in an index, an alias or a pattern. It is never proof that it has every job.

    `login_file` has one line, user:password. `ca_file` has certificates to trust, if not the system's.
    """

    def __init__(
        self, url: str, login_file: str | None = None, ca_file: str | None = None, timeout: float = 300
    ) -> None:
        if any(mark in url for mark in "@?#"):
            raise UserError("an index's URL may have no user, password or query: put the login in a file")
        try:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
            prefix, _, name = parts.path.rstrip("/").rpartition("/")
            if parts.scheme not in ("http", "https") or not parts.hostname or not name:
                raise ValueError
        except ValueError:
            raise UserError(f"the index's URL is not of the form {_EXAMPLE}") from None
        is_encrypted = parts.scheme == "https"
        if login_file and not is_encrypted and parts.hostname not in _LOOPBACK:
            raise UserError(f"{url} would get the password unencrypted: use https")
        try:
            context = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise UserError(f"cannot read certificates from {ca_file}: {error.strerror}") from None
        self.url, self._name = url, unquote(name)
        self.notes: list[str] = []  # warnings of documents that were left out
        host = {"host": parts.hostname, "port": port, "url_prefix": prefix, "use_ssl": is_encrypted}
        login = login_file and _read_login(login_file)
        self._connect = partial(OpenSearch, [host], http_auth=login, ssl_context=context, timeout=timeout)

    def pages(
        self, attributes: Iterable[str], position: Mapping[str, int]
    ) -> Iterator[tuple[list[Ad], Position]]:
        """The ads of GPU jobs that are new since `position`, which is empty at first, oldest first.

        Each page comes with the position from which to resume once the page is stored. An ad may come again.
        """
        parser, others = AdParser(attributes), 0
        with self._explained(), closing(self._connect()) as client:
            counts = self._counts_by_hour(client)
            # Hours that the index has deleted are forgotten.
            position = {hour: count for hour, count in position.items() if hour in counts}
            for hours in _groups({hour: n for hour, n in counts.items() if position.get(hour) != n}):
                ads: list[Ad] = []
                read: Counter[str] = Counter()
                for hit in self._hits(client, hours):
                    if len(ads) == PAGE_ADS:
                        yield ads, position
                        ads = []
                    read[str(hit["sort"][0] // _HOUR * _HOUR)] += 1
                    if is_job_ad(ad := ad_from_document(hit, parser)):
                        ads.append(ad)
                    else:
                        others += 1
                # What was read counts, and not what was expected: another copy of a shard may have answered.
                position = {**position, **read}
                yield ads, position
        if not counts:
            self.notes.append(f"{self.url} has no document of a GPU job")
        if others:
            self.notes.append(f"{others} document(s) of {self.url} are no job ads, and are left out")

    def _counts_by_hour(self, client: OpenSearch) -> Position:
        """How many documents of GPU jobs the index has for each hour."""
        by_hour = {"date_histogram": {"field": _TIME, "fixed_interval": "1h", "missing_bucket": True}}
        composite: dict[str, Any] = {"size": 10_000, "sources": [{"hour": by_hour}]}
        counts = {}
        while True:
            body = {"size": 0, "query": _HAS_GPUS, "aggs": {"hours": {"composite": composite}}}
            reply = client.search(
                index=self._name, body=body, allow_no_indices=False, allow_partial_search_results=False
            )
            if not isinstance(reply, dict) or "aggregations" not in reply:
                raise UserError(f"{self.url} does not answer as OpenSearch and Elasticsearch do")
            found = reply["aggregations"]["hours"]
            for bucket in found["buckets"]:
                hour, count = bucket["key"]["hour"], bucket["doc_count"]
                if hour is None:
                    self.notes.append(f"{count} document(s) of {self.url} have no {_TIME}, and are left out")
                else:
                    counts[str(hour)] = count
            if not found["buckets"]:
                return counts
            composite["after"] = found["after_key"]

    def _hits(self, client: OpenSearch, hours: list[str]) -> Iterator[dict[str, Any]]:
        """The documents of GPU jobs in these hours, oldest first, through a scroll."""
        ranges = [
            {"range": {_TIME: {"gte": int(hour), "lt": int(hour) + _HOUR, "format": "epoch_millis"}}}
            for hour in hours
        ]
        query = {
            "query": {"bool": {"filter": [_HAS_GPUS, {"bool": {"should": ranges}}]}},
            "sort": [{_TIME: {"unmapped_type": "date"}}],
            "_source": {"excludes": ["Env*", "Arg*", "metadata"]},
        }
        yield from helpers.scan(client, query, index=self._name, size=REQUEST_ADS, preserve_order=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns the client's exceptions into errors for the user."""
        try:
            yield
        except (exceptions.AuthenticationException, exceptions.AuthorizationException) as error:
            cause = f"the login is missing or wrong, or may not read it (HTTP {error.status_code})"
        except exceptions.SSLError as error:
            cause = f"the TLS connection failed: {error.error}"
        except exceptions.ConnectionError as error:
            cause = f"the server did not answer: {error.error}"
        except exceptions.OpenSearchException as error:
            is_missing = getattr(error, "error", None) == "index_not_found_exception"
            cause = "the server has no such index" if is_missing else " ".join(str(error).split())[:300]
        else:
            return
        raise UserError(f"cannot read {self.url}: {cause}")


def _groups(counts: Position) -> Iterator[list[str]]:
    """Divides the hours into groups that each fill about one page."""
    group: list[str] = []
    total = 0
    for hour, count in counts.items():
        if group and (total + count > PAGE_ADS or len(group) == REQUEST_HOURS):
            yield group
            group, total = [], 0
        group.append(hour)
        total += count
    if group:
        yield group


def _read_login(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            if os.fstat(file.fileno()).st_mode & 0o004:
                raise UserError(f"everyone may read the password in {path}: run chmod o-r on it")
            login = file.read(4096).strip("\r\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    if ":" not in login or "\n" in login:
        raise UserError(f"{path} must have one line, user:password")
    return login.encode().decode("latin-1")  # The client sends Latin-1, and servers expect UTF-8.
