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


def test_the_public_names():
    assert sorted(dir(pdserve)) == [
        *("AdminClient", "AlreadyRunningError", "ChangeError", "ConflictError", "Deployment"),
        *("MultiModelTopology", "NotRunningError", "PdserveError"),
        *("SingleNodeTopology", "StartError", "Status", "TopologyError", "UsageError"),
        *("WorkerSpec", "__version__", "build_single_node_topology", "load_topology", "serve"),
    ]
    errors = [getattr(pdserve, name) for name in pdserve.__all__ if name.endswith("Error")]
    assert all(issubclass(error, pdserve.PdserveError) for error in errors)


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("import pdserve, pdserve.testing", {"pydantic", "typer", "aiohttp"}),
        ("import pdserve.cli", {"aiohttp", "asyncio", "psutil", "ruamel.yaml"}),
        ("import pdserve; pdserve.serve", {"torch", "sglang", "huggingface_hub"}),
    ],
)
def test_imports_stay_light(code, heavy):
    listed = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    )
    assert heavy.isdisjoint(listed.decode().split())


@pytest.mark.parametrize("chosen", [None, "another_platform"])
def test_the_sglang_plugin_is_inert_unless_chosen(monkeypatch, chosen):
    from pdserve.child import cpu_plugin

    monkeypatch.setenv("SGLANG_PLATFORM", chosen or "")
    monkeypatch.setitem(sys.modules, "sglang", None)  # so that touching it raises
    assert (cpu_plugin.platform(), cpu_plugin.hooks()) == (None, None)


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


def test_another_project_gets_the_fixture_with_no_set_up(pytester):
    pytester.makepyfile(
        "def test_it(pdserve_deployment): assert pdserve_deployment.status().pairs[0].ok"
    )
    pytester.runpytest_subprocess("-p", "no:hypothesispytest").assert_outcomes(passed=1)
