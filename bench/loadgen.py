"""The load generator: its accuracy, its cost beside other clients, and 10,000 open streams.

python bench/loadgen.py [--only accuracy|tokens|requests|streams] [--aiperf EXE] [--guidellm EXE]
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from harness import verdict
from huggingface_hub import hf_hub_download
from paced_server import MODEL, PacedServer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT = 128
START_UP = {}  # CPU-seconds of a run of two short requests, by client
OURS = [sys.executable, "-m", "pdserve.bench"]


_SGLANG = """--backend sglang-oai --base-url {url} --model {folder} --served-model-name {model}
    --dataset-name random-ids --random-range-ratio 1 --random-input-len {input} --disable-tqdm
    --random-output-len {output} --num-prompts {requests} --max-concurrency {streams}"""
COMMANDS = {
    "pdserve": """{python} -m pdserve.bench --url {url} --tokenizer {folder} --input-len {input}
        --output-len {output} --requests {requests} --concurrency {streams}""",
    "floor": "{python} {floor} {url} {streams} {requests} {output}",
    "sglang-rust": "{python} -m sglang.benchmark.rust_client " + _SGLANG,
    "sglang-python": "{python} -m sglang.benchmark.serving " + _SGLANG,
    "aiperf": """{aiperf} profile --url {url} --model {model} --tokenizer {folder} --streaming
        --endpoint-type completions --isl {input} --osl {output} --request-count {requests}
        --concurrency {streams} --use-server-token-count
        --ui-type none --no-gpu-telemetry --no-server-metrics""",
    "guidellm": """{guidellm} run --tokenizer kind=hf_auto,model={folder}
        --backend kind=openai_http,target={url},model={model},request_format=/v1/completions
        --data kind=synthetic_text,prompt_tokens={input},output_tokens={output}
        --constraint kind=max_requests,count={requests} --profile kind=concurrent,streams={streams}
        --disable-console-interactive""",
}


def clients(options):
    """For each, a function from the rest of the blanks to its command line."""
    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        folder = Path(hf_hub_download(TOKENIZER, file)).parent
    known = vars(options) | {"python": sys.executable, "folder": folder}
    known |= {
        "model": MODEL,
        "input": INPUT,
        "floor": Path(__file__).absolute().with_name("bare_reader.py"),
    }
    found = {}
    for name in options.clients:
        if known.get(name, True):
            words = COMMANDS[name].split()
            found[name] = lambda words=words, **rest: [w.format(**known | rest) for w in words]
        else:
            print(f"{name}: not measured. Install it in a venv of its own, and give --{name}.")
    return found


def family(process):
    return [process, *process.children(recursive=True)]


def cpu_seconds(command, streams, requests, output, pace):
    """Of the whole run, and for each request in the middle of it.

    In a closed loop a request arrives when another has been read to its end, so the server can
    count what the client has finished.
    """
    marks, used, calls = [], {}, itertools.count()

    def look():
        with contextlib.suppress(psutil.Error):
            used.update({each.pid: sum(each.cpu_times()[:2]) for each in family(client)})
        return sum(used.values())

    def on_request(count):
        if count in (streams + 10, requests - streams + 10):
            marks.append(look())

    def ended():
        if next(calls) % 10 == 0:  # the kernel's total misses children that nobody waits for
            look()
        return client.poll() is not None

    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "log").open("w+") as log,
        PacedServer(pace, pace, on_request, in_steps=True) as server,
    ):
        argv = command(url=server.url, streams=streams, requests=requests, output=output)
        before = sum(os.times()[2:4])
        with psutil.Popen(argv, cwd=folder, stdout=log, stderr=log) as client:
            server.serve(until=ended)
        if client.returncode or server.requests < requests:
            sys.exit(f"{argv[0]} failed:\n{Path(log.name).read_text()[-3000:]}")
    middle = (marks[1] - marks[0]) / (requests - 2 * streams) if len(marks) == 2 else None
    return max(sum(os.times()[2:4]) - before, sum(used.values())), middle


def race(options, unit, counts, streams, output, pace):
    """`counts` gives the quick clients more requests, so that start-up's noise is small for all."""
    entered = clients(options)
    each = output if unit == "tokens" else 1
    figures = {name: [] for name in entered}
    for _ in range(options.rounds):
        for name, command in entered.items():
            count = counts[0] if name in ("pdserve", "floor", "sglang-rust") else counts[1]
            if name not in START_UP:
                START_UP[name] = cpu_seconds(command, 2, 2, 2, pace)[0]
            whole, middle = cpu_seconds(command, streams, count, output, pace)
            figures[name].append((each * count / (whole - START_UP[name]), each / middle))
            print(f"  {name}: {figures[name][-1][0]:,.0f}, {figures[name][-1][1]:,.0f}", flush=True)
    medians = {k: list(map(statistics.median, zip(*v, strict=True))) for k, v in figures.items()}
    for name, (whole, middle) in medians.items():
        print(f"{name}: {whole:,.0f} {unit} a CPU-second, {middle:,.0f} in mid-run", end="")
        print(f"; start-up {START_UP[name]:.1f} CPU-seconds")
        if name not in ("pdserve", "floor"):
            target, ratio = 1 + name.startswith("sglang"), medians["pdserve"][0] / whole
            result = "met" if ratio >= target else "MISSED"
            print(f"  pdserve is {ratio:.2f}x (target >= {target}x): {result}", end="")
            print(f"; in mid-run {medians['pdserve'][1] / middle:.2f}x")


def tokens(options):
    """200 streams, each with a token every 10 ms."""
    race(options, "tokens", (1600, 600), streams=200, output=200, pace=0.01)


def requests(options):
    """64 streams of 4 tokens, 1 ms apart."""
    race(options, "requests", (40_000, 4000), streams=64, output=4, pace=0.001)


def our_result(server, flags):
    """And the most memory that its processes held."""
    argv = [*OURS, "--url", server.url, "--warmup", "0", "--json", *flags.split()]
    with psutil.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as client:
        watched, most = [], 0

        def ended():
            nonlocal most
            with contextlib.suppress(psutil.Error):
                watched[:] = watched if server.requests and len(watched) > 1 else family(client)
                most = max(most, sum(each.memory_info().rss for each in watched))
            return client.poll() is not None

        server.serve(until=ended)
        return json.load(client.stdout), most


def accuracy(_):
    for ttft, tpot, flags in [
        (20, 5, "--concurrency 1 --requests 30"),
        (100, 10, "--concurrency 32 --requests 320"),
        (20, 5, "--rate 50 --requests 250"),
        (500, 25, "--rate 200 --requests 1000"),
    ]:
        with PacedServer(ttft / 1000, tpot / 1000) as server:
            result, _ = our_result(server, f"{flags} --output-len 32")
        print(f"{flags}, against {ttft} ms and {tpot} ms:")
        for name, kept in zip(("ttft", "tpot"), zip(*server.kept, strict=True), strict=True):
            for point, average in (("p50", statistics.median), ("mean", statistics.fmean)):
                truth, measured = 1000 * average(kept), result[f"{name}_ms"][point]
                title = f"  {name} {point} {measured:.3f} ms, the server's {truth:.3f}; error"
                verdict(title, abs(measured - truth), round(max(1, 0.02 * truth), 1), " ms")


def streams(_):
    """Each has a token a second for 15 s."""
    for processes in (1, 2):
        with PacedServer(1, 1) as server:
            flags = f"--concurrency 10000 --requests 10000 --output-len 15 --processes {processes}"
            result, memory = our_result(server, flags)
        print(
            f"--processes {processes}: {server.most_open:,} streams open at once, "
            f"{result['requests']}, TPOT p99 {result['tpot_ms']['p99']:.0f} ms, "
            f"{result['client']['cpu_s']:.1f} CPU-seconds, {memory / 1e6:.0f} MB"
        )


PARTS = {part.__name__: part for part in (accuracy, tokens, requests, streams)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    parser.add_argument("--clients", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--rounds", type=int, default=3)
    for tool in ("aiperf", "guidellm"):
        parser.add_argument(f"--{tool}", default=shutil.which(tool))
    given = parser.parse_args()
    for chosen in given.only:
        print(f"--- {chosen}", flush=True)
        PARTS[chosen](given)
