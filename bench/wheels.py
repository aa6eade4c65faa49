"""Two releases of pdserve, installed in turn into a folder that comes before this checkout."""

import contextlib
import os
import shutil
import subprocess
import sys
import unittest.mock

from harness import ROOT

_UV = shutil.which("uv") or ROOT / ".tools" / "bin" / "uv"
_SOURCES = ("pdserve", "pyproject.toml", "README.md", "LICENSE")


def _run(*argv, **keys):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, **keys).stdout


def build_two(folder, commit):
    """Of that commit, and of the working tree under a later version."""
    old, new = folder / "old", folder / "new"
    old.mkdir()
    new.mkdir()
    _run("tar", "x", cwd=old, input=_run("git", "archive", commit, *_SOURCES, cwd=ROOT))
    _run("cp", "-r", *_SOURCES, new, cwd=ROOT)
    version = new / "pdserve" / "_version.py"
    version.write_text(version.read_text().rstrip().removesuffix('"') + '.post1"\n')
    for source in (old, new):
        _run(_UV, "build", "--quiet", "--wheel", "--python", sys.executable, cwd=source)
    return [next(source.glob("dist/*.whl")) for source in (old, new)]


@contextlib.contextmanager
def site(folder):
    """Yields a function that installs a wheel, and returns the version that children then see."""
    target = folder / "site"

    def install(wheel):
        options = ("--quiet", "--no-deps", "--python", sys.executable, "--target", target)
        _run(_UV, "pip", "install", *options, wheel)
        ask = "import pdserve; print(pdserve.__version__, pdserve.__file__)"
        version, path = _run(sys.executable, "-P", "-c", ask, text=True).split()
        assert path.startswith(str(target)), path
        return version

    with unittest.mock.patch.dict(os.environ, PYTHONPATH=str(target)):
        yield install
