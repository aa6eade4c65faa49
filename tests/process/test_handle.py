import asyncio
import os
import resource
import signal
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import family, survivors

from pdserve.child.keeper import Log
from pdserve.host.files import LogReader, write_atomically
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


@given(st.lists(st.integers(1, 9), max_size=12))
def test_a_secret_is_masked_wherever_reads_split_it(sizes):
    log, data = Log("/dev/null", ["hunter2hunter2"]), b"hunt hunter2hunter2 and hunter2hunter2\n"
    for size in (*sizes, len(data)):
        log.write(data[:size])
        data = data[size:]
    assert log.tail == b"hunt *** and ***\n"


def test_logs_rotate_and_a_reader_misses_no_line(tmp_path):
    log, reader, seen = (
        Log(str(tmp_path / "a.log"), [], limit=100),
        LogReader(tmp_path / "a.log"),
        [],
    )
    for number in range(200):
        log.write(b"line %d\n" % number)
        while number % 3 == 1 and (lines := reader.read()):
            seen += lines
    assert seen == [f"line {number}" for number in range(200)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.log", "a.log.1", "a.log.2"]


@given(st.lists(st.text("ab é", max_size=5), max_size=8), st.integers(0, 10))
def test_a_reader_starts_with_the_last_lines(tmp_path, lines, back):
    (tmp_path / "log").write_text("".join(f"{line}\n" for line in lines))
    assert LogReader(tmp_path / "log", back).read() == (lines[-back:] if back else [])


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_atomically(tmp_path / "state", "old")
    (tmp_path / ".state.new").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "state", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_supervisor_and_its_children_get_all_the_open_files_allowed(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    try:
        code = "import os; print(len([os.dup(0) for _ in range(3000)]))"
        assert run(python(code), tmp_path / "log").tail == "3000\n"
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(before[1], 1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
