"""A topology plus this host's facts gives the exact processes. `up` and its dry run share it."""

import os
import secrets
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from pdserve.engine import command, install, model
from pdserve.engine.command import Setting, WorkerPorts
from pdserve.errors import StartError, UsageError
from pdserve.host import gpus
from pdserve.host.ports import PortBook
from pdserve.host.spec import ProcessSpec, python_module
from pdserve.router.command import METRICS_PORT, ROUTER, router_process
from pdserve.topology import reserved
from pdserve.topology.model import (
    DEFAULT_PORT_BASES,
    LOOPBACK,
    Role,
    SingleNodeTopology,
    WorkerSpec,
    http_url,
)


class Plan:
    """Close it to release its ports. A dry run reserves none and asks nothing of the host."""

    def __init__(self, topology: SingleNodeTopology, *, dry_run: bool = False) -> None:
        self.topology = topology
        self.workers = {worker.worker_id: worker for worker in topology.workers}
        self.warnings: list[str] = []
        self.model_folder = model.local_folder(topology)
        self.router_key = secrets.token_urlsafe(32)
        self._dry_run = dry_run
        self._setting = Setting(
            executable=install.executable(),
            backend=install.choose_backend(topology),
            gpus=self._gpus(),
            cpus=tuple(sorted(os.sched_getaffinity(0))),
            inherited=dict(os.environ),
        )
        self.transport = command.transport(topology, self._setting.backend)
        self._router_host = _address(topology.router_host)
        self._warn()
        if not dry_run:
            if missing := install.missing(topology, self._setting.backend):
                raise StartError("\n".join(missing))
            if self.model_folder:
                model.require(topology, self.model_folder)
        self._book = PortBook(reserve=not dry_run, scatter=topology.router_port == 0)
        try:
            self._assign_ports()
        except BaseException:
            self.close()
            raise

    def _gpus(self) -> tuple[str, ...]:
        topology = self.topology
        assumed = tuple(map(str, range(topology.total_gpu_budget)))
        if topology.device != "cuda" or topology.engine != "sglang":
            return assumed
        visible = gpus.visible()
        highest = max(gpu for worker in topology.workers for gpu in worker.gpu_ids)
        if highest < len(visible):
            return tuple(visible)
        masked = gpus.inherited_mask(os.environ) is not None
        if self._dry_run and not (masked and visible):
            self.warnings.append(f"{len(visible)} GPUs are visible here; assuming {len(assumed)}")
            return assumed
        mask = f" (CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']})" if masked else ""
        if not visible:
            raise StartError(
                f"no GPU is visible{mask}\n  Check `nvidia-smi`. With no GPU, `--engine simulated` "
                "rehearses any topology, and `--device cpu` serves a small model."
            )
        raise UsageError(
            f"the topology uses GPU {highest}, but only {len(visible)} are visible{mask}\n"
            f"  GPU ids count from 0 within the visible ones. Use ids up to {len(visible) - 1}."
        )

    def _warn(self) -> None:
        topology = self.topology
        if not (self._router_host.startswith("127.") or self._router_host == "::1"):
            self.warnings.append(f"anyone who can reach {topology.router_host} can use the model")
        if topology.engine != "sglang" or not topology.prefill_workers:
            return
        rdma = any(Path("/sys/class/infiniband").glob("*"))
        if self._setting.backend == "mooncake" and self.transport == "unknown" and not rdma:
            self.warnings.append("this host has no RDMA device, so Mooncake may use TCP")
        choice = (topology.device, topology.transfer_backend, self._setting.backend)
        if choice == ("cpu", "auto", "nixl"):
            self.warnings.append("Mooncake does not load; using NIXL, which spins when idle")

    def _assign_ports(self) -> None:
        """Ports that were asked for come first, so that no picked port takes one."""
        topology, refusals = self.topology, []

        def claim(user: str, host: str, port: int, key: str) -> int:
            if self._dry_run:
                self._book.exclude(port)
            elif why := self._book.claim(host, port):
                refusals.append(f"port {port}, for {user}, {why}. Free it or change `{key}`.")
            return port

        def asked(worker: WorkerSpec, port: int | None, base: str) -> int | None:
            left_to_us = port == DEFAULT_PORT_BASES[base] + worker.ordinal
            if port is None or (left_to_us and topology.router_port == 0):
                return None
            return claim(worker.worker_id, worker.host, port, f"ports.{base}")

        port = topology.router_port
        port = port and claim("the router", self._router_host, port, "router.port")
        fixed = [
            (w, asked(w, w.port, w.role), asked(w, w.bootstrap_port, "bootstrap"))
            for w in topology.workers
        ]
        if refusals:
            raise StartError("\n".join([*refusals, "  `router: {port: 0}` takes free ports."]))
        pick = self._book.pick
        self._router_port = port or pick()
        self._metrics_port = pick(prefer=METRICS_PORT if port else None)
        self.ports = {
            worker.worker_id: WorkerPorts(
                http=http or pick(),
                nccl=pick(),
                bootstrap=bootstrap or (pick() if worker.role is Role.PREFILL else None),
                dp_attention=pick(length=command.DP_ATTENTION_PORTS)
                if reserved.uses_dp_attention(topology.args_for(worker.role))
                else None,
            )
            for worker, http, bootstrap in fixed
        }

    def renew_bootstrap_port(self, id_: str) -> None:
        """A decode remembers a prefill by this port, and hangs if a new process answers on it."""
        if id_ in self.ports and (old := self.ports[id_].bootstrap):
            self.ports[id_] = replace(self.ports[id_], bootstrap=self._book.pick())
            self._book.release(old)

    def url(self, id_: str) -> str:
        if id_ == ROUTER:
            return http_url(self._router_host, self._router_port)
        return http_url(self.workers[id_].host, self.ports[id_].http)

    @property
    def metrics_url(self) -> str:
        return f"{http_url(LOOPBACK, self._metrics_port)}/metrics"

    def process(self, id_: str) -> ProcessSpec:
        if id_ != ROUTER:
            return command.worker_process(
                self.topology, self.workers[id_], self.ports[id_], self._setting, self.model_folder
            )
        return router_process(
            self.topology,
            host=self._router_host,
            port=self._router_port,
            metrics_port=self._metrics_port,
            key=self.router_key,
            inherited=self._setting.inherited,
        )

    def preloaders(self) -> dict[str, ProcessSpec]:
        """By worker, the process that imports SGLang for it, if any. SGLang reads many variables
        as it is imported, so workers share one only if their environments are equal.
        """
        if self.topology.launcher == "fork":
            role, argv = "fork-server", python_module("pdserve.child.fork_server")
        elif self.topology.spare:
            inner = max(worker.tp_size for worker in self.topology.workers) + 1  # the detokenizer
            role, argv = "spare", python_module("pdserve.child.spare", str(inner))
        else:
            return {}
        shared: dict[object, ProcessSpec] = {}
        found = {}
        for id_ in self.workers:
            worker = self.process(id_)
            spec = ProcessSpec(f"{role}-{len(shared)}", role, argv, worker.env, worker.unset)
            found[id_] = shared.setdefault((frozenset(worker.env.items()), worker.unset), spec)
        return found

    def describe(self) -> dict[str, Any]:
        helpers = {spec.id: spec for spec in self.preloaders().values()}
        fetch = [] if self.model_folder else [model.fetch_process(self.topology)]
        return {
            "processes": [self.process(id_).masked() for id_ in (*self.workers, ROUTER)],
            "helpers": [spec.masked() for spec in (*fetch, *helpers.values())],
            "warnings": self.warnings,
        }

    def close(self) -> None:
        self._book.close()


def _address(host: str) -> str:
    """The routers bind addresses, not names."""
    if host == "localhost":
        return LOOPBACK
    try:
        return host if ":" in host else socket.gethostbyname(host)
    except OSError as error:
        raise UsageError(
            f"router.host: cannot resolve {host}: {error}\n  Use an address."
        ) from None
