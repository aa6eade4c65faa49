"""Real kernels, built as on a host that has a driver and no CUDA toolkit."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import ROOT, write_topology

import pdserve
from pdserve.allocation.allocator import dry_run
from pdserve.engine import toolkit
from pdserve.host import discovery, host_file

PACKAGES = Path(sysconfig.get_path("purelib")).resolve()
TOOLS = ("sh", "gcc", "g++", "c++", "as", "ld", "which", "uname")
# In a mount namespace of its own, an empty folder covers each toolkit of the machine.
COVER = """for home in /usr/local/cuda*/; do
    [ ! -d "$home" ] || "$0" -t tmpfs none "$home" || exit
done
exec "$@"
"""


def covered():
    """Empty where namespaces are forbidden. PATH and the list of what was read still tell."""
    unshare, mount = shutil.which("unshare"), shutil.which("mount")
    argv = [unshare, "--map-root-user", "--mount", "sh", "-c", COVER, mount]
    works = (
        unshare and mount and not subprocess.run([*argv, "true"], capture_output=True).returncode
    )
    return argv if works else []


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    for name in ("bin", "driver"):
        (folder / name).mkdir()
    for tool in TOOLS:
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    driver = ["gcc", "-shared", "-x", "c", os.devnull, "-o", folder / "driver/libcuda.so.1"]
    subprocess.run(driver, check=True)
    env = {
        "HOME": str(folder),
        "PATH": f"{sysconfig.get_path('scripts')}:{folder / 'bin'}",
        "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
    }
    cover, script = covered(), Path(__file__).with_name("kernel_builder.py")
    run = subprocess.run(
        [*cover, sys.executable, script, folder], env=env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-4000:]
    return json.loads(run.stdout.splitlines()[-1]) | {"folder": folder, "covered": bool(cover)}


def test_the_machines_own_toolkit_is_hidden_and_none_of_it_is_read(built):
    assert built["nvcc"] is None
    assert not (built["covered"] and built["usual"])
    assert Path(built["home"], "bin/nvcc").resolve().is_relative_to(PACKAGES)
    names = ("cuda_runtime.h", "curand_kernel.h", "host_config.h")
    of_cuda = [path for path in map(Path, built["headers"]) if path.name in names]
    assert {path.name for path in of_cuda} == set(names)
    assert built["runtimes"]
    assert all(Path(path).is_relative_to(PACKAGES) for path in (*of_cuda, *built["runtimes"]))


def test_the_installed_compiler_builds_for_preflight_sglang_and_flashinfer(built):
    assert (built["trial"], built["sglang"]) == ("None", True)
    assert any(header.endswith("flashinfer/math.cuh") for header in built["headers"])
    assert Path(built["library"]).read_bytes().startswith(b"\x7fELF")


def test_a_kernel_outlasts_a_killed_build_and_the_loss_of_our_cache(built):
    assert (built["killed"], built["rebuilt"]) == (-signal.SIGKILL, False)
    kept = built["folder"] / ".cache/sglang"  # where the docs say they are
    assert Path(built["library"]).is_relative_to(kept)
    assert list(kept.glob("jit/**/*.so"))


def test_the_dry_run_shows_a_toolkit_that_is_there(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "long-gone"))
    monkeypatch.setattr(toolkit, "_USUAL_HOME", tmp_path / "nowhere")
    path = write_topology(tmp_path, engine="sglang", model=str(tmp_path))
    workers = [
        p for p in dry_run(pdserve.load_topology(path)).describe()["processes"] if p["gpu_ids"]
    ]
    (home,) = {Path(worker["env"]["CUDA_HOME"]) for worker in workers}
    assert home.is_relative_to(tmp_path / "pdserve")
    assert toolkit.defect(home) is None


def test_a_host_that_cannot_compile_is_refused_before_any_download(cli, tmp_path, monkeypatch):
    cards = host_file.read(ROOT / "tests/hosts/nvswitch.json")
    monkeypatch.setattr(discovery, "discover", lambda: cards)
    keys = {"model": "org/model", "transfer": {"backend": "mooncake"}}
    path = write_topology(tmp_path, engine="sglang", env={"CUDA_HOME": str(tmp_path)}, **keys)
    with socket.socket() as hub:  # one that is down draws only a warning
        hub.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "*")
        deployment = pdserve.serve(pdserve.load_topology(path))
        with pytest.raises(pdserve.StartError) as refusal, deployment:
            pass
    assert re.findall(r"error \[(.+?)\]", str(refusal.value)) == ["compiler-missing"]
    logs = {log.stem for log in (tmp_path / "home").rglob("*.log")}
    assert "model" not in logs
    assert logs
