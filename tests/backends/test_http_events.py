"""Any split of a stream's bytes gives the same events, and the same reply."""

import dataclasses
import itertools
import json
from array import array
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_bench.backends.http import connection, events
from llm_bench.backends.http.connection import Connection
from llm_bench.backends.http.events import EventReader
from llm_bench.backends.http.stream import Stream
from llm_bench.config.secrets import Redactor
from llm_bench.records import Done, Reply, Request, Sampling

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


def timed_reply(events, samples=1, output_len=4):
    """The events arrive at the times 1, 2, 3 and so on."""
    replies = []
    stream = Stream(Reply(0), Request([1], output_len, sampling=Sampling(n=samples)), replies.append, Redactor({}))
    stream.status = 200
    for time, event in enumerate(events, start=1):
        stream.on_body(f"data: {json.dumps(event)}\n\n".encode(), time)
    stream.close()
    return replies[0]


def chunk(text, finish=None, usage=None, **delta):
    return {
        "choices": [{"delta": {"content": text, **delta}, "finish_reason": finish}],
        "usage": None if usage is None else {"completion_tokens": usage},
    }


def usage(tokens, **more):
    return {"choices": [], "usage": {"completion_tokens": tokens, **more}}


ROLE, A, BLANK, FINISH = chunk("", role="assistant"), chunk("a"), chunk(""), chunk("", "stop")


@pytest.mark.parametrize(
    "events, times, counts",
    [
        ([ROLE, A, A, FINISH, usage(2)], [2, 3], [1, 1]),
        ([ROLE, A, BLANK, FINISH, usage(2)], [2, 3], [1, 1]),
        ([ROLE, A, BLANK, FINISH, usage(3)], [2, 3, 4], [1, 1, 1]),  # the end-of-sequence token
        ([BLANK, BLANK, A, A, FINISH, usage(2)], [3, 4], [1, 1]),  # signs of life while it waited
        ([BLANK, BLANK, A, A, FINISH, usage(4)], [1, 2, 3, 4], [1, 1, 1, 1]),
        ([ROLE, BLANK, BLANK, FINISH, usage(2)], [2, 3], [1, 1]),
        ([A, A, FINISH, chunk("", usage=2)], [1, 2], [1, 1]),
        ([ROLE, A, BLANK, FINISH], [2, 3], [1, 1]),
        ([A, A, A, chunk("", "length")], [1, 2, 3, 4], [1, 1, 1, 1]),  # it has reached the limit of 4
        ([chunk("a", usage=0), chunk("a", usage=0), chunk("", "stop", usage=0), usage(2)], [1, 2], [1, 1]),  # Ollama
        ([A, A, chunk("", "stop", usage=2)], [1, 2], [1, 1]),  # llama.cpp
        ([chunk("ab", usage=2), chunk("", usage=3), chunk("cde", usage=6), chunk("", "stop", 6)], [1, 2, 3], [2, 1, 3]),
    ],
)
def test_a_blank_chunk_is_a_token_only_where_the_count_allows(events, times, counts):
    reply = timed_reply(events)
    assert (reply.status, list(reply.times), list(reply.counts), reply.clash) == ("ok", times, counts, "")
    assert reply.output_tokens == sum(counts)


@pytest.mark.parametrize("completion_tokens", [2, 9])
def test_unseen_reasoning_is_counted_once_whether_usage_has_it_inside_or_beside(completion_tokens):
    details = {"prompt_tokens": 5, "total_tokens": 14, "completion_tokens_details": {"reasoning_tokens": 7}}
    reply = timed_reply([A, A, FINISH, usage(completion_tokens, **details)])
    assert (reply.output_tokens, reply.unseen_tokens, list(reply.times)) == (9, 7, [1, 2])


@pytest.mark.parametrize(
    "events, samples, tokens, words",
    [
        ([A, A, FINISH, usage(0)], 1, 2, "says 0"),
        ([A, A, A, FINISH, usage(2)], 1, 2, "fewer tokens"),
        ([{"choices": [{"text": "a", "token_ids": [1, 2]}]}, FINISH, usage(3)], 1, 3, "token ids differ"),
        ([*[{"choices": [{"text": " a b c d"}]}] * 3, FINISH, usage(3)], 1, 3, "does not count"),
        ([A, A, A, A, FINISH, usage(2)], 2, 4, "some of the samples"),
    ],
)
def test_counts_that_disagree_are_a_clash(events, samples, tokens, words):
    reply = timed_reply(events, samples)
    assert reply.output_tokens == tokens and words in reply.clash


def test_nothing_after_the_finish_is_timed():
    assert list(timed_reply([A, chunk("b", "length"), chunk("", usage=8)]).times) == [1, 2]


def test_an_end_of_sequence_token_without_a_chunk_is_left_out_of_tpot():
    reply = timed_reply([A, A, A, {"choices": [{"delta": {}, "finish_reason": "stop"}]}, usage(4)])
    assert (reply.output_tokens, Done(reply, due=0).tpot) == (4, 1)


@pytest.mark.parametrize(
    "times_ms, proxied, direct",
    [
        ([880 + 0.45 * k for k in range(40)], None, 0.45),  # held whole, and passed on chunk by chunk
        ([start + 0.4 * k for start in (480, 880) for k in range(20)], 407.6 / 20, 407.6 / 39),  # in two bursts
        ([100 + 0.5 * k for k in range(400)], 0.5, 0.5),  # a fast model
    ],
)
def test_chunks_that_a_proxy_held_back_give_no_flattering_tpot(times_ms, proxied, direct):
    for may_be_proxied, tpot_ms in ((True, proxied), (False, direct)):
        times = array("d", [time / 1000 for time in times_ms])
        reply = Reply(0, times=times, counts=array("I", [1] * len(times)), may_be_proxied=may_be_proxied)
        assert Done(reply, due=0).tpot == (tpot_ms and pytest.approx(tpot_ms / 1000))


def over_http(events, cut, may_be_plain):
    """Each event is a chunk and a read of its own, except that the one at `cut` takes two reads."""
    stream = Stream(Reply(0), Request([1], 99), lambda reply: None, Redactor({}))
    stream._may_be_plain = may_be_plain
    link = Connection(mock.Mock(drops=0, idle={}))
    link.exchange, link.transport = stream, mock.Mock()
    link.data_received(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
    with mock.patch.object(connection, "now", itertools.count(1).__next__):
        for place, event in enumerate(events):
            data = f"data: {json.dumps(event)}\n\n".encode()
            piece = b"%x\r\n%b\r\n" % (len(data), data)
            for part in (piece[:9], piece[9:]) if place == cut else (piece,):
                link.data_received(part)
        link.data_received(b"0\r\n\r\n")
    return dataclasses.replace(stream.reply, done=0)


WITH_IDS = {"choices": [{"text": "ab", "token_ids": [1, 2]}]}
ODD = [BLANK, FINISH, chunk("a", "stop"), chunk("a", usage=3), chunk("a", reasoning="hm"), usage(5), {"error": "x"}]
ODD += [chunk(text) for text in ("", "longer", 'a "quote"', "back\\", "new\nline", 'a", "reasoning": "b', '","', "é😀")]
ODD += [chunk("a", tool_calls=[{"function": {"name": "f"}}])]


@given(st.sampled_from([A, WITH_IDS]), st.integers(0, 45), st.sampled_from([*ODD, A, WITH_IDS]), st.integers(0, 99))
@settings(max_examples=60)
def test_the_fast_path_gives_the_same_reply_as_the_general_one(usual, place, odd, cut):
    events = [usual] * place + [odd] + [usual] * 20 + [FINISH]
    assert over_http(events, cut, may_be_plain=True) == over_http(events, cut, may_be_plain=False)


def test_the_middle_of_an_ordinary_stream_takes_the_fast_path():
    with mock.patch.object(Stream, "_read", autospec=True, side_effect=Stream._read) as general_path:
        reply = over_http([A] * 63 + [FINISH], cut=None, may_be_plain=True)
    assert list(reply.times) == list(range(1, 64)) and general_path.call_count == 3 and reply.text == "a" * 63


FOUR, AT_LIMIT = chunk(" one two, three"), {"choices": [{"delta": {}, "finish_reason": "length"}]}


@pytest.mark.parametrize(
    "events, tokens, counted_by",
    [
        ([FOUR] * 4 + [AT_LIMIT], 16, "limit"),
        ([A] * 15 + [AT_LIMIT], 16, "limit"),
        ([FOUR] * 2 + [AT_LIMIT], 2, "chunks"),  # it has a lower limit of its own
        ([A] * 13 + [AT_LIMIT], 13, "chunks"),
        ([FOUR] * 4 + [FINISH], 4, "chunks"),
        ([FOUR] * 4 + [AT_LIMIT, usage(60)], 16, "limit"),  # usage counts characters
        ([FOUR] * 2 + [FINISH, usage(30)], 2, "chunks"),
        ([FOUR] * 4 + [AT_LIMIT, usage(4)], 16, "limit"),  # or chunks
        ([FOUR] * 8 + [AT_LIMIT, usage(32)], 32, "usage"),  # it has really run on
        ([chunk("No"), FINISH, usage(2)], 2, "usage"),
    ],
)
def test_a_count_is_taken_only_where_the_stream_bears_it_out(events, tokens, counted_by):
    reply = timed_reply(events, output_len=16)
    assert (reply.output_tokens, reply.counted_by) == (tokens, counted_by)


def test_tpot_leaves_out_all_tokens_of_a_first_chunk_of_unknown_size():
    assert Done(timed_reply([FOUR] * 4 + [AT_LIMIT], output_len=16), due=0).tpot == 1 / 4


@pytest.mark.parametrize(
    "last, cached",
    [
        (usage(1, prompt_tokens_details={"cached_tokens": 7}), 7),
        (usage(1, prompt_cache_hit_tokens=7, prompt_tokens_details={"cached_tokens": 0}), 7),
        (usage(1, cached_tokens=7), 7),
        (usage(1, cache_read_input_tokens=0), 0),
        (usage(1) | {"timings": {"cache_n": 7, "prompt_ms": 1.5}}, 7),
        (usage(1, prompt_tokens_details={"audio_tokens": 0}), None),
    ],
)
def test_cached_tokens_are_found_under_each_name(last, cached):
    assert timed_reply([A, FINISH, last]).cached_tokens == cached
