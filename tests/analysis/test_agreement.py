"""Whether two cases gave the same outputs, with servers whose outputs are known."""

import json

import pytest

import llm_bench
from llm_bench.cli import execute
from llm_bench.records.outputs import Output, hash_of
from tests.answering_server import echo
from tests.helpers import edit_info, figure, file_of, found, in_process, rows, said, saved_outputs

ROWS = [{"prompt": f"row {line}", "max_tokens": 8} for line in range(1, 11)]
TEXT = "scenario=job", "backend.prompt_form=text", "workload.ignore_eos=false"


def wrong_at(*lines, instead="something else"):
    return lambda body: instead if body["prompt"] in [f"row {line}" for line in lines] else echo(body)


@pytest.fixture
def sides(answering, tmp_path):
    """Runs a case for each way to answer, under tags.side=0, 1 and so on."""

    def run(*answers, keys=(), own_keys=((), (), ()), records=ROWS, apart=False):
        file = (*file_of(tmp_path, *records), "workload.reuse_prompts=true") if records else ()
        for side, (answer, own) in enumerate(zip(answers, own_keys, strict=False)):
            folder, server = tmp_path / (str(side) if apart else "out"), answering(answer=answer)
            all_keys = *server.overrides, *file, *TEXT, *keys, *own, f"tags.side={side}"
            results = in_process(folder, *all_keys, swept=["tags.side"])
            planned.append(next(run_id for run_id in results.records if run_id not in planned))
        if not apart:
            (folder / "experiment.json").write_text(json.dumps({"id": "x", "schema_version": 2, "runs": planned}))
        return llm_bench.read(folder)

    planned = []
    return run


def agreement(results):
    return rows(results.summary, "output_agreement")


def gate(capsys, *words):
    status = execute(["compare", *map(str, words), "--metric", "output_agreement"])
    return status, " ".join(capsys.readouterr().out.split())


def test_each_case_is_compared_with_the_first_and_the_first_difference_is_named(sides):
    results = sides(echo, wrong_at(7, 4), echo)
    assert agreement(results)[["tags.side", "value"]].values.tolist() == [["1", 0.8], ["2", 1]]
    assert rows(results.metrics, "output_agreement")["n"].tolist() == [10, 10]
    (detail,) = found(results, "outputs_differ")["detail"]
    assert "2 of 10 outputs differ" in detail and "line 4 of the file" in detail and "Batching alone" in detail
    assert "side=1 gave the same output as side=0 for 8 of 10 requests." in said(results)
    assert results.requests["source_line"].tolist() == [*range(1, 11)] * 3


def test_the_texts_are_kept_only_when_asked_for(sides, tmp_path):
    results = sides(echo, echo, own_keys=[(), ["workload.save_outputs=true"]])
    assert [(line["source_line"], line["text"]) for line in saved_outputs(results, 1)[:2]] == [
        (1, "you said row 1"),
        (2, "you said row 2"),
    ]
    assert [path.name for path in tmp_path.glob("out/**/*.*") if b"you said" in path.read_bytes()] == ["outputs.jsonl"]
    assert results.runs["case_id"].nunique() == 1


def test_how_a_text_is_cut_into_chunks_does_not_count(sides):
    assert (
        figure(sides(echo, lambda body: [{"content": echo(body)[:2]}, {"content": echo(body)[2:]}]), "output_agreement")
        == 1
    )


def test_a_repeated_request_is_paired_in_order(sides):
    def counting():
        counter = iter(range(99))
        return lambda body: f"number {next(counter)}"

    results = sides(counting(), counting(), records=[ROWS[0]] * 4, keys=["scenario.concurrency=1"])
    assert figure(results, "output_agreement") == 1


@pytest.mark.parametrize(
    "keys, own_keys, records, words",
    [
        (["workload.temperature=0.5"], [(), ()], ROWS, "sampled"),
        (["backend.extra_body.temperature=0.8"], [(), ()], ROWS, "may be sampled"),
        ([], [(), ["backend.extra_body.temperature=null"]], ROWS, "may be sampled"),
        ([], [(), ["scenario.num_requests=1"]], ROWS, "only 1 of 10 requests could be compared"),
        ([], [(), ["workload.params.stop=x"]], ROWS, "did not get the same requests"),
        ([], [(), ["backend.endpoint=chat"]], ROWS, "did not get the same requests"),
        (["scenario.num_requests=2"], [(), ()], None, "a running server gets new prompts"),
    ],
)
def test_where_it_would_mean_nothing_it_is_unknown(sides, capsys, tmp_path, keys, own_keys, records, words):
    results = sides(lambda body: "ba", lambda body: "ba", keys=keys, own_keys=own_keys, records=records)
    assert agreement(results)["value"].isna().all() and words in agreement(results)["note"].item()
    assert words in said(results)
    status, printed = gate(capsys, tmp_path / "out", "--by", "tags.side")
    assert status == 3 and words in printed


def test_random_weights_are_compared_only_if_they_are_the_same(sides):
    results = sides(echo, echo)
    first, second = (results.output_dir / "runs" / run_id for run_id in results.records)
    edit_info(first, lambda info: info.update(no_weights=True))
    assert "weights are random" in found(llm_bench.read(results.output_dir), "outputs_not_compared")["detail"].item()
    edit_info(second, lambda info: info.update(no_weights=True))
    assert figure(llm_bench.read(results.output_dir), "output_agreement") == 1
    edit_info(second, lambda info: info["settings"].update(tensor_parallel_size=2))
    assert agreement(llm_bench.read(results.output_dir))["value"].isna().all()


def test_a_call_counts_by_its_name_and_arguments_and_is_not_compared_with_plain_text(sides):
    def call(id, arguments):
        return lambda body: [{"tool_calls": [{"id": id, "function": {"name": "f", "arguments": arguments}}]}]

    answers = call("a", "{}"), call("b", "{}"), call("a", "[]"), echo
    results = sides(*answers, keys=["backend.endpoint=chat"], own_keys=[()] * 4)
    assert agreement(results)["value"].fillna(-1).tolist() == [1, 0, -1]


@pytest.mark.parametrize(
    "answer, flags, status, words",
    [
        (echo, [], 0, "for all 10 requests"),
        (wrong_at(3), [], 1, "9 of 10 requests, which is beyond the tolerance of 5%"),
        (wrong_at(3), ["--tolerance", "output_agreement=10%"], 0, "first that of line 3"),
        (wrong_at(3, instead=None), [], 3, "1 request that the base served failed"),
    ],
)
def test_the_gate_across_two_folders(sides, capsys, tmp_path, answer, flags, status, words):
    sides(echo, answer, keys=["scenario.max_failure_rate=1"], apart=True)
    found_status, printed = gate(capsys, tmp_path / "0", tmp_path / "1", *flags)
    assert found_status == status and words in printed


@pytest.mark.parametrize("records", [[{"turns": ["row 1", "more", "again"]}], None])
@pytest.mark.slow
def test_the_later_turns_of_a_conversation_that_diverged_count_as_differing(sides, records):
    keys = ["backend.endpoint=chat"] + (
        [] if records else ["workload.turns=3", "workload.reuse_prompts=true", "scenario.num_requests=3"]
    )
    results = sides(lambda body: "ba", lambda body: "di", keys=[*keys, "scenario.concurrency=1"], records=records)
    assert rows(results.metrics, "output_agreement")[["value", "n"]].values.tolist() == [[0, 3]]
    assert "Batching" not in found(results, "outputs_differ")["detail"].item()


def test_a_first_case_that_served_little_hides_no_difference_between_the_others(sides):
    answers = wrong_at(*range(2, 11), instead=None), echo, wrong_at(5)
    results = sides(*answers, keys=["scenario.max_failure_rate=1"])
    assert agreement(results)["value"].fillna(-1).tolist() == [-1, 0.9]
    assert "side=2 gave the same output as side=1 for 9 of 10 requests." in said(results)


def test_one_call_leaves_the_other_outputs_compared_but_cannot_pass(sides, capsys, tmp_path):
    def one_call(body):
        call = [{"tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}]
        return call if body["messages"][0]["content"] == "row 2" else echo(body)

    results = sides(echo, one_call, keys=["backend.endpoint=chat"])
    assert figure(results, "output_agreement") == 1 and "without 1 output " in agreement(results)["note"].item()
    assert gate(capsys, tmp_path / "out", "--by", "tags.side")[0] == 3
    assert gate(capsys, tmp_path / "out", "--by", "tags.side", "--tolerance", "10%")[0] == 0


def test_a_whole_number_is_the_same_field_in_either_spelling(sides):
    own_keys = [["workload.params.presence_penalty=1"], ["workload.params.presence_penalty=1.0"]]
    assert figure(sides(echo, echo, own_keys=own_keys), "output_agreement") == 1


def test_a_fault_of_the_timing_leaves_the_verdict_on_the_outputs(sides, capsys, tmp_path):
    results = sides(echo, echo)
    for run_id in results.records:
        folder = results.output_dir / "runs" / run_id
        with (folder / "findings.csv").open("a") as file:
            file.write(",no_max_rate,error,none\n")
        edit_info(folder, lambda info: info["sizes"].pop("findings.csv"))
    assert len(found(llm_bench.read(results.output_dir), "no_max_rate")) == 2
    assert gate(capsys, tmp_path / "out", "--by", "tags.side")[0] == 0


def test_a_baseline_file_cannot_pass(sides, capsys, tmp_path):
    sides(echo, echo, apart=True)
    llm_bench.read(tmp_path / "0").write()
    status, printed = gate(capsys, tmp_path / "0" / "baseline.json", tmp_path / "1")
    assert status == 3 and "holds no outputs" in printed


def test_stored_hashes_never_change():
    """BLAKE2b of the JSON, as `printf '[["a"],"","",null]' | b2sum -l 48` gives it."""
    assert Output(["a"]).hash == 0x141AA7540200
    assert hash_of("\ud800") != hash_of("\ud801")
