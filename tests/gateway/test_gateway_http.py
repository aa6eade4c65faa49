"""The parsers, with no socket. h11 is the second opinion on where a request ends."""

import itertools

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.gateway import routes
from pdserve.gateway.http import messages
from pdserve.gateway.http.parsing import MalformedError, RequestParser, ResponseParser

HEAD, BODY = 2000, 500


def cut(data, places):
    marks = sorted({0, len(data), *(place % (len(data) + 1) for place in places)})
    return [data[a:b] for a, b in itertools.pairwise(marks)]


def parse(parts):
    """The whole requests, and the status of the refusal that ended them, if one did."""
    parser, head, found = RequestParser(HEAD, BODY), None, []
    try:
        for part in parts:
            parser.feed(part)
            while (head := head or parser.head()) and (body := parser.body()) is not None:
                found.append((head, body))
                head = None
            assert parser.buffered <= HEAD + BODY
    except MalformedError as error:
        return found, error.status
    return found, None


def by_h11(data):
    found = []
    while data:
        peer, body = h11.Connection(h11.SERVER), b""
        peer.receive_data(data.lstrip(b"\r\n"))
        try:
            while not isinstance(event := peer.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA or isinstance(event, h11.ConnectionClosed):
                    return found, False
                body += event.data if isinstance(event, h11.Data) else b""
        except h11.RemoteProtocolError:
            return found, True
        found.append(body)
        data = peer.trailing_data[0]
    return found, False


def chunked(parts, trailer=b""):
    return b"".join(b"%x\r\n%b\r\n" % (len(p), p) for p in parts if p) + b"0\r\n%b\r\n" % trailer


places = st.lists(st.integers(0, 5000), max_size=8)
bodies = st.binary(max_size=60) | st.just(b"0\r\n\r\nGET /workers HTTP/1.1\r\nhost: a\r\n\r\n")


@st.composite
def requests(draw):
    body = draw(bodies)
    extra = draw(st.sampled_from([b"", b"X-A: b\r\n", b"Connection: Upgrade\r\nUpgrade: h2c\r\n"]))
    head = b"POST /v1/completions?a=b HTTP/1.1\r\nHost: a\r\n" + extra
    if draw(st.booleans()):
        return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body), body
    framed = chunked(cut(body, draw(places)), draw(st.sampled_from([b"", b"Sum: 1\r\n"])))
    return head + b"Transfer-Encoding: chunked\r\n\r\n" + framed, body


SPLINTERS = [
    *(
        b"\r",
        b"\n",
        b"\r\n",
        b"\r\n\r\n",
        b" ",
        b"\t",
        b":",
        b";",
        b"\0",
        b"\xff",
        b"0",
        b"-",
        b"+",
    ),
    *(b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"f" * 20, b"a" * 2100),
]


@st.composite
def damaged(draw, whole):
    data = draw(whole)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        splinter = draw(st.sampled_from(SPLINTERS) | st.binary(max_size=3))
        data = data[:at] + splinter + data[at + draw(st.integers(0, 3)) :]
    return data


pipelines = st.lists(requests(), min_size=1, max_size=3)
damaged_pipelines = damaged(pipelines.map(lambda sent: b"".join(data for data, _ in sent)))


@given(pipelines, places)
def test_requests_are_read_whole_however_they_are_cut(sent, where):
    found, refusal = parse(cut(b"".join(data for data, _ in sent), where))
    assert refusal is None
    assert [body for _, body in found] == [body for _, body in sent]
    assert {(head.path, head.query) for head, _ in found} == {("/v1/completions", "a=b")}


@settings(max_examples=400)
@given(damaged_pipelines | st.binary(max_size=200), places)
def test_damaged_input_is_refused_or_framed_as_h11_frames_it(data, where):
    found, refusal = parse([data])
    assert parse(cut(data, where)) == (found, refusal)
    theirs, gave_up = by_h11(data)
    ours = [body for _, body in found]
    assert ours[: len(theirs)] == theirs[: len(ours)]
    assert len(ours) <= len(theirs) or gave_up
    for head, body in found:
        headers = messages.end_to_end(head.headers)
        passed_on = messages.request(head.method, head.target, "worker", headers, body)
        assert by_h11(passed_on) == ([body], False)


START = b"POST / HTTP/1.1\r\nHost: a\r\n"
CHUNKED = START + b"Transfer-Encoding: chunked\r\n"
REFUSED = {
    "two framings": (CHUNKED + b"Content-Length: 1\r\n\r\n", 400),
    "two lengths": (START + b"Content-Length: 1\r\nContent-Length: 1\r\n\r\n", 400),
    "a signed length": (START + b"Content-Length: +1\r\n\r\n", 400),
    "another coding": (START + b"Transfer-Encoding: gzip, chunked\r\n\r\n", 400),
    "chunks in 1.0": (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
    "a space before the colon": (START + b"Content-Length : 1\r\n\r\n", 400),
    "a folded header": (START + b"A: b\r\n c\r\n\r\n", 400),
    "bare line feeds": (b"GET / HTTP/1.1\nHost: a\n\n", 400),
    "a line feed in an extension": (CHUNKED + b"\r\n1;a\nb\r\nx\r\n", 400),
    "a chunk that overruns": (CHUNKED + b"\r\n1\r\nxyz\r\n", 400),
    "two keys": (START + b"Authorization: a\r\nAuthorization: b\r\n\r\n", 400),
    "TLS": (b"\x16\x03\x01", 400),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
    "a tunnel": (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 400),
    "a long body": (START + b"Content-Length: 501\r\n\r\n", 413),
    "many chunks": (CHUNKED + b"\r\n" + b"1\r\nx\r\n" * 501, 413),
    "a long head": (START + b"A: " + b"b" * HEAD, 431),
    "many headers": (START + b"A: b\r\n" * 130 + b"\r\n", 431),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_refused(case):
    data, status = REFUSED[case]
    assert parse([data]) == ([], status)


@st.composite
def responses(draw):
    body, early = draw(bodies), draw(st.sampled_from([b"", b"HTTP/1.1 100 Continue\r\n\r\n"]))
    head = early + b"HTTP/1.1 200 OK\r\n"
    if draw(st.booleans()):
        return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body), body
    return head + b"Transfer-Encoding: chunked\r\n\r\n" + chunked(cut(body, draw(places))), body


@given(responses(), places, st.sampled_from([b"", b"HTTP/1.1 200 OK\r\n\r\nmore"]))
def test_a_response_is_complete_only_at_its_last_byte(response, where, surplus):
    data, body = response
    parser = ResponseParser()
    got = b"".join(parser.feed(part) for part in cut(data[:-1], where))
    assert not parser.complete
    assert got + parser.feed(data[-1:] + surplus) == body
    assert (parser.status, parser.complete, parser.reusable) == (200, True, not surplus)


@settings(max_examples=200)
@given(damaged(responses().map(lambda response: response[0])))
def test_a_damaged_response_gives_only_bytes_that_were_sent(data):
    try:
        body = ResponseParser().feed(data)
    except MalformedError:
        return
    rest = iter(data)
    assert all(byte in rest for byte in body)


MANAGEMENT = ["workers", "flush_cache", "ha/shutdown", "v1/tokenizers", "pd_role_switch", "wasm"]
DETOURS = ["/", "//", "/./", "/../", "/..;/", "/%2e%2e/", "/..%2f", "/..\\", "%2F..%2F"]


@given(
    st.sampled_from(["", "/health", "/v1/completions", "/v1/responses/a", "/v1/conversations"]),
    st.lists(st.sampled_from(DETOURS), min_size=1, max_size=3),
    st.sampled_from(MANAGEMENT),
)
def test_no_spelling_of_a_management_route_is_passed_on(start, detours, name):
    path = start + "".join(detours) + name
    assert routes.find(path) is None or path == f"/v1/conversations/{name}"
