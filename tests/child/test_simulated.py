import asyncio

import pytest
from contract import EngineContract
from hypothesis import given
from hypothesis import strategies as st
from support import complete, serve

from pdserve.child.simulated import settings
from pdserve.child.simulated.faults import Faults
from pdserve.child.simulated.radix import RadixCache
from pdserve.child.simulated.scheduler import Job, Scheduler


class TestContract(EngineContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def deployment(tmp_path_factory):
        with serve(tmp_path_factory.mktemp("contract")) as deployment:
            yield deployment

    def test_its_output_is_marked(self, deployment):
        assert all(word.startswith("sim") for word in complete(deployment.router_url).split())
        assert deployment.status().pairs[0].transport == "simulated"


sequences = st.lists(st.integers(0, 1), max_size=12)


@given(st.lists(sequences, max_size=8), sequences, st.integers(1, 3), st.integers(0, 20))
def test_the_cache_matches_the_longest_prefix_in_whole_pages(stored, asked, page, room):
    cache = RadixCache(page)
    for tokens in stored:
        cache.insert(tokens)
    shared = (n for n in range(len(asked) + 1) if any(each[:n] == asked[:n] for each in stored))
    longest = max(shared, default=0)
    assert cache.match(asked) == longest - longest % page
    cache.shrink(room)
    assert cache.size <= room
    assert longest > room - page or cache.match(asked) == longest - longest % page


def step_costs(*flags, jobs):
    """The modelled milliseconds of each step, beyond the fixed part, without waiting them out."""
    chosen = settings.parse(["--model-path=m", "--served-model-name=m", "--port=1", *flags])
    chosen.disable_radix_cache = True
    costs = []

    class Untimed(Scheduler):
        async def _take(self, ms):
            costs.append(round(ms, 3))
            await asyncio.sleep(0)

    async def one(scheduler, job):
        await scheduler.admit(job)
        scheduler.compute(job)
        for _ in range(job.wanted):
            await job.output.get()
        scheduler.release(job)

    async def go():
        scheduler = Untimed(chosen, Faults())
        running = asyncio.create_task(scheduler.run())
        await asyncio.gather(*(one(scheduler, Job([1] * size, wanted)) for size, wanted in jobs))
        running.cancel()

    asyncio.run(go())
    return costs


def test_prefill_costs_by_length_and_decode_by_batch():
    assert step_costs(jobs=[(1000, 3), (200, 2)]) == [60, 0.2, 0.1]


def test_a_long_prefill_holds_up_a_running_decode():
    assert step_costs("--chunked-prefill-size=100", jobs=[(100, 2), (200, 1)]) == [5, 5, 5, 0.1]


def test_requests_wait_for_room_in_the_kv_cache():
    assert step_costs("--max-total-tokens=150", jobs=[(100, 2), (100, 2)]) == [5, 0.1, 5, 0.1]
