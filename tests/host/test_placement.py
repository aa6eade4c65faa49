import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.host import host_file
from pdserve.host.inventory import Gpu, Holder, Inventory, Link, RdmaDevice, RdmaPort
from pdserve.host.placement import NoRoomError, PlacementRequest, nearest_nics, place
from pdserve.host.placement_search import DISTANCE, GpuGraph
from pdserve.topology.model import Role

ROLES = {"p": Role.PREFILL, "d": Role.DECODE, "x": Role.DIRECT}


def example(name):
    return host_file.read(Path(__file__).parent.parent / "hosts" / f"{name}.json")


def wants(text, model="m"):
    """As "p2 d2": a role's letter, then its TP size."""
    words = enumerate(text.split())
    return [
        PlacementRequest(f"{model}{i}", model, ROLES[word[0]], int(word[1:])) for i, word in words
    ]


def build(count, link, **fields):
    def gpu(a):
        own = {"name": "A", "memory_bytes": 80 << 30} | {k: v[a] for k, v in fields.items()}
        return Gpu(id=a, links={b: link(*sorted((a, b))) for b in range(count) if b != a}, **own)

    return Inventory(gpus=tuple(map(gpu, range(count))))


def placements(inventory, wanted, **options):
    options.setdefault("allowed", range(len(inventory.gpus)))
    return list(place(inventory, wanted, **options).values())


def ids(*args, **options):
    return [placement.gpu_ids for placement in placements(*args, **options)]


@pytest.mark.parametrize(
    ("host", "layout", "expected", "why"),
    [
        ("nvswitch", "p1 p1 d4", [(0,), (1,), (2, 3, 4, 5)], "reaches m2 by NVLink"),
        ("nvlink-pairs", "p2 d2", [(0, 2), (1, 3)], "joined by NVLink"),
        ("nvlink-pairs", "p1 d1", [(0,), (2,)], "reaches m1 by NVLink"),
        ("two-socket-pcie", "p2 d4", [(4, 5), (0, 1, 2, 3)], "joined by one PCIe switch"),
        ("two-socket-pcie", "p1 p1 d1 d1", [(0,), (2,), (1,), (3,)], "by one PCIe switch"),
        ("mixed-cards", "p2 d2", [(1, 3), (2, 4)], "A100"),
        ("mixed-cards", "p1 d1", [(1,), (3,)], "80 GiB"),
        ("busy-card", "p1 d2", [(0,), (2, 3)], "avoids busy GPU 1"),
    ],
)
def test_the_example_hosts(host, layout, expected, why):
    found = placements(example(host), wants(layout))
    assert [placement.gpu_ids for placement in found] == expected
    assert why in found[0].why
    assert not any(placement.warnings for placement in found)


def test_narrow_workers_leave_whole_pairs_for_wide_ones():
    found = placements(example("nvlink-pairs"), wants("p1 p1 d2 d2 d2"))
    assert all("joined by NVLink" in placement.why for placement in found[2:])


def test_a_lone_worker_takes_the_card_that_has_lost_its_partner():
    held = [PlacementRequest("old", "other", Role.DIRECT, 1, (5,))]
    assert ids(example("nvlink-pairs"), wants("x1"), held=held) == [(7,)]


def test_each_model_keeps_to_itself():
    both = wants("p1", "a") + wants("p1", "b") + wants("d1", "a") + wants("d1", "b")
    both = [replace(want, id=str(index)) for index, want in enumerate(both)]
    assert ids(example("nvlink-pairs"), both) == [(0,), (1,), (2,), (3,)]


def test_a_busy_card_is_used_last_and_names_its_holder():
    found = placements(example("busy-card"), wants("p2 d2"))
    warnings = [warning for placement in found for warning in placement.warnings]
    assert warnings == ["GPU 1 is busy: 62.0 GiB is held by pid 48213 (python3)"]


def test_our_own_memory_is_not_a_strangers_and_our_workers_attract():
    held = [PlacementRequest("old", "m", Role.PREFILL, 1, (1,))]
    found = placements(example("busy-card"), wants("d4"), held=held, share=True)
    assert (found[0].warnings, "shared with old" in found[0].why) == ((), True)
    assert ids(example("nvlink-pairs"), wants("d1"), held=held) == [(3,)]


def test_mig_and_lightly_held_cards_come_after_free_ones():
    host = build(3, lambda *_: Link.NODE, mig=[1, 0, 0], holders=[(), (Holder(pid=1),), ()])
    assert ids(host, wants("x1")) == [(2,)]
    assert ids(host, wants("x2")) == [(1, 2)]
    assert "MIG" in placements(host, wants("x3"))[0].warnings[0]


def test_explicit_ids_win_with_a_warning_only_if_there_is_better():
    prefill, decode = wants("p2 d2")
    poor = [replace(prefill, gpu_ids=(1, 0)), replace(decode, gpu_ids=(4, 6))]
    first, second = placements(example("nvlink-pairs"), poor)
    assert (first.gpu_ids, second.warnings) == ((1, 0), ())
    assert "would get GPUs 0, 2, joined by NVLink" in first.warnings[0]
    assert placements(example("nvlink-pairs"), poor[:1], allowed=[0, 1])[0].warnings == ()


def test_ids_that_the_host_lacks_come_last_with_a_warning():
    found = placements(example("busy-card"), wants("p4 d1"), allowed=range(8))
    assert found[1].warnings == ("this host has no GPU 4",)


def test_too_few_cards_gives_the_arithmetic():
    held = [PlacementRequest("old", "m", Role.PREFILL, 1, (0,))]
    sums = r"need 8 GPUs \(2 x tp 2 \+ 1 x tp 4\), but 7 are free: 8 allowed - 1 taken"
    with pytest.raises(NoRoomError, match=sums):
        place(Inventory(), wants("p2 p2 d4"), allowed=range(8), held=held)
    with pytest.raises(NoRoomError, match="needs 2 GPUs, but 1"):
        place(Inventory(), wants("p2"), allowed=[0], share=True)


def test_sharing_keeps_roles_apart_and_off_a_busy_card():
    assert ids(Inventory(), wants("p1 d1"), allowed=[0], share=True) == [(0,), (0,)]
    for host in (Inventory(), example("busy-card")):
        allowed = [0, 1, 2] if host.gpus else [0, 2]
        found = ids(host, wants("p1 p1 d1 d1"), allowed=allowed, share=True)
        assert found == [(0,), (0,), (2,), (2,)]


def test_large_hosts():
    slots = ids(Inventory(), wants("p1 " * 512 + "d2 " * 256), allowed=range(1024))
    assert list(itertools.chain(*slots)) == list(range(1024))
    islands = build(40, lambda a, b: Link.NVLINK if a % 5 == b % 5 else Link.SYS)
    for group in ids(islands, wants("p2 p2 p4 p4 p4 d8 d8 d8")):
        assert len({card % 5 for card in group}) == 1


@st.composite
def cases(draw, most=6):
    count = draw(st.integers(2, most))
    pairs = list(itertools.combinations(range(count), 2))
    links = {pair: draw(st.sampled_from([Link.NVLINK, Link.PIX, Link.SYS])) for pair in pairs}

    def each(*values):
        return [draw(st.sampled_from(values)) for _ in range(count)]

    fields = {"memory_bytes": each(80 << 30, 80 << 30, 40 << 30), "used_bytes": each(0, 0, 9 << 30)}
    worker = st.tuples(st.sampled_from("pdx"), st.integers(1, min(count, 3)))
    layout = " ".join(f"{role}{tp}" for role, tp in draw(st.lists(worker, min_size=1, max_size=5)))
    return build(count, lambda *pair: links[pair], **fields), wants(layout)


def layouts(cards, widths):
    if not widths:
        yield ()
    for group in itertools.combinations(cards, widths[0]) if widths else ():
        for rest in layouts([card for card in cards if card not in group], widths[1:]):
            yield group, *rest


@settings(max_examples=120)
@given(cases())
def test_brute_force_finds_nothing_better(case):
    inventory, wanted = case
    while sum(want.tp for want in wanted) > len(inventory.gpus):
        wanted.pop()
    host = GpuGraph(inventory.gpus, ours=())

    def score(groups):
        def cards(role):
            return [c for w, g in zip(wanted, groups, strict=True) if w.role is role for c in g]

        pairs = itertools.product(cards(Role.PREFILL), cards(Role.DECODE))
        gap = sum(DISTANCE[inventory.gpus[a].links[b]] for a, b in pairs)
        return *map(sum, zip(*map(host.flaws, groups), strict=True)), gap

    every = list(layouts(range(len(inventory.gpus)), [want.tp for want in wanted]))
    found = tuple(ids(inventory, wanted))
    assert found in every
    assert score(found) == min(map(score, every))


@settings(max_examples=50)
@given(cases(), st.booleans())
def test_sharing_is_even_whole_and_repeatable(case, pin):
    inventory, wanted = case
    inventory = Inventory(gpus=tuple(replace(gpu, used_bytes=0) for gpu in inventory.gpus))
    if pin:
        wanted[-1] = replace(wanted[-1], gpu_ids=tuple(range(wanted[-1].tp))[::-1])
    cards = range(len(inventory.gpus))
    found = ids(inventory, wanted, share=True)
    assert found == ids(inventory, wanted, share=True, allowed=cards[::-1])
    assert [len(set(group)) for group in found] == [want.tp for want in wanted]
    assert wanted[-1].gpu_ids in (None, found[-1])
    load = Counter(itertools.chain(*found))
    assert max(load.values()) - min(load[card] for card in cards) <= 1


@settings(max_examples=30)
@given(st.lists(st.integers(1, 2), min_size=1, max_size=3), st.integers(0, 7))
def test_equal_cards_are_given_in_order(widths, taken):
    wanted = wants(" ".join(f"{role}{tp}" for role, tp in zip("pdx", widths, strict=False)))
    wanted.append(PlacementRequest("pinned", "m", Role.DECODE, 1, (taken,)))
    for host in (Inventory(), example("nvswitch")):
        given_out = list(itertools.chain(*ids(host, wanted, allowed=range(8))[:-1]))
        assert given_out == [card for card in range(8) if card != taken][: sum(widths)]


def test_each_gpu_gets_its_nearest_active_nic():
    assert nearest_nics(example("nvswitch"), [5, 2]) == {2: "mlx5_2", 5: "mlx5_5"}
    assert nearest_nics(example("two-socket-pcie"), [1, 7]) == {1: "mlx5_0", 7: "mlx5_2"}
    assert nearest_nics(example("mixed-cards"), [0]) == {}


def test_equally_near_nics_of_one_network_are_shared_by_speed():
    def nic(name, rate, layer="InfiniBand"):
        return RdmaDevice(name=name, ports=(RdmaPort(rate_gbps=rate, link_layer=layer),))

    rdma = (nic("slow", 25), nic("roce", 400, "Ethernet"), nic("a", 400), nic("b", 400))
    host = replace(build(4, lambda *_: Link.NODE), rdma=rdma)
    assert nearest_nics(host, range(4)) == dict(enumerate("abab"))
    assert nearest_nics(host, [3]) == {3: "b"}
