"""The load generator's assumptions about real SGLang, behind the real router."""

import json

import pytest
from support import REAL, serve

from pdserve.store import home


@pytest.fixture
def deployment(cli, two_layer_model):
    keys = REAL | {"model": two_layer_model, "args": ["--enable-cache-report"]}
    with serve(cli.folder, **keys) as deployment:
        yield deployment


@pytest.mark.usefixtures("deployment")
def test_lengths_and_shared_prefixes_are_exact_by_the_engines_count(cli):
    for api in ("chat", "completions", "completions"):
        flags = "--requests 6 --concurrency 1 --prefix-len 40 --input-len 90 --output-len 12"
        result = cli.json("bench", "--api", api, *flags.split())
        assert result["requests"] == {"ok": 6, "failed": 0}
        assert (result["input_tokens"], result["output_tokens"]) == (6 * 90, 6 * 12)
        # The first request finds no prefix, though the run before had the same seed.
        assert api == "chat" or 5 * 40 <= result["cached_tokens"] < 6 * 40
        assert 0 < result["ttft_ms"]["p50"] <= result["e2e_ms"]["p50"]
        assert [said for said in result["warnings"] if "bottleneck" not in said] == []
    if not result["warnings"]:  # a run that a busy machine held up is not kept
        kept = json.loads((home() / ".measurements.jsonl").read_text().splitlines()[-1])
        assert (kept["prefill"], kept["input_len"], kept["device"]) == ([1, 1], 90, "cpu")

    too_long = cli.json("bench", "--requests", 1, "--warmup", 0, "--input-len", 20_000, code=1)
    assert too_long["requests"] == {"ok": 0, "failed": 1}
