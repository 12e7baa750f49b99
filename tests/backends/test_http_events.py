"""Any split of a stream's bytes gives the same events, and the same reply."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_bench.backends.http import events
from llm_bench.backends.http.events import EventReader
from llm_bench.backends.http.stream import Stream
from llm_bench.config.secrets import Redactor
from llm_bench.records import Reply, Request

lines = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=8)
cuts = st.lists(st.integers(0, 400), max_size=12)


def pieces(data, places):
    edges = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def read(parts):
    reader = EventReader()
    return [event for part in parts for event in reader.feed(part)]


@given(
    st.lists(st.lists(lines, min_size=1, max_size=3), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    cuts,
)
def test_events_come_back_as_they_were_written(written, end, noise, places):
    extra = f": ping{end}event: token{end}" if noise else ""
    text = "\ufeff" * noise + "".join(
        extra + "".join(f"data: {line}{end}" for line in event) + end for event in written
    )
    assert read(pieces(text.encode(), places)) == ["\n".join(event).encode() for event in written]


@given(
    st.lists(
        st.sampled_from([b"data: ", b"data:", b"\n", b"\n\n", b"\r", b"x", b":", b"data: y\n\n", b"\xef\xbb\xbf"]),
        max_size=20,
    ),
    cuts,
)
def test_any_bytes_give_the_same_events_however_they_are_cut(parts, places):
    data = b"".join(parts)
    assert read(parts) == read(pieces(data, places)) == read(bytes([byte]) for byte in data)


def test_an_endless_event_is_refused(monkeypatch):
    monkeypatch.setattr(events, "MAX_EVENT_BYTES", 100)
    with pytest.raises(ValueError, match="larger than"):
        read([b"data: " + b"x" * 60, b"x" * 60])


def reply_to(parts):
    replies = []
    stream = Stream(Reply(0), Request([1], 4, keep_output=True), replies.append, Redactor({}))
    stream.status = 200
    for part in parts:
        stream.on_body(part, 1.0)
    stream.close()
    (reply,) = replies
    return reply


@given(cuts)
def test_token_ids_are_counted_even_in_a_chunk_with_no_text(places):
    choices = [
        {"text": "é", "token_ids": [7]},
        {"text": "", "token_ids": [8]},
        {"text": "ab", "token_ids": [9, 10], "finish_reason": "length"},
    ]
    data = "".join(f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\n" for choice in choices).encode()
    reply = reply_to(pieces(data, places))
    assert (reply.status, list(reply.counts), reply.counted_by, reply.text, reply.token_ids) == (
        "ok",
        [1, 1, 2],
        "ids",
        "éab",
        [7, 8, 9, 10],
    )


@given(
    st.recursive(
        st.none() | st.integers() | st.text(max_size=3),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(
                st.sampled_from(["choices", "usage", "delta", "index", "text", "error"]), inner, max_size=3
            )
        ),
    )
)
def test_a_stream_with_no_finish_reason_is_never_a_success(event):
    assert reply_to([f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()]).status == "error"
