"""The courier: does the few things for which the monitor's user lacks the rights.

This is the only daemon of ours that runs as root. condor_master starts it, and it imports nothing of ours:

    python3 -I -S courier.py SOCKET EXECUTE USER

USER is the monitor's: a name, or CONDOR_IDS. A request is one packet, whose first line is a pid and a word.
The answer is the pid and 0 or an errno.

- With a starter's pid, it appends the other lines to the job's `.update.ad`, as the job's user. The word is
  the time on CLOCK_BOOTTIME until which the file may be created.
- With a starter's pid and `ads`, it reads the job's `.machine.ad` and `.job.ad`, as the job's user. The
  answer then has, after a null byte each, their lines that say which job has which GPUs.
- With a startd's pid and `offline` or `offline+reconfig`, the other lines are that startd's GPUs in
  quarantine. It writes them to OFFLINE_FILE, which the startd's configuration includes.
"""

from __future__ import annotations

# The modules around these two would add 1 MiB.
import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import errno
import os
import select
import stat
import sys
import time

if sys.platform != "win32":  # where the standalone monitor imports this file, and never uses it
    import fcntl
    import pwd

FILE_NAME = ".update.ad"
LARGEST_REQUEST = 64 * 1024
# The startd starts the file afresh at each collector update, so it normally stays under 75 KiB.
LARGEST_FILE = 1024 * 1024
ATTRIBUTES = frozenset(
    b"GPUsAverageUsage GPUsMemoryUsage RecentGPUsUsage GPUsSMAverageUsage GPUsOccupancyAverageUsage "
    b"GPUsTensorAverageUsage GPUsBandwidthAverageUsage GPUsEnergyUsage GPUsIdleTimeUsage GPUsCoverageUsage "
    b"GPUsReasonUsage GPUsErrorsUsage GPUsDetailUsage GPUsTimelineUsage".split()
)
# How the lines that an `ads` request gets begin, in lower case.
_AD_LINES = tuple(
    b"name gpus assignedgpus detectedgpus offlinegpus totalgpus backfillslot globaljobid clusterid procid "
    b"user owner jobuniverse wantftoncheckpoint wantcheckpointsignal successcheckpointexitcode "
    b"interactivejob".replace(b" ", b" ,").split(b",")
) + (b"gpus_",)
_SECONDS_PER_REQUEST = 1.0

OFFLINE_FILE = "/run/condor_gpu_quarantine/offline.conf"
# A daemon expands macros as root, so no text that reaches its configuration has $, " or a backslash.
ID_CHARACTERS = frozenset("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-.,:/")
DETAIL_CHARACTERS = ID_CHARACTERS | frozenset(" ()%+@'?")
# The prefix makes these beat any values that a startd holds in memory, as runtime configuration.
_OFFLINE_HEADER = """# Written by condor_gpu_monitor. Each list counts only for the startd that has its pid.
STARTD.GPU_MONITOR_OFFLINE = $(GPU_MONITOR_OFFLINE_$(PID))
STARTD.GPU_MONITOR_OFFLINE_CAUSES = $(GPU_MONITOR_OFFLINE_CAUSES_$(PID):undefined)
"""
# The master takes a daemon for hung once the timeout has passed, so that is ten years.
_SEND_ALIVE = """import sys, classad2, htcondor2
master = classad2.ClassAd({"MyAddress": open(htcondor2.param["MASTER_ADDRESS_FILE"]).readline().strip()})
htcondor2.send_alive(master, int(sys.argv[1]), 10 * 365 * 86400)"""


def append(folder: int, content: bytes, create: bool) -> None:
    """Add all of `content` to the file in the open `folder`, or nothing. The job may have replaced it."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | os.O_CREAT * create
    file = os.open(FILE_NAME, flags, 0o644, dir_fd=folder)
    try:
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
            raise _error(errno.EPERM)
        if status.st_size + len(content) > LARGEST_FILE:
            raise _error(errno.EFBIG)
        if os.write(file, content) < len(content):
            # Half a line would be read as a smaller number.
            os.ftruncate(file, status.st_size)
            raise _error(errno.ENOSPC)
    finally:
        os.close(file)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _is_daemon(pid: int, name: bytes, uid: int, parent: int | None = None) -> bool:
    """Whether the process has this name and real uid, and this parent if one is given."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            status = file.read()
    except (FileNotFoundError, ProcessLookupError):
        return False
    is_child = parent is None or b"\nPPid:\t%d\n" % parent in status
    return status.startswith(b"Name:\t%s\n" % name) and b"\nUid:\t%d\t" % uid in status and is_child


def set_offline(path: str, startd: int, entries: str, reconfig: bool) -> None:
    """Replace the list of a startd that runs as our own user. Raises OSError or ValueError.

    Each line of `entries` has GPU ids with commas between, a cause, a Unix time and a detail, parted by tabs.
    """
    ids, ads = [], []
    for line in entries.splitlines():
        names, cause, since, detail = line.split("\t")
        if not (ID_CHARACTERS.issuperset(names + cause) and DETAIL_CHARACTERS.issuperset(detail)):
            raise _error(errno.EINVAL)
        ids += names.split(",")
        ads.append(f'[ Ids = "{names}"; Cause = "{cause}"; Detail = "{detail}"; Since = {int(since)} ]')
    if not _is_daemon(startd, b"condor_startd", os.geteuid()):
        raise _error(errno.ESRCH)
    causes = f"{{ {', '.join(ads)} }}" if ads else "undefined"
    text = f"GPU_MONITOR_OFFLINE_{startd} = {' '.join(ids)}\nGPU_MONITOR_OFFLINE_CAUSES_{startd} = {causes}\n"
    _rewrite_offline_file(path, text, replaced=startd)
    if reconfig:
        os.kill(startd, signal.SIGHUP)


def _rewrite_offline_file(path: str, added: str, replaced: int = 0, ending_master: int = 0) -> None:
    """Add lines. Keep those of each running startd, but for `replaced` and a child of `ending_master`."""
    if not os.path.isdir(os.path.dirname(path)):
        os.mkdir(os.path.dirname(path))
        os.chmod(os.path.dirname(path), 0o755)
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    # Only writers can open the lock, so no reader can hold it.
    with open(os.open(f"{path}.lock", flags, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lines = []
        if os.path.exists(path):
            with open(path) as old:
                lines = [line for line in old if line.startswith("GPU_MONITOR_OFFLINE_")]
        with open(os.open(f"{path}.new", flags, 0o644), "w") as new:
            os.fchmod(new.fileno(), 0o644)
            new.write(_OFFLINE_HEADER + added)
            for line in lines:
                pid = int(line.split()[0].rpartition("_")[2])
                is_ending = ending_master and _is_daemon(pid, b"condor_startd", 0, ending_master)
                if pid != replaced and _is_daemon(pid, b"condor_startd", os.geteuid()) and not is_ending:
                    new.write(line)
        os.replace(f"{path}.new", path)


def _open_scratch(starter: int, execute: str) -> int:
    """Open the scratch folder of a condor_starter that root started."""
    if not _is_daemon(starter, b"condor_starter", 0):
        raise _error(errno.ESRCH)
    name, working = f"dir_{starter}", f"/proc/{starter}/cwd"
    try:
        # A slot may have an EXECUTE of its own.
        if os.path.basename(os.readlink(working)) == name:
            return os.open(working, os.O_PATH | os.O_DIRECTORY)
    except PermissionError:
        pass  # In a container, root may not look into other processes.
    return os.open(os.path.join(execute, name), os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)


def _become(uid: int, gid: int) -> None:
    """Only the effective ids change, so that no job can signal or trace this process."""
    os.seteuid(0)
    os.setegid(gid)
    os.seteuid(uid)


def _deliver(starter: int, create: bool, content: bytes, execute: str, monitor: int) -> None:
    *lines, rest = content.split(b"\n")
    if rest or any(line.partition(b" = ")[0] not in ATTRIBUTES or min(line) < 32 for line in lines):
        raise _error(errno.EINVAL)
    folder = _open_scratch(starter, execute)
    try:
        owner = os.fstat(folder)
        if owner.st_uid == 0 or owner.st_gid == 0:
            raise _error(errno.EPERM)
        _become(owner.st_uid, owner.st_gid)
        # A new folder is the monitor's user's until the starter hands it to the job's.
        create = create and owner.st_uid != monitor
        try:
            append(folder, content, create)
        except PermissionError:
            # The startd of 23.9 may have written the file before that, as the monitor's user.
            if not create or os.lstat(FILE_NAME, dir_fd=folder).st_uid != monitor:
                raise
            os.unlink(FILE_NAME, dir_fd=folder)
            append(folder, content, create)
    finally:
        _become(0, 0)
        os.close(folder)


def _read_ads(starter: int, execute: str) -> bytes:
    folder = _open_scratch(starter, execute)
    try:
        owner = os.fstat(folder)
        if owner.st_uid == 0 or owner.st_gid == 0:
            raise _error(errno.EPERM)
        _become(owner.st_uid, owner.st_gid)
        return b"".join(b"\0" + _ad_lines(folder, name) for name in (".machine.ad", ".job.ad"))
    finally:
        _become(0, 0)
        os.close(folder)


def _ad_lines(folder: int, name: str) -> bytes:
    with open(
        os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder), "rb"
    ) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
            raise _error(errno.EPERM)
        lines = file.read(LARGEST_FILE).replace(b"\0", b"").split(b"\n")[:-1]
    wanted = (line + b"\n" for line in lines if len(line) < 4096 and line.lower().startswith(_AD_LINES))
    return b"".join(wanted)[: LARGEST_REQUEST // 3]


def _answer(request: bytes, execute: str, monitor: int) -> bytes:
    head, _, content = request.partition(b"\n")
    pid, outcome, ads = 0, 0, b""
    try:
        number, word = head.split()
        pid = int(number)
        # A file system that one job has made slow must not keep the others waiting.
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_PER_REQUEST)
        try:
            if word in (b"offline", b"offline+reconfig"):
                set_offline(OFFLINE_FILE, pid, content.decode(), reconfig=word != b"offline")
            elif word == b"ads":
                ads = _read_ads(pid, execute)
            else:
                create = time.clock_gettime(time.CLOCK_BOOTTIME) < float(word)
                _deliver(pid, create, content, execute, monitor)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except (OSError, ValueError) as error:
        outcome = getattr(error, "errno", None) or errno.EINVAL
    # The timer may have cut into the change of ids.
    _become(0, 0)
    return b"%d %d%s" % (pid, outcome, ads)


def _time_out(*_: object) -> None:
    raise _error(errno.ETIMEDOUT)


def _listen(path: str, uid: int, gid: int) -> socket.socket:
    """The socket's folder is the monitor's user's, so root does nothing there."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    _become(uid, gid)
    if os.path.lexists(path):
        os.unlink(path)
    os.umask(0o077)
    listener.bind(path)
    os.umask(0o022)
    _become(0, 0)
    listener.listen()
    # A call continues a courier that was stopped. The master would wait half an hour for it at a shutdown.
    fcntl.fcntl(listener, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(listener, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(listener, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
    return listener


def _peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[4:8], sys.byteorder)


def _serve(listener: socket.socket, execute: str, monitor: int) -> None:
    """Returns when this file has been upgraded, which a new monitor's call brings to light."""
    installed, connections = os.stat(__file__).st_ctime_ns, [listener]
    while True:
        for connection in select.select(connections, [], [])[0]:
            try:
                if connection is listener:
                    if os.stat(__file__).st_ctime_ns != installed:
                        return
                    connection = socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
                    connections.append(connection)
                    if _peer_uid(connection) != monitor:
                        raise _error(errno.EPERM)
                elif request := connection.recv(LARGEST_REQUEST):
                    connection.send(_answer(request, execute, monitor), socket.MSG_DONTWAIT)
                else:
                    raise _error(errno.ECONNRESET)
            except OSError as error:
                if connection is not listener:
                    connections.remove(connection)
                    connection.close()
                elif isinstance(error, FileNotFoundError):
                    sys.exit("this file has been removed")


def _tell_master_alive(uid: int, gid: int) -> None:
    """Send the master a keep-alive message, without which `condor_who` says that the node is not ready.

    Only HTCondor's Python bindings can send one, so a child that has given up root loads them.
    """
    courier = str(os.getpid())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if os.fork():
        return
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setgid(gid)
        os.setuid(uid)
        # HTCondor's packages install the bindings for the system's Python.
        script = 'for python in /usr/bin/python3 "$0"; do "$python" -I -c "$1" "$2" && break; done'
        os.execv("/bin/sh", ["sh", "-c", script, sys.executable, _SEND_ALIVE, courier])
    finally:
        os._exit(1)


def main(path: str, execute: str, user: str) -> None:
    ids = os.environ.get("CONDOR_IDS", user).split(".")
    uid, gid = map(int, ids) if ids[0].isdigit() else pwd.getpwnam(user)[2:4]
    # The master hands its daemons its security session, starts them in its log folder, and sends SIGHUP.
    os.chdir("/")
    os.setgroups([])
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if _is_daemon(os.getppid(), b"condor_master", 0):
        _tell_master_alive(uid, gid)
    os.environ.clear()
    for number in signal.SIGQUIT, signal.SIGTERM:
        signal.signal(number, lambda *_: sys.exit())
    signal.signal(signal.SIGALRM, _time_out)
    try:
        _serve(_listen(path, uid, gid), execute, uid)
    except SystemExit:
        # A restarted container may keep /run, and give its new startd the same pid.
        _become(0, 0)
        if os.path.exists(OFFLINE_FILE):
            _rewrite_offline_file(OFFLINE_FILE, "", ending_master=os.getppid())
        raise
    os.execve(sys.executable, [sys.executable, "-I", "-S", __file__, path, execute, f"{uid}.{gid}"], {})


if __name__ == "__main__":
    main(*sys.argv[1:])
