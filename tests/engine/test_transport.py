import pytest

from pdserve.engine.transport import Clues, judge

TCP = "I1225 14:35:34.052078 11937 tcp_transport.cpp:391] TcpTransport: listen on port 15460"
GLOG = "I1225 14:35:34.052277 11937 transfer_engine_impl.cpp:219] "
RDMA = GLOG + "Using RDMA transport (RoCE/iWARP)"
DEVICE = GLOG + "RDMA device: mlx5_3, LID: 7, GID: (GID_Index 0) fe:80"


def heard(*lines):
    clues = Clues()
    for line in lines:
        clues.hear(line)
    return clues


def table(lane, memory="cuda/GPU0 to cuda/dev[0]", scope="intra-node", pid=1, old=False):
    title = f"5899ecbf-0263 {scope} cfg#1"
    operation = f"remote memory write by ucp_put*(multi) from {memory}"
    head = [f"{title} | {operation}"] if old else [title, operation, "Range | Description | Config"]
    rows = [*head, "0..2K | short | tcp/lo", f"2049..inf | zero-copy | {lane}"]
    return [f"[1798209288.955560] [vm:{pid}:3]   | {row}   |" for row in rows]


def by_ucx(*lines, device="cuda", moved=None):
    return judge("nixl", device, heard(*lines), Clues(), moved)


@pytest.mark.parametrize(
    ("prefill", "decode", "transport"),
    [
        ([TCP], [TCP], "tcp"),
        ([DEVICE, RDMA], [RDMA], "rdma"),
        ([GLOG + "installTransport, type=rdma"], [], "rdma"),
        ([GLOG + "Using Intra-Node NVLink transport (MC_INTRANODE_NVLINK set)"], [], "nvlink"),
        ([RDMA], [TCP], "unknown"),
        ([RDMA, TCP], [RDMA, TCP], "unknown"),  # ranks that disagree
        ([DEVICE, GLOG + "Using RDMA transport for RPC communication"], [], "unknown"),
        (["a prompt that says installTransport, type=rdma"], [], "unknown"),
    ],
)
def test_mooncake(prefill, decode, transport):
    for moved in (None, {"mlx5_3": 0}, {"mlx5_3": 1 << 20}):
        assert (
            judge("mooncake", "cuda", heard(*prefill), heard(*decode), moved).transport == transport
        )


def test_the_evidence_quotes_the_log_and_the_counters():
    verdict = judge("mooncake", "cuda", heard(DEVICE, RDMA), heard(RDMA), {"mlx5_3": 4096, "b": 0})
    assert verdict.evidence == (
        "Mooncake on both workers logged `Using RDMA transport (RoCE/iWARP)` and opened mlx5_3; "
        "mlx5_3 sent 4,096 bytes during the probe"
    )
    assert "may be another's" in by_ucx(moved={"mlx5_3": 4096}).evidence


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("lane", "transport"),
    [
        ("cuda_ipc/cuda", "nvlink"),
        ("50% on rc_mlx5/mlx5_0:1/path0 and 50% on rc_mlx5/mlx5_1:1/path0", "rdma"),
        ("rc_mlx5/mlx5_0:1 50% on path0 and 50% on path1", "rdma"),
        ("cuda_copy/cuda, tcp/eth0", "tcp"),
        ("novel/device", "unknown"),
    ],
)
def test_ucx_is_judged_by_its_largest_writes(lane, transport, old):
    assert by_ucx(*table(lane, old=old)).transport == transport


def test_ucx_tables_for_other_memory_or_for_itself_do_not_count():
    host = table("cma/memory", "host memory to host")
    others = [*host, *table("tcp/lo", "host memory to cuda"), *table("tcp/lo", scope="self")]
    assert by_ucx(*others).transport == "unknown"
    assert by_ucx(*others, *table("cuda_ipc/cuda")).transport == "nvlink"
    assert by_ucx(*others, device="cpu").transport == "shm"


def test_the_tables_of_two_ranks_may_interleave():
    one, other = table("cuda_ipc/cuda"), table("tcp/lo", "host memory to host", pid=2)
    lines = [line for pair in zip(one, other, strict=True) for line in pair]
    assert by_ucx(*lines).transport == "nvlink"


def test_peers_that_differ_cannot_be_told_apart():
    verdict = by_ucx(*table("cuda_ipc/cuda"), *table("tcp/lo"))
    assert (verdict.transport, "cuda_ipc/cuda, tcp/lo" in verdict.evidence) == ("unknown", True)


def test_clues_stop_growing():
    def size(count):
        tables = ([*table(f"tcp/e{n}", pid=n), table("", pid=n)[0]] for n in range(1000, count))
        devices = (DEVICE.replace("mlx5_3", f"d{n}") for n in range(1000, count))
        return len(repr(vars(heard(*(line for each in tables for line in each), *devices))))

    assert size(1100) == size(1400)


@pytest.mark.parametrize("writer", ["[host:7    :2]", "[host:5366 :2]", "[host:4194304:2]"])
def test_ucx_is_understood_however_it_pads_a_pid(writer):
    clues = Clues()
    for row in (
        "| c2ae4e58 intra-node cfg#1 |",
        "| remote memory write by ucp_put* from host memory to host |",
        "| 0..inf | zero-copy   | cma/memory |",
    ):
        clues.hear(f"[1798280607.781025] {writer}   {row}")
    assert judge("nixl", "cpu", clues, Clues(), None).transport == "shm"
