"""A temporary DuckDB database with limited threads and memory."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import json

from condor_gpu_monitor.common.batching import batched
from condor_gpu_monitor.common.errors import UserError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MOST_THREADS = 2
MEBIBYTES = 256  # Beyond these, DuckDB spills to the temporary folder.
MOST_MEBIBYTES = 768
_FETCHED_ROWS = 10_000
_NEEDED_OPTIMIZERS = {"cte_inlining", "deliminator", "filter_pushdown", "join_order", "unused_columns"}


class Database:
    """It connects on first use, so that a process can read its input before DuckDB takes memory."""

    def __init__(self, folder: str, cleanup: ExitStack) -> None:
        self.folder, self.cleanup = folder, cleanup
        self._mebibytes = MEBIBYTES

    @cached_property
    def _connection(self) -> DuckDBPyConnection:
        import duckdb

        settings: dict[str, Any] = {
            "threads": _threads(),
            "memory_limit": f"{self._mebibytes}MiB",
            "temp_directory": os.path.join(self.folder, "spill"),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        if not duckdb.__version__.startswith("1."):
            settings["async_threads"] = 0  # Each would reserve address space, which `ulimit -v` counts.
        connection = duckdb.connect(config=settings)
        self.cleanup.callback(connection.close)
        connection.execute("SET enable_progress_bar = false; SET python_enable_replacements = false")
        return connection

    def plan_quickly(self) -> None:
        """Leaves out the threads and optimizers that cost a query on few rows more time than they save."""
        names = {name for (name,) in self.rows("FROM duckdb_optimizers()")} - _NEEDED_OPTIMIZERS
        self.execute(f"SET threads = 1; SET disabled_optimizers = '{','.join(names)}'")

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        """Within it, statements take less CPU time in all, and leave the other cores to other work."""
        self.execute("SET threads = 1")
        yield
        self.execute(f"SET threads = {_threads()}")

    def execute(self, sql: str, *parameters: Any) -> None:
        """Runs the statements. One that can't spill enough to stay within the memory limit gets more."""
        import duckdb

        with _user_errors():
            for statement in self._connection.extract_statements(sql):
                while True:
                    try:
                        self._connection.execute(statement.query, parameters)
                        break
                    except duckdb.OutOfMemoryException:
                        if self._mebibytes >= MOST_MEBIBYTES:
                            raise
                        self._mebibytes += MEBIBYTES
                        self._connection.execute(f"SET memory_limit = '{self._mebibytes}MiB'")

    def execute_file(self, package: str | None, name: str) -> None:
        """Runs the statements of a package's .sql file."""
        self.execute(files(package or "").joinpath(name).read_text(encoding="utf-8"))

    def rows(self, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return list(self.stream(sql, *parameters))

    def stream(self, sql: str, *parameters: Any) -> Iterator[tuple[Any, ...]]:
        """Yields a query's rows without holding them all. Run no other statement until it ends."""
        self.execute(sql, *parameters)
        with _user_errors():
            while rows := self._connection.fetchmany(_FETCHED_ROWS):
                yield from rows

    def as_parquet(self, query: str) -> bytes:
        """The query's rows as the content of a Parquet file."""
        path = Path(self.folder, "rows")
        self.execute("SET preserve_insertion_order = true")
        self.execute(f"COPY ({query}) TO {quoted(str(path))} (FORMAT parquet, COMPRESSION zstd)")
        return path.read_bytes()

    def load_parquet(self, name: str, path: str) -> bool:
        """Creates a table from a Parquet file, and returns False if the file is damaged."""
        import duckdb

        try:
            self._connection.execute(f"CREATE TABLE {name} AS FROM read_parquet(?)", [path])
        except duckdb.Error:
            return False
        return True

    def set_variable(self, name: str, kind: str, value: Any) -> None:
        """Binds a value of the SQL type `kind`, which views read as `getvariable(name)`."""
        # Only within a list does JSON text lose its quotes.
        self.execute(f"SET VARIABLE {name} = (?::JSON::{kind}[])[1]", json.encode([value]).decode())

    def json_scan(self, name: str, lines: Iterable[bytes], columns: Mapping[str, str]) -> str:
        """Writes lines of JSON to the temporary file `name`, and returns the table function that reads it."""
        path = os.path.join(self.folder, f"{name}.json")
        try:
            with open(path, "wb") as file:
                for batch in batched(lines, 100):
                    file.write(b"\n".join([*batch, b""]))
        except OSError as error:
            raise no_room(error.strerror) from None
        return f"read_json({quoted(path)}, format = 'newline_delimited', columns = {dict(columns)})"

    def create_table(self, name: str, columns: str, rows: Iterable[Sequence[Any]]) -> None:
        """Creates or replaces a small table, with `columns` like "id INT, name TEXT" and finite numbers."""
        names = [column.split()[0] for column in columns.split(", ")]
        self.execute(
            f"""CREATE OR REPLACE TABLE {name} AS
            SELECT unnest(item::STRUCT({columns})) FROM (SELECT unnest(?::JSON::JSON[]) AS item)""",
            json.encode([dict(zip(names, row)) for row in rows]).decode(),
        )


@contextmanager
def temporary_database() -> Iterator[Database]:
    """Yields a database in a folder under TMPDIR that only this user can read, and then deletes both."""
    with ExitStack() as cleanup:
        try:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="condor_gpu_monitor-"))
        except OSError as error:
            raise no_room(error.strerror) from None
        yield Database(folder, cleanup)


def _threads() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_THREADS)


def quoted(text: str) -> str:
    """The text as an SQL literal, for the few places that take no parameter."""
    return "'" + text.replace("'", "''") + "'"


def no_room(cause: object) -> UserError:
    return UserError(f"cannot write a temporary file (set TMPDIR to a folder with room): {cause}")


@contextmanager
def _user_errors() -> Iterator[None]:
    import duckdb

    try:
        yield
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"out of memory, or of room in the temporary folder (see TMPDIR): {cause}") from None
    except RuntimeError as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
