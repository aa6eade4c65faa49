import pytest

from pdserve.supervisor.health.probe_timeout import Wait


@pytest.mark.parametrize(
    ("busy_until", "later_probe", "stuck_at"),
    [
        ({}, None, 12),
        ({"p": 100}, None, 112),
        ({"p": 999}, (10, 11), 15),  # overtaken, so the prefill's queue is not the reason
        ({"p": 100}, (1, 99), 112),  # they began too close together to tell
        ({"d": 50, "p": 100}, (10, 11), 112),  # it was still waiting for the decode then
    ],
)
def test_a_queue_excuses_a_probe_until_a_later_one_gets_through(busy_until, later_probe, stuck_at):
    def stuck(now):
        passed = {"p": later_probe} if later_probe and now >= later_probe[1] else {}
        return wait.is_stuck(now, [w for w, end in busy_until.items() if now <= end], passed)

    wait = Wait(patience=12, heard_at=0)
    assert next(filter(stuck, range(500))) == stuck_at
