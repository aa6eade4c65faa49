"""NIXL between two processes on one card, set up as SGLang does it."""

import importlib.util

import pytest
from gpu_rig import eventually

from pdserve.engine import transport

PIECE = 512


@pytest.fixture
def pair(card, start):
    if not importlib.util.find_spec("nixl"):
        pytest.skip("NIXL is not installed; the `nixl` extra has it")

    def pair(**env):
        prefill, decode = (start(**transport.log_env("nixl"), **env) for _ in range(2))
        prefill("allocate", 2 * card.pieces * PIECE, True)
        prefill("register")
        alone = card.used()
        address = decode("allocate", card.pool)
        prefill("meet", decode("register"))

        def write(pieces, size, stride):
            seconds = prefill("write", address, pieces, size, stride)
            decode("await_write")
            for piece in {0, pieces // 2, pieces - 1}:
                expected = [(piece * stride + size - back) % 251 for back in (2, 1)]
                assert decode("read", (piece + 1) * size - 2, 2) == expected
            return seconds

        return prefill, decode, write, alone

    return pair


def verdict(card, prefill):
    clues = transport.Clues()
    for line in prefill.log.read_text(errors="replace").splitlines():
        clues.hear(line)
    return transport.judge("nixl", card.device, clues, transport.Clues(), None)


def test_ucx_s_tables_name_the_transport_and_small_pieces_arrive(card, pair):
    prefill, _, write, _ = pair()
    size = card.pieces * PIECE
    write(1, size, size)  # connects
    scattered, whole = write(card.pieces, PIECE, 2 * PIECE), write(1, size, size)
    named = eventually(lambda: verdict(card, prefill).transport != "unknown", 5)
    assert named, prefill.log.read_text(errors="replace")[-4000:]
    print(verdict(card, prefill).evidence)
    print(f"{card.pieces:,} pieces take {scattered:.3f} s, and one as large {whole:.4f} s")


@pytest.mark.parametrize(("cache", "pinned"), [("y", True), ("n", False)])
def test_ucx_s_cache_is_what_keeps_a_dead_decode_s_pool(card, pair, cache, pinned):
    prefill, decode, write, alone = pair(UCX_CUDA_IPC_CACHE=cache)
    write(1, card.pieces * PIECE, 0)
    if "cuda_ipc" not in (evidence := verdict(card, prefill).evidence):
        pytest.skip(f"nothing is mapped: {evidence}")
    decode.kill()
    freed = card.frees(alone + card.pool // 2, 10)
    print(f"UCX_CUDA_IPC_CACHE={cache}: {(card.used() - alone) >> 20} MiB are left")
    assert freed != pinned
