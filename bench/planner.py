"""The planner's error against published measurements, on rows that it was not fitted to.

    python bench/planner.py RESULTS_CSV [--data FOLDER] [--fit] [--aiconfigurator]

RESULTS_CSV is comparison/pd_ratio/csv_data/results.csv of github.com/dstackai/benchmarks. FOLDER is
the `aiconfigurator_core` package, found by itself if it is installed: it holds silicon_sample.csv
and the models' configs. `--fit` needs SciPy, and prints constants for planner/roofline.py.
"""

import argparse
import contextlib
import csv
import dataclasses
import functools
import importlib.util
import math
import re
import resource
import statistics
import subprocess
import sys
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from pdserve.planner import cards, kernels
from pdserve.planner.queue_model import QueueModel
from pdserve.planner.roofline import FITTED, Constants, Roofline
from pdserve.sizing import dimensions, fit, quantization, resolution
from pdserve.sizing.config import Config, parse_json

TARGETS = {"tpot": 0.25, "ttft": 0.35}
PUBLISHED = ((128, 2048), (2048, 128), (2048, 2048))  # the workloads of dstack's write-up
CONFIGS = {
    "deepseek-ai/DeepSeek-V3": "deepseek-ai/DeepSeek-R1",  # one shape, and the same runs
    "meta-llama/Llama-3.1-70B": "meta-llama/Meta-Llama-3.1-70B",
    "meta-llama/Llama-3.1-8B-Instruct": "meta-llama/Meta-Llama-3.1-8B",
    "zhipuai/GLM-5": "zai-org/GLM-5",
}
# Nearly every row has TP 4 or 8, so a free fit trades arithmetic for links and ends outside what a
# card can do. These ranges keep the constants usable at TP 1.
BOUNDS = {
    "memory_share": (0.5, 0.9),
    **dict.fromkeys(("compute_share", "attention_share"), (0.3, 0.75)),
    "narrow_share": (0.45, 0.75),  # of twice the peak: FP8 is never the slower
    "expert_share": (0.1, 0.75),
    "link_share": (0.4, 0.8),
    "routing_spread": (0.1, 1),
    "layer_us": (10, 100),
    "expert_layer_us": (10, 200),
    "reduce_us": (5, 30),
    "sequence_us": (0.02, 2),
    "launch_us": (100, 500),
    "expert_launch_us": (100, 3000),
    "activation_passes": (4, 40),
}
# The share of requests that arrive together in NVIDIA's own runs, by model. Fitted.
WAVES = {
    "Qwen/Qwen3-32B": 0.93,
    "Qwen/Qwen3-235B-A22B-FP8": 1.0,
    "meta-llama/Meta-Llama-3.1-8B": 0.49,
}
PRECISIONS = {"fp8": "fp8", "fp4": "nvfp4", "bf16": None}


@dataclass(frozen=True)
class Row:
    source: str
    model: str
    precision: str  # empty: the checkpoint's own
    card: cards.CardSpec
    tp: int
    prefills: int
    decodes: int
    clients: int
    input_len: float
    output_len: float
    together: float | None  # None: see WAVES

    ttft: float
    tpot: float
    held_out: bool
    workload: tuple = ()
    tokens_per_second: float = 0
    earlier_runs: int = 0  # of the same prompts, on the same servers
    ep: int = 1
    poll_steps: int = 0  # --scheduler-recv-interval


def dstack_rows(path):
    """The three layouts of the write-up. The file's 1P1D rows do not say their TP size."""
    table = list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))
    for row in table:
        same = ("prefill", "decode", "isl", "osl")
        earlier = sum(r["date"] < row["date"] and all(r[k] == row[k] for k in same) for r in table)
        prefills, decodes, clients = (int(row[key]) for key in ("prefill", "decode", "conc"))
        workload, done = (int(row["isl"]), int(row["osl"])), int(row["completed"])
        if prefills + decodes == 4:
            yield Row(
                "dstack", row["model_id"], "", cards.named("H200"), 2, prefills, decodes, clients,
                workload[0], int(row["total_output_tokens"]) / done, clients / done,
                float(row["mean_ttft_ms"]), float(row["mean_tpot_ms"]), workload in PUBLISHED,
                workload, float(row["output_throughput"]), earlier,
            )  # fmt: skip


def silicon_rows(data, left_out):
    systems, seen = {card.system: card for card in cards.CARDS}, set()
    with (data / "systems/silicon_sample.csv").open() as file:
        table = list(csv.DictReader(file))
    for row in table:
        number = {key: int(float(row[key] or 1)) for key in row if key.endswith("_size")}
        # Where both are above 1, tp_size holds their product, though the run's name says otherwise.
        both = number["moe_tp_size"] > 1 and number["moe_ep_size"] > 1
        tp = number["moe_tp_size"] if both else number["tp_size"]
        model = CONFIGS.get(row["model_path"], row["model_path"])
        measurement = tuple(round(float(row[f"silicon_{metric}_ms"]), 2) for metric in TARGETS)
        reasons = {
            "disaggregated: most lack worker counts or span hosts": row["mode"] != "agg",
            "over several hosts, or with DP attention": tp > 8 or number["attention_dp_size"] != 1,
            "no config in the package": not config_file(data, model).exists(),
            "the same measurement again": measurement in seen,
        }
        seen.add(measurement)
        if reason := next((reason for reason, applies in reasons.items() if applies), None):
            left_out[reason] += 1
            continue
        # Whole configurations are held out, so that no near twin of a row is fitted to.
        configuration = f"{model} {row['system']} {row['precision']} {tp}"
        held_out = row["backend"] != "sglang" or zlib.crc32(configuration.encode()) % 2 == 1
        # InferenceMAX sends ten requests a client, of varied lengths, so only the first arrive
        # together.
        own_run = "gap-analysis/data" in row["silicon_data_source"]
        said = re.search(r"silicon_concurrency=(\d+)", row["silicon_data_source"])
        clients = int(said[1]) if said else number["batch_size"]
        # Its launch scripts for these have SGLang look for requests only every 10 or 30 steps.
        polls = row["backend"] == "sglang" and row["system"][0] == "b" and "GLM" not in model
        yield Row(
            row["backend"], model, row["precision"], systems[row["system"]], tp, 0, 1,
            clients, int(row["isl"]), int(row["osl"]), None if own_run else 0.1,
            float(row["silicon_ttft_ms"]), float(row["silicon_tpot_ms"]), held_out,
            ep=min(number["moe_ep_size"] or 1, tp),
            poll_steps=polls * (30 if clients >= 16 else 10),
        )  # fmt: skip


def config_file(data, model):
    return data / "model_configs" / f"{model.replace('/', '--')}_config.json"


@functools.cache
def shape_of(data, model, precision):
    config = Config(parse_json(config_file(data, model).read_bytes(), model), model)
    stored = quantization.read(config.text_model(), Config({}, model))
    if precision in PRECISIONS and "gpt-oss" not in model:
        name = PRECISIONS[precision]
        stored = name and quantization.Quantization(name, 8, quantization.BYTES[name])
    return dataclasses.replace(dimensions.from_config(config, stored), source=model)


def kv_dtype_of(row):
    """The rows do not say. InferenceMAX's scripts for Blackwell ask for FP8."""
    return "fp8" if row.precision in ("fp8", "fp4") and row.card.speeds.fp4 else None


def predict(data, row, constants=FITTED, waves=WAVES, costs=None, cached=0):
    shape = shape_of(data, row.model, row.precision)
    kv_dtype = kv_dtype_of(row) or resolution.kv_dtype(shape, row.card.capability)
    costs = costs or Roofline(
        shape=shape,
        speeds=row.card.speeds,
        tp=row.tp,
        weight_bytes=shape.weight_bytes,
        quantization=shape.quantization,
        kv_value_bytes=fit.value_bytes(None, kv_dtype),
        link=row.card.speeds.nvlink,
        constants=constants,
    )
    room = fit.fit(shape, card_bytes=row.card.memory_bytes, tp=row.tp, kv_dtype=kv_dtype)
    sent = shape.kv_bytes(value_bytes=2, tp=row.tp, tokens=int(row.input_len))
    service = QueueModel(
        prefill=costs,
        decode=costs,
        prefills=row.prefills,
        decodes=row.decodes,
        input_len=row.input_len,
        output_len=row.output_len,
        # A run that the default memory settings would not allow must have changed them.
        max_batch=room.kv_tokens / (row.input_len + row.output_len / 2) or row.clients,
        chunk=resolution.prefill_chunk(row.card.memory_bytes),
        transfer_ms=sent / row.card.speeds.nvlink / 1e6,
        prefill_scale=1 - cached,
    )
    point = service.with_clients(row.clients, together=row.together or waves.get(row.model, 1))
    return dataclasses.replace(point, ttft=point.ttft + row.poll_steps / 2 * point.tpot)


def cached_share(row):
    """dstack sent one set of prompts at each concurrency, round robin, to caches left warm."""
    hits = 1 - (1 - 1 / row.prefills) ** row.earlier_runs if row.prefills else 0
    return 0.9 * hits  # even a cached prompt takes a step


def errors(rows, points):
    pairs = list(zip(rows, points, strict=True))
    return {
        metric: statistics.median(
            abs(getattr(p, metric) / getattr(r, metric) - 1) for r, p in pairs
        )
        for metric in TARGETS
    }


def fitted(data, rows):
    """The constants, and the waves of NVIDIA's own runs, whose load generators are not stated."""
    from scipy.optimize import least_squares

    share = Counter(row.model for row in rows)

    def unpacked(values):
        return Constants(*values[: len(BOUNDS)]), dict(
            zip(WAVES, values[len(BOUNDS) :], strict=True)
        )

    def residuals(logs):
        constants, waves = unpacked([math.exp(log) for log in logs])
        points = [predict(data, row, constants, waves) for row in rows]
        # Models count more equally than their numbers of rows would have them.
        return [
            math.log(getattr(point, metric) / getattr(row, metric))
            * (50 / share[row.model]) ** 0.25
            for row, point in zip(rows, points, strict=True)
            for metric in TARGETS
        ]

    ranges = [BOUNDS[field.name] for field in dataclasses.fields(Constants)] + [(0.05, 1)] * len(
        WAVES
    )
    low, high = ([math.log(end) for end in ends] for ends in zip(*ranges, strict=True))
    start = [(a + b) / 2 for a, b in zip(low, high, strict=True)]
    found = least_squares(
        residuals, start, bounds=(low, high), loss="soft_l1", f_scale=0.15, diff_step=0.01
    )
    return unpacked([float(f"{math.exp(log):.2g}") for log in found.x])


def report_errors(rows, points):
    groups = defaultdict(list)
    for row, point in zip(rows, points, strict=True):
        ours = row.source in ("sglang", "dstack")
        if row.held_out and ours:
            groups["1 held out, all on SGLang"].append((row, point))
            groups[f"2   {row.model.partition('/')[2]} ({row.source})"].append((row, point))
        else:
            groups[f"4 {row.source}, never fitted" if row.held_out else "3 fitted"].append(
                (row, point)
            )
    print(f"{'median error':46}{'rows':>6}{'TPOT':>7}{'TTFT':>7}")
    found = {name: errors(*zip(*groups[name], strict=True)) for name in sorted(groups)}
    for name, error in found.items():
        print(f"{name[2:]:46}{len(groups[name]):6}{error['tpot']:7.1%}{error['ttft']:7.1%}")
    return all(next(iter(found.values()))[metric] < most for metric, most in TARGETS.items())


def report_order(rows, points, title):
    runs = defaultdict(list)
    for row, point in zip(rows, points, strict=True):
        if row.source == "dstack" and row.held_out:
            runs[row.workload, row.clients].append((row, point))
    # Replies ran to different lengths in each layout, so tokens are compared, not requests.
    print(f"\nP:D order by output tokens a second, {title} (measured | predicted)")
    right = []
    for (workload, clients), run in sorted(runs.items()):
        measured = {f"{r.prefills}P{r.decodes}D": r.tokens_per_second for r, _ in run}
        predicted = {f"{r.prefills}P{r.decodes}D": p.rate * r.output_len for r, p in run}
        orders = [sorted(each, key=each.get, reverse=True) for each in (measured, predicted)]
        right.append(orders[0] == orders[1])
        shown = (
            " > ".join(f"{name} {each[name]:5.0f}" for name in order)
            for each, order in zip((measured, predicted), orders, strict=True)
        )
        verdict = "right" if right[-1] else "WRONG"
        print(
            f"{workload[0]:4} in {workload[1]:4} out {clients:3} clients",
            *shown,
            verdict,
            sep=" | ",
        )
    print(f"{sum(right)} of {len(right)} right")
    return all(right)


def report_kernels(data, rows):
    """aiconfigurator's step times under the same model of queues, as `plan` uses them."""
    covered, tables = [], {}
    for row in rows:
        shape = shape_of(data, row.model, "")
        if row.held_out and row.source in ("sglang", "dstack") and row.precision != "fp4":
            if (key := (row.model, row.card, row.precision)) not in tables:
                keys = parse_json(config_file(data, row.model).read_bytes(), row.model)
                tables[key] = kernels.Kernels(
                    dataclasses.replace(shape, configs={"config.json": keys}),
                    row.card.system,
                    kv_fp8=bool(kv_dtype_of(row)),
                    weights_fp8=row.precision == "fp8" and not shape.quantization,
                )
            with contextlib.suppress(kernels.NotCoveredError):
                costs = kernels.KernelCosts(tables[key], row.tp, row.ep)
                covered.append((row, predict(data, row, costs=costs), predict(data, row)))
    for each in tables.values():
        each.close()
    rows, *sources = zip(*covered, strict=True)
    print(f"\non the {len(rows)} held-out rows that aiconfigurator covers, FP4 aside")
    for name, points in zip(("aiconfigurator", "roofline"), sources, strict=True):
        error = errors(rows, points)
        print(f"  {name:16}TPOT {error['tpot']:6.1%}  TTFT {error['ttft']:6.1%}")


def report_time(data):
    """Against a script that only imports what any command of pdserve does."""
    plan = [sys.executable, "-m", "pdserve", "plan", "--roofline", "--gpus", "8xH100"]
    commands = {
        "plan": [*plan, config_file(data, "Qwen/Qwen3-30B-A3B")],
        "imports": [sys.executable, "-c", "import typer, psutil"],
    }
    times = defaultdict(list)
    for _ in range(15):
        for name, argv in commands.items():
            # A plan waits for nothing, and CPU time leaves out a busy host's other work.
            start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
            times[name].append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start)
    taken, base = map(statistics.median, times.values())
    print(f"\na local plan takes {taken:.2f} CPU s, {taken / base:.1f}x importing typer and psutil")
    return taken < 1


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--aiconfigurator", action="store_true", help="its error too; minutes")
    args = parser.parse_args()
    installed = importlib.util.find_spec("aiconfigurator_core")
    if not (data := args.data or (installed and Path(installed.origin).parent)):
        parser.error("install pdserve's `aiconfigurator` extra, or give --data")
    left_out = Counter()
    rows = [*dstack_rows(args.results), *silicon_rows(data, left_out)]
    constants, waves = FITTED, WAVES
    if args.fit:
        constants, waves = fitted(data, [row for row in rows if not row.held_out])
        print(constants, waves, "", sep="\n")
    points = [predict(data, row, constants, waves) for row in rows]
    met = report_errors(rows, points)
    print(*(f"left out: {count} rows, {reason}" for reason, count in left_out.items()), sep="\n")
    met &= report_order(rows, points, "with every prompt new")
    warm = [predict(data, row, constants, waves, cached=cached_share(row)) for row in rows]
    report_order(rows, warm, "with repeated prompts cached")
    if args.aiconfigurator:
        report_kernels(data, rows)
    met &= report_time(data)
    print("\nevery target is met" if met else "\na target is missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
