"""The parts of a plan in words, for the report and for a written file's comments alike."""

from pdserve.planner import units
from pdserve.planner.demand import Demand
from pdserve.planner.machine import CardPool
from pdserve.planner.options import Estimate, Misfit, Option


def pool(pool: CardPool) -> str:
    memory, count = units.size(pool.card.memory_bytes), len(pool.ids)
    if pool.on_cpu:
        return f"the CPU ({pool.inventory.cpus or 'unknown'} cores, {memory})"
    if count == 1:
        return f"1 x {pool.card.name} ({memory})"
    link = pool.path_within(pool.ids).name if pool.is_uniform else "mixed links"
    return f"{count} x {pool.card.name} ({memory} each, {link})"


def demand(demand: Demand) -> str:
    parts = [f"{demand.input_len:,} tokens in and {demand.output_len:,} out"]
    parts.append(f"context {demand.context:,}")
    parts += [f"{metric.upper()} within {units.duration(ms)}" for metric, ms in demand.slo.items()]
    parts += [f"{demand.kv_dtype} KV cache"] if demand.kv_dtype else []
    parts += [f"weights quantised to {demand.quantization}"] if demand.quantization else []
    return ", ".join(parts)


def source(estimate: Estimate) -> str:
    count = estimate.measurements
    calibrated = f", calibrated by {count} measurement{'s' * (count > 1)} on this host"
    return estimate.source + calibrated * (count > 0)


def estimate(option: Option) -> str:
    if not (figures := option.estimate):
        return "Its speed is not estimated."
    times = f"TTFT {units.duration(figures.ttft_ms)} and TPOT {units.duration(figures.tpot_ms)}"
    if not figures.goodput:
        return (
            f"Estimated ({source(figures)}): it misses the objective even when idle, with {times}."
        )
    return f"Estimated ({source(figures)}): {units.figure(figures.goodput)} requests/s, at {times}."


def staging(option: Option) -> str:
    """What unequal TP costs. Empty if nothing."""
    if not option.is_staged:
        return ""
    prefill, decode = (units.size(each.staging_bytes) for each in option.workers)
    layers = sum(group.layers for group in option.shape.attention or ())
    return (
        f"Unequal TP sends the KV cache through staging buffers, which take {prefill} of each "
        f"prefill card and {decode} of each decode card, and copy it twice more. That is counted. "
        f"With them off, a prompt would go as {2 * layers * option.demand.input_len:,} pieces "
        "between each pair of ranks."
    )


def misfit(misfit: Misfit, *, quantised: bool = False) -> str:
    where = "the CPU" if misfit.pool.on_cpu else f"{misfit.tp} x {misfit.pool.card.name}"
    what = f"{misfit.shape.quantization} on {where}" if quantised else where
    *others, last = misfit.remedies or [""]
    remedies = f" It would with {', '.join(others)}{' or ' * bool(others)}{last}." * bool(last)
    return f"{what}: {misfit.why}.{remedies}"
