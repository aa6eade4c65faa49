"""Programs written against the release keep working."""

import pytest
import released_interface
from released_interface import HERE

pytestmark = pytest.mark.slow


def test_all_that_was_released_is_still_there_and_nothing_more_is_required(tmp_path, monkeypatch):
    monkeypatch.setenv("PDSERVE_HOME", str(tmp_path / "home"))
    released = set((HERE / "released/interface.txt").read_text().splitlines())
    today = released_interface.today(tmp_path)

    assert [line for line in sorted(released - today) if not line.startswith("required ")] == []
    added = (line.split(" ", 1) for line in sorted(today - released))
    required = [rest.rpartition(" ") for kind, rest in added if kind == "required"]
    known = {line.split(" ", 1)[1] for line in released if line.startswith(("name ", "command "))}
    assert [(owner, what) for owner, _, what in required if owner in known] == []
