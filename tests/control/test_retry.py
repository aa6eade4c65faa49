"""A failed process is tried again: by the clock, and at once for a command."""

from dataclasses import replace

import pytest
from world import World

from pdserve.control import messages as m
from pdserve.control import traffic
from pdserve.topology.roles import Role


def failed(**health):
    world = World(gateway=True, health={"max_restarts": 1, **health}).run(2)
    world.crashing.add("decode-0")
    world.crash("decode-0")
    assert world.run(3).observed.state == "failed"
    return world


def test_each_try_is_one_start_and_it_is_failed_with_its_cause_between_them():
    world = failed(retry="10s")
    lives = world.unit("decode-0").life
    unit = world.run(32).unit("decode-0")
    assert (unit.life, unit.state) == (lives + 3, "failed")
    assert unit.cause.startswith("crashed")
    world.crashing.clear()
    assert world.run(11).observed.state == "ready"


def test_requests_are_refused_between_tries_and_held_during_one():
    world = failed()
    assert traffic.model_state(world.state, "m") == ("down", "decode-0 failed")
    world.now += 60
    world.decide()
    assert traffic.model_state(world.state, "m")[0] == "starting"
    assert traffic.model_state(world.run(1).state, "m")[0] == "down"


@pytest.mark.parametrize("edit", [lambda s: s, lambda s: s.scale("m", {Role.PREFILL: 2})])
def test_never_waits_for_a_command(edit):
    world = failed(retry="Never")
    world.crashing.clear()
    assert world.run(3600, step=60).observed.state == "failed"
    request = world.request(edit)
    assert (world.run(2).observed.state, world.answers[request]) == ("ready", "done")


def test_a_failed_worker_that_a_command_replaces_is_not_tried_first():
    world = failed()
    before = len(world.actions)
    world.apply(decode={"args": ["--max-running-requests", 9]})
    assert world.run(2).observed.state == "ready"
    assert m.Start("decode-0", "trying again") not in world.actions[before:]


def test_a_replacement_whose_files_could_not_be_fetched_fetches_them_again():
    world = World(sharers=1).run(2)
    world.unfetchable |= {"decode-0", "decode-1"}
    world.tell(m.GpusSurveyed(replace(world.observed.gpus, lost=frozenset([1]))))
    assert [(u.state, u.life) for u in world.run(70).observed.workers][1:] == [("failed", 0)]
    world.unfetchable.clear()
    assert world.run(61).observed.state == "ready"
