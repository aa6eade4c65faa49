"""The least that a client which sees each token arrive can cost: system calls, and nothing else.

It has no HTTP parser and no clock, and decodes nothing.
"""

import os
import select
import socket
import sys

url, streams, requests, output = sys.argv[1], *map(int, sys.argv[2:])
body = b'{"max_tokens": %d}' % output
request = b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
poll = select.epoll()
peers = [socket.create_connection(("127.0.0.1", url.split(":")[-1])) for _ in range(streams)]
for peer in peers:
    poll.register(peer, select.EPOLLIN)
    peer.send(request)
while requests:
    for fd, _ in poll.poll():
        if os.read(fd, 4096)[-5:] == b"0\r\n\r\n":
            requests -= 1
            if requests >= streams:
                os.write(fd, request)
