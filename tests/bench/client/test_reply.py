"""Replies are read from recorded bytes and stamps, so the times here are exact."""

import concurrent.futures
import itertools
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import DONE, END, HEAD, chunked, delta, event, refusal, token, usage

from pdserve.bench.client import connection
from pdserve.bench.client.record import Counted, kind
from pdserve.bench.client.reply import StreamedReply

LAST = token(reason="length")


def hear(*reads, hang_up=False):
    """The reads arrive at seconds 1, 2, 3 and so on."""
    link, reply, over = connection.Connection(), StreamedReply(), concurrent.futures.Future()
    link.connection_made(mock.Mock())
    link.send(b"", reply, over)
    with mock.patch.object(connection, "monotonic", itertools.count(1.0).__next__):
        for data in reads:
            link.data_received(data)
    if hang_up:
        link.connection_lost(None)
    assert over.done()
    return reply


def stream(*events):
    return hear(HEAD + chunked(events[0]), *map(chunked, events[1:]), END)


def test_a_role_is_not_a_token_and_a_chunk_may_hold_several():
    reply = stream(
        delta(role="assistant", content=""),
        delta(reasoning_content="hm"),
        delta(content="one two three four", reason="stop"),
        usage(9, 5),
        DONE,
    )
    assert (reply.error, reply.stamps) == (0, [2, 3])
    assert reply.tokens(5, None) == (5, Counted.SERVER)
    assert reply.span(5) == (2, 3)


def test_the_end_is_the_last_token_even_if_it_has_no_text():
    assert stream(token(), token(), token("", "length"), usage(1, 2), DONE).span(2) == (1, 2)
    assert stream(token(), token(), token("", "length"), usage(1, 3), DONE).span(3) == (1, 3)


@pytest.mark.parametrize(
    ("asked", "count", "expected"),
    [
        (7, None, (7, Counted.ESTIMATE)),  # it stopped for length, and six words are about that
        (100, None, (6, Counted.ESTIMATE)),
        (100, len, (12, Counted.TOKENIZER)),
    ],
)
def test_tokens_are_counted_without_the_servers_help(asked, count, expected):
    assert stream(token(" a b c"), token(" d e f", "length")).tokens(asked, count) == expected


def test_a_long_reply_keeps_every_stamp():
    assert stream(*[token()] * 199, LAST, DONE).stamps == list(range(1, 201))


@given(st.data(), st.sampled_from([b"\n", b"\r\n"]))
def test_reads_and_chunks_may_split_anywhere(data, newline):
    def cut(whole):
        at = sorted(data.draw(st.sets(st.integers(1, len(whole) - 1), max_size=12)))
        return [whole[a:b] for a, b in itertools.pairwise([0, *at, len(whole)])]

    odd = b': ping\n\nid: 1\nevent: message\ndata:{"choices":\ndata: [{"text": "b"}]}\n\n'
    body = (token("é世\n\n") + odd + LAST + usage(4, 3) + DONE).replace(b"\n", newline)
    reply = hear(*cut(b"HTTP/1.1 100 Continue\r\n\r\n" + HEAD + chunked(*cut(body)) + END))
    assert (reply.error, reply.texts, reply.usage.prompt_tokens) == (0, ["é世\n\n", "b", " a"], 4)


@pytest.mark.parametrize(
    ("sent", "expected", "said"),
    [
        (HEAD + chunked(token()), "cut_short", "closed"),
        (HEAD + chunked(token(), LAST), "cut_short", "closed"),
        (HEAD + chunked(token()) + END, "cut_short", "no finish reason"),
        (
            HEAD + chunked(token(), event(error={"message": "OOM"}), DONE) + END,
            "stream_error",
            "OOM",
        ),
        (HEAD + chunked(event(object="error", message="no"), DONE) + END, "stream_error", "no"),
        (HEAD + chunked(token(), b"event: error\ndata: oh\n\n", DONE) + END, "stream_error", "oh"),
        (HEAD + chunked(token(reason="abort"), DONE) + END, "stream_error", "abort"),
        (HEAD + chunked(b"data: {oops\n\n", LAST, DONE) + END, "malformed", "oops"),
        (HEAD + chunked(b'data: {"choices": [7]}\n\n', DONE) + END, "malformed", "7"),
        (HEAD + chunked(b'{"choices": [{"text": "a"}]}') + END, "malformed", "not a stream"),
        (b"SSH-2.0\r\n", "malformed", "not HTTP"),
        (HEAD + chunked(delta(role="assistant"), DONE) + END, "empty", "no tokens"),
        (refusal(503, "busy"), "http_503", "busy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures(sent, expected, said):
    reply = hear(sent, hang_up=True)
    assert kind(reply.error) == expected
    assert said in reply.message


@pytest.mark.parametrize(
    "sent",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + LAST + DONE.strip(),
        b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(LAST), LAST),
        HEAD + chunked(event(choices=[{"text": "a"}], error=None), DONE),
    ],
    ids=["until closed", "with a length and no DONE", "closed after DONE"],
)
def test_other_ways_to_end_well(sent):
    reply = hear(sent, hang_up=True)
    assert (reply.error, reply.stamps) == (0, [1])


@given(st.lists(st.binary(min_size=1, max_size=30) | st.sampled_from([b"data: ", b"\n\n", b"{}"])))
def test_noise_is_a_failure_and_never_a_crash(pieces):
    assert hear(HEAD + chunked(*pieces) + END).error
