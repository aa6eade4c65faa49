"""Builds FlashInfer's whole sampling module with the installed compiler, then again from its cache.

The first sampled request waits for this build. It needs no GPU:
`python bench/kernels.py [ARCH]`, with 8.0 for an A100, 9.0a for an H100 or 10.0a for a B200.
"""

import os
import resource
import subprocess
import sys
import time

import harness

from pdserve.engine import toolkit
from pdserve.process.spec import search_path


def build(spec):
    """CPU seconds of the compilers, and seconds on the clock."""
    before, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    spec.build(need_lock=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, time.monotonic() - began


def main(arch="9.0a"):
    with harness.scratch() as folder:
        driver = ["gcc", "-shared", "-x", "c", os.devnull, "-o", folder / "libcuda.so.1"]
        subprocess.run(driver, check=True)  # an empty one is enough to link with
        os.environ.update(
            XDG_CACHE_HOME=str(folder),
            FLASHINFER_WORKSPACE_BASE=str(folder),
            FLASHINFER_CUDA_ARCH_LIST=arch,
            PATH=search_path(),
        )
        home = toolkit.link_wheels({"LD_LIBRARY_PATH": str(folder)})
        if not home or toolkit.defect(home):
            sys.exit("error: the `sglang` extra's compiler is not installed. Run `make install`.")
        os.environ["CUDA_HOME"] = str(home)
        from flashinfer.jit.sampling import gen_sampling_module

        spec = gen_sampling_module()
        cold, warm = build(spec), build(spec)
        size = spec.jit_library_path.stat().st_size / 2**20
        print("nvcc {}.{}".format(*toolkit.release(home)), f"for {arch}: {size:.1f} MiB")
        for name, (cpu, clock) in (("first build", cold), ("from the cache", warm)):
            print(f"{name}: {cpu:.1f} CPU seconds, {clock:.1f} s")
        harness.verdict("CPU time from the cache, to the first build's", warm[0] / cold[0], 0.01)


if __name__ == "__main__":
    main(*sys.argv[1:])
