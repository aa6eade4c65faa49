"""Builds kernels as a worker would, and prints what went into them as JSON."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from pdserve.engine import toolkit

SOURCE = """
#include <curand_kernel.h>
#include <cuda/std/limits>
#include <flashinfer/math.cuh>
__global__ void draw(float* out) {
  curandStatePhilox4_32_10_t state;
  curand_init(0, 0, 0, &state);
  *out = flashinfer::math::ptx_exp2(curand_uniform(&state));
}
"""


def kill_halfway(spec):
    if (pid := os.fork()) == 0:
        os.setsid()
        spec.build(need_lock=True)
        os._exit(0)
    builder = psutil.Process(pid)
    while builder.status() != psutil.STATUS_ZOMBIE:
        family = builder.children(recursive=True)
        if list(spec.build_dir.glob("build.ninja")) and len(family) >= 3:  # ninja, nvcc, a stage
            for process in (builder, *family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
            break
        time.sleep(0.01)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(folder):
    report = {"nvcc": shutil.which("nvcc"), "usual": toolkit.release(toolkit._USUAL_HOME)}
    toolkit._USUAL_HOME = folder / "nowhere"  # for a machine on which it cannot be covered
    with_driver = {**os.environ, "LD_LIBRARY_PATH": str(folder / "driver")}
    os.environ.update(toolkit.environment(with_driver))
    report["home"] = os.environ["CUDA_HOME"]
    report["trial"] = repr(toolkit.trial(os.environ))

    import sglang  # noqa: F401 - first, as in a worker: it moves the others' caches
    import torch
    from flashinfer.jit import gen_jit_spec
    from sglang.kernels.jit.utils import arch
    from sglang.kernels.ops.activation.activation import activation_module

    with arch.override_jit_cuda_arch(9, 0):
        report["sglang"] = callable(activation_module(torch.bfloat16).run_activation)

    (folder / "draw.cu").write_text(SOURCE)
    spec = gen_jit_spec("draw", [folder / "draw.cu"])
    report["killed"] = kill_halfway(spec)
    spec.build(need_lock=True)
    built = spec.jit_library_path.stat().st_mtime_ns

    shutil.rmtree(report["home"])
    toolkit.restore(with_driver | {"CUDA_HOME": report["home"]})
    spec.build(need_lock=True)
    report["rebuilt"] = spec.jit_library_path.stat().st_mtime_ns != built
    report["library"] = str(spec.jit_library_path)

    deps = subprocess.check_output(["ninja", "-C", spec.build_dir, "-t", "deps"], text=True)
    headers = [line.strip() for line in deps.splitlines() if line.startswith(" ")]
    report["headers"] = sorted({os.path.realpath(header) for header in headers})
    maps = Path("/proc/self/maps").read_text().split()
    report["runtimes"] = sorted({word for word in maps if "libcudart" in word})
    print("\n" + json.dumps(report), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
