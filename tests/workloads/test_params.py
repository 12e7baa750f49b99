"""Further request fields: what is sent, what is refused, and which outputs count as valid."""

import pytest

from llm_bench.errors import UsageError
from llm_bench.records.outputs import Output
from llm_bench.workloads.formats import read_workload
from llm_bench.workloads.synthetic import Synthetic
from tests.helpers import error_of, figure, file_of, found, in_process, spec_of
from tests.virtual import VirtualEngine

JOB = "scenario=job", "scenario.concurrency=1", "workload.ignore_eos=false", "workload.reuse_prompts=true"
SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "integer"}}}
BAD = [
    ({"top_k": "many"}, "top_k: expected int"),
    ({"presence_penalty": 3}, "presence_penalty: expected float <= 2"),
    ({"stop": [""]}, "stop: expected str of length >= 1"),
    ({"structured_outputs": {"json": {"type": "strng"}}}, "not a valid JSON schema: at $.type"),
    ({"structured_outputs": {"json": "{"}}, "not JSON"),
    ({"structured_outputs": {"jsn": {}}}, "unknown field jsn"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
    ({"guided_regex": "(a"}, "missing )"),
    ({"guided_json": {"$ref": "other.json"}}, "$ref other.json names nothing"),
    ({"guided_json": {"$schema": []}}, "not a valid JSON schema"),
    ({"response_format": {"type": "json_schema"}}, "needs the key json_schema"),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "Keep one"),
    ({"tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "g"}}}, "which are: f"),
    ({"guided_choice": "a"}, "guided_choice: expected array"),
    ({"guided_json": {"$dynamicRef": "#none"}}, "#none names nothing"),
    ({"guided_json": {"pattern": "(a"}}, "is not a 'regex'"),
    ({"logit_bias": {"5": float("nan")}}, "logit_bias: expected a finite number"),
    ({"tools": [{"function": {"name": "f", "parameters": {"type": "x"}}}], "tool_choice": "required"}, "forced call"),
    ({"tool_choice": "required"}, "which are: none"),
]


@pytest.mark.parametrize("fields, words", BAD)
def test_a_bad_field_gets_its_key_or_its_line(tmp_path, fields, words):
    with pytest.raises(UsageError, match=r"bad value workload\.params\.") as of_config:
        Synthetic(params=fields)
    file_of(tmp_path, {"prompt": "a"}, {"prompt": "b", **fields})
    with pytest.raises(UsageError, match=r"rows\.jsonl, line 2") as of_file:
        read_workload(tmp_path / "rows.jsonl")
    assert words in str(of_config.value) and words in str(of_file.value)


@pytest.mark.parametrize(
    "key, words", [("top_kk=1", "Did you mean top_k"), ("max_tokens=1", "Set workload.output_len")]
)
def test_an_unknown_key(key, words):
    with pytest.raises(UsageError, match=words):
        spec_of(f"workload.params.{key}")


def test_an_unknown_field_of_a_body_is_refused_until_it_is_left_out(answering, tmp_path):
    keys = *answering().overrides, *JOB, *file_of(tmp_path, {"body": {"prompt": "a", "user": "u", "top_kk": 1}})
    assert "line 1: unknown field body.top_kk. Did you mean top_k?" in error_of(in_process(tmp_path / "a", *keys))
    assert in_process(tmp_path / "b", *keys, "workload.params.top_kk=null").ok


@pytest.mark.parametrize(
    "content, params",
    [
        ('prompt,top_k,stop,min_p\na,5,"[""x"", ""y""]",\n', {"top_k": 5, "stop": ["x", "y"]}),
        ("prompt,stop,skip_special_tokens\na,12,False\n", {"stop": "12", "skip_special_tokens": False}),
        ('prompt,stop\na,"\n"\n', {"stop": "\n"}),
        ('{"prompt": "a", "seed": 3.0, "params": {"stop": "[1]"}}', {"seed": 3, "stop": "[1]"}),
        ('{"prompt": "a", "seed": "the text that it grew from"}', None),
    ],
)
def test_fields_as_tables_and_data_frames_write_them(saved, content, params):
    (row,) = read_workload(saved(content))
    assert (row[0].params, row[0].messages[0]["content"]) == (params, "a")


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_a_row_wins_over_the_config_and_a_null_leaves_a_field_out(answering, tmp_path, endpoint):
    server = answering()
    file = file_of(
        tmp_path, {"prompt": "a", "seed": 1}, {"prompt": "b", "stop": "y", "response_format": {"type": "text"}}
    )
    keys = "workload.params={stop:[x],seed:null,structured_outputs:{regex:a}}", f"backend.endpoint={endpoint}"
    keys += ("workload.ignore_eos=true",)
    assert in_process(tmp_path / "out", *server.overrides, "scenario=job", "scenario.concurrency=1", *file, *keys).ok
    names = "stop", "seed", "structured_outputs", "ignore_eos"
    assert [[body.get(name) for name in names] for body in server.bodies] == [
        [["x"], None, {"regex": "a"}, False],
        ["y", None, None, True],
    ]


def test_what_a_backend_cannot_honour_is_said_before_any_request(answering, tmp_path):
    server = answering(owner="library")
    refused = in_process(tmp_path / "a", *server.overrides, "workload.params.top_k=5")
    assert "workload.params.top_k is unsupported: the ollama dialect" in error_of(refused) and not server.bodies
    results = in_process(tmp_path / "b", *server.overrides, *JOB, *file_of(tmp_path, {"prompt": "a", "top_k": 5}))
    assert "top_k (line 1) is not sent" in found(results, "fields_not_sent")["detail"].item()
    assert "top_k" not in server.bodies[0]
    engine = VirtualEngine()
    assert "stop is unsupported" in error_of(in_process(tmp_path / "c", "workload.params.stop=x", backend=engine))
    unknown = in_process(
        tmp_path / "d", *answering(owner="x").overrides, "workload.params.min_p=0.1", *JOB, "scenario.num_requests=1"
    )
    assert "may ignore min_p" in found(unknown, "fields_unconfirmed")["detail"].item()


def test_the_share_of_valid_outputs_leaves_out_the_rows_with_no_schema(answering, tmp_path):
    texts = ['{"a": 1}', '{"a": "1"}', '{"a": 1', "[]", '{"b": NaN}']
    records = [*({"prompt": text, "guided_json": SCHEMA} for text in texts), {"prompt": "free"}]
    server = answering(answer=lambda body: body["prompt"])
    results = in_process(
        tmp_path / "out", *server.overrides, *JOB, "backend.prompt_form=text", *file_of(tmp_path, *records)
    )
    assert figure(results, "valid_output_rate") == 1 / 5
    assert Output(["{}", "1", "{}"]).count_valid(SCHEMA) == 2


@pytest.mark.parametrize(
    "label",
    [{"dimensions": "10x20cm"}, {"functions": "add, sub"}, {"stop": 12.5}, {"image": "python:3.11"}, {"image": 7}],
)
def test_a_label_with_the_name_of_a_field_is_left_out_with_a_warning(tmp_path, label):
    file_of(tmp_path, {"prompt": "a", **label})
    rows = read_workload(tmp_path / "rows.jsonl")
    assert not rows.fields and len(rows) == 1 and next(iter(label)) in rows.doubts[0]


def test_a_pattern_that_only_the_engine_knows_is_sent_and_gives_no_verdict():
    schema = {"type": "string", "pattern": r"\p{L}+"}
    assert Synthetic(params={"guided_json": schema}).extras.params == {"structured_outputs": {"json": schema}}
    assert Output(['"a"']).count_valid(schema) is None


def test_fields_that_would_not_do_what_they_seem_to(answering, tmp_path):
    server = answering()
    keys = *server.overrides, *JOB, *file_of(tmp_path, {"prompt": "a", "guided_regex": "a", "top_k": 5})
    odd = 'workload.params.stop=["\\n"]', "workload.params.structured_outputs=null", "backend.extra_body.top_k=9"
    results = in_process(tmp_path / "a", *keys, *odd)
    assert server.bodies[0]["stop"] == ["\n"] and "structured_outputs" not in server.bodies[0]
    assert found(results, "unused_key")["detail"].str.contains("backend.extra_body has it too").any()
    beyond = in_process(tmp_path / "b", *keys, "workload.params.stop_token_ids=[9999999]")
    assert "workload.params.stop_token_ids holds the token id 9999999" in error_of(beyond)


def test_all_of_a_schema_counts_in_the_id_and_none_of_it_is_masked(answering, tmp_path):
    def keys(name):
        return f"workload.params.structured_outputs.json.properties.{name}.type=string", "scenario.num_requests=1"

    assert (
        spec_of(*JOB, "workload.params.guided_json={token:a}").run_id
        != spec_of(*JOB, "workload.params.guided_json={token:b}").run_id
    )
    results = in_process(tmp_path, *answering().overrides, *JOB, *keys("auth"))
    assert "redacted" not in str(results.records)
