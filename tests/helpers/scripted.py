"""A server that answers as a test tells it to, and the pieces of a streamed reply."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def token(text=" a", reason=None):
    return event(choices=[{"text": text, "finish_reason": reason}])


def delta(reason=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": reason}])


def usage(prompt, completion):
    return event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": completion})


def chunked(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


def refusal(status, message):
    body = json.dumps({"error": {"message": message}}).encode()
    return b"HTTP/1.1 %d No\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


def answer(request, overhead=0):
    """A token for each word of the prompt, and as many out as were asked for."""
    body = request.body
    said = body.get("prompt") or " ".join(message["content"] for message in body["messages"])
    count = body.get("max_tokens") or body["max_completion_tokens"]
    tokens = [token()] * (count - 1) + [token(reason="length")]
    return HEAD + chunked(*tokens, usage(len(said.split()) + overhead, count), DONE) + END


@contextlib.contextmanager
def serving(script=answer, tls=None, models=("m",)):
    """`script` takes a request and returns the bytes of the reply. None hangs up."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            body = json.dumps({"data": [{"id": name} for name in models]}).encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = type("Request", (), vars(self) | {"body": body, "index": len(seen)})
            seen.append(request)
            reply = script(request)
            self.wfile.write(reply or b"")
            self.close_connection = reply is None or (HEAD in reply and not reply.endswith(END))

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):
            """Clients hang up on purpose here."""

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
