"""Which ports the processes of one deployment take."""

from dataclasses import replace

from pdserve.engine.command import DP_ATTENTION_PORTS, WorkerPorts
from pdserve.errors import StartError
from pdserve.host import ports
from pdserve.router.command import METRICS_PORT
from pdserve.topology.model import DEFAULT_PORT_BASES, LOOPBACK, Topology, WorkerSpec

ADMIN_PORT = 29001


class PortPlan:
    """Close it to release them. A dry run reserves none, and refuses none."""

    def __init__(self, topology: Topology, router_host: str, *, dry_run: bool) -> None:
        self._book = ports.PortBook(reserve=not dry_run, scatter=topology.router_port == 0)
        self._bases = {
            key: base
            for key, base in topology.port_bases
            if topology.router_port or base != DEFAULT_PORT_BASES[key]
        }
        # Each with its host, its user and the key that sets it.
        self.fixed = [(router_host, topology.router_port, "the router", "router.port")]
        self.fixed = self.fixed if topology.router_port else []
        for worker in topology.workers:
            for key, port in ((worker.role, worker.port), ("bootstrap", worker.bootstrap_port)):
                if port and key in self._bases:
                    self.fixed.append((worker.host, port, worker.worker_id, f"ports.{key}"))
        self._unused = {port for _, port, _, _ in self.fixed} - {topology.router_port}
        if topology.admin_port:
            self.fixed.append((LOOPBACK, topology.admin_port, "the admin API", "admin.port"))
        try:
            self._claim(dry_run)
            self.router = topology.router_port or self._book.pick()
            self.metrics = self._book.pick(prefer=METRICS_PORT if topology.router_port else None)
            self.admin = topology.admin_port or self._book.pick(
                prefer=ADMIN_PORT if topology.router_port else None
            )
        except BaseException:
            self.close()
            raise

    def _claim(self, dry_run: bool) -> None:
        """Ports that were asked for come first, so that no picked port takes one."""
        refusals = []
        for host, port, user, key in self.fixed:
            if dry_run:
                self._book.exclude(port)
            elif why := self._book.claim(host, port):
                refusals.append(f"port {port}, for {user}, {why}. Free it or change `{key}`.")
        if refusals:
            raise StartError("\n".join([*refusals, "  `router: {port: 0}` takes free ports."]))

    def take(self, worker: WorkerSpec, *, bootstrap: bool, dp_attention: bool) -> WorkerPorts:
        """A worker that joins later takes the port that it would have had, if that is free."""
        return WorkerPorts(
            http=self._one(worker.role, worker.port),
            nccl=self._book.pick(),
            bootstrap=self._one("bootstrap", worker.bootstrap_port) if bootstrap else None,
            dp_attention=self._book.pick(length=DP_ATTENTION_PORTS) if dp_attention else None,
        )

    def _one(self, key: str, port: int | None) -> int:
        if key in self._bases and port in self._unused:
            self._unused.remove(port)
            return port
        return self._book.pick(prefer=port if key in self._bases else None)

    def another(self) -> int:
        return self._book.pick()

    def renew_bootstrap(self, old: WorkerPorts) -> WorkerPorts:
        """A decode remembers a prefill by this port, and hangs if a new process answers on it."""
        if not old.bootstrap:
            return old
        new = replace(old, bootstrap=self._book.pick())
        self._book.release(old.bootstrap)
        return new

    def renew_metrics(self) -> None:
        """A router that is still finishing its requests keeps its own."""
        if not ports.is_free(LOOPBACK, self.metrics):
            old, self.metrics = self.metrics, self._book.pick()
            self._book.release(old)

    def release(self, *numbers: int) -> None:
        for port in numbers:
            self._book.release(port)

    def close(self) -> None:
        self._book.close()
