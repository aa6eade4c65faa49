"""A deployment outlives its supervisor."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import complete, family, serve, steady_load, streaming, wait_for, wait_until_gone

import pdserve

pytestmark = pytest.mark.slow

IN_PLACE = {"transfer": {"backend": "mooncake"}}


def pids(status):
    return {each.id: each.pid for each in status.processes}


def lose_supervisor(cli, how=signal.SIGKILL):
    """Returns the status that the next one gives."""
    old = cli.status().supervisor_pid
    os.kill(old, how)
    wait_for(lambda: not psutil.pid_exists(old))
    return wait_for(lambda: (now := cli.status()).supervisor_pid not in (None, old) and now)


def ready(cli):
    return wait_for(lambda: (now := cli.status()).state == "ready" and not now.changes and now)


def test_a_killed_frozen_or_restarted_supervisor_disturbs_nothing(cli):
    init, first = cli.up(decode={"count": 2})
    token = cli.run("token").stdout
    assert first.pid == init.pid != first.supervisor_pid
    with steady_load(first.router_url, max_tokens=20) as results:
        for how in (signal.SIGKILL, signal.SIGSTOP):
            assert lose_supervisor(cli, how).state == "ready"
        with streaming(first.router_url, 1500) as rest:
            assert "restarted supervisor" in cli.run("restart", "supervisor").stdout
            assert pids(ready(cli)) == pids(first)
            cli.run("restart", "gateway")
            lose_supervisor(cli)
            assert len(rest()) == 1501
    assert len(set(map(str, results))) == 1
    assert cli.run("token").stdout == token
    assert "the last one hung" in cli.run("events").stdout

    everyone = family(init.pid)
    cli.run("down")
    assert init.wait() == 0
    wait_until_gone(everyone)


def test_what_dies_or_hangs_with_the_supervisor_is_healed(cli):
    _, first = cli.up(decode={"count": 2}, health={"hang": 3})
    before = pids(first)
    os.kill(first.supervisor_pid, signal.SIGSTOP)
    os.kill(before["decode-0"], signal.SIGKILL)
    os.kill(before["decode-1"], signal.SIGSTOP)
    os.kill(before["router"], signal.SIGKILL)
    os.kill(first.supervisor_pid, signal.SIGKILL)
    assert complete(first.router_url)

    def replaced():
        now = cli.status()
        return now.state == "ready" and {i for i, pid in pids(now).items() if pid != before[i]}

    wait_for(lambda: replaced() == {"decode-0", "decode-1", "router"})


def test_the_next_supervisor_finishes_a_change_or_its_rollback_and_answers_for_it(cli):
    _, first = cli.up()
    admin = pdserve.AdminClient("sim")

    def apply(*args):
        file = cli.topology("next.yaml", decode={"args": ["--sim-start-seconds", 2, *args]})
        applying = pool.submit(admin.apply, pdserve.load_topology(file))
        new = wait_for(lambda: set(pids(cli.status()).values()) - known - {None})
        lose_supervisor(cli)
        return applying, new

    with ThreadPoolExecutor() as pool, steady_load(first.router_url) as results:
        known = set(pids(first).values())
        applying, new = apply()
        applying.result()
        assert pids(ready(cli))["decode-1"] in new
        known = set(pids(ready(cli)).values())
        with pytest.raises(pdserve.ChangeError, match="rolled back"):
            apply("--sim-fault", "corrupt-kv")[0].result()
        assert set(pids(ready(cli)).values()) == known
    assert len(set(map(str, results))) == 1


def test_a_prefill_that_has_been_a_decode_needs_no_supervisor(cli):
    init, first = cli.up(**IN_PLACE, prefill={"count": 2})
    admin = pdserve.AdminClient("sim")
    admin.scale(prefill=1, decode=2)
    admin.scale(prefill=2, decode=1)
    before = ready(cli)
    assert set(pids(before).values()) == set(pids(first).values())
    for pid in (init.pid, before.supervisor_pid):
        os.kill(pid, signal.SIGSTOP)
    assert len({complete(first.router_url) for _ in range(4)}) == 1
    prefills = {each.id for each in before.workers if each.role == "prefill"}
    for pid in (before.supervisor_pid, init.pid):
        os.kill(pid, signal.SIGCONT)
    attempts = [each["attempts"] for each in cli.json("requests")["requests"]]
    assert {attempt["workers"][0] for (attempt,) in attempts} == prefills


@pytest.mark.parametrize("also_the_supervisor", [False, True])
def test_to_kill_init_ends_everything_even_what_was_adopted(cli, also_the_supervisor):
    init, _ = cli.up()
    status = lose_supervisor(cli)
    everyone = family(init.pid)
    assert set(pids(status).values()) < {process.pid for process in everyone}
    if also_the_supervisor:
        os.kill(status.supervisor_pid, signal.SIGKILL)
    init.kill()
    wait_until_gone(everyone)
    assert cli.status().state == "failed"


def test_while_supervisors_keep_failing_traffic_flows_and_status_says_so(cli, monkeypatch):
    (site := cli.folder / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    init, first = cli.up()
    sabotage = "import os, sys\nif 'pdserve.cli.supervise' in sys.orig_argv: os._exit(3)\n"
    (site / "sitecustomize.py").write_text(sabotage)
    os.kill(first.supervisor_pid, signal.SIGKILL)
    status = cli.status()
    assert (status.state, status.pid, status.supervisor_pid) == ("degraded", init.pid, None)
    assert "Traffic still flows" in status.error
    assert complete(first.router_url)
    (site / "sitecustomize.py").unlink()
    assert pids(ready(cli)) == pids(first)


@pytest.mark.parametrize("who", ["supervisor", "both"])
def test_down_with_force_ends_a_suspended_deployment(cli, who):
    init, status = cli.up()
    everyone = family(init.pid)
    for pid in (status.supervisor_pid, *[init.pid] * (who == "both")):
        os.kill(pid, signal.SIGSTOP)
    cli.run("down", "--force")
    wait_until_gone(everyone)
    assert cli.status().state == "stopped"


def test_a_deployment_whose_folder_was_deleted_is_found_and_stopped(cli):
    init, first = cli.up()
    shutil.rmtree(cli.folder / "home", ignore_errors=True)
    wait_for(lambda: (now := cli.status()) and now.state == "ready" and now.gateway.restarts)
    assert complete(first.router_url)
    assert [each.pid for each in cli.status().workers] == [each.pid for each in first.workers]
    cli.run("down")
    assert init.wait() == 0


def test_a_deployment_inside_a_program_has_no_supervisor_to_restart(tmp_path):
    with serve(tmp_path) as up:
        assert up.status().pid == up.status().supervisor_pid == os.getpid()
        with pytest.raises(pdserve.UsageError, match="part of another program"):
            up.restart("supervisor")
