"""Queuing notices as messages, and sending what is queued."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.locks import try_lock
from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.pool.notices.database import KEEP, NoticeDatabase
from condor_gpu_monitor.pool.notices.mailer import Refused, find_mailer
from condor_gpu_monitor.pool.notices.message import Message, Notice
from condor_gpu_monitor.pool.notices.wording import Wording

# Returns the notices that have yet to be sent, and records them in the database. It waits for no daemon.
News = Callable[[NoticeDatabase], Iterable[Notice]]


def queue(news: News, database: NoticeDatabase, wording: Wording, problems: list[str]) -> None:
    with database.transaction():
        for notice in news(database):
            if not notice.to:
                problems.append(f"nothing is sent to {notice.whose[:100]!r}, which makes no mail address")
            elif message := wording.message(notice, notice.to, database.now):
                database.queue(message)


def deliver(database: NoticeDatabase, lock_path: str, timeout: float, problems: list[str]) -> list[Message]:
    """Send the queued messages, and return those that went.

    While another process is sending, they all stay for that one or the next.
    """
    lock = try_lock(lock_path)
    if lock is None:
        return []
    sent = []
    try:
        try:
            for message in _send_each(database, timeout, problems) if database.waiting() else ():
                sent.append(message)
        except UserError as error:
            problems.append(str(error))
        for message in database.waiting():
            if database.now - message.written > KEEP:
                database.remove(message)
                problems.append(f"gave up after {show_duration(KEEP)} on {message.to}: {message.subject}")
    finally:
        os.close(lock)
    return sent


def _send_each(database: NoticeDatabase, timeout: float, problems: list[str]) -> Iterator[Message]:
    mailer, tried = find_mailer(timeout), set()
    # An overlapping run may queue more meanwhile.
    while untried := [message for message in database.waiting() if message.id not in tried]:
        for message in untried:
            tried.add(message.id)
            database.count_try(message)
            try:
                mailer.send(message)
            except Refused as error:
                problems.append(f"the message to {message.to} was not sent: {error}")
            else:
                database.remove(message)
                yield message
