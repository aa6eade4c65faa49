"""Runs one child, writes its log, and leaves nothing of it behind.

The keeper is a subreaper, so a descendant that calls `setsid` or is orphaned stays within its
reach. It ends them all when the child exits or the deployment goes, however that happens. Under
init, which holds a copy of the socket, it outlasts the supervisor.

The supervisor speaks JSON lines on a socket. Its first line is the launch: `argv`, `env`, `log`,
`secrets`, `supervisor` (the pid to watch), `stdin` (a descriptor or null) and `reap`. The keeper
answers `{"pid"}`. It obeys `{"signal"}`, `{"log", "secrets"}` and `{"beside"}` (a helper's argv, in
place of the last), reports `{"exit", "tail"}` the moment the child ends, and closes the socket once
every descendant has gone. It ignores other orders, which may come from a later release.

This file runs as a script with no site-packages: standard library only.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

LOG_BYTES = 32 << 20
OLD_LOGS = 2
TAIL_BYTES = 64 << 10
_LINE_BYTES = 48 << 10  # journald's own limit for a service's output

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A terminal or systemd signals every process at once. The supervisor decides the order.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

Launch = dict[str, Any]


class _Journal:
    """Sends each line to systemd's journal, in its native protocol, but never waits for it."""

    def __init__(self, address: str, log: str) -> None:
        self._address, self._partial = address, b""
        id_ = os.path.basename(log).removesuffix(".log").replace("%2F", "/").replace("%25", "%")
        self._fields = b"SYSLOG_IDENTIFIER=%s\nMESSAGE=" % os.fsencode(id_).replace(b"\n", b" ")

    def write(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        self._partial = self._partial[:_LINE_BYTES]
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as journal:
            journal.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)
            for line in filter(None, lines):
                journal.sendto(self._fields + line[:_LINE_BYTES] + b"\n", self._address)


class Log:
    """A rotating file that drops what it cannot write, so that the child never waits for it."""

    def __init__(
        self, path: str, secrets: list[str], limit: int = LOG_BYTES, journal: str = ""
    ) -> None:
        self._journal = _Journal(journal, path) if journal else None
        self.tail = b""
        self._path = path
        self._secrets = [os.fsencode(secret) for secret in secrets]
        self._limit = limit
        self._held = b""

    def write(self, data: bytes) -> None:
        data = self._held + data
        for secret in self._secrets:
            data = data.replace(secret, b"***")
        # The end of this read may be the first half of a secret.
        cut = len(data) - max((_overlap(data, secret) for secret in self._secrets), default=0)
        data, self._held = data[:cut], data[cut:]
        self.tail = (self.tail + data)[-TAIL_BYTES:]
        with contextlib.suppress(OSError):
            self._append(data)
        if self._journal:
            self._journal.write(data)

    def _append(self, data: bytes) -> None:
        if os.path.exists(self._path) and os.path.getsize(self._path) >= self._limit:
            for age in range(OLD_LOGS, 0, -1):
                newer = f"{self._path}.{age - 1}" if age > 1 else self._path
                with contextlib.suppress(FileNotFoundError):
                    os.replace(newer, f"{self._path}.{age}")
        fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(fd, data)
        finally:
            os.close(fd)


def _overlap(data: bytes, secret: bytes) -> int:
    return next((n for n in range(len(secret) - 1, 0, -1) if data.endswith(secret[:n])), 0)


class _Keeper:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._unread = b""
        self._beside = 0

    def run(self, become: Callable[[Launch], object]) -> None:
        while b"\n" not in self._unread:
            if not self._receive():
                return
        line, _, self._unread = self._unread.partition(b"\n")
        launch = json.loads(line)
        self._journal = launch["env"].get("PDSERVE_JOURNAL", "")
        self._log = Log(launch["log"], launch["secrets"], journal=self._journal)
        if launch["reap"]:
            become_subreaper()
        self._output, child_output = os.pipe()
        keeper = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            self._channel.close()
            os.close(self._output)
            _start(launch, keeper, child_output, become)
        try:
            os.close(child_output)
            if launch["stdin"] is not None:
                os.close(launch["stdin"])
            os.set_blocking(self._output, False)
            self._send(pid=self._pid)
            code = self._watch(launch["supervisor"])
            self._copy_output()
            self._send(exit=code, tail=self._log.tail.decode(errors="replace"))
        finally:
            if launch["reap"]:
                end_descendants()
        self._copy_output()

    def _watch(self, supervisor: int) -> int:
        for number in _IGNORED:
            signal.signal(number, signal.SIG_IGN)
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        lifelines = [self._channel.fileno()]
        # The socket is not enough if the supervisor's process has forked: the copy keeps it open.
        with contextlib.suppress(OSError, AttributeError):
            lifelines.append(os.pidfd_open(supervisor))
        watched = [woken, self._output, *lifelines]
        while (code := self._reap()) is None:
            self._obey()
            for fd in select.select(watched, [], [])[0]:
                if fd == woken:
                    os.read(woken, 4096)
                elif fd == self._output:
                    if not self._copy_output():
                        watched.remove(fd)
                elif fd != lifelines[0] or not self._receive():
                    os.kill(self._pid, signal.SIGKILL)
                    watched.remove(fd)
        return code

    def _reap(self) -> int | None:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self._pid:
                return os.waitstatus_to_exitcode(ended[1])
            if ended[0] == self._beside:
                self._beside = 0
        return None

    def _obey(self) -> None:
        *lines, self._unread = self._unread.split(b"\n")
        for order in map(json.loads, lines):
            if "log" in order:
                self._log = Log(order["log"], order["secrets"], journal=self._journal)
            elif "signal" in order:
                os.kill(self._pid, order["signal"])
            elif "beside" in order:
                self._run_beside(order["beside"])

    def _run_beside(self, argv: list[str] | None) -> None:
        if self._beside:
            os.kill(self._beside, signal.SIGKILL)
        self._beside = os.posix_spawn(argv[0], argv, {}) if argv else 0

    def _copy_output(self) -> bool:
        """False once the pipe has closed. One read is all that a pipe can hold."""
        try:
            data = os.read(self._output, 1 << 20)
        except BlockingIOError:
            return True
        self._log.write(data)
        return bool(data)

    def _receive(self) -> bool:
        try:
            data = self._channel.recv(1 << 16)
        except OSError:
            return False
        self._unread += data
        return bool(data)

    def _send(self, **message: object) -> None:
        with contextlib.suppress(OSError):
            self._channel.sendall(json.dumps(message).encode() + b"\n")


def _start(
    launch: Launch, keeper: int, output: int, become: Callable[[Launch], object]
) -> NoReturn:
    code = 1
    try:
        os.setsid()
        die_with(keeper)
        stdin = os.open(os.devnull, os.O_RDONLY) if launch["stdin"] is None else launch["stdin"]
        for source, target in ((stdin, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        os.set_inheritable(0, True)
        for source in {stdin, output} - {0, 1, 2}:
            os.close(source)
        become(launch)
        code = 0
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def become_subreaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _prctl(option: int, value: int) -> None:
    zero = ctypes.c_ulong(0)
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), zero, zero, zero)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(pid))
    found = [os.getpid()]
    for parent in found:
        found += children.pop(parent, [])
    return found[1:]


def end_descendants() -> None:
    with contextlib.suppress(ChildProcessError):  # raised once there is no child left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in _descendants():
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)


def keep(channel: socket.socket, become: Callable[[Launch], object]) -> None:
    """Keep the child that the supervisor asks for. `become` runs in it, after the fork."""
    _Keeper(channel).run(become)


def _exec(launch: Launch) -> None:
    for number in (*_IGNORED, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(launch["argv"][0], launch["argv"], launch["env"])
    except OSError as error:
        print(f"error: cannot run {launch['argv'][0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    keep(socket.socket(fileno=os.dup(0)), _exec)
