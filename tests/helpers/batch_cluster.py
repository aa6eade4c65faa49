"""The nodes of an indexed job, in a network namespace that has only loopback.

Ray listens on every interface, so this keeps it from the machine's own, and from any other host.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PDSERVE = str(Path(sys.executable).parent / "pdserve")

_LOOPBACK_UP = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
print(flush=True)
sys.stdin.read()
"""
_SMALL = ("--num-cpus=1", "--object-store-memory=100000000", "--include-log-monitor=false")


class Nodes:
    def __init__(self, folder, holder, scratch):
        self.folder = folder
        self.started = []
        self._enter = ["nsenter", f"--target={holder}", "--net"]
        self._enter += ["--user", "--preserve-credentials"] * bool(os.geteuid())
        # With this file, Ray would not ask the clouds' metadata addresses even if pdserve let it.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        self._env = {
            "HOME": str(scratch),
            "RAY_TMPDIR": str(scratch),  # short, for its Unix sockets
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_health_check_period_ms": "1000",  # a closed port fails at once, a busy node never
            "RAY_health_check_timeout_ms": "60000",
            "RAY_raylet_start_wait_time_s": "180",
            "MASTER_ADDR": "127.0.0.2",
            "MASTER_PORT": "6379",
        }

    def start(self, name, *args, **env):
        with self.log_file(name).open("w") as log:
            argv = [*self._enter, PDSERVE, *map(str, args)]
            env = os.environ | self._env | env
            self.started.append(subprocess.Popen(argv, env=env, stdout=log, stderr=log))
        return self.started[-1]

    def node(self, index, of, *args, **env):
        place = {"JOB_COMPLETION_INDEX": str(index), "NUM_INSTANCES": str(of)}
        place["PDSERVE_HOME"] = str(self.folder / f"home-{index}")
        small = (f"--ray-arg={arg}" for arg in _SMALL)
        return self.start(index, "batch", "cluster", *small, *args, **place | env)

    def log_file(self, name):
        return self.folder / f"node-{name}.log"

    def log(self, name):
        return self.log_file(name).read_text()


@contextlib.contextmanager
def nodes(folder):
    unshare = ["unshare", "--net", *["--map-current-user", "--keep-caps"] * bool(os.geteuid())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*unshare, sys.executable, "-c", _LOOPBACK_UP], **pipes) as holder:
        assert holder.stdout.readline(), "cannot make a network namespace"
        scratch = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        cluster = Nodes(folder, holder.pid, scratch)
        try:
            yield cluster
        finally:
            for process in cluster.started:
                process.terminate()
            for process in cluster.started:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(60)
                process.kill()
                process.wait()
            shutil.rmtree(scratch, ignore_errors=True)
