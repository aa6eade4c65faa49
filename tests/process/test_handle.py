import asyncio
import os
import resource
import signal
import sys

import psutil
import pytest
from support import family, survivors

from pdserve.host.files import LogReader
from pdserve.process.handle import Child
from pdserve.process.spec import ProcessSpec

DAEMONISE = """
import os, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        print("daemon", os.getpid())
        time.sleep(600)
    os._exit(0)
time.sleep(600)
"""


def python(code, **env):
    return ProcessSpec("child", "test", (sys.executable, "-S", "-c", code), env)


def run(spec, log):
    async def go():
        child = await Child.spawn(spec, log)
        end = await child.exited()
        await child.close()
        return end

    return asyncio.run(go())


def test_exit_code_and_output_come_back_without_secrets(tmp_path):
    code = "import os; print(os.environ['A_TOKEN'], '$(id)'); raise SystemExit(3)"
    end = run(python(code, A_TOKEN="hunter2hunter2"), tmp_path / "log")
    assert (end.code, end.tail) == (3, "*** $(id)\n")
    assert (tmp_path / "log").read_text() == end.tail
    assert (tmp_path / "log").stat().st_mode & 0o077 == 0


def test_a_missing_program_is_named(tmp_path):
    end = run(ProcessSpec("x", "test", ("/no/such/program",)), tmp_path / "log")
    assert "cannot run /no/such/program" in end.tail


def test_a_full_disk_neither_blocks_a_child_nor_loses_its_error(tmp_path):
    (tmp_path / "log").symlink_to("/dev/full")
    end = run(python("print('x' * 5_000_000); print('last words')"), tmp_path / "log")
    assert end.code == 0
    assert end.tail.endswith("last words\n")


@pytest.mark.parametrize("victim", ["nobody", "child", "keeper"])
def test_a_daemonised_grandchild_does_not_survive(tmp_path, victim):
    async def go():
        log = LogReader(tmp_path / "log")
        child = await Child.spawn(python(DAEMONISE), tmp_path / "log")
        while not log.read():
            await asyncio.sleep(0.01)
        keeper = psutil.Process(child.pid).ppid()
        everyone = family(keeper)
        if victim == "keeper":
            child.known |= everyone  # only what has been seen can be found without the keeper
        if victim != "nobody":
            os.kill(child.pid if victim == "child" else keeper, signal.SIGKILL)
            await child.exited()
        await child.close()
        return everyone

    everyone = asyncio.run(go())
    assert len(everyone) >= 3
    assert survivors(everyone) == []


def test_closing_gives_up_on_what_does_not_end(tmp_path, monkeypatch):
    async def go():
        child = await Child.spawn(python("import time; time.sleep(600)"), tmp_path / "log")
        keeper = psutil.Process(child.pid).parent()
        keeper.suspend()  # it now reports nothing, as when its child is stuck in a driver
        with monkeypatch.context() as patch:
            patch.setattr("pdserve.process.handle.KILL_PATIENCE", 0.1)
            ended = await child.close()
        await child.exited()
        keeper.resume()
        return ended, await child.close()

    assert asyncio.run(go()) == (False, True)


def test_the_supervisor_and_its_children_get_all_the_open_files_allowed(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    try:
        code = "import os; print(len([os.dup(0) for _ in range(3000)]))"
        assert run(python(code), tmp_path / "log").tail == "3000\n"
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(before[1], 1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
