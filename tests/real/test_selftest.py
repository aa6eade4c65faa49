import asyncio
from dataclasses import replace

import pytest
from support import REAL, serve

from pdserve import PdserveError
from pdserve.selftest import checks, text


def test_a_direct_worker_agrees_with_a_split_and_not_with_other_tokens(tmp_path, two_layer_model):
    """What the simulated engine cannot show. One deployment saves importing SGLang twice."""
    with serve(tmp_path, **REAL | {"model": two_layer_model}) as deployment:
        assert checks.transport(deployment).startswith(("tcp: Mooncake", "shm: UCX"))
        asked = text.prompts(3) + text.prompts(1, 1400)
        samples = asyncio.run(text.generate(deployment.router_url, asked))

        deployment.admin.scale(direct=1)
        direct = next(w.url for w in deployment.status().workers if w.role == "direct")
        assert "of 4 texts" in asyncio.run(text.judge(direct, samples, 1.0))

        made = samples[0].made
        other = replace(samples[0], made=replace(made, tokens=[t // 2 for t in made.tokens]))
        with pytest.raises(PdserveError, match="log-probabilities differ"):
            asyncio.run(text.judge(direct, [other], 1.0))
