"""The layouts worth trying, the most promising first."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence

from pdserve.bench.workload.sessions import totals
from pdserve.bench.workload.spec import Workload
from pdserve.errors import PdserveError
from pdserve.host import discovery
from pdserve.planner.layout import Group, Layout
from pdserve.planner.shortlist import best_layouts
from pdserve.topology.model import SingleNodeTopology

TP_SIZES = (1, 2, 4, 8, 16)
_DECODE_COST = 8  # a guess at how many prompt tokens cost as much GPU time as one output token


def filling(gpus: int, sizes: Collection[int]) -> list[Layout]:
    """Every layout that leaves no room for another worker."""
    sizes = sorted(size for size in sizes if size <= gpus)
    found = [Layout(direct=Group(gpus // tp, tp)) for tp in sizes]
    for prefill_tp, decode_tp in itertools.product(sizes, sizes):
        for prefills in range(1, gpus // prefill_tp + 1):
            decodes, spare = divmod(gpus - prefills * prefill_tp, decode_tp)
            if decodes and spare < prefill_tp:
                found.append(Layout(Group(prefills, prefill_tp), Group(decodes, decode_tp)))
    return found


def mixed(gpus: int, sizes: Collection[int]) -> list[Layout]:
    """Splits beside direct workers, all of one size, with a third or two of them direct."""
    found = []
    for tp in sorted(sizes):
        count = gpus // tp
        for direct in sorted({count // 3, 2 * count // 3} - {0}):
            found += [
                Layout(Group(prefills, tp), Group(count - direct - prefills, tp), Group(direct, tp))
                for prefills in range(1, count - direct)
            ]
    return found


def mean_lengths(workload: Workload) -> tuple[int, int]:
    sample = totals(dataclasses.replace(workload, requests=1000, rate=1, repeat=True))
    return (sample.input_tokens or 0) // 1000, (sample.output_tokens or 0) // 1000


def by_rule_of_thumb(layouts: Sequence[Layout], input_len: int, output_len: int) -> list[Layout]:
    """Undivided first, as the one to beat, then by how well the ratio suits the lengths."""
    share = input_len / (input_len + _DECODE_COST * output_len)

    def rank(layout: Layout) -> tuple[bool, float]:
        prefill = layout.prefill.workers * layout.prefill.tp / layout.gpus
        return layout.split, max(share / prefill, (1 - share) / (1 - prefill)) if prefill else 0

    return sorted(layouts, key=rank)


def ordered(
    topology: SingleNodeTopology,
    gpus: int,
    sizes: Collection[int] | None,
    lengths: tuple[int, int],
    slo: Mapping[str, float],
) -> tuple[list[Layout], str | None]:
    """And why the planner could not order them, if it could not. It knows no mixed layout."""
    plain, why = _unmixed(topology, gpus, sizes, lengths, slo)
    return [*plain, *mixed(gpus, {each.direct.tp for each in plain if not each.split})], why


def _unmixed(
    topology: SingleNodeTopology,
    gpus: int,
    sizes: Collection[int] | None,
    lengths: tuple[int, int],
    slo: Mapping[str, float],
) -> tuple[list[Layout], str | None]:
    everything = by_rule_of_thumb(filling(gpus, sizes or TP_SIZES), *lengths)
    if topology.engine == "simulated":
        return everything, None
    host = discovery.discover()
    try:
        liked = best_layouts(
            topology.model_path,
            gpus=gpus,
            inventory=host if topology.on_gpus else dataclasses.replace(host, gpus=()),
            input_len=lengths[0],
            output_len=lengths[1],
            slo=slo,
            revision=topology.revision,
        )
    except PdserveError as error:
        return everything, str(error).partition("\n")[0]
    if not sizes:  # those that the planner finds to fit, and the file's own, which may be quantized
        own = [worker.tp_size for worker in topology.workers]
        fitting = {group.tp for layout in liked for group in layout if group.workers}
        everything = by_rule_of_thumb(filling(gpus, {*fitting, *own}), *lengths)
    return list(dict.fromkeys([*(each for each in liked if each in everything), *everything])), None
