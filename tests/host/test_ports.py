import contextlib
import socket

from pdserve.host.ports import PortBook


def test_ports_are_reserved_across_deployments_and_not_soon_reused():
    with contextlib.closing(PortBook(scatter=True)) as one, contextlib.closing(PortBook()) as two:
        port = one.pick()
        assert "another pdserve deployment" in two.claim("127.0.0.1", port)
        one.release(port)
        assert one.pick() != port
        with socket.create_server(("127.0.0.1", 0)) as taken:
            assert "in use by pid" in two.claim("127.0.0.1", taken.getsockname()[1])
