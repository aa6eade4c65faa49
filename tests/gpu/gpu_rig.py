"""A card to test on, and processes that use it. The tests themselves never import torch."""

import contextlib
import os
import pickle
import select
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pdserve.host import discovery

ENVIRONMENT = dict(os.environ)  # before the suite drops the user's CUDA_VISIBLE_DEVICES
PEER = str(Path(__file__).with_name("gpu_peer.py"))
SLACK = 128 << 20  # less than one CUDA context


def survey():
    return discovery.discover(ENVIRONMENT)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return bool(condition())


class Card:
    device = "cuda"
    pool = 2 << 30  # well above a context, and within any card that SGLang runs on
    pieces = 524_288  # what unequal TP makes of 4,096 tokens of Qwen3-32B

    def __init__(self, uuid):
        self.uuid = uuid

    def env(self):
        # Expandable segments are not shared by CUDA IPC handles, as a KV pool is.
        kept = {k: v for k, v in ENVIRONMENT.items() if not k.endswith("ALLOC_CONF")}
        return kept | {"CUDA_VISIBLE_DEVICES": self.uuid, "UCX_NET_DEVICES": "lo"}

    def now(self):
        return next(gpu for gpu in survey().gpus if gpu.uuid == self.uuid)

    def used(self):
        return self.now().used_bytes

    def frees(self, level, seconds=60):
        """The driver takes memory back some time after a process has gone."""
        return eventually(lambda: self.used() < level + SLACK, seconds)


class Rehearsal(Card):
    """The same steps in host memory. They try the tests, and say nothing of any GPU."""

    device = "cpu"
    pool = 512 << 20
    pieces = 4096

    def __init__(self):
        super().__init__("")

    def now(self):
        pytest.skip("only a driver can answer this")

    def used(self):
        pools = {}
        for process in psutil.process_iter(["cmdline"]):
            if PEER in (process.info["cmdline"] or ()):
                with contextlib.suppress(OSError):
                    for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                        if "/memfd:pool" in line:
                            span, *_, inode = line.split()[:5]
                            start, end = (int(each, 16) for each in span.split("-"))
                            pools[inode] = end - start
        return sum(pools.values())


class Peer:
    """Calling it runs that method of `gpu_peer.Peer`."""

    def __init__(self, device, env, log):
        self.log = log
        ours, theirs = os.pipe()
        self._answers = os.fdopen(ours, "rb")
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, PEER, device],
                env=env | {"ANSWERS": str(theirs)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs],
                bufsize=0,
            )
        os.close(theirs)

    def __call__(self, method, *args):
        with contextlib.suppress(BrokenPipeError, EOFError):
            self.process.stdin.write(pickle.dumps((method, args)))
            if select.select([self._answers], [], [], 240)[0]:
                return pickle.load(self._answers)
        pytest.fail(f"no answer to {method}:\n{self.log.read_text(errors='replace')[-4000:]}")

    def kill(self):
        self._answers.close()
        with self.process:
            self.process.kill()
        for counter in Path("/dev/shm").glob(f"torch_{self.process.pid}_*"):  # of an export
            counter.unlink(missing_ok=True)
