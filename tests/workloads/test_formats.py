"""Workload files, as published and as people save them, through `llm-bench workload`."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_bench import UsageError
from llm_bench.workloads.formats import read_workload
from llm_bench.workloads.formats.catalog import FORMATS
from tests.helpers import DATA
from tests.workloads.test_datasets import lengths, lines, texts

FILES = DATA / "workloads"
HEAD = "start_s,input_len,output_len\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


def triples(path):
    rows = read_workload(path)
    return list(zip(rows.start_s.tolist(), rows.input_len.tolist(), rows.output_len.tolist(), strict=True))


@pytest.mark.parametrize(
    "name, expected, note",
    [
        ("azure_2024.csv", "0,120,8 0.001,64,4 0.002,300,16", "Azure"),
        ("burstgpt.csv", "0,120,8 4,64,4 7,300,16", "skipped 1 row"),
        ("burstgpt_sessions.csv", "0,120,8 4,64,4 7,300,16", "BurstGPT"),
        ("spreadsheet.csv", "0,120,8 0.5,64,4 1.25,300,16", "484 input and 28 output"),
        ("mooncake.jsonl", "0,1100,8 1.5,600,4", "Mooncake"),
        ("prompts.jsonl", ",,8 ,,4", "--model"),
        ("sharegpt.json", ",, ,, ,,", "skipped 1 row"),
    ],
)
def test_the_samples(listing, name, expected, note):
    status, rows, summary = listing(FILES / name)
    assert (status, " ".join(",".join(row[:3]) for row in rows)) == (0, expected)
    assert note in summary


def test_a_model_counts_the_tokens_of_texts(listing, model, tmp_path):
    (tmp_path / "p.txt").write_text("ba da fa\n\n=ka\n")
    _, rows, _ = listing(tmp_path / "p.txt", "--model", model)
    assert [(row[1], row[-1]) for row in rows] == [("3", "ba da fa"), ("2", "'=ka")]


@given(
    st.sampled_from(",;\t|"),
    st.permutations(range(3)),
    st.permutations(range(3)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([str.upper, str.title, lambda name: f" {name} ", lambda name: name.replace("_", " ")]),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_a_table_reads_the_same_however_it_was_saved(
    tmp_path_factory, separator, columns, order, encoding, end, spell, flags
):
    title, commas, gaps, zipped = flags
    data = [("0", "120", "8"), ("0.5", "1264", "4"), ("1.25", "300", "16")]
    table = [
        [spell(name) for name in HEAD.strip().split(",")],
        *([cell.replace(".", "," if commas else ".") for cell in data[row]] for row in order),
    ]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=end)
    writer.writerows([["Café test, week 12"], []] * title)
    for row in table:
        writer.writerows([[row[column] for column in columns], *[["", "", ""], []] * gaps])
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    path.write_bytes((gzip.compress if zipped else bytes)(text.getvalue().encode(encoding)))
    assert triples(path) == [(0, 120, 8), (0.5, 1264, 4), (1.25, 300, 16)]


LABELS = st.sampled_from(["text", "prompt", "question", "input", "time", "max_tokens", "messages", "sum", "code", "7"])
SENTENCES = st.sampled_from(["What is Rust?", 'Say "hi", twice', "Où est la gare ?", "a;b|c\td", "Two\nlines", "# Why"])


@given(
    st.sampled_from([(",", ".csv"), (";", ".csv"), ("\t", ".tsv"), ("\t", ".txt"), (",", ".txt")]),
    st.lists(st.tuples(SENTENCES | LABELS, LABELS, LABELS), min_size=2, max_size=5),
    st.permutations(range(3)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.lists(st.booleans(), min_size=3, max_size=3),
)
@settings(max_examples=300)
def test_a_table_of_texts_gives_its_prompts_or_asks_for_their_column(
    tmp_path_factory, kind, data, columns, encoding, end, flags
):
    (separator, suffix), (title, index, is_known) = kind, flags
    table = [("Prompt" if is_known else "query", "type", "category"), *data]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=end)
    writer.writerows([["My prompts"], []] * title)
    for number, row in enumerate(table):
        writer.writerow([*[number or ""] * index, *(row[column] for column in columns)])
    path = tmp_path_factory.getbasetemp() / f"texts{suffix}"
    path.write_bytes(text.getvalue().encode(encoding))
    if not is_known:
        with pytest.raises(UsageError, match=r"Found: [a-z, ]*query.*workload\.columns\.prompt"):
            read_workload(path)
    assert texts(read_workload(path, columns={} if is_known else {"prompt": "query"})) == [[row[0]] for row in data]


@pytest.mark.parametrize(
    "content, prompts",
    [
        ("prompt\nHello, you\nBye\n", ["Hello, you", "Bye"]),
        ("Hello, you\nBye, now\n", ["Hello, you", "Bye, now"]),
        ("print(a,b)\nmax(1,2)\n", ["print(a,b)", "max(1,2)"]),
        ("Write a poem\ntext\nhello\n", ["Write a poem", "text", "hello"]),
    ],
)
def test_a_text_file_has_a_prompt_on_each_line_but_its_header(tmp_path, content, prompts):
    (tmp_path / "p.txt").write_text(content)
    assert texts(read_workload(tmp_path / "p.txt")) == [[prompt] for prompt in prompts]


@pytest.mark.parametrize(
    "content",
    [
        "My prompts\nprompt\nTell a joke\n",
        "Exported,2024-01-01\n\nid,prompt\n1,Tell a joke\n",
        "Model:,llama\nprompt,max_tokens\nTell a joke,5\n",
        "prompt,2023,Was it good?\nTell a joke,1,yes\n",
        "|prompt|category|\n|---|:-:|\n|Tell a joke|text|\n",
    ],
)
def test_a_header_below_a_title_or_with_odd_names(saved, content):
    assert texts(read_workload(saved(content))) == [["Tell a joke"]]


@pytest.mark.parametrize("last, count", [("Total,12", 2), ("sum,3", 3)])
def test_a_prompt_is_a_row_of_totals_only_if_it_adds_up(saved, last, count):
    assert len(read_workload(saved(f"prompt,output_len\na,8\nb,4\n{last}\n"))) == count


@pytest.mark.parametrize(
    "encoding, text",
    [
        ("cp1251", "Какая река самая длинная в мире"),
        ("cp1252", "Grüße aus Köln"),
        ("gbk", "请说出世界上最长的一条河流的名字"),
        ("shift_jis", "世界で一番長い川はどこですか"),
        ("utf-8", "Où est la gare"),
    ],
)
@pytest.mark.parametrize("before", [0, 20_000])
def test_an_encoding_is_found_and_named(listing, tmp_path, encoding, text, before):
    (tmp_path / "p.csv").write_bytes(("prompt,output_len\n" + "hello,1\n" * before + f"{text},8\n").encode(encoding))
    _, rows, summary = listing(tmp_path / "p.csv")
    assert (rows[-1][-1], "was read as" in summary) == (text, encoding != "utf-8")


def test_the_users_encoding_counts(listing, tmp_path):
    (tmp_path / "p.txt").write_bytes("Grüße aus Köln".encode("cp850"))
    assert listing(tmp_path / "p.txt", "workload.encoding=cp850")[1][0][-1] == "Grüße aus Köln"
    for encoding, words in ("utf-8", "line 1: is not valid UTF-8"), ("base64", "unknown workload.encoding"):
        status, _, message = listing(tmp_path / "p.txt", f"workload.encoding={encoding}")
        assert (status, words in message) == (2, True)


@pytest.mark.parametrize(
    "name, first, ticks_per_s, keys",
    [
        *(("timestamp", 1_760_000_000 * ticks, ticks, []) for ticks in (1, 10**3, 10**6, 10**9)),
        ("arrival_time_ns", 2 * 10**9, 10**9, []),
        ("startUs", 50, 10**6, []),
        *((f"Time ({mu}s)", 50, 10**6, [f"workload.columns.time='Time ({mu}s)'"]) for mu in "\u00b5\u03bc"),
        ("timestamp", 50, 10**6, ["--time-unit", "us"]),
        ("t", 50, 10**9, ["workload.columns.start_ns=t"]),
    ],
)
def test_times_in_any_unit(listing, saved, name, first, ticks_per_s, keys):
    records = ({name: first + seconds * ticks_per_s, "input": "a"} for seconds in (0, 3))
    assert lengths(listing(saved(lines(*records)), *keys)[1]) == "0,, 3,,"


SAID = [{"role": "user", "content": "a"}]
EXAMPLES = {
    "Azure trace": {"ContextTokens": 5, "GeneratedTokens": 2},
    "BurstGPT trace": {"Timestamp": 1, "Request tokens": 5, "Response tokens": 2},
    "Vidur trace": {"arrived_at": 1, "num_prefill_tokens": 5, "num_decode_tokens": 2},
    "LLMServingSim trace": {"arrival_time_ns": 1, "input_toks": 5, "output_toks": 2},
    "Bailian trace": {"chat_id": 1, "input_length": 32, "output_length": 2, "hash_ids": [1, 2]},
    "Mooncake trace": {"input_length": 600, "output_length": 2, "hash_ids": [1, 2]},
    "Weka trace": {"requests": [{"t": 0, "in": 5, "out": 2}]},
    "aiperf inputs": {"text_input": "a", "output_length": 2},
    "aiperf sessions": {"session_id": 1, "input_length": 5, "output_length": 2},
    "texts": {"text": "a", "max_tokens": 2},
    "OpenAI batch": {"body": {"messages": SAID, "max_tokens": 2}},
    "Alpaca": {"instruction": "a", "output_len": 2},
    "questions": {"question": "a", "output_len": 2},
    "guidellm data": {"prompt": "a", "output_tokens_count": 2},
    "ShareGPT": {"conversations": SAID, "output_len": 2},
    "message rows": {"conversation_id": 1, **SAID[0], "output_len": 2},
    "conversations": {"turns": ["a"], "output_len": 2},
    "messages": {"messages": SAID, "output_len": 2},
    "token ids": {"input_ids": [5], "output_len": 2},
    "prompts": {"prompt": "a", "output_len": 2},
    "trace": {"input_len": 5, "output_len": 2},
}


@pytest.mark.parametrize("name", [each.name for each in FORMATS])
def test_every_format_is_known_by_an_example(saved, name):
    rows = read_workload(saved(lines(EXAMPLES[name])))
    assert (rows.format, [turn.output_len for turn in rows[0]]) == (name, [2])


@pytest.mark.parametrize(
    "first, second",
    [
        ("2024-05-13T23:59:00Z", "2024-05-14T02:00:30+02:00"),
        ("13/05/2024 23:59:00", "14/05/2024 00:00:30"),
        ("5/13/2024 11:59:00 PM", "5/14/2024 12:00:30 AM"),
        ("10.05.2024 23:59:00", "11.05.2024 00:00:30"),
        ("10/05/2024 10:00", "10/05/2024 10:01:30"),
        ("2024/05/10 23:59:00.000", "2024/05/11 00:00:30.000"),
        ('"May 10, 2024 23:59:00"', "11 May 2024 00:00:30"),
        ("2024-05-10 23:59:00 UTC", "2024-05-11 00:00:30 UTC"),
        ("9:58:30", "10:00:00"),
        ("5/13/2024 11:59:00 p.m.", "Tue 5/14/2024 12:00:30 a.m."),
        ("9:58:30 AM", "10:00 AM"),
        ("5/13/24 11:59 PM", "5/14/24 12:00:30 AM"),
        ("12/05/2024 23:59:00", "13/05/2024 00:00:30"),
        ("13-May-2024 23:59:00", "14-May-2024 00:00:30"),
        ('"2024-05-13 23:59:00,5"', '"2024-05-14 00:00:30,5"'),
        ("20240513T235900", "20240514T000030"),
    ],
)
def test_dates_in_other_spellings(tmp_path, first, second):
    (tmp_path / "t.csv").write_text(f"{AZURE}{first},1,1\n{second},2,2\n")
    assert triples(tmp_path / "t.csv") == [(0, 1, 1), (90, 2, 2)]


@pytest.mark.parametrize(
    "text",
    [
        'start_s;input_len;output_len\n0;1.200;8,0\n1.000,5;"1 300";8\n',
        HEAD + '0,"1,200",8.0\n"1,000.5",1.3e3,8\n',
        '[{"Start_ms": 0, "input_len": "1200", "output_len": 8},\n'
        '{"Start_ms": 1000500, "input_len": 1300.0, "output_len": 8}]',
        '{"data": [{"start_s": 0, "input_len": 1200, "output_len": 8},'
        '{"start_s": 1000.5, "input_len": 1300, "output_len": 8}]}',
        HEAD + "0,1200,8\n" + HEAD + "1000.5,1300,8",
    ],
)
def test_numbers_in_other_spellings(tmp_path, text):
    (tmp_path / "t").write_text(text)
    assert triples(tmp_path / "t") == [(0, 1200, 8), (1000.5, 1300, 8)]


def test_sharegpt_as_lines_and_as_one_long_array(tmp_path):
    records = json.loads((FILES / "sharegpt.json").read_text()) * 4000  # crosses the reader's buffer
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, records)), encoding="utf-16")
    first, second = (list(read_workload(tmp_path / name)) for name in ("a.json", "b.jsonl"))
    assert first == second and [len(turns) for turns in first] == [1, 2] * 4000


@pytest.mark.parametrize(
    "name, content, words",
    [
        ("t.csv", (FILES / "bad_row.csv").read_text(), ["line 3", "input_len", "lots"]),
        ("t.csv", (FILES / "unknown_columns.csv").read_text(), ["line 1", "foo, bar", "ContextTokens"]),
        ("t.txt", "foo,bar\n1,2\n", ["foo, bar"]),
        ("t.csv", "", ["no requests"]),
        ("t.csv", HEAD, ["no requests"]),
        ("t.csv", HEAD + "0,1,1\n0,5,64,4\n", ["line 3", "4 cell"]),
        ("t.csv", HEAD + "0,1,1\n1,64\n", ["line 3", "2 cell"]),
        ("t.csv", HEAD + "0,1,1\n,2,2\n", ["line 3", "start_s is missing"]),
        ("t.csv", HEAD + "0,-4,1\n", ["line 2", "-4"]),
        ("t.csv", HEAD + "0,1,1\nnan,1,1\n", ["line 3", "nan"]),
        ("t.csv", HEAD + "0,1.5,1\n", ["line 2", "whole number"]),
        ("t.csv", HEAD + '0,1,1\n"1,250",1,1\n', ["line 3", "decimals or thousands"]),
        ("t.csv", "input_len,output_len,max_tokens\n1,2,3\n", ["output_len and max_tokens"]),
        ("t.csv", "timestamp,input_len,output_len\n0,1,1\n", ["seconds or milliseconds"]),
        ("t.csv", AZURE + "01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1\n", ["line 2", "day or the month"]),
        ("t.csv", AZURE + "2024-02-01 10:00,1,1\n2024-02-01 11:00Z,1,1\n", ["line 3", "time zone"]),
        ("t.csv", AZURE + "17:03.9,1,1\n", ["line 2", "not a date"]),
        ("t.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', ["line 2", "not valid JSON"]),
        ("t.csv", AZURE + "23:59:59,1,1\n00:00:01,1,1\n", ["line 3", "midnight"]),
        ("t.csv", 'prompt\nhello\n"Say hi\nfoo\n', ["line 3", "never closed"]),
        ("t.csv", "timestamp,input_length,output_length\n30.5,1,1\n", ["seconds or milliseconds"]),
        ("t.jsonl", '{"input_len": 12.125, "output_len": 5}', ["12.125", "whole number"]),
        ("t.jsonl", '{"prompt": "a"}\n{"query": "b"}\n', ["line 2", "query"]),
        ("t.json", '[{"prompt": "a"},\n', ["cut short"]),
        ("t.json", '{"prompt": "a", "x": ' + "[" * 40 + "]" * 40 + "}", ["nested deeper"]),
        ("t.json", "[" * 100_000, ["nested deeper"]),
        ("t.txt", "x" * (17 << 20), ["line 1", "16 Mi"]),
        ("t.jsonl", '{"prompt": "' + "x" * (17 << 20) + '"}', ["line 1", "16 Mi"]),
        ("t.csv", b"PK\x03\x04abc", ["Excel"]),
        ("t.txt", "é\n".encode() * 99_999 + b"\xff\n", ["line 100000", "UTF-8", "workload.encoding"]),
        ("t.csv", "id,type,query\n1,text,What is Rust?\n2,code,Sort it\n", ["line 1", "id, type, query"]),
        ("t.csv", "type,query\ntext,Rust\ncode,Sort\n", ["line 1", "type, query"]),
        ("t.csv", ",query,type\na,Rust,prompt\nb,Sort,code\n", ["line 1", "query, type"]),
        ("t.csv", "query\nRust\ntext\nSort\n", ["line 1", "Found: query"]),
        ("t.csv", "1,text,What is Rust?\n2,code,Sort it\n", ["line 1", "workload.columns.prompt"]),
        ("t.csv", "text,What is Rust?\ntext,Explain TCP\n", ["line 1", "workload.columns.prompt"]),
        ("t.csv", "query, type\nWhat is X?,text\nWrite a poem,code\n", ["line 1", "query, type"]),
        ("t.csv", "#query,type\nRust,text\nWrite a poem,code\n", ["line 1", "query, type"]),
        ("t.csv", "What is X?,text\nWrite a poem,code\n", ["line 1", "workload.columns.prompt"]),
        ("t.txt", "No.\tThe text to send\n1\tWhat is X?\n", ["line 1", "The text to send"]),
        ("t.csv", "start_ms,input_len,output_len\n1700000000.5,1,1\n", ["seconds since 1970", "unit=s"]),
        ("t.txt", "query\tcategory\nWhat is Rust?\tcode\n", ["line 1", "query, category"]),
        ("t.csv", "start_ms,input_len,output_len\n1760000000000000,1,1\n", ["microseconds since 1970", "unit=us"]),
        ("t.csv.gz", gzip.compress((HEAD + "0,1,1\n" * 99).encode())[:-12], ["cannot be read"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_an_unreadable_or_ambiguous_file_is_exit_2_with_its_line(listing, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    status, rows, message = listing(tmp_path / name)
    assert (status, rows) == (2, [])
    assert [word for word in (name, *words) if word not in message] == []


@given(st.sampled_from(sorted(FILES.iterdir())), st.integers(0, 600), st.integers(0, 9), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, sample, place, length, junk):
    data, path = sample.read_bytes(), tmp_path_factory.getbasetemp() / sample.name
    place %= len(data)
    path.write_bytes(data[:place] + junk + data[place + length :])
    try:
        assert len(read_workload(path)) > 0
    except UsageError as error:
        assert str(path) in str(error)


def test_lines_are_counted_across_the_readers_buffers(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"input_len": 5, "output_len": 1}\n' * 70_000 + '{"input_len": 5}\n')
    with pytest.raises(UsageError, match="line 70001"):
        read_workload(tmp_path / "t.jsonl")


def test_block_ids_may_be_written_as_text_or_with_a_point(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [7.0, "8"]}')
    assert list(read_workload(tmp_path / "t.jsonl").blocks[0]) == [7, 8]


def test_a_key_with_no_name_is_ignored(tmp_path):
    """pandas writes one for its index."""
    (tmp_path / "p.jsonl").write_text('{"": 0, "prompt": "a"}\n')
    assert texts(read_workload(tmp_path / "p.jsonl")) == [["a"]]
