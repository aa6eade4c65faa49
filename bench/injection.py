"""Faults, each done to a simulated worker that is known by its pid and URL."""

import contextlib
import os
import signal
import urllib.parse

import harness
import psutil


def _signal(number, inner=False):
    def strike(pid, _url, _peer):
        if inner:
            children = psutil.Process(pid).children()
            pid = next(child.pid for child in children if "scheduler" in child.cmdline()[0])
        os.kill(pid, number)

    return strike


def inject(fault, one_pair=False):
    def strike(_pid, url, peer):
        port = urllib.parse.urlsplit(peer).port if one_pair else None
        with contextlib.suppress(ConnectionError):  # a crash leaves no time to answer
            harness.request(f"{url}/simulate/fault", {"fault": fault, "peer": port})

    return strike


INJECTORS = {
    "SIGKILL": _signal(signal.SIGKILL),
    "inner process killed": _signal(signal.SIGKILL, inner=True),
    "SIGSTOP": _signal(signal.SIGSTOP),
    "stuck scheduler": inject("stall"),
    "transfers hang": inject("broken-kv"),
    "transfers fail": inject("failing-kv"),
    "corrupt KV": inject("corrupt-kv"),
    "one pair hangs": inject("broken-kv", one_pair=True),
}
leave_a_stray_child = inject("stray-child")
