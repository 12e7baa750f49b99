"""Embeddings over HTTP, and what is refused. test_vllm_requests.py has the real engines."""

import json
import math
import shutil

import pytest

import llm_bench
from llm_bench.errors import UsageError
from llm_bench.host.model import Model
from tests.helpers import error_of, figure, file_of, in_process, said, spec_of
from tests.virtual import VirtualEngine

EMBED = "workload.task=embed", "scenario=serve", "scenario.concurrency=2"


@pytest.mark.parametrize("keys, takes_ids", [((), True), ((), False), (("scenario.clients=2",), True)])
def test_the_figures_of_a_server_with_a_known_delay(answering, tmp_path, keys, takes_ids):
    server = answering(embed_s=0.03, takes_ids=takes_ids)
    results = in_process(tmp_path, *server.overrides, *EMBED, "scenario.num_requests=6", "workload.input_len=9", *keys)
    assert set(server.bodies[-1]) == {"model", "input"} and figure(results, "prompt_tokens") == 6 * 9
    assert figure(results, "prompt_throughput") == pytest.approx(54 / figure(results, "measured_time"))
    assert results.requests["e2e_latency"].min() >= 0.03
    assert results.requests[["ttft", "tpot", "output_tokens"]].isna().all().all()
    assert not results.summary["metric"].str.contains("ttft|tpot|itl|decode|output").any()
    assert "prompt_throughput is" in said(results)


def test_the_gate_judges_the_figures_that_an_embedding_has(answering, tmp_path):
    for side in "ab":
        in_process(tmp_path / side, *answering().overrides, *EMBED, "scenario.num_requests=2")
    assert llm_bench.compare(tmp_path / "a", tmp_path / "b").table["metric"].tolist() == [
        "e2e_latency",
        "prompt_throughput",
    ]


def test_an_answer_with_no_embedding_is_a_failure(answering, tmp_path):
    assert "does not hold one embedding" in error_of(in_process(tmp_path, *answering(embedding=[]).overrides, *EMBED))


@pytest.mark.parametrize(
    "keys, count, tokens",
    [
        ({}, lambda ids: 6 * len(ids), 40),
        ({"takes_ids": False}, len, 40),
        ({"takes_ids": False}, lambda text: len(text.split()) + 2, 42),  # it adds special tokens
        ({"takes_ids": False, "model": "has-no-tokenizer"}, len, math.nan),
    ],
)
def test_usage_is_checked_against_what_was_sent(answering, tmp_path, keys, count, tokens):
    server = answering(count=count, **keys)
    results = in_process(tmp_path, *server.overrides, *EMBED, "scenario.num_requests=2", "workload.input_len=40")
    assert figure(results, "prompt_tokens") == pytest.approx(2 * tokens, nan_ok=True)


@pytest.mark.parametrize("key", ["workload.params.dimensions=1", "backend.extra_body.dimensions=1"])
def test_dimensions_that_a_server_ignores_are_named(answering, tmp_path, key):
    results = in_process(tmp_path, *answering().overrides, *EMBED, key)
    assert "the server ignores dimensions=1, and sends 2 numbers" in error_of(results)


def test_a_batch_files_inputs(answering, tmp_path):
    server = answering()
    records = [{"url": "/v1/embeddings", "body": {"input": text, "dimensions": 2}} for text in ("a", ["b", "c"])]
    bare = {"input": ["e"], "dimensions": 2}
    file = file_of(tmp_path, *records, {"url": "/v1/completions", "body": {"prompt": "d"}}, bare)
    file += ("workload.reuse_prompts=true",)
    in_process(
        tmp_path / "out", *server.overrides, "workload.task=embed", "scenario=job", "backend.prompt_form=text", *file
    )
    assert sorted((body["input"], body["dimensions"]) for body in server.bodies) == [(text, 2) for text in "abce"]


@pytest.mark.parametrize(
    "keys, words",
    [
        (["scenario=startup"], "needs scenario=batch, serve, capacity or job"),
        (["scenario=serve", "scenario.slo.ttft=1"], "Set scenario.slo.e2e_latency"),
        (["workload.params.stop=x"], "does not apply to workload.task=embed"),
    ],
)
def test_what_has_no_meaning_for_an_embedding_is_refused(answering, tmp_path, keys, words):
    assert words in error_of(in_process(tmp_path, *answering().overrides, "workload.task=embed", *keys))
    with pytest.raises(UsageError, match=r"workload\.images does not apply"):
        spec_of("workload.task=embed", "workload.images=1")


def test_generating_with_an_embedding_model_is_refused_before_it_loads(encoder, tmp_path):
    engine = VirtualEngine(model=str(encoder))
    engine.start = None
    assert "Set workload.task=embed" in error_of(in_process(tmp_path, backend=engine))


def test_a_decoder_that_sentence_transformers_wraps_only_embeds(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "pool").mkdir()
    (folder / "modules.json").write_text(json.dumps([{"path": "pool", "type": "sentence_transformers.models.Pooling"}]))
    (folder / "pool/config.json").write_text('{"pooling_mode_lasttoken": true}')
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 256}')
    wrapped = Model(folder)
    assert (Model(model).only_embeds, wrapped.only_embeds, wrapped.pooling, wrapped.declared_len) == (
        False,
        True,
        "last",
        256,
    )
