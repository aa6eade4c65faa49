"""Real SGLang behind the real router, on both backends."""

import os
import signal

import psutil
import pytest
from conformance import ARGS, Conformance, assert_streams_survive, record
from conformance_engine import EngineDialects, running
from contract import HELLO, EngineContract, client_for
from support import (
    REAL,
    causes,
    family,
    http,
    inner,
    restarts,
    serve,
    streaming,
    wait_until_mended,
    worker,
)

from pdserve.process import tree
from pdserve.store import Store

FLOAT32 = REAL | {"args": ["--dtype", "float32", *ARGS]}


def greedy(deployment):
    sampling = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
    body = {"text": "The three primary colours are", "sampling_params": sampling}
    tokens = http.post(f"{deployment.router_url}/generate", json=body).json()["output_ids"]
    with client_for(deployment) as client:
        chat = client.chat.completions.create(
            model="tiny", messages=HELLO, max_tokens=20, temperature=0
        )
    return tokens, chat.choices[0].message.content


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """What an undivided worker answers."""
    alone = {"prefill": None, "decode": None, "direct": {}}
    with serve(tmp_path_factory.mktemp("direct"), **FLOAT32, **alone) as deployment:
        tokens, text = greedy(deployment)
        assert len(tokens) == 40
        return (tokens, text), record(worker(deployment, "direct-0").url)


@pytest.fixture(scope="module")
def undivided(recorded):
    return recorded[0]


@pytest.fixture(scope="module")
def reference(recorded):
    return recorded[1]


@pytest.fixture(scope="module", params=["mooncake", "nixl"])
def deployment(request, tmp_path_factory, undivided):
    with serve(tmp_path_factory.mktemp("pd"), **FLOAT32, transfer={"backend": request.param}) as up:
        yield up


def test_the_first_request_gets_the_greedy_tokens_of_a_direct_worker(deployment, undivided):
    assert greedy(deployment) == undivided


def test_the_proof_has_chatted_and_timed_a_transfer_without_a_warning(deployment):
    status = deployment.status()
    [pair] = status.pairs
    assert pair.bandwidth_gb_s > 0
    assert pair.bandwidth_bytes == 16 * 30 * 2 * 3 * 64 * 4  # tokens, layers, K and V, heads
    assert not pair.warning
    assert "refuses" not in causes(deployment, "deployment")
    for each in status.workers:
        assert each.kv_tokens == 8192
        assert "POST /v1/chat/completions" in Store(deployment.name).log(each.id).read_text()


def test_the_transport_is_named_with_its_evidence(deployment):
    [pair] = deployment.status().pairs
    expected = {"mooncake": ("tcp", "Mooncake"), "nixl": ("shm", "UCX")}
    assert (pair.transport, pair.evidence.split()[0]) == expected[
        deployment.topology.transfer_backend
    ]


class TestContract(EngineContract):
    pass


def test_http_and_bootstrap_ports_are_on_loopback(deployment):
    status = deployment.status()
    for each in (*status.workers, status.router):
        listening = [c for c in psutil.Process(each.pid).net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


@pytest.mark.parametrize("id_", ["prefill-0", "decode-0"])
def test_a_worker_killed_in_mid_stream_costs_no_text_and_comes_back(
    deployment, undivided, reference, id_
):
    before = restarts(deployment)
    litter = [
        path
        for path in tree.shared_memory(family(worker(deployment, id_).pid))
        if "sgl" in path.name
    ]

    def kill():
        cut = running(worker(deployment, "decode-0"))
        os.kill(worker(deployment, id_).pid, signal.SIGKILL)
        return cut

    assert_streams_survive(deployment.router_url, reference, kill)
    wait_until_mended(deployment, id_, before.get(id_, 0) + 1, timeout=300)
    assert greedy(deployment) == undivided
    assert litter
    assert not any(path.exists() for path in litter)
    assert restarts(deployment) == before | {id_: before.get(id_, 0) + 1}


# These do not depend on the backend, and an idle NIXL worker slows everything beside it.
on_mooncake = pytest.mark.parametrize("deployment", ["mooncake"], indirect=True, scope="module")


@on_mooncake
class TestConformance(Conformance):
    pass


@on_mooncake
def test_a_restart_lets_a_stream_finish(deployment):
    with streaming(deployment.router_url, 40) as rest:
        deployment.restart("decode-0")
        *_, last, done = rest()
    assert '"finish_reason":"length"' in last
    assert done == "data: [DONE]"


@on_mooncake
@pytest.mark.parametrize(
    ("title", "number", "cause"),
    [
        ("sglang::detokenizer", signal.SIGKILL, "lost its inner process sglang::detokenizer"),
        ("sglang::scheduler", signal.SIGSTOP, "hung"),
    ],
)
def test_an_inner_process_that_dies_or_hangs_is_noticed(deployment, title, number, cause):
    times = restarts(deployment).get("prefill-0", 0) + 1
    os.kill(inner(worker(deployment, "prefill-0").pid, title), number)
    wait_until_mended(deployment, "prefill-0", times, timeout=300)
    assert cause in causes(deployment, "prefill-0")


@on_mooncake
class TestDialects(EngineDialects):
    pass
