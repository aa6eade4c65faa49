import sys

import pytest


@pytest.mark.parametrize("chosen", [None, "another_platform"])
def test_the_sglang_plugin_is_inert_unless_chosen(monkeypatch, chosen):
    from pdserve.child import cpu_plugin

    monkeypatch.setenv("SGLANG_PLATFORM", chosen or "")
    monkeypatch.setitem(sys.modules, "sglang", None)  # so that touching it raises
    assert (cpu_plugin.platform(), cpu_plugin.hooks()) == (None, None)
