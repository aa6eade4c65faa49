"""A server that answers at once, so that a million rows take minutes. It prints its port."""

import asyncio
import re

BODY = b'{"choices":[{"text":"%b","finish_reason":"length"}]}' % (b"word " * 40)
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
LENGTH = re.compile(rb"content-length: (\d+)", re.I)


class Stub(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.data = transport, b""

    def data_received(self, data):
        self.data += data
        head, whole, body = self.data.partition(b"\r\n\r\n")
        if whole and len(body) >= int(length[1] if (length := LENGTH.search(head)) else 0):
            self.data = b""
            self.transport.write(REPLY)


async def main():
    server = await asyncio.get_running_loop().create_server(Stub, "127.0.0.1", backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
