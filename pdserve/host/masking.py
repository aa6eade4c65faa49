"""Which card each GPU id means, given `CUDA_VISIBLE_DEVICES` and `CUDA_DEVICE_ORDER`."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from pdserve.host import cuda_order
from pdserve.host.gpus import inherited_mask
from pdserve.host.inventory import Gpu
from pdserve.host.nvml import Card, DriverReading

Device = tuple[Card, Gpu]


def visible(reading: DriverReading, env: Mapping[str, str], notes: list[str]) -> list[Device]:
    """In the order of their ids, each with its `cuda_name`."""
    mask = inherited_mask(env)
    if not reading.cards:
        return []
    if mask is None:
        return _unmasked(reading, env, notes)
    # PyTorch, by which SGLang counts its GPUs, stops at an entry of another kind than the first.
    _, run = next(itertools.groupby(mask, key=lambda e: e.isdigit() or e[:4]), (None, ()))
    mask = list(run)
    if mask and mask[0].isdigit():
        devices = _by_index(reading, mask, env, notes)
    else:
        devices = _by_uuid(reading.cards, mask)
    written = env["CUDA_VISIBLE_DEVICES"]
    if len(devices) < len(list(filter(str.strip, written.split(",")))):
        notes.append(
            f"CUDA_VISIBLE_DEVICES={written[:200]!r} shows {len(devices)} of {len(reading.cards)} "
            "GPUs: CUDA stops at an entry that it does not know, and shows none if one is repeated"
        )
    return devices


def _default(card: Card) -> Device:
    """Given a whole card that is in MIG mode, CUDA takes its first instance."""
    return card, next(iter(card.instances.values()), card.whole)


def _named(device: Device, name: object) -> Device:
    return device[0], replace(device[1], cuda_name=str(name))


def _counts_by_bus(reading: DriverReading, order: str | None) -> bool:
    """CUDA's default is fastest first, which leaves equal cards in the order of their buses."""
    equal = len({(card.whole.name, card.whole.memory_bytes) for card in reading.cards}) == 1
    return not reading.lost and (equal or order == "PCI_BUS_ID")


def _asked(cards: list[Card], env: Mapping[str, str]) -> list[Device] | None:
    known = {
        (gpu.uuid or "")[4:]: (card, gpu)
        for card in cards
        for gpu in (card.whole, *card.instances.values())
    }
    answer = cuda_order.ask(env)
    if not answer or not known.keys() >= set(answer):
        return None
    return [known[uuid] for uuid in answer]


def _unmasked(reading: DriverReading, env: Mapping[str, str], notes: list[str]) -> list[Device]:
    """Ids follow the bus. Names are indices if at all possible, as SGLang's custom all-reduce
    cannot read a mask of UUIDs.
    """
    devices = [_default(card) for card in reading.cards]
    order = env.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # what workers get
    if _counts_by_bus(reading, order):
        return [_named(device, index) for index, device in enumerate(devices)]
    answer = _asked(reading.cards, {**env, "CUDA_DEVICE_ORDER": order}) or []
    if len(answer) == len(devices) and all(device in answer for device in devices):
        return [_named(device, answer.index(device)) for device in devices]
    notes.append("CUDA did not say how it numbers the GPUs, so they are named by UUID")
    return [_named(device, device[1].uuid) for device in devices]


def _by_index(
    reading: DriverReading, mask: list[str], env: Mapping[str, str], notes: list[str]
) -> list[Device]:
    cards = reading.cards
    if not _counts_by_bus(reading, env.get("CUDA_DEVICE_ORDER")):
        answer = _asked(cards, env)
        # With MIG, CUDA may skip entries, and then its answer does not line up with the mask.
        if answer and (len(answer) == len(mask) or not any(card.instances for card in cards)):
            return [_named(device, name) for device, name in zip(answer, mask, strict=False)]
        notes.append(
            "it is uncertain which cards CUDA_VISIBLE_DEVICES names: CUDA may not number them as "
            "nvidia-smi does, and did not say. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or give UUIDs"
        )
    devices = []
    for entry in mask:
        if int(entry) >= len(cards):
            break
        devices.append(_named(_default(cards[int(entry)]), entry))
    return devices


def _by_uuid(cards: list[Card], mask: list[str]) -> list[Device]:
    by_uuid = {card.whole.uuid or "": _default(card) for card in cards}
    by_path = {}  # the spelling of drivers before R470, which later ones still take
    for card in cards:
        for path, instance in card.instances.items():
            by_uuid[instance.uuid or ""] = card, instance
            by_path[f"MIG-{card.whole.uuid}/{path}"] = card, instance
    devices: list[Device] = []
    for entry in mask:
        matches = [device for uuid, device in by_uuid.items() if uuid.startswith(entry)]
        matches = [by_path[entry]] if entry in by_path else matches
        if len(matches) != 1:
            break
        if matches[0] in devices:
            return []
        devices += matches
    return [_named(device, entry) for device, entry in zip(devices, mask, strict=False)]
