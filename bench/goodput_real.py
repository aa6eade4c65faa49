"""Cache hits and overload on real SGLang: two prefills and a decode, on the CPU."""

import argparse
import asyncio
import random

import harness
from goodput_wall import load, supervised
from goodput_workloads import Scenario
from virtual_gateway import span

from pdserve.bench.workload.lengths import Lengths
from pdserve.bench.workload.spec import Workload

_WORDS = "time year people way day man thing world life hand part child eye place work".split()  # noqa: SIM905
_TALKS = Workload(input_len=Lengths(80, 160, "uniform"), output_len=Lengths(4), turns=5)
_PROMPTS = Workload(input_len=Lengths(300, 500, "uniform"), output_len=Lengths(4))


def _piece(name, tokens):
    return " ".join(random.Random(name).choices(_WORDS, k=tokens)) + " "


async def _hits(url, words):
    talks = Scenario(((1, _TALKS),), 0, 0)
    calls = await load(url, talks, 5, 8, 100, patience=300, piece=_piece, whole=True)
    share = sum(call.cached for call in calls) / sum(call.prompt for call in calls)
    answered = sum(call.outcome == "ok" for call in calls)
    print(f"{words}: {share:.1%} of prompt tokens were cached, in {answered} turns", flush=True)


async def _capacity(url):
    """Requests a second, when a dozen are sent at once."""
    prompts = Scenario(((1, _PROMPTS),), 0, 0)
    calls = await load(url, prompts, 1200, 0.01, 100, patience=300, piece=_piece, whole=True)
    return len(calls) / max(call.at + call.duration for call in calls)


async def _goodput(url, words, scenario, rate, seconds):
    calls = await load(url, scenario, rate, seconds, 100, 2 * scenario.ttft, _piece)
    good = sum(call.within(scenario) for call in calls) / span(seconds)
    refused = sum(call.outcome == "refused" for call in calls) / len(calls)
    print(f"{words}: goodput {good:.3g}/s of {rate:.3g}/s, {refused:.0%} refused", flush=True)


async def main(model, seconds):
    with harness.scratch() as folder:

        def write(*router_args, **keys):
            roles = {"prefill": {"count": 2}, "decode": {}, "args": "--enable-cache-report"}
            host = {"device": "cpu", "router": {"port": 0, "args": list(router_args)}}
            return harness.write_topology(folder, model=model, name="m", **roles, **host, **keys)

        async with supervised(write()) as url:
            await _hits(url, "our routing")
            capacity = await _capacity(url)
            scenario = Scenario(((1, _PROMPTS),), round(max(1, 8 / capacity), 1), 60)
            print(f"capacity {capacity:.3g}/s; the SLO is a TTFT of {scenario.ttft:g} s")
            harness.pdserve("apply", write(slo={"ttft": scenario.ttft}))
            await _goodput(url, "with the slo, 0.9x", scenario, 0.9 * capacity, seconds)
            await _goodput(url, "with the slo, 3x", scenario, 3 * capacity, seconds)
            harness.pdserve("apply", write("--policy", "round_robin"))
            await _hits(url, "round robin")
            await _goodput(url, "round robin and no slo, 3x", scenario, 3 * capacity, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=24)
    asyncio.run(main(**vars(parser.parse_args())))
