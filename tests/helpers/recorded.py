"""Runs made from chosen times."""

from array import array

from pdserve.bench.client.messages import Batch
from pdserve.bench.client.record import RECORD
from pdserve.bench.tally import Tally


def request(start=0, ttft=100, e2e=200, tokens=11, error=0, late=0, asked=None):
    return RECORD.pack(0, start, late, ttft, e2e, 10, tokens, 0, 10, asked or tokens, error, 0)


def tally(*requests, gaps=(), **more):
    found = Tally()
    found.add(0, Batch(bytearray(b"".join(requests)), array("f", gaps), **more))
    return found
