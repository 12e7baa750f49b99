"""Agents' traces, conversations with a row for each message, and the time of a whole conversation."""

import json
import random

import pytest

from llm_bench import UsageError
from llm_bench.workloads.formats import read_workload
from tests.helpers import figure, file_of, found, in_process, measured_requests, rows, saved_outputs
from tests.virtual import VirtualEngine
from tests.workloads.test_datasets import lengths, lines, save_parquet, texts

SERVE = "scenario=serve", "scenario.warmup=0"


def call(t, tokens, ids=(), out=1, **more):
    return {"t": t, "type": "n", "in": tokens, "out": out, "hash_ids": list(ids), **more}


def subagent(t, *requests, **more):
    return {"t": t, "type": "subagent", "requests": list(requests), **more}


def task(*requests, **more):
    return {"id": "a", "block_size": 4, "requests": list(requests), **more}


def replayed(folder, *records, keys=(), ttft_s=0.1):
    engine = VirtualEngine(ttft_s=ttft_s)
    results = in_process(folder / "out", *SERVE, *file_of(folder, *records), *keys, backend=engine)
    requests = measured_requests(results)
    due_s = dict(zip(requests["prompt_tokens"], (requests["due_s"] - requests["due_s"].min()).round(4), strict=True))
    return results, due_s, engine


def test_a_weka_trace_is_listed_at_its_times_with_its_shared_blocks(listing, saved):
    trace = task(call(0, 200, [1, 2, 3], 8), call(2, 300, [1, 2, 3, 4], 4, think_time=1), block_size=64)
    _, listed, summary = listing(saved(json.dumps(trace, indent=2)))
    assert [row[:4] for row in listed] == [["0", "200", "8", "0"], ["2", "300", "4", "192"]]
    assert "Weka trace" in summary


@pytest.mark.parametrize("origin", [0, 1])
def test_a_subagent_runs_beside_its_parent_whichever_way_its_times_count(tmp_path, origin):
    helper = subagent(1, call(origin + 0.05, 21), call(origin + 0.5, 22))
    trace = task(call(0, 10), call(1, 11), helper, call(1.2, 12))
    results, due_s, engine = replayed(tmp_path, trace, keys=["scenario.concurrency=1"])
    assert (due_s, engine.most_at_once) == ({10: 0, 11: 1, 21: 1.05, 12: 1.2, 22: 1.5}, 2)
    assert figure(results, "conversation_time", "p50") == pytest.approx(1.6)
    assert figure(results, "conversation_busy_time", "p50") == pytest.approx(0.1 + 0.15 + 0.1 + 0.1)


def test_on_a_slow_engine_each_request_waits_for_those_that_it_had_waited_for(tmp_path):
    """Two subagents start on the first reply. The parent goes on when both have ended."""
    helpers = (
        subagent(1, call(1, 21, api_time=1)),
        subagent(1, call(1.5, 31, api_time=0.5), call(2, 32, api_time=0.5)),
    )
    results, due_s, _ = replayed(tmp_path, task(call(0, 10, api_time=1), *helpers, call(3, 11)), ttft_s=5)
    assert due_s == {10: 0, 21: 5, 31: 5.5, 32: 10.5, 11: 16}
    assert figure(results, "conversation_time", "p50") == pytest.approx(21)


@pytest.mark.parametrize("ttft_s", [0.1, 8, 10])
def test_a_task_takes_its_requests_and_the_time_between_them(tmp_path, ttft_s):
    results, _, _ = replayed(tmp_path, task(*(call(t, 5, api_time=8) for t in (0, 10, 20))), ttft_s=ttft_s)
    assert figure(results, "conversation_time", "p50") == pytest.approx(3 * ttft_s + 2 * 2)


@pytest.mark.parametrize("inner, expected", [((2, 2), "0 3 102"), ((2, 99.9), "0 2 99.9")])
def test_all_subagents_of_a_trace_count_their_times_alike(listing, saved, inner, expected):
    trace = task(call(0, 5), subagent(1, call(inner[0], 5)), subagent(100, call(inner[1], 5)))
    assert " ".join(row[0] for row in listing(saved(lines(trace, task())))[1]) == expected


def test_a_task_of_one_request_counts_among_the_others(tmp_path):
    results, _, _ = replayed(tmp_path, *[task(call(0, 5))] * 3, task(call(0, 5), call(4, 5)))
    assert figure(results, "conversation_time", "mean") == pytest.approx((3 * 0.1 + 4.1) / 4)
    assert rows(results.summary, "conversation_time", "p99")["value"].isna().all()


def test_a_jobs_conversations_stay_whole(tmp_path):
    keys = "scenario=job", "workload.turns=3", "workload.output_len=1"
    results = in_process(tmp_path, *keys, backend=VirtualEngine(ttft_s=0.1))
    assert (figure(results, "requests_ok"), figure(results, "conversation_time", "max")) == (102, pytest.approx(0.3))


def test_a_task_keeps_its_slot_until_its_last_subagent_has_ended(tmp_path):
    first = task(call(0, 10), subagent(3, call(3, 11)))
    assert replayed(tmp_path, first, task(call(0, 20)), keys=["scenario.concurrency=1"])[1] == {10: 0, 11: 3, 20: 3.1}


@pytest.mark.parametrize("scope", ["local", "global"])
def test_the_planned_reuse_is_what_the_prompts_really_share(tmp_path, scope):
    rng, traces = random.Random(0), []
    for _ in range(3):
        prompts = [[rng.randrange(3) for _ in range(rng.randrange(1, 6))] for _ in range(12)]
        calls = [call(time, 4 * len(ids) + rng.randrange(4), ids) for time, ids in enumerate(prompts)]
        traces.append(task(*calls[:6], subagent(6, *calls[6:9]), *calls[9:], hash_id_scope=scope))
    results, _, engine = replayed(tmp_path, *traces, keys=["scenario.concurrency=1"])
    seen, shared = set(), 0
    for job in engine.seen:
        beginnings = [tuple(job.prompt[:end]) for end in range(4, len(job.prompt) + 1, 4)]
        shared += 4 * sum(beginning in seen for beginning in beginnings)
        seen.update(beginnings)
    total = sum(len(job.prompt) for job in engine.seen)
    assert figure(results, "planned_cache_hit_rate") == pytest.approx(shared / total)
    assert (len({tuple(job.prompt[:4]) for job in engine.seen}), len(engine.seen)) == (9 if scope == "local" else 3, 36)


@pytest.mark.parametrize(
    "records, words",
    [
        ([task(call(0, 5), {"t": 1, "in": 5})], "must have t, in, out"),
        ([task(call(-1, 5))], "not negative"),
        ([task(call(0, 5)), task(call(0, 5), block_size=8)], "line 2: block_size is 8"),
        ([task(call(0, 5), hash_id_scope="team")], "local or global"),
    ],
)
def test_a_faulty_trace_is_refused(saved, records, words):
    with pytest.raises(UsageError, match=words):
        read_workload(saved(lines(*records)))


MESSAGES = [
    ("a", 0, "system", "s"),
    ("a", 1, "user", "q1"),
    ("b", 0, "User", "other"),
    ("a", 2, "assistant", "r1"),
    ("a", 3, "user", "q2"),
    ("a", 4, "assistant", "r2"),
]


@pytest.mark.parametrize("container", ["csv", "json", "parquet"])
@pytest.mark.parametrize(
    "names, columns",
    [
        (("conversation_id", "turn", "role", "content"), {}),
        (("conversation_id", "turn", "role", "content"), {"prompt": "content", "session_id": "conversation_id"}),
        (("Session ID", "seq", "speaker", "text"), {}),
        (("c", "n", "who", "said"), {"session_id": "c", "position": "n", "role": "who", "prompt": "said"}),
    ],
)
def test_a_row_for_each_message_gives_a_request_for_each_turn_of_the_user(saved, tmp_path, container, names, columns):
    shuffled = [MESSAGES[0], *reversed(MESSAGES[1:])]
    records = [dict(zip(names, message, strict=True)) for message in shuffled]
    path = save_parquet(tmp_path / "t.parquet", records)
    if container != "parquet":
        table = "\n".join(",".join(map(str, row)) for row in (names, *shuffled))
        path = saved(lines(*records) if container == "json" else table)
    read = read_workload(path, columns=columns)
    assert texts(read) == [["s", "q1"], ["q2"], ["other"]]
    assert [(turn.reference, turn.is_whole) for turn in read[0]] == [("r1", False), ("r2", False)]


def test_messages_keep_their_times_and_their_replies_lengths(listing, saved):
    path = saved(
        "chat_id,timestamp,role,content,output_tokens\n"
        "b,2025-01-01 10:00:05,user,x,\n"
        "a,2025-01-01 10:00:09,user,q2,\n"
        "a,2025-01-01 10:00:00,user,q1,\n"
        "a,2025-01-01 10:00:02,assistant,r1,7\n"
    )
    assert lengths(listing(path)[1]) == "0,,7 9,, 5,,"


@pytest.mark.parametrize(
    "content, expected",
    [
        ("prompt,role\na,teacher\nb,user\n", [["a"], ["b"]]),
        ("conversation_id,role,content\n1,user,a\n1,user,b\n", [["a"], ["b"]]),
        ("role,content\nsystem,s\nuser,a\nassistant,r\n", [["s", "a"]]),
        ("tree,role,text\n1,prompter,a\n1,assistant,r\n", "of which conversation"),
        ("chat_id,role,text\n1,Ann,a\n1,assistant,r\n", "line 2: role is 'Ann'"),
        ("chat_id,role,content\n1,user,a\n1,Bob,r\n", "line 3: role is 'Bob'"),
        ("chat_id,type,content\n1,human,a\n1,ai,r\n", [["a"]]),
        ("chat_id,speaker,utterance\n1,USER,a\n1,SYSTEM,r\n1,USER,b\n", [["a"], ["b"]]),
        ("chat_id,turn,role,content\n1,1,agent,s\n1,1,user,b\n1,0,agent,r\n1,0,user,a\n", [["a"], ["b"]]),
        ("chat_id,created_at,role,content\n1,10:02,user,b\n1,10:01,bot,r\n1,10:00,user,a\n", [["a"], ["b"]]),
        ("turn,role,content\n0,user,a\n1,bot,r\n0,user,b\n", "line 4: turn starts again"),
        ("chat_id,parent_id,role,text\n1,,user,a\n1,m,bot,r\n1,m,bot,s\n", "line 4: two messages have the same"),
        ("text,author\na,human\nb,ai\n", [["a"], ["b"]]),
        ("session_id,role,prompt,system_prompt\n1,user,a,s\n", [["s", "a"]]),
    ],
)
def test_a_reply_never_becomes_a_prompt(saved, content, expected):
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            read_workload(saved(content))
    else:
        assert texts(read_workload(saved(content))) == expected


def test_a_named_speaker_beside_no_text_is_not_used(saved):
    read = read_workload(saved(lines({"input_len": 5, "output_len": 1, "who": "x"})), columns={"role": "who"})
    assert (read.input_len.tolist(), read.notes) == ([5], ["keys not used: who"])


def test_a_conversations_time_has_its_waits_and_its_busy_time_has_none(tmp_path):
    keys = "workload.turns=3", "workload.think_s=0.5", "workload.output_len=1", "scenario.num_requests=12"
    results = in_process(tmp_path, *SERVE, *keys, "scenario.concurrency=2", backend=VirtualEngine(ttft_s=0.1))
    assert figure(results, "conversation_time", "mean") == pytest.approx(1.3)
    assert figure(results, "conversation_busy_time", "mean") == pytest.approx(0.3)


def test_conversations_that_the_end_cuts_off_do_not_leave_only_the_short_ones(tmp_path):
    short, long = task(call(0, 5), call(0.2, 5)), task(call(0, 5), call(9, 5))
    keys = "scenario.concurrency=2", "scenario.duration_s=5"
    results, _, _ = replayed(tmp_path, short, long, *[short] * 4, keys=keys)
    (row,) = rows(results.summary, "conversation_time", "p50").itertuples()
    assert row.value != row.value and "cut off" in row.note


def test_single_requests_have_no_conversation_time(tmp_path):
    results = in_process(tmp_path, *SERVE, "scenario.num_requests=3", backend=VirtualEngine())
    assert rows(results.summary, "conversation_time").empty


def test_a_traces_image_counts_are_sent_as_images(answering, vision_model, tmp_path):
    server = answering(model=vision_model)
    records = [{"NumImages": count, "ContextTokens": 9, "GeneratedTokens": 1} for count in (0, 2, 1)]
    keys = "scenario=job", "scenario.concurrency=1", "backend.endpoint=chat", "workload.image_size=32"
    results = in_process(tmp_path / "out", *server.overrides, *keys, *file_of(tmp_path, *records))
    contents = [body["messages"][0]["content"] for body in server.bodies]
    urls = [[part["image_url"]["url"] for part in each if "image_url" in part] for each in contents[1:]]
    assert isinstance(contents[0], str) and list(map(len, urls)) == [2, 1] and len({*urls[0], *urls[1]}) == 3
    assert results.ok and found(results, "unused_key").empty


def test_a_batch_files_custom_id_is_saved_with_its_output(answering, tmp_path):
    records = [{"custom_id": id, "body": {"prompt": "ba", "max_tokens": 1}} for id in ("first", "=second")]
    keys = "scenario=job", "workload.save_outputs=true", *file_of(tmp_path, *records)
    results = in_process(tmp_path / "out", *answering().overrides, *keys)
    assert [line["custom_id"] for line in saved_outputs(results)] == ["first", "=second"]
