"""The cache of imports, tried on a stand-in for Mooncake that counts how often it is imported."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT

from pdserve.child.inspect_engine import describe
from pdserve.engine import inspection


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    package, count = tmp_path / "site/mooncake", tmp_path / "count"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(f"open({str(count)!r}, 'a').write('x')")
    (package / "engine.py").touch()
    env = {"PYTHONPATH": f"{package.parent}:{ROOT}", "PYTHONDONTWRITEBYTECODE": "1"}
    return package, lambda *_: inspection.import_error("mooncake", env), count.read_text


def test_runs_together_import_once_until_the_installation_changes(backend):
    package, ask, imports = backend
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, range(3))) == [None] * 3
    assert imports() == "x"
    (package / "engine.py").write_text("raise ImportError('libnuma.so.1')")
    os.utime(package.parent, (0, 0))
    assert ask() == "ImportError: libnuma.so.1"
    (package / "engine.py").write_text("")
    assert ask() is None  # a failure is never remembered


def test_a_damaged_or_unwritable_cache_costs_only_time(backend, tmp_path, monkeypatch):
    _, ask, imports = backend
    ask()
    next(tmp_path.glob("cache/pdserve/*.json")).write_text('{"format": 1, "ans')
    assert ask() is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "count"))
    assert (ask(), imports()) == (None, "xxx")


def test_a_crash_is_no_answer(backend):
    package, ask, _ = backend
    (package / "engine.py").write_text("import os; os._exit(7)")
    with pytest.raises(inspection.InspectionError, match="status 7"):
        ask()


def test_a_flag_that_is_registered_only_to_be_rejected_is_marked():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--kept").error_message = None  # deprecated, but it still starts
    parser.add_argument("--gone", nargs="?").error_message = "use --kept"
    assert [flag.get("removed") for flag in describe(parser)] == [None, "use --kept"]
