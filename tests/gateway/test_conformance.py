"""The conformance suite on the simulated engine. test_conformance_real.py runs it on SGLang."""

import types

import openai
import pytest
from conformance import ARGS, Conformance, assert_streams_survive, client_at, record
from conformance_engine import EngineDialects
from rig import Rig


@pytest.fixture(scope="module")
def undivided(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("direct"), direct=2, args=ARGS) as rig:
        yield rig


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("split"), prefill=1, decode=1, args=ARGS) as rig:
        yield rig


@pytest.fixture(scope="module")
def reference(undivided):
    return record(undivided.workers["direct-0"].url)


class TestOnDirectWorkers(Conformance):
    @pytest.fixture
    def deployment(self, undivided):
        return types.SimpleNamespace(router_url=undivided.url)


class TestOnASplit(Conformance):
    @pytest.fixture(scope="class", params=[None, "smg", "sglang-router"])
    @staticmethod
    def deployment(request, split):
        if request.param:
            split.start_router(request.param)
        yield types.SimpleNamespace(router_url=split.url)
        if request.param:
            split.publish(router=None)
            split.kill("router")

    def test_what_it_cannot_do_is_refused_at_once(self, client):
        with pytest.raises(openai.BadRequestError, match="needs an undivided worker"):
            client.embeddings.create(model="tiny", input="one")


class TestTheEngine(EngineDialects):
    @pytest.fixture
    def pair(self, split):
        return split.workers["prefill-0"], split.workers["decode-0"]


def test_streams_survive_their_decode(tmp_path, reference):
    with Rig(tmp_path, prefill=1, decode=1, args=[*ARGS, "--sim-step-ms", "40"]) as rig:

        def kill():
            cut = rig.running("decode-0")
            rig.kill("decode-0")
            rig.start("decode-0")
            return cut

        assert_streams_survive(rig.url, reference, kill)


def test_a_prompt_can_kill_its_worker(tmp_path):
    with Rig(tmp_path, direct=1) as rig, client_at(rig.workers["direct-0"].url) as client:
        with pytest.raises(openai.APIConnectionError):
            client.completions.create(model="tiny", prompt="one <crash>")
        assert rig.processes["direct-0"].wait(30) < 0
