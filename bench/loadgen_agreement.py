"""`pdserve bench` and SGLang's own benchmark, in turn, on real SGLang on the CPU (1P1D).

python bench/loadgen_agreement.py [ROUNDS]
"""

import json
import statistics
import subprocess
import sys

from harness import pdserve, real, scratch, supervised

from pdserve.bench.confidence import interval

REQUESTS, INPUT, OUTPUT = 8, 96, 16
METRICS = ("ttft", "tpot", "itl")


def ours(*_):
    flags = f"--requests {REQUESTS} --concurrency 1 --input-len {INPUT} --output-len {OUTPUT}"
    result = pdserve("bench", *flags.split(), "--warmup", 1)
    assert (result["input_tokens"], result["output_tokens"]) == (
        REQUESTS * INPUT,
        REQUESTS * OUTPUT,
    )
    return [result[f"{name}_ms"]["p50"] for name in METRICS]


def theirs(status, folder, seed):
    """By token ids, as only so are its prompts of the exact length."""
    flags = f"""--backend sglang --base-url {status["router_url"]} --tokenize-prompt --seed {seed}
        --model {status["models"][0]["source"]} --served-model-name m --dataset-name random-ids
        --random-range-ratio 1 --random-input-len {INPUT} --random-output-len {OUTPUT}
        --num-prompts {REQUESTS} --max-concurrency 1 --output-file {seed}.json --disable-tqdm"""
    argv = [sys.executable, "-m", "sglang.benchmark.serving", *flags.split()]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads((folder / f"{seed}.json").read_text())
    assert result["completed"] == REQUESTS
    return [result[f"median_{name}_ms"] for name in METRICS]


with scratch() as folder, supervised(real(folder)) as status:
    figures = {ours: [], theirs: []}
    for seed in range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 4)):
        for client in list(figures)[:: 1 if seed % 2 else -1]:
            figures[client].append(client(status, folder, seed))
            print(client.__name__, *(f"{ms:.1f}" for ms in figures[client][-1]), flush=True)

for index, name in enumerate(METRICS):
    a, b = ([each[index] for each in rounds] for rounds in figures.values())
    gap = interval([100 * (x - y) / statistics.fmean(b) for x, y in zip(a, b, strict=True)])
    print(
        f"{name} p50: pdserve {statistics.fmean(a):.1f} ms, SGLang {statistics.fmean(b):.1f} ms; "
        f"{gap.mean:+.1f}% (95% interval {gap.low:+.1f}% to {gap.high:+.1f}%): "
        + ("within noise" if gap.low <= 0 <= gap.high else "DIFFERENT")
    )
