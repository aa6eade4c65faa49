"""What the supervisor and clients rely on. Both engines run it, so the simulated one cannot drift.

A subclass supplies `deployment`: one prefill and one decode, serving `tiny`.
"""

import asyncio
import random

import openai
import pytest
from monitoring import admin_get, assert_well_formed, named_series, value
from support import http, streaming, wait_for, worker

from pdserve.engine.client import WorkerClient, rendezvous
from pdserve.host.http import RefusedError, local_session
from pdserve.supervisor.health.probes import make_prompt, text_error

HELLO = [{"role": "user", "content": "Count from one to ten."}]


def client_for(deployment):
    return openai.OpenAI(
        base_url=f"{deployment.router_url}/v1",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def talk(deployment, script):
    async def go():
        async with local_session() as session:
            prefill, decode = deployment.status().workers
            meeting = rendezvous("127.0.0.1", prefill.bootstrap_port, random.getrandbits(60))
            clients = (WorkerClient(session, each.url) for each in (prefill, decode))
            return await script(*clients, meeting)

    return asyncio.run(go())


def load_of(deployment, id_):
    return talk(deployment, lambda p, d, _: (p if id_ == "prefill-0" else d).load())


class EngineContract:
    def test_the_openai_client_gets_the_same_text_streamed_and_whole(self, deployment):
        asking = {"model": "tiny", "messages": HELLO, "max_tokens": 8, "temperature": 0}
        with client_for(deployment) as client:
            whole = client.chat.completions.create(**asking)
            chunks = list(client.chat.completions.create(**asking, stream=True))
            assert [model.id for model in client.models.list()] == ["tiny"]
        deltas = [chunk.choices[0].delta for chunk in chunks]
        assert (deltas[0].role, deltas[0].content) == ("assistant", "")
        assert "".join(delta.content or "" for delta in deltas) == whole.choices[0].message.content
        assert (whole.usage.completion_tokens, chunks[-1].choices[0].finish_reason) == (8, "length")

    def test_prefill_makes_one_token_and_decode_agrees_with_its_scores(self, deployment):
        prompt = make_prompt(random.Random(1), None)

        async def script(prefill, decode, meeting):
            halves = (
                w.generate(prompt, 6, int, scored=True, rendezvous=meeting)
                for w in (prefill, decode)
            )
            first, rest = await asyncio.gather(*halves)
            others = [token + 1 for token in rest.tokens]
            return (
                first,
                rest,
                await prefill.score(prompt + rest.tokens),
                await prefill.score(prompt + others),
            )

        first, rest, scores, wrong = talk(deployment, script)
        assert (first.tokens, len(rest.tokens)) == (rest.tokens[:1], 6)
        assert len(scores) == len(prompt) + 5
        assert text_error(rest.logprobs, scores[-6:]) < 0.01
        assert text_error(rest.logprobs, wrong[-6:]) > 1

    def test_half_a_pair_waits_while_health_says_all_is_well(self, deployment):
        async def script(prefill, decode, meeting):
            waiting = asyncio.create_task(decode.generate([5, 6], 2, int, rendezvous=meeting))
            async with asyncio.timeout(60):
                while not (await in_transfer(decode)):
                    await asyncio.sleep(0.05)
            await decode.check_health()
            assert not waiting.done()
            await prefill.generate([5, 6], 2, int, rendezvous=meeting)
            return await waiting

        async def in_transfer(decode):
            async with decode.session.get(f"{decode.url}/v1/loads") as reply:
                return (await reply.json())["loads"][0]["disaggregation"][
                    "decode_transfer_queue_reqs"
                ]

        assert len(talk(deployment, script).tokens) == 2

    def test_the_prefill_caches_all_but_the_last_token_and_the_decode_says_so(self, deployment):
        first, second = ([random.randrange(100, 5000) for _ in range(40)] for _ in range(2))
        second[0] = first[24] + 1

        def cached(prompt):
            body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 3}}
            reply = http.post(f"{deployment.router_url}/generate", json=body)
            return reply.json()["meta_info"]["cached_tokens"]

        assert cached(first) <= 1  # an earlier prompt may have begun alike
        prompts = (first, first + second, first[:24] + second, first[:10])
        assert list(map(cached, prompts)) == [39, 40, 24, 9]

    def test_a_request_with_no_room_is_refused(self, deployment):
        with pytest.raises(RefusedError, match="bootstrap room") as caught:
            talk(deployment, lambda _, decode, __: decode.generate([5], 1, int))
        assert caught.value.status == 400

    @pytest.mark.parametrize("id_", ["prefill-0", "decode-0"])
    def test_the_scheduler_beats_when_idle_and_counts_its_work(self, deployment, id_):
        before = load_of(deployment, id_)
        wait_for(lambda: load_of(deployment, id_).beat != before.beat)
        with client_for(deployment) as client:
            client.completions.create(
                model="tiny",
                prompt=f"new {random.random()}",
                max_tokens=6,
                extra_body={"ignore_eos": True},
            )
        assert wait_for(lambda: load_of(deployment, id_).work > before.work)

    @pytest.mark.slow  # it needs promtool
    def test_metrics_count_a_request_on_the_side_that_does_the_work(self, deployment):
        before = admin_get(deployment, "/metrics").text
        with streaming(deployment.router_url, 8) as rest:
            rest()

        def grown(name, role, **labels):
            now, then = (value(text, name, role=role, **labels) or 0 for text in (page, before))
            return now - then

        page = admin_get(deployment, "/metrics").text
        assert_well_formed(page)
        on_gpus_only = {"pdserve_gpu_lost"}
        assert {name for name in named_series() if value(page, name) is None} == on_gpus_only
        for name in ("time_to_first_token", "inter_token_latency"):
            buckets = f"sglang:{name}_seconds_bucket"
            assert grown(buckets, "decode", le="+Inf", model="tiny", worker="decode-0") >= 1
            assert grown(buckets, "prefill") == 0
        tokens = "sglang:realtime_tokens_total"
        assert grown(tokens, "prefill", mode="prefill_compute") >= 1
        assert grown(tokens, "decode", mode="decode") >= 6
        assert grown(tokens, "decode", mode="prefill_compute") == 0
        assert grown("sglang:num_requests_total", "decode") >= 1

    def test_the_kv_layout_is_reported(self, deployment):
        assert talk(deployment, lambda prefill, *_: prefill.kv_layout()) == {"page size": "1"}

    def test_the_bootstrap_server_listens_where_the_router_is_told(self, deployment):
        port = worker(deployment, "prefill-0").bootstrap_port
        assert http.get(f"http://127.0.0.1:{port}/health").status_code == 200

    def test_managing_the_routers_workers_needs_the_key(self, deployment):
        adding = {"url": worker(deployment, "decode-0").url}
        router = deployment.status().router.internal_url
        for url, refusal in ((router, 401), (deployment.router_url, 404)):
            assert http.get(f"{url}/workers").status_code == refusal
            assert http.post(f"{url}/workers", json=adding).status_code == refusal
