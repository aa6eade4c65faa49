"""A router's command line and environment."""

from collections.abc import Mapping

from pdserve.process.spec import ProcessSpec, no_proxy, python_module
from pdserve.router import arguments
from pdserve.topology import reserved
from pdserve.topology.ids import ROUTER
from pdserve.topology.model import LOOPBACK, Topology, worker_host
from pdserve.topology.templates import Kind

METRICS_PORT = 29000

# The supervisor enforces `timeouts.drain`, which can change while a router runs.
_GRACE = 7 * 86400
_MODULES = {"sglang-router": "sglang_router.launch_router", "smg": "smg.launch_router"}
# The user's own arguments replace these.
_DEFAULTS = {
    "--log-level": ["warn"],  # `info` writes two lines for every request
    "--worker-startup-check-interval": ["1"],
    "--worker-startup-timeout-secs": ["5"],  # it is only given workers that are up
    # The supervisor decides who is healthy. The router's checks take a busy worker for a dead
    # one, and its breaker shuts a good decode out for 60 s when the prefill beside it dies.
    "--disable-health-check": [],
    "--disable-circuit-breaker": [],
}


# Their own default is random on a split, or sends all who share a system prompt to one worker.
_POLICIES = {
    "sglang-router": ["--policy", "round_robin"],  # its `power_of_two` needs workers to start
    "smg": ["--policy", "power_of_two", "--power-of-two-load-metric", "least_requests"],
}


def router_process(
    topology: Topology,
    *,
    implementation: str,
    only: Kind | None,
    host: str,
    port: int,
    metrics_port: int,
    key: str,
    api_key: str | None,
    inherited: Mapping[str, str],
) -> ProcessSpec:
    """The router starts with no workers. Each is added once it is proved."""
    args = ["--host", f"[{host}]" if ":" in host else host, "--port", str(port)]
    args += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(metrics_port)]
    args += ["--shutdown-grace-period-secs", str(_GRACE)]
    env = {"PDSERVE_ROUTER_KEY": key, **no_proxy(worker_host(topology.router_host), inherited)}
    if topology.key_sources:
        env["PDSERVE_ROUTER_API_KEY"] = api_key or ""
    if implementation == "smg":
        args += ["--enable-igw", "--disable-tokenizer-autoload"]
    elif only and not only[1]:
        args += ["--pd-disaggregation"]
    one_layer_retries: dict[str, list[str]] = {"--disable-retries": []} if topology.gateway else {}
    for flag, values in (_DEFAULTS | one_layer_retries).items():
        if reserved.value_of(topology.router_args, flag) is None:
            args += [flag, *values]
    if not arguments.choose_policy(topology.router_args):
        args += _POLICIES[implementation]
    module = _MODULES[implementation]
    argv = python_module("pdserve.child.router", module, *args, *topology.router_args)
    return ProcessSpec(ROUTER, ROUTER, argv, env, ports=(port, metrics_port))
