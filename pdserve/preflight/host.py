"""The host alone. With no topology to judge by, only what would stop any is an error."""

import dataclasses
import os
from collections.abc import Iterator

from pdserve.diagnosis.catalogue import finding
from pdserve.engine import toolkit
from pdserve.findings import Finding, Severity
from pdserve.preflight import cards, installation, transport, variables
from pdserve.preflight.subject import Subject


def check(subject: Subject) -> Iterator[Finding]:
    inventory = subject.inventory
    yield from cards.faults(inventory)
    if not inventory.gpus and not inventory.driver_error:
        yield finding("no-gpu", "`device: cuda` cannot run here", severity=Severity.INFO)
    for each in _risks(subject):
        severity = Severity.WARNING if each.severity is Severity.ERROR else each.severity
        yield dataclasses.replace(each, severity=severity)


def _risks(subject: Subject) -> Iterator[Finding]:
    inventory = subject.inventory
    for gpu in inventory.gpus:
        if gpu.busy and gpu.id not in subject.own_gpus:
            yield finding("gpu-busy", cards.in_use(gpu))
    if len(inventory.gpus) > 1:
        yield from cards.shared_memory(inventory)
    yield from transport.ports(list(inventory.rdma), required=False)
    if any(device.active for device in inventory.rdma):
        yield from transport.locked_memory(inventory)
        if inventory.gpus:
            yield from transport.gpudirect(inventory, required=False)
    if subject.local:
        yield from installation.engine(on_cpu=False)
        yield from installation.open_files()
        found = toolkit.environment(os.environ) if inventory.gpus else {}
        yield from installation.cuda(inventory, {**os.environ, **found}, {})
        yield from variables.for_mooncake(inventory, os.environ)
        yield from variables.for_nixl(inventory, os.environ, on_cuda=bool(inventory.gpus))
        if inventory.gpus:
            yield from variables.allocator(os.environ)
