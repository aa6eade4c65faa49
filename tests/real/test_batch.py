"""Batches on real SGLang."""

import pytest
from batch_cluster import PDSERVE, nodes
from batch_support import DIRECT, jsonl, parsed, row, texts
from support import REAL, Cli, write_topology

PROMPTS = ["The three primary colours are", "One, two, three,", "Paris is", "def main():"]
ALONE = REAL | DIRECT | {"args": ["--dtype", "float32"]}


def requests(folder, *more):
    greedy = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    rows = [row(number, prompt=prompt, **greedy) for number, prompt in enumerate(PROMPTS * 4)]
    (folder / "in.jsonl").write_text(jsonl([*rows, *more]))
    return folder / "in.jsonl"


@pytest.fixture(scope="module")
def on_one_host(tmp_path_factory, two_layer_model):
    cli = Cli(folder := tmp_path_factory.mktemp("batch"))
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "ignore_eos": True}
    source = requests(
        folder,
        {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        row("long", prompt="word " * 10_000),
    )
    topology = cli.topology(**ALONE | {"model": two_layer_model})
    cli.run("batch", "run", source, "-o", folder / "out.jsonl", "--topology", topology)
    return (folder / "out.jsonl").read_text().splitlines()


def test_each_row_gets_its_own_answer_or_the_engine_s_error(on_one_host):
    answers = [text for _, text in texts("\n".join(on_one_host[:16]))]
    assert answers == answers[:4] * 4
    assert len(set(answers)) == 4
    chat, too_long = parsed("\n".join(on_one_host[16:]))
    assert chat["response"]["body"]["usage"]["completion_tokens"] == 3
    assert (too_long["custom_id"], too_long["error"]["code"]) == ("rlong", "http_400")


def test_a_replica_across_two_nodes_gives_the_same_text(on_one_host, two_layer_model, tmp_path):
    topology = write_topology(tmp_path, **ALONE | {"model": two_layer_model, "direct": {"tp": 2}})
    run = (PDSERVE, "batch", "run", requests(tmp_path), "-o", tmp_path / "out.jsonl")
    run += ("--topology", topology, "--ray", "auto", "--nodes-per-replica", 2)
    with nodes(tmp_path) as cluster:
        both = [cluster.node(index, 2, "--", *run) for index in range(2)]
        assert [node.wait(800) for node in both] == [0, 0], cluster.log(0) + cluster.log(1)
    assert texts((tmp_path / "out.jsonl").read_text()) == texts("\n".join(on_one_host[:16]))
