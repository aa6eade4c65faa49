"""Clients that never retry."""

import itertools
import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
from rig import MODEL, until

_numbers = itertools.count()


def client_of(rig, key=None):
    return httpx.Client(
        base_url=rig.url,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=120,
        trust_env=False,
        verify=False,
        limits=httpx.Limits(max_connections=None),
    )


def completion(prompt="one two three", count=20, **more):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": count}
    return body | {"temperature": 0, "ignore_eos": True} | more


class Asking:
    """A completion that runs in a thread of its own."""

    def __init__(self, rig, client, *args, **more):
        self.id, self.events = f"test-{next(_numbers)}", []
        self.begun = threading.Event()
        self._rig = rig
        pool = ThreadPoolExecutor(1)
        self._done = pool.submit(self._ask, client, completion(*args, **more))
        pool.shutdown(wait=False)

    def _ask(self, client, body):
        headers = {"x-request-id": self.id}
        with client.stream("POST", "/v1/completions", json=body, headers=headers) as response:
            if response.is_success and body.get("stream"):
                for line in response.iter_lines():
                    if line.startswith("data: {"):
                        self.events.append(json.loads(line[6:]))
                        self.begun.set()
            else:
                self.events.append(json.loads(response.read()))
        return response

    def response(self):
        return self._done.result()

    def text(self):
        assert self.response().status_code == 200, self.events
        assert not [event for event in self.events if "error" in event]
        assert len({event["id"] for event in self.events}) == 1
        return "".join(choice["text"] for event in self.events for choice in event["choices"])

    def _attempts(self):
        """Without the questions to a tokenizer."""
        record = self._rig.record(self.id)
        kinds = ("/v1/completions", "/generate")
        return [each for each in record.attempts if each.path in kinds] if record else []

    def workers(self, attempt=0):
        """Waits until that attempt has begun."""
        return until(lambda: self._attempts()[attempt:])[0].workers

    def record(self):
        self.response()
        until(lambda: self._rig.record(self.id).outcome != "open")
        return self._rig.record(self.id)

    def endings(self):
        self.record()
        return [attempt.ending for attempt in self._attempts()]


def make_certificate(cert, key):
    make = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    make += ["-nodes", "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make, "-out", cert, "-keyout", key], check=True, capture_output=True)


def dial(rig, data=b""):
    connection = socket.create_connection(("127.0.0.1", rig.port), timeout=60)
    connection.sendall(data)
    return connection


def read_all(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def raw_post(body, *headers, version="1.1"):
    data = json.dumps(body).encode()
    lines = [f"POST /v1/completions HTTP/{version}", "Host: a", f"Content-Length: {len(data)}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode() + data
