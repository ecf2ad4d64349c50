"""Asking several daemons at once, each with a deadline.

The bindings hold Python's lock while they wait, some of them for ever, so each query has its own process.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

Question = Callable[[], Iterable[Any]]


class Failure(NamedTuple):
    """Why a question got no whole answer."""

    cause: str


class _Asker:
    """The child process that asks one question."""

    def __init__(self, name: str, question: Question) -> None:
        context = multiprocessing.get_context("fork")
        self.name, self.heard = name, time.monotonic()
        self.pipe, theirs = context.Pipe()  # a pair of sockets, which holds three times what a pipe does
        self._process = context.Process(target=_answer, args=(question, theirs, self.pipe), daemon=True)
        self._process.start()
        theirs.close()

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _answer(question: Question, pipe: Connection, parents_end: Connection) -> None:
    """Runs in the child, and sends what the question yields."""
    parents_end.close()  # so that a send fails once the parent has gone
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        for item in question():
            pipe.send(item)
        pipe.send(None)
    except Exception as error:  # The bindings' exceptions differ from version to version.
        pipe.send(Failure(" ".join(str(error).split()).rstrip(".") or type(error).__name__))
    finally:
        os._exit(0)  # without flushing the output that the parent had buffered


def ask_each(
    questions: Mapping[str, Question], timeout: float, at_once: int = 4, all_within: float = float("inf")
) -> Iterator[tuple[str, Any]]:
    """What each question yields, by name, and a `Failure` if it raises or is silent for `timeout` seconds."""
    pending = list(questions.items())[::-1]
    asking: list[_Asker] = []
    stop_asking = time.monotonic() + all_within
    try:
        while pending or asking:
            while pending and len(asking) < at_once:
                name, question = pending.pop()
                if time.monotonic() < stop_asking:
                    asking.append(_Asker(name, question))
                else:
                    yield name, Failure("there was no time left to ask")
            wait([asker.pipe for asker in asking], 0.25 if asking else 0)
            for asker in asking.copy():
                if asker.pipe.poll():
                    try:
                        item = asker.pipe.recv()
                    except (EOFError, OSError):
                        item = Failure("the process that was reading it died")
                    asker.heard = time.monotonic()
                elif time.monotonic() - asker.heard > timeout:
                    item = Failure(f"no answer in {timeout:g} s")
                else:
                    continue
                if item is None or isinstance(item, Failure):
                    asking.remove(asker)
                    asker.end()
                if item is not None:
                    yield asker.name, item
    finally:
        for asker in asking:
            asker.end()
