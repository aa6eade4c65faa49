"""Workers die, freeze and leave under a gateway process, and the client sees only a pause."""

import signal
import time

import pytest
from clients import Asking, client_of, completion
from msgspec.structs import replace
from rig import MODEL, Rig, until

from pdserve.status import gateway as wire

LONG = 150


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), prefill=2, decode=2) as rig:
        yield rig


@pytest.fixture
def rig(shared):
    """Mends what the last test broke."""
    for id_, worker in shared.workers.items():
        if worker.state != "serving":
            shared.kill(id_)
    shared.start(*[id_ for id_ in shared.workers if shared.processes[id_].poll() is not None])
    shared.publish(models=(wire.Model(name=MODEL, state="serving"),), hold=600)
    return shared


@pytest.fixture
def client(rig):
    with client_of(rig) as client:
        yield client


@pytest.fixture(scope="module")
def unbroken(shared):
    with client_of(shared) as client:
        return Asking(shared, client, count=LONG).text()


def freeze(rig, role):
    ids = [id_ for id_ in rig.workers if id_.startswith(role)]
    for id_ in ids:
        rig.signal(id_, signal.SIGSTOP)
    return ids


def thaw(rig, ids, but=None):
    for id_ in set(ids) - {but}:
        rig.signal(id_, signal.SIGCONT)


def test_a_killed_decode_is_left_without_a_word_from_the_supervisor(rig, client, unbroken):
    asking = Asking(rig, client, count=LONG * 3, stream=True)
    asking.begun.wait()
    victim = asking.workers()[1]
    rig.kill(victim)
    assert asking.text() == Asking(rig, client, count=LONG * 3).text()
    assert asking.text().startswith(unbroken)
    first, *_, last = asking.record().attempts
    assert (first.ending, last.ending) == ("broken", "answered")
    assert victim not in last.workers
    after = [Asking(rig, client, count=2) for _ in range(4)]
    assert [each.endings() for each in after] == [["answered"]] * 4


@pytest.mark.parametrize(
    ("role", "stream", "fault"),
    [("prefill", True, "kill"), ("prefill", False, "hang"), ("decode", True, "hang")],
)
def test_what_has_not_begun_is_sent_again(rig, client, unbroken, role, stream, fault):
    frozen = freeze(rig, role)
    asking = Asking(rig, client, count=LONG, stream=stream)
    victim = next(id_ for id_ in asking.workers() if id_ in frozen)
    thaw(rig, frozen, but=victim)
    if fault == "kill":
        rig.kill(victim)
    else:
        rig.tell(victim, "hung")
    assert asking.text() == unbroken
    assert victim not in asking.record().attempts[-1].workers


def test_a_stream_needs_no_prefill_once_it_has_begun(rig, client, unbroken):
    asking = Asking(rig, client, count=LONG, stream=True)
    asking.begun.wait()
    rig.tell(asking.workers()[0], "dead")
    assert (asking.text(), asking.endings()) == (unbroken, ["answered"])


def test_a_drain_lets_requests_stay_and_then_moves_them(rig, client, unbroken):
    frozen = freeze(rig, "decode")
    asking = Asking(rig, client, count=LONG, stream=True)
    leaving = asking.workers()[1]
    thaw(rig, frozen, but=leaving)

    def still_open():
        last = rig.reported(wire.Draining)[-1]
        return last.open if last.sequence == rig.document.sequence else None

    rig.tell(leaving, "draining", until=time.monotonic() + 600)
    assert until(still_open) == {leaving: 1}
    assert leaving not in Asking(rig, client, count=2).record().attempts[0].workers
    rig.tell(leaving, "draining", until=time.monotonic() + 0.1)
    until(lambda: still_open() == {leaving: 0})
    assert (asking.text(), asking.endings()) == (unbroken, ["drained", "answered"])


def test_a_request_leaves_a_silent_worker_once_and_then_waits(rig, client, unbroken):
    """Its own long prefill may be the silence."""
    frozen = freeze(rig, "prefill")
    asking = Asking(rig, client, count=LONG)
    first = asking.workers()[0]
    rig.tell(first, "silent")
    second = asking.workers(1)[0]
    rig.tell(first, "serving")
    rig.tell(second, "silent")
    thaw(rig, frozen)
    assert (asking.text(), asking.endings()) == (unbroken, ["silent", "answered"])
    rig.tell(second, "serving")


def test_requests_and_streams_wait_for_the_only_decode(rig, client):
    rig.tell("decode-1", "standby")
    streaming = Asking(rig, client, count=LONG * 3, stream=True)
    streaming.begun.wait()
    rig.kill("decode-0")
    waiting = Asking(rig, client, count=LONG * 3)
    until(lambda: rig.ask("ping").held == {MODEL: 2})
    assert client.get("/readiness").status_code == 503
    assert [card["id"] for card in client.get("/v1/models").json()["data"]] == [MODEL]
    rig.tell("decode-1", "serving")
    assert streaming.text() == waiting.text()
    assert waiting.record().held > 0
    assert client.get("/readiness").json() == {"status": "ready", "models": {MODEL: "serving"}}


def test_a_hold_ends_in_503_when_time_is_up_or_nothing_is_starting(rig, client):
    for id_ in ("prefill-0", "prefill-1"):
        rig.tell(id_, "standby")
    waiting = Asking(rig, client, stream=True)
    until(lambda: rig.ask("ping").held == {MODEL: 1})
    rig.publish(models=(wire.Model(name=MODEL, state="down", detail="out of memory"),))
    assert waiting.response().status_code == 503
    assert "out of memory" in waiting.events[0]["error"]["message"]
    rig.publish(models=(wire.Model(name=MODEL, state="starting"),), hold=0.1)
    late = client.post("/v1/completions", json=completion())
    assert (late.status_code, late.json()["error"]["code"]) == (503, "hold_expired")
    assert late.headers["retry-after"].isdigit()
    assert [r.error for r in rig.ask("requests", failed=True, limit=2).requests] == [
        "hold_expired",
        "model_down",
    ]
    for id_ in ("prefill-0", "prefill-1"):
        rig.tell(id_, "serving")


def test_a_long_request_outlives_any_number_of_deaths(rig, client):
    asking = Asking(rig, client, count=100_000, stream=True)
    for attempt in range(5):
        victim = asking.workers(attempt)[1]
        seen = len(asking.events)
        until(lambda seen=seen: len(asking.events) > seen + 40)
        rig.tell(victim, "dead")
        rig.workers[victim] = replace(rig.workers[victim], life=1000 + attempt)
        rig.tell(victim, "serving")
    asking.workers(5)
    assert not rig.reported(wire.Poison)
    rig.publish(models=())
    for id_ in ("decode-0", "decode-1"):
        rig.tell(id_, "dead", blameless=True)
    asking.response()
    assert asking.events[-1]["error"]["code"] == "model_not_found"


def test_a_broken_transfer_is_tried_elsewhere_and_fails_only_if_all_fail(rig, client, unbroken):
    def inject(id_):
        client.post(rig.workers[id_].url + "/simulate/fault", json={"fault": "failing-kv"})

    inject("decode-0")
    for stream in (True, False, True, False):
        assert Asking(rig, client, count=LONG, stream=stream).text() == unbroken
    inject("decode-1")
    failed = Asking(rig, client)
    assert failed.response().status_code == 500
    assert "KV transfer failed" in failed.events[0]["error"]["message"]
    rig.kill("decode-0")
    rig.kill("decode-1")


def test_a_request_that_meets_many_hangs_of_one_cause_is_no_poison(rig, client, unbroken):
    rig.start("decode-2")
    frozen = freeze(rig, "decode")
    asking = Asking(rig, client, count=LONG)
    for attempt in range(2):
        rig.tell(asking.workers(attempt)[1], "hung")
    for id_ in frozen:
        rig.tell(id_, "hung")
    thaw(rig, frozen)
    for id_ in frozen:
        rig.workers[id_] = replace(rig.workers[id_], life=rig.workers[id_].life + 1000)
        rig.tell(id_, "serving")
    assert asking.text() == unbroken
    rig.kill("decode-2")
    del rig.workers["decode-2"]


def test_a_conviction_waits_to_hear_that_the_last_death_came_from_outside(rig, client, unbroken):
    frozen = freeze(rig, "decode")
    asking = Asking(rig, client, count=LONG)
    for attempt in range(2):
        victim = asking.workers(attempt)[1]
        rig.tell(victim, "dead")
        rig.workers[victim] = replace(rig.workers[victim], life=rig.workers[victim].life + 1000)
        rig.tell(victim, "serving")
    victim = asking.workers(2)[1]
    rig.kill(victim)
    until(lambda: rig.record(asking.id).attempts[-1].ending != "open")
    rig.tell(victim, "dead", blameless=True)
    thaw(rig, frozen, but=victim)
    assert asking.text() == unbroken
