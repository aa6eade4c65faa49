"""Who is waiting for a compiler, with the locks that SGLang and FlashInfer use."""

import subprocess
import sys

import pytest
from support import wait_for

from pdserve.host.compilers import CompilerWatch
from pdserve.process import tree

HOLDER = "from pdserve.child.simulated.kernels import build; build('k', folder, 120)"
WORKERS = {
    "blocks": "import fcntl; fcntl.flock(lock := open(folder / 'k.lock'), fcntl.LOCK_EX)",
    "polls": "import filelock; filelock.FileLock(folder / 'k.lock').acquire()",
    "hangs": "import threading; threading.Event().wait()",
}


@pytest.fixture
def run(tmp_path):
    started = []

    def start(code):
        code = f"import pathlib; folder = pathlib.Path({str(tmp_path)!r}); {code}"
        started.append(subprocess.Popen([sys.executable, "-c", code]))
        return started[-1].pid

    yield start
    for process in started:
        with process:
            for member in tree.members(process.pid):
                member.kill()


def test_the_holder_and_its_waiters_compile_but_a_hung_worker_does_not(run):
    holder = run(HOLDER)
    wait_for(CompilerWatch(holder).look, 30)
    watches = {name: CompilerWatch(run(code)) for name, code in WORKERS.items()}
    wait_for(watches["blocks"].look, 30)
    wait_for(watches["polls"].look, 30)
    assert not watches["hangs"].look()

    for process in tree.members(holder):
        process.suspend()
    wait_for(lambda: not watches["blocks"].look(), 30)
