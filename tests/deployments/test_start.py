import os
import socket

import pytest
from support import family, serve, survivors

from pdserve import StartError, UsageError
from pdserve.host import gpus
from pdserve.host.extras import install_command


def failure(folder, **keys):
    before = family(os.getpid())
    with pytest.raises(StartError) as caught, serve(folder, **keys):
        pass
    assert survivors(family(os.getpid()) - before) == []
    return str(caught.value)


def test_the_first_to_fail_is_named_with_its_real_error(tmp_path):
    late = {"args": ["--sim-start-seconds", 600, "--sim-fault", "crash"]}
    error = failure(tmp_path, prefill=late, decode={"args": ["--sim-fault", "crash"]})
    assert error.startswith("decode-0 was killed by SIGKILL: RuntimeError: simulated crash\n")
    assert "error [unknown-error]" in error


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("broken-kv", "no answer for 1 s"),
        ("failing-kv", "simulated fault"),
        ("corrupt-kv", "wrong text"),
    ],
)
def test_healthy_workers_with_a_bad_kv_path_never_become_ready(tmp_path, fault, cause):
    timeouts = {"proof": 1} if fault == "broken-kv" else {}
    error = failure(tmp_path, decode={"args": ["--sim-fault", fault]}, timeouts=timeouts)
    assert error.startswith("the KV path prefill-0 -> decode-0 is broken")
    assert cause in error


@pytest.mark.parametrize(
    ("fault", "limit"), [("stall", "timeouts.stall"), ("spin", "timeouts.cpu_only")]
)
def test_a_start_without_progress_is_given_up(tmp_path, fault, limit):
    alone = {"prefill": None, "decode": None, "direct": {"args": ["--sim-fault", fault]}}
    error = failure(
        tmp_path, **alone, timeouts={"stall": 2, "cpu_only": 600 if fault == "stall" else 3}
    )
    assert error.startswith("direct-0 ")
    assert limit in error


def test_a_slow_start_that_makes_progress_outlasts_the_time_out(tmp_path):
    with serve(tmp_path, decode={"args": ["--sim-start-seconds", 4]}, timeouts={"stall": 2}) as up:
        assert up.status().state == "ready"


def test_a_router_that_cannot_start_is_named(tmp_path):
    error = failure(tmp_path, router={"port": 0, "args": ["--no-such-flag"]})
    assert error.startswith("router exited with code 2")
    assert "--no-such-flag" in error.splitlines()[0]


def test_a_port_in_use_is_refused_with_its_holder(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = failure(tmp_path, ports={"decode": port})
    assert f"port {port}, for decode-0, is in use by pid {os.getpid()}" in error


def test_cuda_without_a_gpu_does_not_fall_back_to_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_installed", lambda: 0)
    assert "no GPU is visible" in failure(tmp_path, engine="sglang")


def test_a_missing_engine_gives_the_install_command(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['sglang'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    error = failure(tmp_path, engine="sglang", device="cpu", model=str(tmp_path))
    assert error.startswith("preflight refuses:\nerror [engine-missing]")
    assert install_command("sglang", "nixl") in error


def test_a_missing_model_folder_is_bad_input(tmp_path):
    deployment = serve(tmp_path, engine="sglang", device="cpu", model="./nowhere")
    with pytest.raises(UsageError, match="cannot read the model"), deployment:
        pass
