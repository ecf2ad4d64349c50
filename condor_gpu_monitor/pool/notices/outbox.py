"""Queuing notices as messages, and sending what is queued."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.locks import try_lock
from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.pool.notices.book import KEEP, NoticeBook
from condor_gpu_monitor.pool.notices.mailer import Refused, find_mailer
from condor_gpu_monitor.pool.notices.message import Message, Notice
from condor_gpu_monitor.pool.notices.wording import Wording

# Picks out what is news from what was found, and notes that in the book. It waits for no daemon.
News = Callable[[NoticeBook], Iterable[Notice]]


def queue(news: News, book: NoticeBook, wording: Wording, problems: list[str]) -> None:
    with book.transaction():
        for notice in news(book):
            if not notice.to:
                problems.append(f"nothing is sent to {notice.whose[:100]!r}, which makes no mail address")
            elif message := wording.message(notice, notice.to, book.now):
                book.queue(message)


def deliver(book: NoticeBook, lock_path: str, timeout: float, problems: list[str]) -> list[Message]:
    """Send the queued messages, and return those that went.

    While another process is sending, they all stay for that one or the next.
    """
    lock = try_lock(lock_path)
    if lock is None:
        return []
    sent = []
    try:
        try:
            for message in _send_each(book, timeout, problems) if book.waiting() else ():
                sent.append(message)
        except UserError as error:
            problems.append(str(error))
        for message in book.waiting():
            if book.now - message.written > KEEP:
                book.remove(message)
                problems.append(f"gave up after {show_duration(KEEP)} on {message.to}: {message.subject}")
    finally:
        os.close(lock)
    return sent


def _send_each(book: NoticeBook, timeout: float, problems: list[str]) -> Iterator[Message]:
    mailer, tried = find_mailer(timeout), set()
    # An overlapping run may queue more meanwhile.
    while untried := [message for message in book.waiting() if message.id not in tried]:
        for message in untried:
            tried.add(message.id)
            book.count_try(message)
            try:
                mailer.send(message)
            except Refused as error:
                problems.append(f"the message to {message.to} was not sent: {error}")
            else:
                book.remove(message)
                yield message
