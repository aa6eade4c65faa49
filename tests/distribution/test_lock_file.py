import re
import tomllib

from support import ROOT

LOCK = (ROOT / "uv.lock").read_text()


def test_it_names_public_pypi_only():
    assert set(re.findall(r"://([^/]+)/", LOCK)) == {"pypi.org", "files.pythonhosted.org"}


def test_every_part_of_the_compiler_is_of_the_runtimes_release():
    parts = {f"nvidia-cuda-{part}" for part in ("runtime", "nvcc", "crt", "cccl")} | {"nvidia-nvvm"}
    locked = [each for each in tomllib.loads(LOCK)["package"] if each["name"] in parts]
    assert {each["name"] for each in locked} == parts
    assert len({tuple(each["version"].split(".")[:2]) for each in locked}) == 1
