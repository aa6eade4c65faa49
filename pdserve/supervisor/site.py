"""The host as one deployment sees it: which GPUs it may use, and what workers are told of them."""

import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from pdserve.engine import install, toolkit
from pdserve.engine.command import Setting
from pdserve.errors import StartError, UsageError
from pdserve.host import discovery, gpus, host_file, placement
from pdserve.host.inventory import Inventory
from pdserve.host.placement import Seat, Want
from pdserve.host.spec import search_path
from pdserve.supervisor.fleet import Room
from pdserve.topology.model import AUTO, SingleNodeTopology, Topology


class Site:
    def __init__(self, topology: Topology, file: Path | None, *, dry_run: bool) -> None:
        """`file` holds an inventory that stands in for this machine."""
        self.warnings: list[str] = []
        self.is_local = file is None
        self._file = file
        self._real = topology.engine == "sglang"
        self.has_cards = topology.device == "cuda" and (self._real or file is not None)
        self.inventory = self.survey()
        cpus = tuple(sorted(os.sched_getaffinity(0)))
        self.setting = Setting(
            executable=install.executable(),
            gpus=self._names(topology, dry_run),
            numa_nodes=tuple(gpu.numa_node for gpu in self._cards.gpus),
            lost=frozenset(),
            sharers=1,
            cpus=cpus,
            threads=max(1, len(cpus) // max(1, sum(w.tp_size for w in topology.workers))),
            has_numactl=bool(shutil.which("numactl", path=search_path())),
            inherited=dict(os.environ),
            host=self._cards,
            toolkit=toolkit.environment(os.environ) if topology.on_gpus and self.is_local else {},
        )
        if len(self.setting.numa_nodes) != len(self.setting.gpus):
            self.setting = replace(self.setting, numa_nodes=())

    def survey(self) -> Inventory:
        """It blocks, for up to a second."""
        if self._file:
            return host_file.read(self._file)
        return discovery.discover() if self._real else Inventory()

    @property
    def _cards(self) -> Inventory:
        """Elsewhere a GPU id is a slot, which has nothing to do with this host's cards."""
        return self.inventory if self.has_cards else replace(self.inventory, gpus=())

    def _names(self, topology: Topology, dry_run: bool) -> tuple[str, ...]:
        assumed = tuple(map(str, range(topology.total_gpu_budget)))
        if not self.has_cards:
            return assumed
        visible = [gpu.cuda_name or str(gpu.id) for gpu in self.inventory.gpus]
        visible = visible or (gpus.visible() if self.is_local else [])
        fixed = [w for w in topology.workers if w.pinned or not topology.share_gpus]
        highest = max((gpu for worker in fixed for gpu in worker.gpu_ids), default=0)
        if highest < len(visible):
            return tuple(visible)
        masked = self.is_local and gpus.inherited_mask(os.environ) is not None
        if dry_run and self.is_local and not (masked and visible):
            self.warnings.append(f"{len(visible)} GPUs are visible here; assuming {len(assumed)}")
            self.has_cards = False
            return assumed
        mask = f" (CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']})" if masked else ""
        if not visible:
            why = f": {self.inventory.driver_error}" if self.inventory.driver_error else ""
            raise StartError(
                f"no GPU is visible{mask}{why}\n  Check `nvidia-smi`. With no GPU, `--engine "
                "simulated` rehearses any topology, and `--device cpu` serves a small model."
            )
        raise UsageError(
            f"the topology uses GPU {highest}, but only {len(visible)} are visible{mask}\n"
            f"  GPU ids count from 0 within the visible ones. Use ids up to {len(visible) - 1}."
        )

    def _allowed(self, topology: Topology) -> set[int]:
        count = topology.total_gpu_budget
        return set(range(min(count, len(self.setting.gpus)) if self.has_cards else count))

    def seat_all(self, topology: Topology, wants: Sequence[Want]) -> dict[str, Seat]:
        """At the start. It also settles into how many shares each card's memory is divided."""
        seats = self.seat(topology, wants, self._allowed(topology), ())
        load = Counter(card for seat in seats.values() for card in seat.gpu_ids)
        self.setting = replace(self.setting, sharers=max(load.values(), default=1))
        return seats

    def seat(
        self,
        topology: Topology,
        wants: Sequence[Want],
        cards: Collection[int],
        held: Sequence[Want],
    ) -> dict[str, Seat]:
        if not self.has_cards and topology.total_gpu_budget > len(self.setting.gpus):
            names = tuple(map(str, range(topology.total_gpu_budget)))
            self.setting = replace(self.setting, gpus=names)
        share = topology.share_gpus
        return placement.place(self._cards, wants, allowed=cards, held=held, share=share)

    def room(self, topology: Topology) -> Room:
        """For changes. A card that a stranger is using is not taken."""
        busy = set() if "gpu-busy" in topology.waive else self.busy
        cards = frozenset(self._allowed(topology) - busy - self.setting.lost)
        slots = self.setting.sharers
        if topology.share_gpus and not self.has_cards:  # there is no memory to divide
            slots = 2 * math.ceil(sum(w.tp_size for w in topology.workers) / max(1, len(cards))) + 2
        return Room(cards, slots, self.setting.lost, topology.total_gpu_budget)

    @property
    def busy(self) -> set[int]:
        return {gpu.id for gpu in self._cards.gpus if gpu.busy}

    def update(self, survey: Inventory, ours: Collection[int]) -> None:
        """Takes in who else uses each card. Ids stay as they were, even if a card has gone."""
        now = {gpu.uuid: gpu for gpu in survey.gpus if gpu.uuid}
        cards = (
            replace(gpu, used_bytes=0, holders=())
            if gpu.id in ours or gpu.uuid not in now
            else replace(gpu, used_bytes=now[gpu.uuid].used_bytes, holders=now[gpu.uuid].holders)
            for gpu in self.inventory.gpus
        )
        self.inventory = replace(self.inventory, gpus=tuple(cards))

    def find_lost(self) -> frozenset[int]:
        """It blocks. If the driver itself does not answer, nothing is concluded."""
        if not self._cards.gpus:
            return frozenset()
        try:
            present = (
                {gpu.uuid for gpu in self.survey().gpus}
                if self._file
                else discovery.present_uuids()
            )
        except UsageError:
            present = None
        if present is None:
            return self.setting.lost
        return frozenset(gpu.id for gpu in self._cards.gpus if gpu.uuid and gpu.uuid not in present)

    def lose(self, lost: frozenset[int]) -> None:
        """CUDA numbers the rest anew once a card has gone, so from now on UUIDs name them."""
        names = (gpu.uuid or self.setting.gpus[gpu.id] for gpu in self._cards.gpus)
        self.setting = replace(self.setting, gpus=tuple(names), lost=lost)

    def with_nics(self, model: SingleNodeTopology) -> SingleNodeTopology:
        """Resolves `ib_device: auto`, if there is a device."""
        if model.ib_device != AUTO:
            return model
        if nics := placement.nearest_nics(self._cards, range(len(self._cards.gpus))):
            return replace(model, ib_device=json.dumps(nics))
        active = [device.name for device in self.inventory.rdma if device.active]
        return replace(model, ib_device=active[0]) if active and not self._cards.gpus else model
