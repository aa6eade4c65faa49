"""Model files that have real headers and no weights, and a hub on loopback that serves them."""

import contextlib
import json
import math
import re
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

from published_models import MODELS

from pdserve.sizing.config import Config
from pdserve.sizing.dimensions import from_config
from pdserve.sizing.quantization import read

COMMIT = "c0ffee" * 6 + "c0de"
F16, Q8_0, Q4_K = 1, 8, 12
_BITS = {F16: 16, Q8_0: 8.5, Q4_K: 4.5, "BF16": 16, "F32": 32, "I32": 32, "U8": 8, "F8_E4M3": 8}


class File(NamedTuple):
    """Zeros follow `start`, up to `size`."""

    start: bytes
    size: int


def text(document):
    data = json.dumps(document).encode()
    return File(data, len(data))


def shape_of(name, **changes):
    config = Config(MODELS[name].config | changes, name)
    return from_config(config, read(config.text_model(), Config({}, name)))


def safetensors(tensors):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *sides) in tensors.items():
        size = math.prod(sides) * _BITS[dtype] // 8
        header[name] = {"dtype": dtype, "shape": sides, "data_offsets": [offset, offset + size]}
        offset += size
    data = json.dumps(header).encode()
    return File(struct.pack("<Q", len(data)) + data, 8 + len(data) + offset)


def _string(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def _value(value):
    if isinstance(value, list):
        return 9, struct.pack("<IQ", _value(value[0])[0], len(value)) + b"".join(
            _value(each)[1] for each in value
        )
    return (8, _string(value)) if isinstance(value, str) else (4, struct.pack("<I", value))


def gguf(keys, tensors):
    data = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)))
    for key, value in keys.items():
        kind, encoded = _value(value)
        data += _string(key) + struct.pack("<I", kind) + encoded
    offset = 0
    for name, (kind, *sides) in tensors.items():
        data += _string(name) + struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, kind, offset)
        offset += int(math.prod(sides) * _BITS[kind] / 8)
    return File(bytes(data), len(data) + offset)


def llama_gguf(kind, *, parts=1, tokens=("a",), **more):
    """Llama 3.1 8B, as llama.cpp lays it out."""
    keys = {"block_count": 32, "context_length": 131072, "embedding_length": 4096}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8, **more}
    keys = {"general.architecture": "llama", "general.license": "llama3.1"} | {
        f"llama.{key}": value for key, value in keys.items()
    }
    keys["tokenizer.ggml.tokens"] = list(tokens)
    widths = {"attn_q": 4096, "attn_k": 1024, "attn_v": 1024, "attn_output": 4096}
    widths |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), 14336)
    tensors = [(f"{name}.weight", (kind, 4096, 128256)) for name in ("token_embd", "output")]
    tensors += [
        (f"blk.{layer}.{name}.weight", (kind, 4096, width))
        for layer in range(32)
        for name, width in widths.items()
    ]
    return [
        gguf({"split.no": part} if part else keys, dict(tensors[part::parts]))
        for part in range(parts)
    ]


def save(folder, files):
    """As sparse files."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as stream:
            stream.write(file.start)
            stream.truncate(file.size)
    return str(folder)


class FakeHub(ThreadingHTTPServer):
    """One repository, org/model. Its attributes may be changed between requests."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.files, self.seen, self.sent = {}, [], []
        self.failure = self.storage = self.token = self.stall = None
        self.ranges = self.sizes = True

    def handle_error(self, *_args):
        """A client that has read enough hangs up."""

    @contextlib.contextmanager
    def running(self):
        thread = threading.Thread(target=self.serve_forever, args=(0.01,))
        thread.start()
        with self:
            yield self
            self.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_args):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.sent.append(len(body))
        self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(self.path)
        hub.seen.append((path, self.headers["Authorization"]))
        if hub.stall:
            hub.stall.wait()
        elif hub.failure:
            self.reply(*hub.failure)
        elif match := re.fullmatch(r"/api/models/org/model(?:/revision/(.+))?\?blobs=true", path):
            self.info(match[1])
        elif match := re.fullmatch(rf"/api/models/org/model/tree/{COMMIT}\?\D+(\d*)", path):
            self.tree(int(match[1] or 0))
        elif match := re.fullmatch(rf"/org/model/resolve/{COMMIT}/(.+)", path):
            self.resolve(match[1])
        elif path.startswith("/stored/"):
            self.send_file(hub.files[path.removeprefix("/stored/")])
        else:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})

    def info(self, revision):
        hub = self.server
        if revision not in (None, "main", "refs/pr/1"):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        siblings = [
            {"rfilename": name} | ({"size": file.size} if hub.sizes else {})
            for name, file in hub.files.items()
        ]
        info = {"sha": COMMIT, "gated": "manual" if hub.token else False, "siblings": siblings}
        return self.reply(200, json.dumps(info | {"cardData": {"license": "mit"}}).encode())

    def tree(self, page):
        """One file a page."""
        name, file = list(self.server.files.items())[page]
        following = f"{self.server.url}{self.path.partition('?')[0]}?cursor={page + 1}"
        more = {"Link": f'<{following}>; rel="next"'} if page + 1 < len(self.server.files) else {}
        self.reply(
            200, json.dumps([{"type": "file", "path": name, "size": file.size}]).encode(), more
        )

    def resolve(self, name):
        hub = self.server
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif hub.storage:
            self.reply(302, b"moved", {"Location": f"{hub.storage}/stored/{name}"})
        else:
            self.send_file(hub.files[name])

    def send_file(self, file):
        if not self.server.ranges:
            self.close_connection = True
            body = file.start.ljust(min(file.size, 30 << 20), b"\0")
            return self.reply(200, body, {"Content-Length": file.size})
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        last = min(last, file.size - 1)
        body = file.start[first : last + 1].ljust(last + 1 - first, b"\0")
        return self.reply(206, body, {"Content-Range": f"bytes {first}-{last}/{file.size}"})
