"""A process that holds a pool of memory, as a worker does: `gpu_peer.py cuda|cpu [BYTES]`.

With BYTES it only holds them. Otherwise it obeys `(method, args)`, pickled on standard input.
"""

import mmap
import os
import pickle
import signal
import sys
import time
import uuid

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

PERIOD = 251  # a prime, so that a piece in the wrong place shows


class Peer:
    def __init__(self, device):
        self.device = device
        self.memory = "VRAM" if device == "cuda" else "DRAM"

    def _settle(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def cards(self):
        found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [(f"GPU-{each.uuid}", each.total_memory) for each in found]

    def _from_file(self, fd):
        return torch.frombuffer(mmap.mmap(fd, 0), dtype=torch.uint8)

    def allocate(self, size, patterned=False):
        if self.device == "cuda":
            self.pool = torch.zeros(size, dtype=torch.uint8, device="cuda")
        else:  # like GPU memory, a memfd lasts until the last process that maps it has ended
            self.fd = os.memfd_create("pool")
            os.ftruncate(self.fd, size)
            self.pool = self._from_file(self.fd)
        if patterned:
            pattern = torch.arange(PERIOD, dtype=torch.uint8).repeat(size // PERIOD + 1)
            self.pool.copy_(pattern[:size])
        self._settle()
        return self.pool.data_ptr()

    def read(self, start, count):
        self._settle()
        return self.pool[start : start + count].tolist()

    def export(self):
        if self.device == "cuda":
            return pickle.dumps(reduce_tensor(self.pool))
        return f"/proc/{os.getpid()}/fd/{self.fd}"

    def map(self, exported):
        if self.device == "cuda":
            rebuild, args = pickle.loads(exported)
            self.pool = rebuild(*args)
        else:
            self.pool = self._from_file(os.open(exported, os.O_RDWR))

    def register(self):
        """As SGLang sets NIXL up. Returns what a peer needs to write to this pool."""
        from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t

        strict = nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        self.agent = nixl_agent(str(uuid.uuid4()), nixl_agent_config(backends=[], sync_mode=strict))
        self.agent.create_backend("UCX", {})
        region = (self.pool.data_ptr(), self.pool.numel(), 0, "")
        self.registered = self.agent.register_memory([region], self.memory)
        return self.agent.get_agent_metadata()

    def meet(self, metadata):
        self.remote = self.agent.add_remote_agent(metadata)

    def write(self, address, pieces, size, stride):
        """Packs pieces that lie `stride` apart here into the remote pool. Returns the seconds."""

        def descriptors(base, step):
            table = np.zeros((pieces, 3), dtype=np.uint64)
            table[:, 0] = np.arange(pieces, dtype=np.uint64) * np.uint64(step) + np.uint64(base)
            table[:, 1] = size
            return self.agent.get_xfer_descs(table, self.memory)

        began = time.monotonic()
        ours, theirs = descriptors(self.pool.data_ptr(), stride), descriptors(address, size)
        handle = self.agent.initialize_xfer("WRITE", ours, theirs, self.remote, b"written")
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        assert state == "DONE", state
        self.agent.release_xfer_handle(handle)
        return time.monotonic() - began

    def await_write(self):
        while not any(self.agent.get_new_notifs().values()):
            time.sleep(0.01)


def main(device, size=None):
    peer = Peer(device)
    if size:
        peer.allocate(int(size))
        signal.pause()
    with os.fdopen(
        int(os.environ["ANSWERS"]), "wb"
    ) as answers:  # libraries print on standard output
        while sys.stdin.buffer.peek(1):
            method, args = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(peer, method)(*args), answers)
            answers.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
