import subprocess
import sys

import pytest

import pdserve


def test_the_public_names():
    assert sorted(dir(pdserve)) == [
        *("AdminClient", "AlreadyRunningError", "ChangeError", "ConflictError", "Deployment"),
        *("MultiModelTopology", "NotRunningError", "PdserveError"),
        *("SingleNodeTopology", "StartError", "Status", "TopologyError", "UsageError"),
        *("WorkerSpec", "__version__", "build_single_node_topology", "load_topology", "serve"),
    ]
    errors = [getattr(pdserve, name) for name in pdserve.__all__ if name.endswith("Error")]
    assert all(issubclass(error, pdserve.PdserveError) for error in errors)


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("import pdserve, pdserve.testing", {"pydantic", "typer", "aiohttp"}),
        ("import pdserve.cli", {"aiohttp", "asyncio", "psutil", "ruamel.yaml"}),
        ("import pdserve; pdserve.serve", {"torch", "sglang", "huggingface_hub"}),
    ],
)
def test_imports_stay_light(code, heavy):
    listed = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    )
    assert heavy.isdisjoint(listed.decode().split())
