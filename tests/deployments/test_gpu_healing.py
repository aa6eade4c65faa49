"""A whole deployment on a fake driver, whose memory is what the simulated workers hold."""

import json

import fake_host as fake
import pynvml
import pytest
from support import (
    causes,
    complete,
    restarts,
    steady_load,
    wait_for,
    wait_until_mended,
    worker,
    write_topology,
)

import pdserve
from pdserve import deployment as library
from pdserve.child.simulated import memory
from pdserve.cli import render
from pdserve.host import cuda_order, discovery, host_file
from pdserve.service.runner import StartOptions
from pdserve.testing import inject_fault

pytestmark = pytest.mark.slow

HANG = 2


class Driver(fake.Driver):
    """It ascribes a pool that only mappings keep to no process."""

    def __init__(self, folder):
        super().__init__([fake.Card(bus=0x10 + gpu, island=0) for gpu in range(4)])
        self.folder = folder

    def answer(self, name, *args):
        if name.startswith("DeviceGetMemoryInfo"):
            card, blocks = args[0], memory.blocks(self.folder)
            mine = [block for block in blocks if self.cards[block.gpu] is card]
            card.processes = {0: sum(block.size for block in mine)}
            result = super().answer(name, *args)
            card.processes = {block.pid: block.size for block in mine if block.pid}
            return result
        return super().answer(name, *args)


@pytest.fixture
def host(tmp_path, monkeypatch):
    (cards := tmp_path / "cards").mkdir()
    monkeypatch.setattr(pynvml, "nvmlLib", Driver(cards))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(cuda_order, "ask", lambda _: None)
    # The simulated engine has cards only with a host file, so that is read from the driver.
    monkeypatch.setattr(host_file, "read", lambda _: discovery.discover({}))
    monkeypatch.setattr(
        library, "StartOptions", lambda *given: StartOptions(*given, host_file=tmp_path)
    )

    def deploy(args, **keys):
        args = f"--sim-gpu-memory {cards} --sim-kernel-cache {tmp_path / 'kernels'} {args}"
        file = write_topology(tmp_path, args=args, health={"hang": HANG, "interval": 1}, **keys)
        return pdserve.serve(pdserve.load_topology(file))

    return deploy


def pools(deployment):
    return {each.id: each.kv_tokens for each in deployment.status().workers}


def details(deployment):
    return [each.detail for each in deployment.status().workers]


def test_it_heals_with_full_pools_and_no_false_restart(host, tmp_path):
    pairs = {"prefill": {"count": 2}, "decode": {"count": 2}}
    with host(f"--sim-compile-seconds {2.5 * HANG}", **pairs) as up:
        assert (tmp_path / "kernels" / "sampling").exists()
        assert "compiling kernels" not in details(up)
        full = pools(up)
        wait_for(lambda: {pair.bandwidth_bytes for pair in up.status().pairs} == {512 << 20})

        # One prefill compiles and the other waits for its lock, with the decodes waiting for both.
        for id_ in ("prefill-0", "prefill-1"):
            inject_fault(up, id_, "compile")
        wait_for(lambda: details(up).count("compiling kernels") == 2)
        wait_for(lambda: (tmp_path / "kernels" / "attention").exists())
        wait_for(lambda: up.status().state == "ready")
        assert restarts(up) == {}

        inject_fault(up, "decode-0", "crash")
        wait_for(lambda: "waits for GPU memory" in worker(up, "decode-0").detail)
        with steady_load(up.router_url, clients=1) as results:
            wait_until_mended(up, "decode-0")
        assert all(isinstance(result, str) for result in results)
        assert restarts(up) == {"prefill-0": 1, "prefill-1": 1, "decode-0": 1}
        assert pools(up) == full
        assert "stays mapped by prefill-0, prefill-1" in causes(up, "deployment")

        # All four cards are needed, so this fails if the one left behind passes for a stranger's.
        up.admin.scale(decode=1)
        up.admin.scale(decode=2)
        wait_for(lambda: up.status().state == "ready")
        assert pools(up) == full
        assert complete(up.router_url)


def test_a_start_that_waits_for_a_compiler_a_slow_link_and_a_stranger(host, tmp_path):
    args = "--sim-fault compile --sim-compile-seconds 3 --sim-transfer-ms 2"
    args += " --chunked-prefill-size 256 --mem-fraction-static 0.6"
    with host(args, timeouts={"stall": 2}) as up:
        [pair] = up.status().pairs
        assert pair.bandwidth_gb_s < 0.07
        assert "warning: prefill-0 -> decode-0: its KV cache moves" in render.status(up.status())

        stranger = {"gpus": worker(up, "decode-0").gpu_ids, "weights": 25 * fake.GIB, "pool": 0}
        (tmp_path / "cards" / "1.json").write_text(json.dumps(stranger))
        inject_fault(up, "decode-0", "crash")
        wait_until_mended(up, "decode-0")
        assert "warning: decode-0: its KV pool holds" in render.status(up.status())
        assert "its KV pool holds" in causes(up, "decode-0")
