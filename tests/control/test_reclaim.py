"""A dead decode's KV pool stays allocated until the prefills that mapped it have ended."""

import pytest
from world import GIB, World

from pdserve.control import messages as m
from pdserve.control import reclaim
from pdserve.control.reducer import processes


def settle(world, seconds=60):
    """Returns whether anything could serve at every moment."""
    served = True
    for _ in range(seconds * 4):
        served &= bool(world.run(0.25).observed.route)
    return served


def said(world):
    return " | ".join(entry.cause for entry in world.observed.outbox)


def scale_down(world, id_):
    processes.record(world.observed, m.Retire(id_, "not wanted"), world.now)


@pytest.mark.parametrize("sharers", [1, 2])
def test_prefills_restart_in_turn_and_then_the_decode(sharers):
    world = World(2, 2, sharers=sharers).run(2)
    world.crash("decode-0")
    assert settle(world)
    assert sorted(world.restarted) == ["decode-0", "prefill-0", "prefill-1"]
    assert (world.observed.state, world.cramped) == ("ready", [])
    assert "24.0 GiB of GPU" in said(world)
    assert world.unit("prefill-0").failures == 0


def test_a_prefill_on_the_decodes_own_card_waits_too():
    world = World(1, 1, sharers=2).run(2)
    world.crash("decode-0")
    world.run(60)
    assert sorted(world.restarted) == ["decode-0", "prefill-0"]
    assert (world.observed.state, world.cramped) == ("ready", [])


def test_memory_that_frees_a_moment_late_restarts_nobody_else():
    world = World(2, 2, sharers=1).run(2)
    world.lag = 3
    world.pools[world.running["decode-0"]][1].intersection_update([world.running["decode-0"]])
    world.crash("decode-0")
    world.run(60)
    assert (world.restarted, world.cramped) == (["decode-0"], [])


def test_a_stranger_that_cannot_be_seen_costs_one_round_and_a_warning():
    world = World(1, 1, sharers=1).run(2)
    world.strangers[1] = 30 * GIB
    world.crash("decode-0")
    world.run(120)
    assert (world.restarted, world.observed.state) == (["prefill-0", "decode-0"], "ready")
    assert "30.0 GiB of GPU 1 did not come back" in said(world)


def test_after_a_scale_down_the_card_is_released_with_no_outage():
    world = World(2, 2, sharers=1).run(2)
    scale_down(world, "decode-1")
    assert settle(world)
    assert not world.observed.memory.uncleared
    assert "GPU 3: the memory is back" in said(world)


def test_the_only_prefill_keeps_serving_until_the_card_is_needed():
    world = World(1, 2, sharers=1).run(2)
    scale_down(world, "decode-1")
    assert settle(world)
    assert (world.observed.memory.uncleared, world.unit("prefill-0").life) == ({2}, 1)
    world.tell(m.Allocated("decode-1", world.unit("decode-0").template, (2,), trial=True))
    world.pending.append(m.Fetched(frozenset(["decode-1"])))
    world.run(60)
    assert (world.unit("decode-1").state, world.cramped) == ("ready", [])


def test_a_pool_much_smaller_than_in_an_earlier_life_is_reported():
    world = World().run(2)
    for tokens, small in ((1000, False), (900, False), (100, True), (100, True), (1000, False)):
        world.crash("decode-0")
        unit = world.run(130).unit("decode-0")
        processes.observe(world.observed, m.Healthy(unit.id, unit.life, {}, tokens), world.now)
        assert bool(reclaim.small_pool(world.observed, unit)) == small
    assert said(world).count("holds 100 tokens, where it had 1,000") == 2
