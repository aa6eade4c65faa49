"""An OpenAI-style server that does nothing but keep time, for measuring clients against."""

import heapq
import itertools
import json
import resource
import select
import socket
import time

import httptools
import msgspec

MODEL = "paced"


def _chunk(body):
    return b"%x\r\n%b\r\n" % (len(body), body)


def _event(choices, usage=None):
    """As SGLang's are."""
    chunk = {"id": "0" * 32, "object": "text_completion", "created": 1700000000, "model": MODEL}
    return _chunk(
        b"data: %b\n\n" % msgspec.json.encode(chunk | {"choices": choices, "usage": usage})
    )


def _token(reason):
    choice = {"index": 0, "text": " the", "logprobs": None}
    return _event([choice | {"finish_reason": reason, "matched_stop": None}])


_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_TOKEN, _LAST = _token(None), _token("length")
_END = _chunk(b"data: [DONE]\n\n") + _chunk(b"")
_MODELS = json.dumps({"object": "list", "data": [{"id": MODEL, "object": "model"}]}).encode()


class _Peer:
    def __init__(self, server, connection):
        self.server, self.connection, self.body = server, connection, []
        self.on_body = self.body.append
        self.parser = httptools.HttpRequestParser(self)

    def on_message_complete(self):
        body = b"".join(self.body)
        self.body.clear()
        if not body:
            head = (
                b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
            )
            return self.send(head % len(_MODELS) + _MODELS)
        asked = msgspec.json.decode(body)
        self.arrived, self.sent = time.monotonic(), 0
        self.wanted = asked.get("max_tokens") or asked.get("max_completion_tokens") or 16
        self.ending = _LAST + _END
        if (asked.get("stream_options") or {}).get("include_usage"):
            words = asked["prompt"].count(" ") + 1
            usage = {"prompt_tokens": words, "completion_tokens": self.wanted}
            self.ending = _LAST + _event([], usage | {"total_tokens": words + self.wanted}) + _END
        self.send(_HEAD)
        return self.server.begin(self)

    def send(self, data):
        try:
            self.connection.sendall(data)
        except OSError:
            self.wanted = 0


class PacedServer:
    """The first token comes `ttft` seconds after a request, and the others every `tpot`.

    `in_steps` rounds those times up to a common beat, as an engine's batches do.
    """

    def __init__(self, ttft, tpot, on_request=lambda count: None, *, in_steps=False):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.requests = self.open = self.most_open = 0
        self.kept = []  # (TTFT, TPOT) as they really were, since a busy machine makes it late too
        self._ttft, self._tpot, self._on_request = ttft, tpot, on_request
        self._in_steps = in_steps
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._poll = select.epoll()
        self._poll.register(self._listener, select.EPOLLIN)
        self._peers, self._due, self._order = {}, [], itertools.count()

    def begin(self, peer):
        self.requests += 1
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        due = peer.arrived + self._ttft
        due += -due % self._tpot if self._in_steps else 0
        heapq.heappush(self._due, (due, next(self._order), peer))
        self._on_request(self.requests)

    def serve(self, until):
        looked = 0
        while (now := time.monotonic()) < looked + 0.1 or not until():
            looked = now if now >= looked + 0.1 else looked
            while self._due and self._due[0][0] <= now:
                self._emit(*heapq.heappop(self._due))
            wait = self._due[0][0] - time.monotonic() if self._due else 0.1
            if wait > 0:  # epoll's own time-out is in whole milliseconds
                select.select([self._poll], [], [], min(wait, 0.1))
            for fd, _ in self._poll.poll(0):
                self._read(fd)

    def _emit(self, due, _, peer):
        now = time.monotonic()
        peer.first = peer.first if peer.sent else now
        peer.sent += 1
        peer.send(_TOKEN if peer.sent < peer.wanted else peer.ending)
        if peer.sent < peer.wanted:
            heapq.heappush(self._due, (due + self._tpot, next(self._order), peer))
        else:
            self.open -= 1
            self.kept.append(
                (peer.first - peer.arrived, (now - peer.first) / max(1, peer.sent - 1))
            )

    def _read(self, fd):
        if fd == self._listener.fileno():
            connection, _ = self._listener.accept()
            self._peers[connection.fileno()] = _Peer(self, connection)
            return self._poll.register(connection, select.EPOLLIN)
        peer = self._peers[fd]
        try:
            data = peer.connection.recv(1 << 18)
        except OSError:
            data = b""
        return peer.parser.feed_data(data) if data else self._peers.pop(fd).connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (self._poll, self._listener, *(p.connection for p in self._peers.values())):
            each.close()
