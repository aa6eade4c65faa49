"""Reserves GPUs among the deployments of one host."""

import contextlib
import hashlib
import socket
import time
from collections.abc import Collection, Iterator, Sequence

_PATIENCE = 10.0


def _address(name: str) -> str:
    return f"\0pdserve-gpu-{hashlib.sha256(ascii(name).encode()).hexdigest()[:32]}"


def _bind(name: str) -> socket.socket | None:
    marker = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        marker.bind(_address(name))
    except OSError:
        marker.close()
        return None
    return marker


def _is_bound(name: str) -> bool:
    """By connecting: a trial bind would look like a reservation to anyone who looked just then."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_address(name)) == 0


class GpuBook:
    """The GPUs of one deployment.

    A card looks free until its worker has imported SGLang, and again during each restart. So it is
    held as an abstract Unix socket, which the kernel releases however this process ends.
    """

    def __init__(self, names: Sequence[str], *, reserve: bool = True) -> None:
        """`names` are by GPU id, and are the same in every process, whatever its mask."""
        self._names, self._reserve = names, reserve
        self._held: dict[int, socket.socket] = {}

    def taken(self) -> frozenset[int]:
        """By other deployments."""
        others = (each for each in enumerate(self._names) if each[0] not in self._held)
        return frozenset(id_ for id_, name in others if _is_bound(name))

    def hold(self, ids: Collection[int]) -> frozenset[int]:
        """Returns those that could not be had."""
        wanted = {id_ for id_ in ids if self._reserve and id_ < len(self._names)}
        for id_ in wanted - self._held.keys():
            if marker := _bind(self._names[id_]):
                self._held[id_] = marker
        return frozenset(wanted - self._held.keys())

    def keep_only(self, ids: Collection[int]) -> None:
        for id_ in self._held.keys() - set(ids):
            self._held.pop(id_).close()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Deployments that start together choose one after the other. It blocks, but not for a
        process that was suspended in its turn: `hold` has the last word anyway.
        """
        deadline, marker = time.monotonic() + _PATIENCE, None
        while self._names and not (marker := _bind("turn")) and time.monotonic() < deadline:
            time.sleep(0.01)
        with marker or contextlib.nullcontext():
            yield

    def close(self) -> None:
        self.keep_only(())
