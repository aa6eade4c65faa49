import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import complete, family, serve, survivors, wait_for, wait_until_gone, worker

import pdserve
from pdserve.store import Store
from pdserve.testing import simulated_topology


def test_split_and_direct_serve_the_same_text_at_once_from_threads_in_silence(capfd):
    def first_request(shape):
        with pdserve.serve(simulated_topology(**shape)) as deployment:
            text = complete(deployment.router_url)
            processes = family(psutil.Process(deployment.status().router.pid).ppid())
        assert survivors(processes) == []
        assert deployment.status().state == "stopped"
        assert not Store(deployment.name).folder.exists()
        return text

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with ThreadPoolExecutor() as pool:
        split, direct = pool.map(first_request, [{}, {"prefill": 0, "decode": 0, "direct": 1}])
    assert split == direct
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert capfd.readouterr() == ("", "")


def test_async_with_serves_and_a_second_of_the_same_name_is_refused():
    async def go():
        async with pdserve.serve(simulated_topology(), name="one") as deployment:
            with pytest.raises(pdserve.AlreadyRunningError):
                async with pdserve.serve(simulated_topology(), name="one"):
                    pass
            return await asyncio.to_thread(complete, deployment.router_url)

    assert asyncio.run(go())


def test_a_cancelled_start_leaves_nothing(tmp_path):
    deployment = serve(tmp_path, args=["--sim-start-seconds", 600])

    async def go():
        starting = asyncio.create_task(deployment.__aenter__())
        await asyncio.sleep(0)
        pid = await asyncio.to_thread(
            wait_for,
            lambda: Store(deployment.name).is_running() and worker(deployment, "decode-0").pid,
        )
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)
        return pid

    assert not psutil.pid_exists(asyncio.run(go()))


def test_a_program_that_forks_and_is_then_killed_leaves_no_worker():
    code = """
import os, sys, pdserve, pdserve.testing
deployment = pdserve.serve(pdserve.testing.simulated_topology()).__enter__()
if os.fork():
    print(*(worker.pid for worker in deployment.status().workers), flush=True)
os.read(0, 1)
os._exit(0)
"""
    argv = [sys.executable, "-W", "ignore", "-c", code]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        workers = {p for pid in program.stdout.readline().split() for p in family(int(pid))}
        assert len(workers) == 4
        program.kill()
        wait_until_gone(workers)
