import json
import os
import shutil
import subprocess

import fake_host as fake
import pynvml
import pytest
from fake_host import GIB, Card

from pdserve.host import cuda_order, discovery, gpus, host_file, sysfs
from pdserve.host.inventory import Holder, Link

ASK_CUDA = cuda_order.ask


@pytest.fixture
def tree(tmp_path):
    return fake.Tree(tmp_path)


@pytest.fixture
def discover(monkeypatch, tmp_path):
    def run(cards, mask=None, order=None, cuda=None, **options):
        driver = fake.Driver(cards, **options)
        monkeypatch.setattr(pynvml, "nvmlLib", driver)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr(cuda_order, "ask", lambda _: cuda and [c.uuid[4:] for c in cuda])
        env = {"CUDA_VISIBLE_DEVICES": mask, "CUDA_DEVICE_ORDER": order}
        found = discovery.discover({k: v for k, v in env.items() if v is not None}, tmp_path)
        assert driver.sessions == 0
        return found

    return run


def buses(inventory):
    return [int(gpu.pci_bus_id[5:7], 16) for gpu in inventory.gpus]


def names(inventory):
    return [gpu.cuda_name for gpu in inventory.gpus]


def test_no_driver_is_an_ordinary_case(monkeypatch, tmp_path):
    def absent(name):
        raise OSError(name)

    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", absent)
    found = discovery.discover({"CUDA_VISIBLE_DEVICES": "0"}, tmp_path)
    assert (found.gpus, found.driver, found.driver_error, found.peermem) == ((), None, None, None)
    assert found.notes == ("no NVIDIA driver: libnvidia-ml.so.1 was not found",)
    assert discovery.present_uuids() is None


@pytest.mark.parametrize(
    ("code", "text"), [(fake.MISMATCH, "mismatch"), (fake.NOT_LOADED, "Not L")]
)
def test_a_broken_driver_is_named(discover, code, text):
    assert text in discover([Card(1)], init=code).driver_error


def test_cards_are_described_in_bus_order(discover, tree):
    tree.write("proc/41/comm", "train\x1b")
    held = Card(0x90, processes={41: 30 * GIB, 42: None}, mode=3)
    found = discover([held, Card(0x1A, island=0), Card(0x2B, island=0), Card(0x3C)])
    assert (found.driver, found.cuda, found.notes) == ("570.86.15", "12.8", ())
    assert (buses(found), names(found)) == ([0x1A, 0x2B, 0x3C, 0x90], list("0123"))
    first, *_, last = found.gpus
    assert (first.name, first.memory_bytes, first.used_bytes) == ("NVIDIA H100", 80 * GIB, 0)
    assert first.links == {1: Link.NVLINK, 2: Link.NODE, 3: Link.SYS}
    assert (first.busy, first.exclusive, last.busy, last.exclusive) == (False, False, True, True)
    assert (last.uuid, last.used_bytes) == (held.uuid, 30 * GIB)
    assert last.holders == (Holder(pid=41, name="train", memory_bytes=30 * GIB), Holder(pid=42))


@pytest.mark.parametrize("how", ["missing", fake.NOT_SUPPORTED, fake.NO_PERMISSION])
@pytest.mark.parametrize("function", [f for f in list(fake.SIGNATURES)[6:] if "UUID" not in f])
def test_no_single_unanswered_question_hides_a_card(discover, function, how):
    errors = {} if how == "missing" else {function: how}
    cards = [Card(bus, errors=errors, instances={0: Card(bus + 8, prefix="MIG")}) for bus in (1, 2)]
    found = discover(cards, missing=[function] if how == "missing" else [])
    assert [gpu.memory_bytes for gpu in found.gpus] == [80 * GIB] * 2


def test_a_card_with_no_memory_of_its_own_and_an_unreadable_name(discover):
    errors = dict.fromkeys(["DeviceGetMemoryInfo", "DeviceGetMemoryInfo_v2"], fake.NOT_SUPPORTED)
    found = discover([Card(1, name="\udcf8", errors=errors)])
    assert (found.gpus[0].name, found.gpus[0].memory_bytes) == ("NVIDIA GPU", 0)
    assert "no memory size" in found.notes[0]


@pytest.mark.parametrize("where", ["DeviceGetHandleByIndex_v2", "*"])
def test_a_lost_card_hides_no_other(discover, where):
    cards = [Card(1), Card(2, errors={where: fake.LOST}), Card(3)]
    found = discover(cards)
    assert found.lost == ("nvidia-smi's GPU 1: GPU is lost",)
    assert names(found) == [cards[0].uuid, cards[2].uuid]
    assert discovery.present_uuids() == {cards[0].uuid, cards[2].uuid}
    assert names(discover(cards, cuda=[cards[0], cards[2]])) == ["0", "1"]


def test_a_card_that_a_cgroup_denies_is_not_counted(discover):
    denied = Card(1, errors={"DeviceGetHandleByIndex_v2": fake.NO_PERMISSION})
    found = discover([denied, Card(2)], "0")
    assert (buses(found), found.lost, gpus.visible()) == ([2], (), ["0"])


@pytest.mark.parametrize(
    ("mask", "seen", "noted"),
    [
        ("", [], False),
        ("2, 0", [3, 1], False),
        ("1gpu,02,", [2, 3], False),
        ("0,-1,1", [1], True),
        ("1,7,0", [2], True),
        ("0,1,0", [], True),
        ("\N{SUPERSCRIPT TWO}", [], True),
        (f"{Card(3).uuid},GPU-abcd01", [3, 1], False),
        ("GPU-abcd02,GPU-abcd0,GPU-abcd01", [2], True),
        ("GPU-abcd02,GPU-abcd020", [], True),
        ("GPU-abcd02,0", [2], True),
    ],
)
def test_the_mask_is_read_as_cuda_reads_it(discover, mask, seen, noted):
    found = discover([Card(1), Card(2), Card(3)], mask)
    assert (buses(found), bool(found.notes)) == (seen, noted)


def test_links_are_keyed_by_the_ids_within_the_mask(discover):
    found = discover([Card(1, island=0), Card(2), Card(3, island=0)], "2,0,1")
    assert (names(found), found.gpus[0].links) == (list("201"), {1: Link.NVLINK, 2: Link.NODE})


def test_on_mixed_cards_cuda_is_asked_what_an_index_means(discover):
    slow, fast = cards = [Card(1, "Tesla T4", 16), Card(2)]
    assert buses(discover(cards, "0", cuda=[fast])) == [2]
    assert buses(discover(cards, "0", "PCI_BUS_ID", cuda=[fast])) == [1]
    assert "uncertain" in discover(cards, "0").notes[0]
    assert names(discover(cards, cuda=[fast, slow])) == ["0", "1"]
    assert names(discover(cards, None, "FASTEST_FIRST", cuda=[fast, slow])) == ["1", "0"]
    assert names(discover(cards, None, "FASTEST_FIRST")) == [slow.uuid, fast.uuid]


@pytest.mark.skipif(not shutil.which("cc"), reason="builds a fake libcuda")
def test_cuda_is_asked_in_a_child(tmp_path):
    source = """
        char *getenv(const char *);
        int cuInit(unsigned flags) { return getenv("BROKEN") ? 999 : 0; }
        int cuDeviceGetCount(int *count) { *count = 2; return 0; }
        int cuDeviceGet(int *device, int ordinal) { *device = 1 - ordinal; return 0; }
        int cuDeviceGetUuid_v2(char *uuid, int device) { uuid[0] = 0xa0 + device; return 0; }
    """
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    env = {**os.environ, "LD_LIBRARY_PATH": f"{tmp_path}:{os.getenv('LD_LIBRARY_PATH', '')}"}
    assert [uuid[:10] for uuid in ASK_CUDA(env)] == ["a1000000-0", "a0000000-0"]
    assert ASK_CUDA(env | {"BROKEN": "1"}) is None


def test_mig_instances(discover):
    small, large = Card(5, "MIG 1g", 10, prefix="MIG"), Card(6, "MIG 3g", 40, prefix="MIG")
    cards = [Card(1, island=0, instances={0: small, 3: large}), Card(2, island=0)]
    first, second = discover(cards).gpus
    assert (first.mig, first.memory_bytes, second.mig) == (True, 10 * GIB, False)
    assert first.links[1] is not Link.NVLINK
    for mask in (large.uuid, f"MIG-{cards[0].uuid}/6/0"):
        (gpu,) = discover(cards, mask).gpus
        assert (gpu.uuid, gpu.cuda_name, gpu.memory_bytes) == (large.uuid, mask, 40 * GIB)
    assert large.uuid in discovery.present_uuids()


@pytest.mark.parametrize(
    ("fabric", "up", "noted"),
    [((b"x", 0, 3), True, False), ((b"", 0, 3), False, False), ((b"", 0, 2), False, True)],
)
def test_the_nvlink_fabric(discover, fabric, up, noted):
    found = discover([Card(1, fabric=fabric)])
    assert (found.nvlink_fabric, bool(found.notes)) == (up, noted)


def test_distance_to_each_nic_and_a_round_trip_through_a_file(discover, tree, tmp_path):
    tree.pci("10/10:01/11:00/12:00/13:00", 0)
    tree.nic("mlx5_0", "10/10:01/11:00/12:01/14:00")
    tree.nic("mlx5_1", "10/10:01/11:00/12:02/15:00/16:00/17:00")
    tree.nic("mlx5_2", "10/10:02/18:00")
    tree.nic("mlx5_3", "40/40:01/41:00")
    tree.nic("mlx5_10", "80/80:01/81:00", 1)
    tree.nic("rxe0")
    found = discover([Card(0x13)])
    links = {"mlx5_0": "PIX", "mlx5_1": "PXB", "mlx5_2": "PHB", "mlx5_3": "NODE", "mlx5_10": "SYS"}
    assert (found.gpus[0].nics, found.gpus[0].numa_node) == (links | {"rxe0": "unknown"}, 0)
    assert "/dev/infiniband" in found.notes[0]
    (tmp_path / "host.json").write_text(json.dumps(host_file.to_json(found)))
    assert host_file.read(tmp_path / "host.json") == found


def test_ports_and_counters(tree, tmp_path):
    null, gid = ":".join(["0000"] * 8), "0000:0000:0000:0000:0000:ffff:0a00:0001"
    gids = {f"gids__{index}": null for index in range(30)} | {"gids__25": gid, "gids__26": gid}
    gids["gids__0"] = "fe80" + null[4:]
    tree.nic("mlx5_0", "10/10:01", -1, link_layer="Ethernet", counters__port_xmit_data=10, **gids)
    tree.nic("mlx5_1", state="1: DOWN", rate="2.5 Gb/sec (1X SDR)", counters__port_xmit_data="N/A")
    tree.nic("rdmap16s0", hw_counters__tx_bytes=7)
    up, down, _ = sysfs.rdma_devices(tmp_path)
    assert (up.active, up.numa_node, up.pci_bus_id) == (True, None, "0000:10:01.0")
    assert (up.ports[0].gids, up.ports[0].link_layer) == ((gid,), "Ethernet")
    assert (down.active, down.ports[0].rate_gbps) == (False, 2.5)
    assert sysfs.rdma_counters(tmp_path) == {"mlx5_0": 40, "rdmap16s0": 7}


def test_memory_and_gpudirect(discover, tree):
    tree.write("proc/meminfo", "MemTotal:  8 kB")
    tree.write("sys/fs/cgroup/memory.max", "max")
    tree.write("sys/devices/system/node/node1/cpulist", "4-7")
    tree.write("sys/devices/system/node/node1/meminfo", "Node 1 MemTotal:  4 kB")
    tree.write("sys/module/nvidia/version", "")
    tree.write("proc/sys/kernel/osrelease", "6.8.0-45-generic")
    tree.write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module")
    found = discover([])
    assert (found.memory_bytes, found.peermem, found.dmabuf) == (8192, False, False)
    assert [(node.id, node.cpus, node.memory_bytes) for node in found.numa] == [(1, "4-7", 4096)]
    tree.write("sys/fs/cgroup/memory.max", 5000)
    tree.write("sys/module/nvidia_peermem/version", "")
    tree.write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module for")
    found = discover([])
    assert (found.memory_bytes, found.peermem, found.dmabuf) == (5000, True, True)
