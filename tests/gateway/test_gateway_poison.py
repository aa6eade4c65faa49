"""A request that kills workers fails alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from clients import Asking, client_of, completion
from rig import Rig, until

from pdserve.status import gateway as wire


@pytest.fixture(scope="module")
def rig(request, tmp_path_factory):
    """Restarts each worker that dies, as the supervisor would."""
    over = threading.Event()

    def heal():
        while not over.wait(0.02):
            for id_ in list(rig.workers):
                if rig.processes[id_].poll() is not None:
                    rig.deaths.append(wire.Life(worker=id_, life=rig.workers[id_].life))
                    rig.tell(id_, "dead")
                    rig.start(id_)

    folder = tmp_path_factory.mktemp("rig")
    with Rig(folder, **request.param) as rig, ThreadPoolExecutor(1) as pool:
        rig.deaths = []
        healing = pool.submit(heal)
        yield rig
        over.set()
        healing.result()


@pytest.mark.parametrize("more", [{"stream": False}, {"stream": True, "n": 4}], ids=str)
@pytest.mark.parametrize(
    ("rig", "prompt"),
    [({"direct": 2}, "please <crash> now"), ({"prefill": 1, "decode": 2}, "<crash-prefill> now")],
    indirect=["rig"],
    ids=["direct", "prefill"],
    scope="module",
)
def test_it_ends_three_workers_and_none_of_its_neighbours(rig, prompt, more):
    rig.deaths.clear()
    with client_of(rig) as client:
        neighbours = [Asking(rig, client, count=300, stream=n % 2 == 0) for n in range(8)]
        for each in neighbours:
            each.workers()
        poison = Asking(rig, client, prompt, **more)
        assert poison.response().status_code == 422
        assert poison.events[0]["error"]["code"] == "poison_request"
        assert {each.text() for each in neighbours} == {Asking(rig, client, count=300).text()}
        again = client.post("/v1/completions", json=completion(prompt, **more))
    assert again.status_code == 422
    assert rig.record(again.headers["x-request-id"]).attempts == ()
    until(lambda: len(rig.deaths) >= 3 and {w.state for w in rig.workers.values()} == {"serving"})
    event = rig.reported(wire.Poison)[-1]
    assert (event.request, set(event.ended)) == (poison.id, set(rig.deaths))
    assert len(rig.deaths) == 3
