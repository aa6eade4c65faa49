from pdserve.cluster.documents import private
from pdserve.cluster.rank import RankInfo, allocate_rank


def direct(tp, **keys):
    return {"model": "m", "direct": {"tp": tp}, "gpu_budget": 64} | keys


def test_a_rank_holds_its_share_and_is_told_of_the_whole(monkeypatch):
    monkeypatch.delenv("SGLANG_HOST_IP", raising=False)
    document = private(direct(16, engine="simulated", args="--enable-dp-attention --dp-size 2"))
    with allocate_rank(document, RankInfo(1, 2, "127.0.0.3", "127.0.0.2:9")) as allocation:
        spec = allocation.process("direct-0")
    flags = ("--tp-size", "--nnodes", "--node-rank", "--dist-init-addr")
    assert [spec.argv[spec.argv.index(f) + 1] for f in flags] == ["16", "2", "1", "127.0.0.2:9"]
    assert (spec.gpu_ids, spec.env["SGLANG_HOST_IP"]) == (tuple(range(8)), "127.0.0.3")
