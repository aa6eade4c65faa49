"""SGLang's own argument resolution, as it runs on a CUDA card. Only the device queries are faked.

    with Resolver("H100", tmp_path) as h100:
        h100.resolve(["--model-path", folder, "--disaggregation-mode", "decode"])["page_size"]

The folder needs a `config.json` and nothing else. SGLang fixes much as it is imported, so a card
has a process of its own, which forks for each command line.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    mib: int
    capability: tuple[int, int]
    multiprocessors: int


CARDS = {
    "A100": Card("NVIDIA A100-SXM4-80GB", 81920, (8, 0), 108),
    "H100": Card("NVIDIA H100 80GB HBM3", 81559, (9, 0), 132),
    "B200": Card("NVIDIA B200", 183359, (10, 0), 148),
}
COUNT = 8
NICS = [f"mlx5_{index}" for index in range(COUNT)]


class RefusedError(Exception):
    """SGLang would not start with this command line."""


def inventory(card):
    """The document of a host file: eight such cards on NVLink, each with a NIC beside it."""
    document = json.loads((Path(__file__).parents[1] / "hosts/nvswitch.json").read_text())
    for gpu in document["gpus"]:
        gpu |= {"name": CARDS[card].name, "memory_bytes": CARDS[card].mib << 20}
    return document


class Resolver:
    def __init__(self, card, folder):
        self.card = card
        self._log = folder / f"{card}.log"
        _fake_driver(folder)
        env = os.environ | {
            "PATH": f"{folder}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": str(folder),
            "CUDA_HOME": str(folder),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "FAKE_MIB": str(CARDS[card].mib),
            "FAKE_CAPABILITY": "{}.{}".format(*CARDS[card].capability),
        }
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._child = subprocess.Popen(
                [sys.executable, __file__, card], env=env, text=True, **pipes
            )

    def resolve(self, args, env=None):
        """Every field of SGLang's `ServerArgs`, for the words that follow `sglang serve`.

        Also `kv_dtype`, torch's name for what the KV pool would hold, and `is_mla`.
        `FAKE_MIB` in `env` is the memory of the host's smallest card.
        """
        print(json.dumps([list(map(str, args)), env or {}]), file=self._child.stdin, flush=True)
        line = self._child.stdout.readline()
        assert line, self._log.read_text()[-4000:]
        answer = json.loads(line)
        if "refused" in answer:
            raise RefusedError(answer["refused"])
        return answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.communicate()


_NVIDIA_SMI = """#!/bin/sh
case "$*" in
*memory.total*) echo "$FAKE_MIB" ;;
*compute_cap*) echo "$FAKE_CAPABILITY" ;;
*driver_version*) echo 580.82.07 ;;
*) exit 1 ;;
esac
"""


def _fake_driver(folder):
    """A `libcuda` whose every function fails with "not initialised", and an `nvidia-smi`."""
    (folder / "nvidia-smi").write_text(_NVIDIA_SMI)
    (folder / "nvidia-smi").chmod(0o755)
    packages = (
        Path(importlib.util.find_spec(n).origin).parent for n in ("sgl_kernel", "deep_gemm")
    )
    libraries = [path for package in packages for path in package.rglob("*.so")]
    wanted = subprocess.check_output(["nm", "-Du", *libraries], text=True)
    names = set(re.findall(r"\bcu[A-Z]\w+", wanted))
    source = "".join(f"int {name}(void) {{ return 3; }}\n" for name in names)
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)


def _pretend(card):
    import torch

    properties = SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.mib << 20,
        multi_processor_count=card.multiprocessors,
    )
    answers = {
        "is_available": True,
        "device_count": COUNT,
        "current_device": 0,
        "get_device_capability": card.capability,
        "get_device_name": card.name,
        "get_device_properties": properties,
        "mem_get_info": (card.mib << 20, card.mib << 20),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda._get_nvml_device_index = None  # or NVML would tell of a real card

    sysfs, isdir, listdir = "/sys/class/infiniband", os.path.isdir, os.listdir
    os.path.isdir = lambda path: path == sysfs or isdir(path)
    os.listdir = lambda path=".": NICS if path == sysfs else listdir(path)


def _resolved(args):
    from sglang.srt.arg_groups.overrides import model_config_of, use_mla_backend
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
    from sglang.srt.model_loader.weight_utils import get_quant_config
    from sglang.srt.server_args import prepare_server_args

    server_args = prepare_server_args(args)
    server_args.resolve_once()
    server_args.check_server_args()
    fields, model = server_args.resolved_dict(), model_config_of(server_args)
    # `auto` is settled later, by the model runner, from the checkpoint's quantisation.
    quant = get_quant_config(model, LoadConfig(), {}) if model.quantization else None
    _, dtype = configure_kv_cache_dtype(
        server_args_kv_cache_dtype=fields["kv_cache_dtype"],
        model=SimpleNamespace(quant_config=quant),
        model_dtype=model.dtype,
        is_draft_worker=False,
        is_dflash=False,
        speculative_draft_attention_backend=None,
    )
    name = str(dtype).removeprefix("torch.")
    return fields | {"kv_dtype": name, "is_mla": use_mla_backend(server_args)}


def _serve(card):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _pretend(CARDS[card])
    for module in ("server_args", "arg_groups.pipeline", "model_loader.weight_utils"):
        importlib.import_module(f"sglang.srt.{module}")
    for line in sys.stdin:
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                sys.exit("a resolution crashed")
            continue
        args, env = json.loads(line)
        os.environ.update(env)
        try:
            answer = _resolved(args)
        except (Exception, SystemExit):
            answer = {"refused": traceback.format_exc()}
        print(json.dumps(answer, default=str), file=answers, flush=True)
        os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
