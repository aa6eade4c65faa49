import importlib.metadata
import json
import shlex
import sys

import pytest

from pdserve.host import extras

PIP = [sys.executable, "-m", "pip", "install"]
UV = ["uv", "pip", "install", "--python", sys.executable]
METADATA = """\
Name: pdserve
Version: 1
Requires-Dist: httpx>=0.28
Requires-Dist: s3fs>=2025; extra == 's3'
Requires-Dist: ray; sys_platform == "linux" and extra == "ray"
Requires-Dist: other; extra == 's3-other'
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    def ask(origin, *, installer="pip", pip=True, uv=True):
        record, tools = tmp_path / "pdserve-1.dist-info", tmp_path / "bin"
        record.mkdir()
        tools.mkdir()
        (record / "METADATA").write_text(METADATA)
        (record / "INSTALLER").write_text(f"{installer}\n")
        if origin:
            (record / "direct_url.json").write_text(json.dumps(origin))
        if uv:
            (tools / "uv").touch(0o755)
        installed = importlib.metadata.Distribution.at(record)
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(tools))
            patch.setattr(importlib.metadata, "distribution", lambda _: installed)
            patch.setattr(importlib.util, "find_spec", lambda _: pip or None)
            return shlex.split(extras.install_command("s3", "ray"))

    return ask


def test_an_editable_checkout_stays_editable(command, tmp_path):
    (folder := tmp_path / "it's $here").mkdir()
    origin = {"url": folder.as_uri(), "dir_info": {"editable": True}}
    assert command(origin) == [*PIP, "-e", f"{folder}[s3,ray]"]


def test_a_checkout_made_by_make_uses_its_own_uv(command, tmp_path):
    (uv := tmp_path / ".tools/bin/uv").parent.mkdir(parents=True)
    uv.touch(0o755)
    origin = {"url": tmp_path.as_uri(), "dir_info": {"editable": True}}
    words = command(origin, installer="uv", pip=False, uv=False)
    assert words == [str(uv), *UV[1:], "-e", f"{tmp_path}[s3,ray]"]


def test_a_wheel_is_named_by_its_file(command, tmp_path):
    (wheel := tmp_path / "pdserve-1-py3-none-any.whl").touch()
    words = command({"url": wheel.as_uri(), "archive_info": {}}, installer="uv")
    assert words == [*UV, f"pdserve[s3,ray] @ {wheel.as_uri()}"]


def test_git_is_held_to_the_installed_commit(command):
    vcs = {"vcs": "git", "commit_id": "abc123", "requested_revision": "main"}
    origin = {"url": "ssh://git@example.org/x.git", "vcs_info": vcs, "subdirectory": "py"}
    url = "git+ssh://git@example.org/x.git@abc123#subdirectory=py"
    assert command(origin) == [*PIP, f"pdserve[s3,ray] @ {url}"]


@pytest.mark.parametrize(
    "origin",
    [
        None,
        {"url": "file:///gone/pdserve.whl", "archive_info": {}},
        {"url": "file:///", "dir_info": {}},
    ],
    ids=["an index", "a deleted wheel", "a folder that may have changed"],
)
def test_without_a_sure_source_the_packages_are_named(command, origin):
    assert command(origin) == [*PIP, "s3fs>=2025", "ray"]


def test_with_no_installer_at_all_pip_is_bootstrapped(command):
    words = command(None, installer="uv", pip=False, uv=False)
    assert words == [sys.executable, "-m", "ensurepip", "&&", *PIP, "s3fs>=2025", "ray"]
