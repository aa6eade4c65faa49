"""The pure rules: how many rows fly, and where chunks are cut."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdserve.batch import pacing
from pdserve.engine import loads


def engine(in_flight, slots, memory=0.1):
    running = min(in_flight, slots)
    return pacing.ServerLoad(1, running, in_flight - running, 2048, memory, (0,))


def settled(rule, limit, slots, **more):
    for _ in range(30):
        limit = rule(limit, limit, engine(limit, slots), **more)
    return limit


@given(st.integers(1, 2048), st.integers(1, pacing.MOST))
def test_a_batch_settles_on_a_full_engine_with_a_short_queue(slots, start):
    assert slots < settled(pacing.keep_full, start, slots) <= slots + max(25, slots * 1.5 + 1)


def test_a_limit_that_is_not_reached_does_not_grow():
    assert pacing.keep_full(100, 10, engine(10, 500)) == 100


def test_a_background_batch_leaves_room_and_yields():
    assert settled(pacing.use_spare, 0, 2048, shared=False) == 2048 * 3 // 4
    assert settled(pacing.use_spare, 1500, 2048, shared=True) == 2048 // 32
    assert pacing.use_spare(9, 0, engine(3, 2), shared=True) == 0
    assert pacing.use_spare(900, 50, engine(50, 2048, memory=0.9), shared=False) == 50


def test_waiting_for_kv_is_not_a_queue():
    decode = {"timestamp": 1, "num_running_reqs": 5, "max_running_requests": 64}
    decode |= {"num_waiting_reqs": 9, "queues": {"waiting": 1, "retracted": 0}}
    decode["disaggregation"] = {"decode_prealloc_queue_reqs": 2, "decode_transfer_queue_reqs": 6}
    prefill = {"timestamp": 2, "max_running_requests": 64, "disaggregation": {"mode": "prefill"}}
    assert pacing.ServerLoad.of(loads.parse({"loads": [decode, prefill]})) == pacing.ServerLoad(
        2, 5, 3, 64, 0, (1, 2)
    )


def test_users_are_told_from_the_batch_and_from_probes():
    other_traffic = pacing.OtherTraffic()
    other_traffic.note(0, counted=50, ours=0, slack=0)
    other_traffic.note(1, counted=100, ours=90, slack=40)  # 40 of ours are on their way
    other_traffic.note(2, counted=141, ours=90, slack=40)  # and a probe
    assert not other_traffic.present(2, 0.1)
    other_traffic.note(3, counted=142, ours=90, slack=0)
    assert other_traffic.present(3, 0.1)
    assert not other_traffic.present(9, 0.1)
    other_traffic.note(10, counted=0, ours=90, slack=0)  # a new router
    other_traffic.note(11, counted=2, ours=90, slack=0)
    assert other_traffic.present(11, 0.1)


@pytest.mark.parametrize("slots", [1, 40, 300, 2000])
def test_without_load_reports_it_climbs_to_what_the_server_can_do(slots):
    climb, limits = pacing.HillClimb(), [pacing.FIRST]
    for _ in range(100):
        limits.append(climb.after_round(limits[-1], min(limits[-1], slots)))
    assert slots <= min(limits[10:])
    assert max(limits) <= 6 * max(slots, pacing.FIRST)
    assert climb.after_refusal(90) == 60
