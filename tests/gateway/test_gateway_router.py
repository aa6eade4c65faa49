"""With the router in the way, as when `router.args` gives it policies, keys or limits."""

import signal

import pytest
from clients import Asking, client_of, completion, dial, raw_post
from msgspec.structs import replace
from rig import ROUTERS, Rig, until

LONG = 400


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    with Rig(folder, prefill=1, decode=2, api_key="key", any_name=True) as rig:
        yield rig


@pytest.fixture
def rig(shared):
    yield shared
    shared.kill("router")


@pytest.fixture
def client(rig):
    with client_of(rig, "key") as client:
        yield client


@pytest.mark.parametrize("implementation", ROUTERS)
def test_faults_behind_the_router_and_of_the_router(rig, client, implementation):
    rig.start_router(implementation)
    whole = Asking(rig, client, count=LONG, model="any name")
    unbroken = whole.text()
    assert whole.workers()[0] == "router"
    theirs = client.get(rig.document.router.url + "/get_model_info")
    assert client.get("/get_model_info").json() == theirs.json()
    assert client.get("/workers", headers={"authorization": "Bearer admin"}).status_code == 404

    hung = Asking(rig, client, count=LONG, stream=True)
    hung.begun.wait()
    victim = next(id_ for id_ in ("decode-0", "decode-1") if rig.running(id_))
    assert hung.workers() == (("router", victim) if implementation == "smg" else ("router",))
    rig.signal(victim, signal.SIGSTOP)
    rig.tell(victim, "hung")
    assert hung.text() == unbroken
    rig.signal(victim, signal.SIGCONT)
    rig.workers[victim] = replace(rig.workers[victim], life=rig.workers[victim].life + 1000)
    rig.tell(victim, "serving")

    rig.signal("router", signal.SIGSTOP)
    stuck = Asking(rig, client, count=LONG)
    assert stuck.workers() == ("router",)
    rig.publish(router=replace(rig.document.router, up=False))
    assert stuck.text() == unbroken
    rig.signal("router", signal.SIGCONT)
    rig.publish(router=replace(rig.document.router, up=True))

    cut = Asking(rig, client, count=LONG, stream=True)
    cut.begun.wait()
    rig.kill("router")
    after = Asking(rig, client, count=LONG)
    assert cut.text() == after.text() == unbroken
    assert (cut.endings()[0], after.endings()[0]) == ("broken", "unreachable")


def test_the_routers_own_keys_and_limits_hold(rig, client):
    limits = ["--max-concurrent-requests", "1", "--queue-size", "0"]
    rig.start_router("smg", *limits, "--tenant-api-key", "team:theirs")

    def status(key, prompt):
        headers = {"authorization": f"Bearer {key}"}
        return client.post("/v1/completions", json=completion(prompt), headers=headers).status_code

    for prompt in ("through the router", [5, 6, 7]):
        assert [status("theirs", prompt), status("wrong", prompt)] == [200, 401]
    endless = raw_post(completion(count=100_000, stream=True), "Authorization: Bearer key")
    with dial(rig, endless) as first:
        assert b" 200 " in first.recv(100)
        assert status("key", "one too many") == 429
    until(lambda: status("key", "room again") == 200)
