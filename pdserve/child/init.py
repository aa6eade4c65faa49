"""The root of a deployment: it holds what must outlast a supervisor, and starts the next one.

It keeps descriptors by name, as systemd's descriptor store does: the lock, the public socket, the
supervisor's checkpoint and each keeper's channel. Keepers watch this process, so they leave their
children running when a supervisor dies, and end them when this one does.

It and each supervisor find their orders as JSON in $PDSERVE_INIT. They then speak JSON datagrams.
Each ignores what it does not know, since an upgrade replaces the supervisor alone. From the
supervisor come `beat`, `keep` (with a descriptor), `drop`, `notify` (for systemd), `ready` (with
a log for its output), `again` (start another) and `done` (an exit code). To it goes `stop`.

Standard library only.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import sys
import time
from typing import Any, NoReturn

from pdserve.child import keeper

FORMAT = 1
VARIABLE = "PDSERVE_INIT"

_TICK = 2.0
_HUNG = 8  # ticks without a word
_FIRST_WORD = 30  # the same, while it starts
_DRAIN, _NOW = 1, 2
_GIVE_UP = 3  # failures in a row, if there is no service to keep
_STEADY = 10.0  # a supervisor that lasts this long has not failed to start


class Systemd:
    """It listens to a service's main process alone, by the protocol of sd_notify(3)."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")  # so that no child can speak for the service
        self._address = {"/": address, "@": f"\0{address[1:]}"}.get(address[:1])
        self._unsent: dict[str, str] = {}

    def tell(self, text: str) -> None:
        """What a full queue turns away goes with the next message."""
        if self._address:
            self._unsent |= {line.partition("=")[0]: line for line in text.split("\n")}
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as out:
                out.sendto("\n".join(self._unsent.values()).encode(errors="replace"), self._address)
                self._unsent = {}


class Init:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._argv, self._lock = orders["argv"], orders["lock"]
        self._fds: dict[str, int] = orders["fds"]
        self._systemd = Systemd()
        self._stop = self._pid = self._failures = 0
        self._ready = self._heard = self._asked_again = False
        self._done: int | None = None
        self._woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)

    def run(self) -> int:
        keeper.become_subreaper()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, lambda *_: self._ask_to_stop(_NOW if self._stop else _DRAIN))
        signal.signal(signal.SIGTERM, lambda *_: self._ask_to_stop(_DRAIN))
        # A dropped connection should not end a service that took ten minutes to start.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        cause = ""
        while True:
            began = time.monotonic()
            cause = self._supervise(cause)
            if self._done is not None:
                return self._done
            if not self._asked_again:
                self._failures = 1 + (self._failures if time.monotonic() - began < _STEADY else 0)
                self._say(f"the supervisor {cause}")
            if not self._heard or (self._failures >= _GIVE_UP and (self._stop or not self._ready)):
                return 1
            if self._failures > 1 and not self._asked_again:
                select.select([self._woken], [], [], min(self._failures - 1, 5) / 2)

    def _ask_to_stop(self, how: int) -> None:
        self._stop = max(self._stop, how)

    def _supervise(self, last_cause: str) -> str:
        """Runs one supervisor. Returns how it ended."""
        channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with channel:
            with theirs:
                self._start(theirs.fileno(), last_cause)
            self._asked_again, told, why, stopped = False, self._stop, "", False
            left = _FIRST_WORD if self._heard else sys.maxsize
            watched = [self._woken, channel.fileno()]
            while True:
                readable = select.select(watched, [], [], _TICK)[0]
                with contextlib.suppress(BlockingIOError):
                    os.read(self._woken, 4096)
                status = self._reap()
                while (message := self._receive(channel)) is not None:
                    if not message:
                        watched = [self._woken]
                        break
                    if "beat" in message:
                        self._heard, left, stopped = True, _HUNG, False
                if status is not None and not os.WIFSTOPPED(status):
                    return "was replaced on request" if self._asked_again else why or _words(status)
                stopped |= status is not None
                # Only ticks are counted, so time in which we too were suspended blames nobody.
                left -= not readable
                if left <= 0 or (stopped and not readable):
                    why = "hung"
                elif not self._keep_lock():
                    why = "lost its folder"
                if why:
                    os.kill(self._pid, signal.SIGKILL)
                if self._stop > told:
                    told = self._stop
                    with contextlib.suppress(OSError):
                        channel.send(json.dumps({"stop": told}).encode(), socket.MSG_DONTWAIT)

    def _start(self, channel: int, last_cause: str) -> None:
        fds = {name: fd for name, fd in self._fds.items() if name != "lock"}
        orders = {"format": FORMAT, "pid": os.getpid(), "channel": channel, "fds": fds}
        orders |= {"stop": self._stop, "ready": self._ready, "cause": last_cause}
        init, self._pid = os.getpid(), os.fork()
        if self._pid == 0:
            try:
                keeper.die_with(init)
                signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to us both
                os.set_inheritable(self._fds["lock"], False)
                for fd in (channel, *fds.values()):
                    os.set_inheritable(fd, True)
                os.execve(self._argv[0], self._argv, {**os.environ, VARIABLE: json.dumps(orders)})
            finally:
                os._exit(127)

    def _reap(self) -> int | None:
        """The supervisor's status, if it has changed. The rest are keepers that it left to us."""
        found = None
        with contextlib.suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                found = changed[1] if changed[0] == self._pid else found
        return found

    def _receive(self, channel: socket.socket) -> dict[str, Any] | None:
        """None if nothing waits. Empty once the supervisor has gone."""
        if not select.select([channel], [], [], 0)[0]:
            return None
        try:
            data, fds, _, _ = socket.recv_fds(channel, 1 << 16, 1)
        except ConnectionResetError:  # it died with a word of ours unread; its own may follow
            return self._receive(channel)
        message: dict[str, Any] = json.loads(data or "{}")
        if (name := message.get("keep") or message.get("drop")) in self._fds:
            os.close(self._fds.pop(name))
        if fds:
            self._fds[message["keep"]] = fds[0]
        if "notify" in message:
            self._systemd.tell(message["notify"])
        if "ready" in message:
            self._ready = True
            if message["ready"]:
                _redirect_output(message["ready"])
        self._asked_again |= "again" in message
        self._done = message.get("done", self._done)
        return message

    def _say(self, text: str) -> None:
        self._systemd.tell(f"STATUS=degraded: {text}")
        with contextlib.suppress(OSError):
            if select.select([], [2], [], 0)[1]:
                os.write(2, f"pdserve: {text}\n".encode())

    def _keep_lock(self) -> bool:
        """False if the folder had to be made again: nobody could find the deployment without it."""
        if os.path.exists(self._lock):
            return True
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._lock), 0o700, exist_ok=True)
            lock = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
            os.close(self._fds["lock"])
            self._fds["lock"] = lock
            fcntl.flock(lock, fcntl.LOCK_EX)
            return False
        return True


def _redirect_output(log: str) -> None:
    """Whoever reads our output would otherwise wait for us to end."""
    try:
        fd = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        fd = os.open(os.devnull, os.O_WRONLY)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)


def _words(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"


def main() -> NoReturn:
    try:
        code = Init(json.loads(os.environ.pop(VARIABLE))).run()
    finally:
        keeper.end_descendants()
    os._exit(code)


if __name__ == "__main__":
    main()
