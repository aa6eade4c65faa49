"""`pdserve bench` beside SGLang's own benchmark, on real SGLang on the CPU (1P1D).

Both run at once, each with one request in flight, so that the machine's drift is the same for both.
"""

import csv
import json
import math
import statistics
import subprocess
import sys

from harness import PDSERVE, real, scratch, supervised

from pdserve.bench.confidence import t_quantile

REQUESTS, INPUT, OUTPUT = 24, 64, 12


def main():
    with scratch() as folder, supervised(real(folder)) as status:
        # By token ids, as only so are SGLang's prompts of the exact length.
        their_flags = f"""--backend sglang --base-url {status["router_url"]} --tokenize-prompt
            --model {status["models"][0]["source"]} --served-model-name m --dataset-name random-ids
            --random-range-ratio 1 --random-input-len {INPUT} --random-output-len {OUTPUT}
            --num-prompts {REQUESTS} --max-concurrency 1
            --output-file theirs.json --output-details"""
        our_flags = (
            f"--duration 1h --concurrency 1 --input-len {INPUT} --output-len {OUTPUT} --out ."
        )
        argv = [sys.executable, "-u", "-m", "sglang.benchmark.serving", *their_flags.split()]
        with subprocess.Popen(argv, cwd=folder, stdout=subprocess.PIPE, text=True) as sglang:
            next(line for line in sglang.stdout if "warmup" in line.lower() and "Starting" in line)
            argv = [PDSERVE, "bench", "--warmup", "1", *our_flags.split()]
            with subprocess.Popen(argv, cwd=folder, stdout=subprocess.DEVNULL) as pdserve:
                try:
                    next(line for line in sglang.stdout if "Serving Benchmark Result" in line)
                finally:
                    pdserve.terminate()
            sglang.communicate()
        result = json.loads((folder / "theirs.json").read_text())
        rows = list(csv.DictReader((folder / "requests.csv").read_text().splitlines()))

    assert result["completed"] == REQUESTS
    assert {(row["input_tokens"], row["output_tokens"]) for row in rows} == {
        (str(INPUT), str(OUTPUT))
    }
    theirs = {
        "ttft": [1000 * each for each in result["ttfts"]],
        "tpot": [1000 * sum(gaps) / (OUTPUT - 1) for gaps in result["itls"]],
    }
    count = min(len(rows), REQUESTS)  # the last ones, which ran side by side
    for name, values in theirs.items():
        a, b = [float(row[f"{name}_ms"]) for row in rows[-count:]], values[-count:]
        error = math.sqrt((statistics.variance(a) + statistics.variance(b)) / count)
        ours, base = statistics.fmean(a), statistics.fmean(b)
        gap, noise = 100 * (ours / base - 1), 100 * t_quantile(0.95, count - 1) * error / base
        print(
            f"{name}, mean of {count}: pdserve {ours:.1f} ms, SGLang {base:.1f} ms; {gap:+.1f}% "
            f"± {noise:.1f}%: {'within noise' if abs(gap) <= noise else 'DIFFERENT'}"
        )


if __name__ == "__main__":
    main()
