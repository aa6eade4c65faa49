"""What pdserve takes the driver to do, asked of the driver."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from gpu_rig import ENVIRONMENT, PEER, eventually, survey

from pdserve.process.handle import Child
from pdserve.process.spec import ProcessSpec

HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO


def test_doctor_describes_the_card_as_cuda_does(card, start):
    card.now()
    command = [sys.executable, "-m", "pdserve", "doctor", "--json"]
    said = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    assert said.stdout, said.stderr
    ours = {gpu["uuid"]: gpu for gpu in json.loads(said.stdout)["inventory"]["gpus"]}
    ((uuid, memory),) = start()("cards")
    assert uuid == card.uuid
    # CUDA leaves out what the driver sets aside.
    assert 0.9 * ours[uuid]["memory_bytes"] <= memory <= ours[uuid]["memory_bytes"]


def test_a_mask_of_our_names_shows_the_cards_in_that_order(card, start):
    card.now()
    gpus = survey().gpus[::-1]
    if any(gpu.mig for gpu in gpus):
        pytest.skip("a process that sees a MIG instance sees nothing else")
    # Discovery names the cards for the order that workers get, which a user's mask keeps as it is.
    order = {} if "CUDA_VISIBLE_DEVICES" in ENVIRONMENT else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    order = {name: ENVIRONMENT.get(name, value) for name, value in order.items()}
    peer = start(CUDA_VISIBLE_DEVICES=",".join(gpu.cuda_name for gpu in gpus), **order)
    assert [uuid for uuid, _ in peer("cards")] == [gpu.uuid for gpu in gpus]


def test_a_process_s_memory_is_counted_and_it_is_named(card, start):
    before, peer = card.used(), start()
    peer("allocate", card.pool)
    assert card.pool <= card.used() - before < card.pool + (2 << 30)
    holders = {holder.pid: holder for holder in card.now().holders}
    if (
        peer.process.pid not in holders
        and Path("/proc/self/ns/pid").stat().st_ino != HOST_PID_NAMESPACE
    ):
        pytest.skip(f"in this container NVML gives other pids than ours: {list(holders)}")
    assert holders[peer.process.pid].memory_bytes >= card.pool


def test_a_worker_s_memory_is_freed_when_its_keeper_is_killed(card, tmp_path):
    before, log = card.used(), tmp_path / "worker.log"
    argv = (sys.executable, PEER, card.device, str(card.pool))

    async def run():
        child = await Child.spawn(ProcessSpec("worker", "decode", argv, card.env()), log)
        try:
            held = await asyncio.to_thread(
                eventually, lambda: card.used() >= before + card.pool or not child.running, 240
            )
            assert (held, child.running) == (True, True), log.read_text()
            keeper = psutil.Process(child.pid).parent()
            assert keeper.ppid() == os.getpid()
            keeper.kill()
            assert await asyncio.to_thread(card.frees, before)
        finally:
            await child.close()

    asyncio.run(run())


def test_a_mapped_pool_outlives_its_owner_until_the_mapper_ends(card, start):
    """Why a prefill is restarted before a dead decode's card can be used again."""
    empty, decode, prefill = card.used(), start(), start()
    prefill("allocate", 1 << 20)
    alone = card.used()
    decode("allocate", card.pool, True)
    prefill("map", decode("export"))
    assert prefill("read", 250, 3) == [250, 0, 1]
    decode.kill()
    assert not card.frees(alone + card.pool // 2, 5), "this driver frees a pool that is mapped"
    print(f"{(card.used() - alone) >> 20} MiB outlive a pool of {card.pool >> 20} MiB")
    prefill.kill()
    assert card.frees(empty)
