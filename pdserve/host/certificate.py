"""Whether a topology's certificate can be served."""

import ssl

from pdserve.errors import UsageError
from pdserve.topology.model import Topology


def problem(topology: Topology) -> str | None:
    if not (tls := topology.gateway and topology.gateway.tls):
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        return f"gateway.tls: cannot load {tls.cert} and {tls.key}: {error.strerror}"
    return None


def check(topology: Topology) -> None:
    if found := problem(topology):
        raise UsageError(
            f"{found}\n  Name two PEM files: the certificate, and its own key with no passphrase."
        )
