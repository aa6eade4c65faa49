"""Preflight as a child of the supervisor, which thus stays light and can stop it at any time.

Standard input is a socket. A pickled `Subject` comes in, and the findings go out as JSON.
"""

import dataclasses
import json
import pickle
import socket

from pdserve.preflight import check

with socket.socket(fileno=0) as channel, channel.makefile("rb") as orders:
    findings = check(pickle.load(orders))
    channel.sendall(json.dumps(list(map(dataclasses.asdict, findings))).encode() + b"\n")
