"""Other tools' datasets and traces, `workload.columns`, Parquet, and the options of `llm-bench workload`."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import pyarrow
import pyarrow.parquet
import pytest

from llm_bench import UsageError
from llm_bench.workloads.formats import read_workload
from tests.helpers import DATA

FILES = DATA / "workloads"
USER = [{"role": "user", "content": "a"}]


def lines(*records):
    return "\n".join(map(json.dumps, records))


def lengths(rows):
    return " ".join(",".join(row[:3]) for row in rows)


def texts(rows):
    """Each request's own messages."""
    return [[message["content"] for message in turn.messages] for turns in rows for turn in turns]


def blocks(time, tokens, ids, **more):
    return {"timestamp": time, "input_length": tokens, "output_length": 1, "hash_ids": list(range(ids)), **more}


@pytest.mark.parametrize(
    "name, expected, note",
    [
        ("bailian.jsonl", "0,64,4 1.5,80,4 3.25,96,4", "not used: chat_id, parent_chat_id, type, turn"),
        ("grouped_digits.csv", "0,1400,8 0.5,120,4 60,64,16", "the last at 60.000 s"),
        ("guidellm_counts.jsonl", ",,8 ,,4", "12 output tokens"),
        ("aiperf_sessions.jsonl", ",100,8 ,128,8 ,50,4", "for up to 2 s"),
        ("openai_batch.jsonl", ",,8 ,,4", "not used: custom_id, method, url, body.model"),
        ("vidur.csv", "0,120,8 1.5,64,4", "Vidur"),
        ("trtllm_ids.jsonl", ",4,8 ,2,4", "not used: task_id"),
    ],
)
def test_the_samples_times_and_lengths(listing, name, expected, note):
    _, rows, summary = listing(FILES / name)
    assert lengths(rows) == expected
    assert note in summary


@pytest.mark.parametrize(
    "name, texts",
    [
        ("alpaca.json", ["Translate into French.\n\nGood morning.", "Name a river."]),
        ("questions.jsonl", ["Which city lies on the Seine?", "Which city lies on the Tiber?"]),
    ],
)
def test_the_samples_texts(listing, name, texts):
    assert [row[-1] for row in listing(FILES / name)[1]] == texts


def test_mt_bench_is_two_conversations_of_two_turns(listing):
    assert [row[4] + row[5] for row in listing(FILES / "mt_bench.jsonl")[1]] == ["00", "01", "10", "11"]


def test_bailian_shares_blocks_of_16_tokens(listing):
    assert [row[3] for row in listing(FILES / "bailian.jsonl")[1]] == ["0", "16", "64"]


@pytest.mark.parametrize("tokens, ids, size", [(1100, 3, 512), (1100, 18, 64), (1100, 17, 64), (4800, 100, 48)])
def test_the_number_of_ids_shows_the_block_size(saved, tokens, ids, size):
    assert read_workload(saved(lines(blocks(0, tokens, ids)))).block_size == size


def test_a_chosen_block_size_that_the_ids_contradict_is_a_warning_or_refused():
    rows = read_workload(FILES / "bailian.jsonl", block_size=32)
    assert rows.block_size == 32 and "shows blocks of 16" in rows.doubts[0]
    with pytest.raises(UsageError, match="shows blocks of 16"):  # It would have the case id of the default.
        read_workload(FILES / "bailian.jsonl", block_size=512)


@pytest.mark.parametrize(
    "content, expected",
    [
        (lines({"prompt": [5, 6, 7], "max_tokens": 2}, {"prompt_token_ids": [5]}), ",3,2 ,1,"),
        ('input_ids,output_tokens\n"[1, 2, 3]",4\n[7 8],5\n', ",3,4 ,2,5"),
        (lines({"url": "/v1/completions", "body": {"prompt": [[1, 2], [3]], "max_tokens": 9}}), ",2,9 ,1,9"),
        (lines({"body": {"messages": USER, "max_tokens": 9, "max_completion_tokens": 3}}), ",,3"),
        (lines({"url": "/v1/embeddings", "body": {"input": "a"}}, {"body": {"prompt": "a"}}), ",,"),
        (lines({"timestamp": 0, "text": "a"}, {"timestamp": 1500, "text": "b", "output_length": 3}), "0,, 1.5,,3"),
        (lines({"timestamp": 0, "text_input": "a"}, {"timestamp": 2.5, "text_input": "b"}), "0,, 0.0025,,"),
        (lines({"turns": [{"text": "a", "output_length": 2}, {"texts": ["b"], "output_length": 3}]}), ",,2 ,,3"),
        (lines({"data": [{"session_id": "s", "payloads": [{"messages": USER, "max_tokens": 6}] * 2}]}), ",,6 ,,6"),
        (lines({"prompt_0": "a", "prompt_1": "b", "output_tokens_count_1": 5}), ",, ,,5"),
        ("relative_timestamp,question,output_tokens_count\n0,a,3\n2,b,\n", "0,,3 2,,"),
        ("id,turns\n1,\"['a', 'b']\"\n", ",, ,,"),
        (lines({"prompt": "a", "question": "b", "max_tokens": 2, "output_tokens_count": 7}), ",,2"),
        (lines(blocks(0, 512, 1, session_id=1), blocks(2000, 1024, 2, session_id=1)), "0,512,1 2,1024,1"),
        (lines(blocks(0, 512, 1, session_id=1), blocks(None, 1024, 2, session_id=1, delay=5)), "0,512,1 ,1024,1"),
        ("session_id,delay_s,input_length,output_length\na,,10,2\nb,,7,1\na,1.5,5,3\n", ",10,2 ,17,3 ,7,1"),
        ("session_id,input_len,output_len\na,10,2\nb,7,1\nTotal,17,3\n", ",10,2 ,7,1"),
        ("start_s;input_len;output_len\n0;1,400;8\n60,000;1;1\n", "0,1400,8 60000,1,1"),
        ("start_s,input_len,output_len\n0,1,1\n1.250,1,1\n", "0,1,1 1.25,1,1"),
    ],
)
def test_other_files_of_these_kinds(listing, saved, content, expected):
    status, rows, summary = listing(saved(content))
    assert (status, lengths(rows)) == (0, expected), summary


@pytest.mark.parametrize(
    "content, words",
    [
        (lines({"id": 1, "options": ["Paris", "Rome"]}), "Found: id, options"),
        (lines({"query": "q", "passages": [{"text": "a"}]}), "Found: query, passages"),
        (lines(*[{"hints": [{"text": "a"}]}] * 2), "line 1: unknown or missing keys. Found: hints"),
        (lines({"dialog": USER}), "Found: dialog"),
        (lines({"prompt": ["a", "b"]}), "workload.columns.turns=prompt"),
        (lines({"input": "a", "context": "b"}), "input and context"),
        ("input,output\n120,8\n", "a prompt or its length"),
        (lines({"input_length": 5, "generated": 8}), "Found: input_length, generated"),
        (lines({"input_ids": [1, -100]}), "-100"),
        (lines(blocks(0, 64, 4), blocks(1.5, 64, 4)), "seconds or milliseconds"),
        (lines({"timestamp": 1715000000, "text": "a"}), "seconds or milliseconds"),
        ("start_ms;input_len;output_len\n500;1;1\n60.000;1;1\n", "line 3: start_ms is '60.000'"),
        ("start_s\tinput_len\toutput_len\n500\t1\t1\n60.000\t1\t1\n", "decimals or thousands"),
        ("session_id;delay;input_length;output_length\na;;1;1\na;2.000;1;1\n", "decimals or thousands"),
        (lines({"session_id": 1, "text_input": "a"}, {"session_id": 1, "input_length": 4}), "all texts or all lengths"),
    ],
)
def test_an_unknown_or_doubtful_shape_is_refused(saved, content, words):
    with pytest.raises(UsageError, match=words):
        read_workload(saved(content))


def test_every_unused_key_is_named(saved):
    body = {"messages": [{**USER[0], "weight": 1}], "temperature": 1}
    rows = read_workload(saved(lines({"prompt": "a", "input_len": 3}, {"prompt": "a", "audio": "x"}, {"body": body})))
    assert rows.notes == ["keys not used: input_len, audio, body.temperature, a message's weight"]
    assert rows.doubts == ["the requests are sent without their audio"]


def save_parquet(path, records):
    names = dict.fromkeys(name for record in records for name in record)
    pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in records] for name in names}), path)
    return path


@pytest.mark.parametrize("container", ["csv", "json", "parquet"])
def test_columns_map_any_name(saved, tmp_path, container):
    records = [{"t": 0, "Ctx": 9, "gen": 2, "input_len": 1}, {"t": 1500, "Ctx": 7, "gen": 3, "input_len": 1}]
    if container == "parquet":
        path = save_parquet(tmp_path / "t.parquet", records)
    else:
        path = saved(lines(*records) if container == "json" else "Title\nt,Ctx,gen,input_len\n0,9,2,1\n1500,7,3,1\n")
    rows = read_workload(path, columns={"start_ms": "t", "input_len": "ctx", "max_tokens": "gen"})
    assert (rows.start_s.tolist(), rows.input_len.tolist(), rows.output_len.tolist()) == ([0, 1.5], [9, 7], [2, 3])
    assert rows.notes[0].endswith("not used: input_len")
    with pytest.raises(UsageError, match=r"columns.output_len names 'out', which is not there. Found: t, Ctx, gen"):
        read_workload(path, columns={"input_len": "ctx", "output_len": "out"})


def test_a_prompt_is_joined_from_several_keys_or_found_inside_an_object(saved):
    path = saved(lines({"task": {"ask": "Which?"}, "choices": ["a", "b"], "prompt": "other"}))
    assert texts(read_workload(path, columns={"prompt": ["task.ask", "choices"]})) == [["Which?\n\na\nb"]]


@pytest.mark.parametrize(
    "columns, words",
    [
        ({"promt": "q"}, "Did you mean prompt"),
        ({"q": "prompt"}, "workload.columns.prompt=q"),
        ({"start_s": "a", "start_ms": "b"}, "mean the same"),
        ({"time": "ts", "input_len": "n"}, "seconds or milliseconds"),
    ],
)
def test_a_wrong_mapping_is_refused(saved, columns, words):
    with pytest.raises(UsageError, match=words):
        read_workload(saved("ts,n\n1,2\n"), columns=columns)


@pytest.mark.parametrize("name", ["messages_tool_results", "aiperf_sessions", "openai_batch", "mt_bench", "trtllm_ids"])
def test_parquet_gives_what_the_same_records_give_as_json(tmp_path, name):
    source = FILES / f"{name}.jsonl"
    path = save_parquet(tmp_path / "train-00000", [json.loads(line) for line in source.read_text().splitlines()])
    assert list(read_workload(path)) == list(read_workload(source))


def test_parquet_with_dates_damaged_or_without_pyarrow(tmp_path, monkeypatch):
    times = [datetime(2024, 5, 1, 23, 59, tzinfo=UTC), datetime(2024, 5, 2, 0, 0, 30, 500_000, tzinfo=UTC)]
    path = save_parquet(tmp_path / "t.parquet", [{"timestamp": time, "prompt": "a"} for time in times])
    assert read_workload(path).start_s.tolist() == [0, 90.5]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match="cannot be read as Parquet"):
        read_workload(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r"llm-bench\[parquet\]"):
        read_workload(path)


def test_the_command_takes_a_runs_overrides(listing, saved):
    keys = "columns.start_ms=t", "columns.input_len=ctx", "speed=2", "start_s=1", "output_len=7"
    _, rows, _ = listing(saved("t,ctx\n0,5\n2000,6\n5000,7\n"), *(f"workload.{key}" for key in keys))
    assert lengths(rows) == "0.5,6,7 2,7,7"


def test_the_command_takes_a_config_with_its_file_and_model(listing, saved, model, tmp_path):
    path = saved(lines({"q": "ba da fa", "a": "ka ga"}))
    (tmp_path / "mine.yaml").write_text(
        "defaults: [default, {override workload: file}, _self_]\n"
        f"backend: {{model: {model}}}\nworkload: {{path: {path}, columns: {{prompt: q, reply: a}}}}\n"
    )
    _, rows, summary = listing("--config-dir", tmp_path, "--config-name", "mine")
    assert lengths(rows) == ",3,2", summary


def test_the_command_prints_accents_in_an_ascii_locale():
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "llm_bench", "workload", FILES / "accents.jsonl"]
    assert "Où est la gare ?" in subprocess.check_output(command, env=ascii_only, encoding="utf-8")
