"""A topology plus this host's facts gives the exact processes. `up` and its dry run share it."""

import itertools
import os
import secrets
import socket
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pdserve.diagnosis import catalogue
from pdserve.engine import command, install, model
from pdserve.engine.command import Launch, WorkerPorts
from pdserve.engine.install import Backend
from pdserve.errors import UsageError
from pdserve.host.http import fits_a_header
from pdserve.host.placement import Seat, Want
from pdserve.host.spec import ProcessSpec, python_module
from pdserve.router.command import ROUTER, router_process
from pdserve.supervisor.messages import Enlist
from pdserve.supervisor.port_plan import PortPlan
from pdserve.supervisor.recipes import Recipe, Wanted, recipe
from pdserve.supervisor.site import Site
from pdserve.supervisor.state import Kind
from pdserve.topology import reserved
from pdserve.topology.model import (
    LOOPBACK,
    Role,
    SingleNodeTopology,
    Topology,
    WorkerSpec,
    http_url,
)


@dataclass
class Worker:
    launch: Launch
    recipe: Recipe
    why: str  # it has these GPUs
    is_heir: bool = False  # of another's ports, and if all goes well of its process
    # Decodes remember a prefill by its bootstrap port, and hang if it comes back from being a
    # decode behind the same one. A running engine cannot change its port, so we lend it another.
    was_prefill: bool = False
    relay_port: int | None = None

    @property
    def spec(self) -> WorkerSpec:
        return self.launch.worker

    @property
    def bootstrap_port(self) -> int | None:
        """Where decodes find it."""
        is_prefill = self.spec.role is Role.PREFILL
        return self.relay_port or self.launch.ports.bootstrap if is_prefill else None


class Plan:
    """It follows the deployment as that changes. Close it to release its ports."""

    def __init__(
        self, topology: Topology, *, dry_run: bool = False, host_file: Path | None = None
    ) -> None:
        self.topology = topology
        self.site = Site(topology, host_file, dry_run=dry_run)
        self.warnings = list(self.site.warnings)
        self.refusal: str | None = None  # what a dry run passes over, though `up` would not
        self.workers: dict[str, Worker] = {}
        self.router_key = secrets.token_urlsafe(32)
        self.api_key = os.environ.get(topology.api_key_variable or "") or None
        # All that sglang-router, as it was started, can serve. None for smg.
        self.only: Kind | None = None
        if topology.router_implementation != "smg" and topology.models:
            self.only = topology.models[0].model_name, not topology.models[0].prefill_workers
        self._router_host = _address(topology.router_host)
        self._backends: dict[object, Backend] = {}
        self._folders: dict[object, str | None] = {}
        self._preloaders: dict[object, ProcessSpec] = {}
        self._check_exposure(dry_run)
        catalogue.known_codes(topology.waive)
        if not dry_run:
            for each in topology.models:
                if folder := self.folder(each):
                    model.require(each, folder)
        self.ports = PortPlan(topology, self._router_host, dry_run=dry_run)
        try:
            self._seat_all()
        except BaseException:
            self.close()
            raise

    def _check_exposure(self, dry_run: bool) -> None:
        topology, refusal = self.topology, None
        public = not (self._router_host.startswith("127.") or self._router_host == "::1")
        if topology.api_key_variable:
            key = self.api_key or ""
            if not (key and fits_a_header(key)):
                what = "has a character that cannot be sent in a header" if key else "is not set"
                refusal = (
                    f"router.api_key: the variable {topology.api_key_variable} {what}\n"
                    "  Export the key in it before `pdserve up`."
                )
        elif public and topology.allow_unauthenticated:
            self.warnings.append(f"anyone who can reach {topology.router_host} can use the model")
        elif public:
            refusal = (
                f"router.host: anyone who can reach {topology.router_host} could use the model\n"
                "  Set `router.api_key: $PDSERVE_API_KEY`, or `router.allow_unauthenticated: true`."
            )
        if refusal and not dry_run:
            raise UsageError(refusal)
        self.refusal = refusal

    def _seat_all(self) -> None:
        everyone = [(each, spec) for each in self.topology.models for spec in each.workers]
        wants = [
            _want(each, spec, spec.gpu_ids if spec.pinned else None) for each, spec in everyone
        ]
        seats = self.site.seat_all(self.topology, wants)
        for each, spec in everyone:
            self._enter(each, spec, seats[spec.worker_id])
        self.seating = [f"{id_}: {text}" for id_, seat in seats.items() for text in seat.warnings]
        self.warnings += self.seating
        for each in self.topology.models:
            choice = (each.device, each.engine, each.transfer_backend, self.backend(each))
            if each.prefill_workers and choice == ("cpu", "sglang", "auto", "nixl"):
                self.warnings.append("Mooncake does not load; using NIXL, which spins when idle")

    def _enter(
        self,
        each: SingleNodeTopology,
        spec: WorkerSpec,
        seat: Seat,
        ports: WorkerPorts | None = None,
    ) -> None:
        spec = replace(spec, gpu_ids=seat.gpu_ids)
        launch = Launch(self.site.with_nics(each), spec, WorkerPorts(0, 0), self.backend(each))
        made = recipe(each, spec.role, spec.tp_size)
        peers = (w.launch.origin for w in self.workers.values() if w.recipe.pool == made.pool)
        launch = model.settle(replace(launch, origin=next(peers, launch.model)), self.folder(each))
        ports = ports or self.ports.take(
            spec,
            bootstrap=spec.role is Role.PREFILL or command.can_switch(launch, self.site.setting),
            dp_attention=reserved.uses_dp_attention(each.args_for(spec.role)),
        )
        self.workers[spec.worker_id] = Worker(replace(launch, ports=ports), made, seat.why)

    def add(self, wanted: Wanted, cards: Collection[int]) -> str:
        """Returns the id of the new worker."""
        each, spec = self._next_spec(wanted)
        held = [_want(w.launch.model, w.spec, w.spec.gpu_ids) for w in self.workers.values()]
        seats = self.site.seat(self.topology, [_want(each, spec, wanted.gpu_ids)], cards, held)
        self._enter(each, spec, seats[spec.worker_id])
        return spec.worker_id

    def add_heir(self, wanted: Wanted, of: str) -> str:
        """A worker with the GPUs and the ports of another, whose process it will take over."""
        each, spec = self._next_spec(wanted)
        old = self.workers[of]
        self._enter(each, spec, Seat(old.spec.gpu_ids, f"was {of}"), old.launch.ports)
        heir = self.workers[spec.worker_id]
        heir.is_heir, heir.was_prefill = True, old.spec.role is Role.PREFILL
        heir.relay_port = self.ports.another() if old.was_prefill else None
        return spec.worker_id

    def _next_spec(self, wanted: Wanted) -> tuple[SingleNodeTopology, WorkerSpec]:
        """A model's workers keep the style of id that they began with."""
        name, role = wanted.recipe.model, wanted.recipe.role
        each = next(each for each in self.topology.models if each.model_name == name)
        like = each.workers_of(role)[0]
        siblings = (w.spec.prefix for w in self.workers.values() if w.recipe.model == name)
        bare = any(not worker.spec.prefix for worker in self.workers.values())
        prefix = next(siblings, f"{name}/" if bare else like.prefix)
        ordinal = next(n for n in itertools.count() if f"{prefix}{role}-{n}" not in self.workers)
        port = min(like.port + ordinal, 65535)
        return each, replace(like, ordinal=ordinal, prefix=prefix, port=port, bootstrap_port=None)

    def enlistment(self, id_: str) -> Enlist:
        worker = self.workers[id_]
        shared = self.site.has_cards and self.site.setting.sharers > 1
        cards = frozenset(worker.spec.gpu_ids if shared else ())
        return Enlist(id_, worker.spec.role, worker.recipe.model, worker.recipe.pool, cards)

    def remove(self, id_: str) -> None:
        self._end_relay(self.workers[id_])
        ports = self.workers.pop(id_).launch.ports
        if all(worker.launch.ports.http != ports.http for worker in self.workers.values()):
            self.ports.release(*ports.all())

    def _end_relay(self, worker: Worker) -> None:
        if worker.relay_port:
            self.ports.release(worker.relay_port)
        worker.was_prefill, worker.relay_port = False, None

    def backend(self, each: SingleNodeTopology) -> Backend:
        key = (each.transfer_backend, each.force_rdma)
        if key not in self._backends:
            self._backends[key] = install.choose_backend(each)
        return self._backends[key]

    def folder(self, each: SingleNodeTopology) -> str | None:
        """None until a hub model has been fetched."""
        return self._folders.get((each.model_path, each.revision)) or model.local_folder(each)

    def fetched(self, each: SingleNodeTopology, folder: str) -> None:
        self._folders[each.model_path, each.revision] = folder
        for worker in self.workers.values():
            if worker.launch.folder is None:
                worker.launch = model.settle(worker.launch, self.folder(worker.launch.model))

    def renew(self, id_: str) -> None:
        """Before a process starts for a second time."""
        if id_ == ROUTER:
            self.ports.renew_metrics()
        else:
            self._end_relay(self.workers[id_])
            launch = self.workers[id_].launch
            self.workers[id_].launch = replace(
                launch, ports=self.ports.renew_bootstrap(launch.ports)
            )

    @property
    def router_address(self) -> tuple[str, int]:
        return self._router_host, self.ports.router

    def url(self, id_: str) -> str:
        if id_ == ROUTER:
            return http_url(*self.router_address)
        return http_url(self.workers[id_].spec.host, self.workers[id_].launch.ports.http)

    @property
    def metrics_url(self) -> str:
        return f"{http_url(LOOPBACK, self.ports.metrics)}/metrics"

    def process(self, id_: str) -> ProcessSpec:
        if id_ != ROUTER:
            return command.worker_process(self.workers[id_].launch, self.site.setting)
        return router_process(
            self.topology,
            implementation="sglang-router" if self.only else "smg",
            split=bool(self.only and not self.only[1]),
            host=self._router_host,
            port=self.ports.router,
            metrics_port=self.ports.metrics,
            key=self.router_key,
            inherited=self.site.setting.inherited,
        )

    def preloaders(self) -> dict[str, ProcessSpec]:
        """By worker, the process that imports SGLang for it, if any. SGLang reads many variables
        as it is imported, so workers share one only if their environments are equal.
        """
        if self.topology.launcher == "fork":
            role, argv = "fork-server", python_module("pdserve.child.fork_server")
        elif self.topology.spare and self.workers:
            inner = max(w.spec.tp_size for w in self.workers.values()) + 1  # the detokenizer
            role, argv = "spare", python_module("pdserve.child.spare", str(inner))
        else:
            return {}
        known, found = self._preloaders, {}
        for id_ in self.workers:
            worker = self.process(id_)
            spec = ProcessSpec(f"{role}-{len(known)}", role, argv, worker.env, worker.unset)
            found[id_] = known.setdefault((argv, frozenset(worker.env.items()), worker.unset), spec)
        return found

    def describe(self) -> dict[str, Any]:
        helpers = {spec.id: spec for spec in self.preloaders().values()}
        refusals = [f"`up` will refuse this: {self.refusal}"] if self.refusal else []
        fetches = [model.fetch_process(m) for m in self.topology.models if not self.folder(m)]
        fetches += [model.fetch_process(d) for m in self.topology.models for d in model.drafts(m)]
        workers = [self.process(id_).masked() | {"why": w.why} for id_, w in self.workers.items()]
        return {
            "processes": [*workers, self.process(ROUTER).masked()],
            "helpers": [spec.masked() for spec in (*fetches, *helpers.values())],
            "warnings": self.warnings + refusals,
        }

    def close(self) -> None:
        self.ports.close()


def _want(each: SingleNodeTopology, spec: WorkerSpec, gpu_ids: tuple[int, ...] | None) -> Want:
    return Want(spec.worker_id, each.model_name, spec.role, spec.tp_size, gpu_ids)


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
