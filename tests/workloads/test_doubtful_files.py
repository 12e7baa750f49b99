"""Files whose names could mean two things: each is read one way with a note, or refused with a remedy."""

import json
from datetime import timedelta

import pytest

from llm_bench import UsageError
from llm_bench.workloads.base import Target
from llm_bench.workloads.file import File
from llm_bench.workloads.formats import read_workload
from tests.workloads.test_datasets import USER, blocks, lengths, lines, save_parquet, texts

EPOCH_S = 1_700_000_000
TRACE = {"input_len": 1000, "output_len": 8}
AIPERF = {"session_id": "a", "input_length": 100, "output_length": 8}
LOG = "start_s,input_len,output_len,session_id,delay\n0,100,8,u,0.2\n30,200,8,u,0.3\n"
DELAYS = "session_id,input_len,output_len,delay_s\na,10,4,\na,10,4,0.500\na,10,4,1.250\n"
ALPACA = {"instruction": "Do", "input": "this", "output": "ok", "text": "Do this ### Response: ok"}


def spoken(*pairs, key="role"):
    return lines({"turns": [{key: speaker, "text": text} for speaker, text in pairs]})


@pytest.mark.parametrize(
    "content, expected, note",
    [
        (lines({"text_input": "a", "timestamp": 0}, {"text_input": "b", "timestamp": 500}), "0,, 0.5,,", "millisec"),
        (lines({**AIPERF, "timestamp": 0}, {**AIPERF, "timestamp": 2000}), "0,100,8 2,100,8", "taken for millisec"),
        (lines(AIPERF, {**AIPERF, "delay": 2000}), ",100,8 ,208,8", "adds its length to the history"),
        (lines(AIPERF, {**AIPERF, "delay": 2000}), ",100,8 ,208,8", "delay is taken for milliseconds"),
        ("session_id,input_len,output_len\nu,100,8\nu,200,8\n", ",100,8 ,200,8", "not used: session_id"),
        (lines(*[{"session_id": "u", **TRACE}] * 2), ",1000,8 ,1000,8", "not used: session_id"),
        (LOG, "0,100,8 30,200,8", "not used: session_id, delay"),
        (DELAYS, ",10,4 ,10,4 ,10,4", "not used: session_id, delay_s"),
        (lines(blocks(0, 1024, 2, chat_id=1), blocks(3000, 1500, 3, chat_id=2)), "0,1024,1 3,1500,1", "Mooncake"),
        (lines(blocks(0, 64, 4, chat_id=1), blocks(3, 80, 5, chat_id=2)), "0,64,1 3,80,1", "taken for seconds"),
        ("start_s,question,input_len,output_len\n0,Q1,1000,8\n", "0,1000,8", "not used: question"),
        (lines({"instruction": "a", **TRACE}), ",1000,8", "not used: instruction"),
        (lines({"token_ids": [5, 6], **TRACE}), ",1000,8", "not used: token_ids"),
        (lines({"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}), ",2,", "padding"),
        ("start_ms,input_len,output_len\n0,1,1\n12.345,1,1\n", "0,1,1 0.012345,1,1", ""),
        ("start_s,input_len,output_len\n1,1,1\n1.250,1,1\n2.000,1,1\n", "0,1,1 0.25,1,1 1,1,1", ""),
        (lines(*({"prompt": text, "input_ids": [1, 2, 3]} for text in ("a", "", None))), ",, ,3, ,3,", ""),
        ('prompt,input_ids\na,[1]\n,"[1, 2, 3]"\n', ",, ,3,", ""),
        ('prompt\n"[1, 2, 3]"\n', ",,", "set workload.columns.input_ids=prompt"),
    ],
)
def test_times_and_lengths(listing, saved, content, expected, note):
    status, rows, summary = listing(saved(content))
    assert (status, lengths(rows)) == (0, expected), summary
    assert note in summary


@pytest.mark.parametrize(
    "content, expected, note",
    [
        (lines({"texts": ["a", "b", "c"]}), [["a"], ["b"], ["c"]], None),
        (lines(*[{"texts": ["a", "b"]}] * 2), [["a\nb"]] * 2, "joined into one prompt"),
        (lines({"examples": ["a", "b"]}), [["a"], ["b"]], None),
        (lines({"count": 1, "items": [{"text": "a"}]}), [["a"]], "not used: count"),
        (lines({"model": "m", "samples": [{"text": "a"}, {"text": "b"}]}), [["a"], ["b"]], "not used: model"),
        (spoken(("system", "s"), ("user", "a"), ("assistant", "r"), ("user", "b")), [["s", "a"], ["b"]], None),
        (spoken(("USER", "a"), ("BOT", "r"), key="speaker"), [["a"]], None),
        ("prompt,system\na,vllm\n", [["a"]], "not used: system"),
        ("prompt,prefix\na,A\n", [["a"]], "not used: prefix"),
        (lines({"prompt": "a", "prefix": "s", "output_tokens_count": 1}), [["s", "a"]], "prefix is sent as a system"),
        (f'prompt\n"{USER}"\n[INST] b [/INST]\n', [["a"], ["[INST] b [/INST]"]], "read as a chat"),
        (lines(ALPACA, {**ALPACA, "input": None}), [["Do\n\nthis"], ["Do"]], "keys not used: text"),
        (lines({"question": "Why?", "context": "So."}), [["So.\n\nWhy?"]], "context is sent before each question"),
    ],
)
def test_texts(saved, content, expected, note):
    rows = read_workload(saved(content))
    assert (texts(rows), rows.doubts) == (expected, [])
    assert note in " ".join(rows.notes) if note else not rows.notes


@pytest.mark.parametrize(
    "content, columns, words",
    [
        (lines({"turns": ["a", "b"], "timestamp": 60}), {}, "seconds or milliseconds"),
        (lines({"text_input": "a", "timestamp": EPOCH_S}), {}, "seconds since 1970"),
        (lines({"turns": [{"text": "a", "timestamp": EPOCH_S}]}), {}, "seconds since 1970"),
        (lines(blocks(EPOCH_S, 512, 1)), {}, "seconds since 1970"),
        (lines(blocks(EPOCH_S * 1000, 64, 4, chat_id=1)), {}, "milliseconds since 1970"),
        (lines({"prompt": "a", "timestamp": 60, "delay": 1}), {}, "seconds or milliseconds"),
        (lines({**TRACE, "timestamp": 60, "delay": 1}), {}, "seconds or milliseconds"),
        (lines(blocks(0, 64, 4), blocks(2, 40, 3)), {}, "seconds or milliseconds"),
        (lines(blocks(0, 640, 10, chat_id=1), blocks(2, 640, 10, chat_id=2)), {}, "seconds or milliseconds"),
        (lines(*[{"id": 1, "data": ["a", "b"]}] * 2), {}, "workload.columns.records=data"),
        (json.dumps([{"id": 1, "data": ["a", "b"]}]), {}, "workload.columns.records=data"),
        (lines({"story": "s", "questions": ["a"]}), {}, "Found: story, questions"),
        (lines({"model_id": "m", "choices": [{"turns": ["a"]}]}), {}, "Found: model_id, choices"),
        (lines({"query": "q", "docs": [{"question": "a"}]}), {}, "Found: query, docs"),
        (lines({"docs": ["a"]}), {"records": "items"}, "names 'items', which is not there"),
        (spoken(("USER", "a"), ("SYSTEM", "r"), key="speaker"), {}, "an instruction or the model's reply"),
        (spoken(("Ann", "a"), key="speaker"), {}, "the user or the model"),
        ("id,prompt_1,prompt_2,winner\n1,a,b,1\n", {}, "Found: id, prompt_1"),
        (lines({"input_ids": [5, 6], "attention_mask": [1]}), {}, "each of the 2 input_ids"),
        ("c,input_len,output_len,wait\na,1,1,2\n", {"session_id": "c", "delay": "wait"}, "delay_s=wait"),
        ("c,input_len,output_len,delay\na,1,1,\na,1,1,2\n", {"session_id": "c"}, "delay_s=delay"),
        (lines({"prompt": "a", "answer": {"text": ["Paris"]}}), {"reply": "answer"}, "a reply must be text"),
    ],
)
def test_a_doubt_is_refused_with_its_remedy(saved, content, columns, words):
    with pytest.raises(UsageError, match=words):
        read_workload(saved(content), columns=columns)


def test_two_units_for_one_column_are_refused(saved):
    with pytest.raises(UsageError, match=r"in ms, but workload\.time_unit is s"):
        read_workload(saved("t,prompt\n0,a\n"), time_unit="s", columns={"start_ms": "t"})


def test_a_mapped_session_has_a_history_unless_its_rows_have_times(saved):
    columns = {"session_id": "session_id"}
    (turns,) = read_workload(saved(DELAYS), columns=columns)
    assert [(turn.delay_s, turn.is_whole) for turn in turns] == [(None, False), (0.5, False), (1.25, False)]
    rows = read_workload(saved(LOG), columns=columns)
    assert (rows.start_s.tolist(), rows.input_len.tolist()) == ([0, 30], [100, 200])


@pytest.mark.parametrize("request_", [{"prompt": "a"}, {"messages": USER}])
def test_a_logs_session_id_joins_no_prompts(saved, request_):
    rows = read_workload(saved(lines(*[{"session_id": "u", **request_}] * 2)))
    assert (len(rows), rows.notes) == (2, ["keys not used: session_id"])


def test_the_assistants_turn_is_the_reply(saved):
    (turns,) = read_workload(saved(spoken(("user", "a"), ("assistant", "r"), ("user", "b"))))
    assert [turn.reference for turn in turns] == ["r", None]


def test_columns_name_the_list_of_records(saved):
    path = saved(lines(*[{"story": "s", "asks": ["a", "b"]}] * 2))
    assert texts(read_workload(path, columns={"records": "asks"})) == [["a"], ["b"], ["a"], ["b"]]


@pytest.mark.parametrize("chosen", [None, 512])
def test_few_ids_are_the_first_blocks_of_512_tokens(saved, chosen):
    rows = read_workload(saved(lines(blocks(0, 2048, 2), blocks(3000, 4000, 4))), block_size=chosen)
    assert (rows.block_size, rows.start_s.tolist(), rows.doubts) == (512, [0, 3], [])


def test_a_block_size_without_hash_ids_is_an_unused_key(saved):
    findings = []
    File(path=str(saved(lines(TRACE))), block_size=16).fit(Target(report=findings.append))
    assert [(each.check, "workload.block_size" in each.detail) for each in findings] == [("unused_key", True)]


def test_sharegpts_call_and_observation_are_a_tool_call_and_its_result(saved):
    said = {"human": "a", "function_call": '{"name": "f", "arguments": {"x": 1}}', "observation": "r", "gpt": "ok"}
    ((turn,),) = read_workload(saved(lines({"conversations": [{"from": k, "value": said[k]} for k in said]})))
    _, call, result = turn.messages
    assert call["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"x": 1}'}
    assert result == {"role": "tool", "content": "r", "tool_call_id": call["tool_calls"][0]["id"]}
    assert turn.reference == "ok"


def test_only_a_key_that_some_rows_use_is_unused_in_some_rows(saved):
    content = lines({"instruction": "a", "input": None, "system": [1]}, {"instruction": "a", "input": "b"})
    assert read_workload(saved(content)).notes == ["keys not used: system"]


def test_plain_text_may_mention_column_names(tmp_path):
    (tmp_path / "p.txt").write_text("Write a poem\ninput, max_tokens\nhello\n")
    assert len(read_workload(tmp_path / "p.txt")) == 3


def test_parquet_with_durations_and_a_conversations_id(tmp_path):
    records = [{"timestamp": timedelta(seconds=time_s), "conversation": 1, **TRACE} for time_s in (0, 1.5)]
    rows = read_workload(save_parquet(tmp_path / "t.parquet", records))
    assert (rows.start_s.tolist(), rows.input_len.tolist()) == ([0, 1.5], [1000, 1000])


def test_parquet_keeps_a_null_in_a_tools_schema(tmp_path):
    schemas = [{"x": {"type": "string"}}, {"y": {"type": "integer", "default": None}}]
    tools = [[{"type": "function", "function": {"name": "f", "parameters": schema}}] for schema in schemas]
    rows = read_workload(save_parquet(tmp_path / "t.parquet", [{"messages": USER, "tools": one} for one in tools]))
    assert [turn.params["tools"] for (turn,) in rows] == tools
