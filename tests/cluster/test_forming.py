"""A real Ray cluster, formed by `pdserve batch cluster`."""

import contextlib
import json
import os
import signal

import pytest
from batch_cluster import PDSERVE, nodes
from batch_support import DIRECT, chunks, simulated_texts, texts, write_rows
from support import family, wait_for, wait_until_gone, write_topology

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    with nodes(tmp_path) as cluster:
        yield cluster


def test_a_killed_node_s_chunks_run_on_the_other(cluster, tmp_path):
    source, out = write_rows(tmp_path / "in.jsonl", 240), tmp_path / "out.jsonl"
    topology = write_topology(tmp_path, **DIRECT)
    run = (PDSERVE, "batch", "run", source, "-o", out, "--topology", topology, "--ray", "auto")
    leader = cluster.node(0, 2, "--", *run, "--concurrency", 1)
    follower = cluster.node(1, 2, "--ray-arg=--node-ip-address=127.0.0.3")

    def logged(text):
        assert (leader.poll(), follower.poll()) == (None, None), cluster.log(0) + cluster.log(1)
        return text in cluster.log(0)

    wait_for(lambda: logged("is ready on"), 400)
    if not logged("is ready on 127.0.0.3"):  # hold the first, or it might do the whole job
        (status,) = tmp_path.glob("home-0/*/status.json")
        engine = json.loads(status.read_text())["workers"][0]["pid"]
        os.kill(engine, signal.SIGSTOP)
        wait_for(lambda: logged("is ready on 127.0.0.3"), 400)
        with contextlib.suppress(ProcessLookupError):  # its supervisor may have replaced it
            os.kill(engine, signal.SIGCONT)
    done = len(chunks(out))
    wait_for(lambda: len(chunks(out)) >= done + 4)
    everything = family(leader.pid) | family(follower.pid)
    follower.kill()
    assert leader.wait(400) == 0, cluster.log(0)
    assert "was lost, and its chunks go to the others" in cluster.log(0)
    assert "token authentication is on" in cluster.log(0)
    assert texts(out.read_text()) == simulated_texts(240)
    wait_until_gone(everything)


def test_a_node_with_the_wrong_token_prints_ray_s_error(cluster):
    leader = cluster.node(0, 2, "--timeout", 600, RAY_AUTH_TOKEN="the-right-token")
    follower = cluster.node(1, 2, RAY_AUTH_TOKEN="another-token")
    assert follower.wait(400) == 1
    assert "AuthenticationError" in cluster.log(1), cluster.log(1)
    assert leader.poll() is None


def test_a_node_without_a_leader_gives_up_at_its_deadline(cluster):
    assert cluster.node(1, 2, "--timeout", 1).wait(120) == 1
    assert "waited 1 s for the leader at 127.0.0.2:6379" in cluster.log(1)
