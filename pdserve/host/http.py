"""The HTTP client for processes on this machine."""

import aiohttp

# What a request can raise: a broken connection, a time-out, or a reply of the wrong shape.
FAILURES = (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError)


def local_session() -> aiohttp.ClientSession:
    """Ignores proxies, never queues a request, and leaves time-outs to the caller.

    Our own gateway's certificate is for a name other than loopback, so it is not checked.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30, ssl=False),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
    )


class RefusedError(aiohttp.ClientError):
    """The server answered with an error."""

    def __init__(self, status: int, said: str) -> None:
        super().__init__(f"HTTP {status}: {' '.join(said.split())[:300]}")
        self.status = status


async def check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise RefusedError(response.status, await response.text(errors="replace"))


def fits_a_header(secret: str) -> bool:
    return secret.isascii() and secret.isprintable() and secret == secret.strip()


def describe(error: BaseException) -> str:
    return str(error) or type(error).__name__
