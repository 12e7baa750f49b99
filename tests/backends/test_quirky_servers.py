"""Servers as people really have them. Each makes its first token at 100 ms, and one more every 20 ms."""

import json

import pytest

from tests.helpers import DATA, error_of, figure, found, in_process, measured_requests, rows

pytestmark = pytest.mark.slow
CHAT = "backend.endpoint=chat"
FOUR = "scenario=serve", "scenario.num_requests=4", "scenario.concurrency=4", "scenario.warmup=0"


def run(folder, server, *overrides, output_len=40):
    return in_process(folder, *server.overrides, *FOUR, f"workload.output_len={output_len}", *overrides)


def checks(results):
    return set(results.checks["check"]) - {"busy_host", "client_limited"}


def setting(results, name):
    (record,) = results.records.values()
    return record.setting(name)


@pytest.mark.timing
@pytest.mark.parametrize(
    "mode, route, ttft_s, expected_checks",
    [
        ("plain", "completions", 0.1, set()),
        ("blank-tail", "completions", 0.1, set()),
        ("blank-tail", "chat", 0.1, set()),
        ("content-parts", "chat", 0.1, set()),
        ("tool-calls", "chat", 0.1, set()),
        ("reasoning", "chat", 0.1, set()),
        ("hidden-reasoning", "chat", 0.74, {"hidden_reasoning"}),
        ("summary", "chat", 0.74, {"hidden_reasoning"}),
        ("running-usage", "chat", 0.28, set()),
        ("half-buffered", "chat", 0.48, set()),
        ("bundles", "chat", 0.1, {"chunk_sizes_unknown"}),
        ("zero-usage", "completions", 0.1, {"counts_clash"}),
        ("bare-bundles", "completions", 0.1, {"chunk_sizes_unknown"}),
        ("characters", "completions", 0.1, {"counts_clash"}),
        ("text-only", "completions", 0.1, set()),
        ("no-stream-ids", "chat", 0.1, set()),
        ("no-stream-options", "chat", 0.1, set()),
        ("new-length-only", "chat", 0.1, set()),
        ("top-p-below-1", "completions", 0.1, set()),
        ("top-p-event", "completions", 0.1, set()),
        ("temperature-1", "chat", 0.1, {"not_forced"}),
        ("bare-list", "completions", 0.1, set()),
    ],
)
def test_the_defaults_give_the_true_figures(quirky, tmp_path, mode, route, ttft_s, expected_checks):
    results = run(tmp_path, quirky(mode), f"backend.endpoint={route}", "scenario.slo.tpot=0.01")
    assert error_of(results) is None
    assert measured_requests(results)["output_tokens"].tolist() == [40] * 4
    assert figure(results, "ttft", "p50") == pytest.approx(ttft_s, abs=0.04)
    assert figure(results, "tpot", "p50") == pytest.approx(0.02, rel=0.15)
    assert figure(results, "e2e_latency", "p50") == pytest.approx(0.88, abs=0.04)
    assert figure(results, "slo_attainment") == 0
    assert checks(results) == expected_checks
    if "reasoning" in mode or mode == "summary":
        assert figure(results, "answer_ttft", "p50") == pytest.approx(0.74, abs=0.04)
    else:
        assert rows(results.summary, "answer_ttft").empty


@pytest.mark.timing
@pytest.mark.parametrize("mode", ["buffered", "hidden-reasoning"])
def test_a_batch_whose_first_tokens_were_not_seen_has_no_phases(quirky, tmp_path, mode):
    keys = "scenario.iterations=1", "scenario.warmup=0", "workload.output_len=10"
    results = in_process(tmp_path, *quirky(mode).overrides, CHAT, *keys)
    assert rows(results.summary, "prefill_latency")["value"].isna().tolist() == [True]
    assert figure(results, "output_throughput") == pytest.approx(10 / 0.28, rel=0.2)


def test_replies_that_come_in_one_piece_have_no_tpot_and_no_attainment_of_such_an_slo(quirky, tmp_path):
    results = run(tmp_path, quirky("buffered"), "scenario.slo.tpot=1")
    assert results.summary.query("metric in ('tpot', 'itl')")["value"].isna().all()
    assert results.summary.query("metric == 'slo_attainment'")["value"].isna().item()
    assert checks(results) == {"one_piece"}


def test_a_server_that_accepts_the_first_request_gets_no_other(quirky, tmp_path):
    server = quirky("plain")
    results = run(tmp_path, server, output_len=2)
    assert len(server.log()) == 4
    assert (setting(results, "max_model_len"), setting(results, "prompt_form")) == (2048, "ids")


@pytest.mark.parametrize("more", [(), ("scenario.warmup=2",)])
def test_only_what_is_refused_is_dropped_and_the_refusals_are_not_measured(quirky, tmp_path, more):
    server = quirky("no-stream-ids")
    results = run(tmp_path, server, CHAT, *more, output_len=12)
    sent = "model, messages, max_tokens, temperature, top_p, n, stream, stream_options, ignore_eos"
    assert (setting(results, "request_fields"), figure(results, "requests_failed")) == (sent, 0)
    assert set(server.log().tail(4).dropna(axis=1)) == {*sent.split(", "), "time", "path", "headers"}


def test_text_prompts_keep_their_exact_length(quirky, tmp_path):
    results = run(tmp_path, quirky("text-only"), output_len=2)
    assert (setting(results, "prompt_form"), set(measured_requests(results)["prompt_tokens"])) == ("text", {128})


@pytest.mark.parametrize(
    "key, tokens", [("backend.prompt_form=ids", 128), ("backend.prompt_form=text", 128), (CHAT, 0)]
)
def test_a_prompts_characters_are_not_taken_for_its_tokens(quirky, tmp_path, key, tokens):
    """With a chat template, the count stays unknown."""
    results = run(tmp_path, quirky("characters"), key, output_len=4)
    assert measured_requests(results)["prompt_tokens"].fillna(0).tolist() == [tokens] * 4
    assert figure(results, "output_tokens") == 4 * 4


def test_hits_are_right_though_misses_are_not_reported_and_requests_race(quirky, tmp_path):
    keys = "scenario.num_requests=10", "workload.prefix_hit_rate=0.5"
    results = run(tmp_path, quirky("prefix-cache"), *keys, output_len=2)
    assert figure(results, "cache_hit_rate") == pytest.approx(0.45, abs=0.003)  # a token or two match by chance
    assert checks(results) == set()


def test_samples_that_a_server_does_not_make_are_named(quirky, tmp_path):
    results = run(tmp_path, quirky("plain"), "workload.n=3", "workload.temperature=1", output_len=2)
    assert "the server ignores workload.n=3" in error_of(results)


@pytest.mark.parametrize("mode", ["strict", "stops-early"])
def test_lengths_that_cannot_be_forced_are_reported_as_they_were(quirky, tmp_path, mode):
    results = run(tmp_path, quirky(mode), CHAT)
    assert (figure(results, "output_tokens"), checks(results)) == (40, {"not_forced"})
    assert setting(results, "not_forced") == "ignore_eos"


def test_a_server_that_knows_only_max_tokens_gets_it(quirky, tmp_path):
    results = run(tmp_path, quirky("max-tokens-only"), CHAT, "backend.vllm_fields=false", output_len=20)
    assert figure(results, "output_tokens") == 4 * 20


def test_a_reply_that_runs_past_its_limit_is_an_error_though_it_may_end_early(quirky, tmp_path):
    results = run(tmp_path, quirky("ignores-limit"), "workload.ignore_eos=false", output_len=20)
    assert "60 tokens, not 20" in found(results, "wrong_length")["detail"].item()


def test_a_named_dialect_and_null_fields_decide_the_body(quirky, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "azure-key-1234")
    server = quirky("plain")
    keys = "backend.dialect=Azure", "backend.extra_body.temperature=null", "backend.extra_body.n=null"
    run(tmp_path, server, CHAT, *keys, output_len=2)
    fields = {"model", "messages", "max_completion_tokens", "top_p", "stream", "stream_options"}
    assert set(server.log()) - {"time", "path", "headers"} == fields
    assert server.log()["headers"][0]["api-key"] == "azure-key-1234"


def test_a_named_dialect_is_not_second_guessed(quirky, tmp_path):
    server = quirky("top-p-below-1")
    assert "top_p has to be below 1" in error_of(run(tmp_path / "a", server, "backend.dialect=vllm", output_len=2))
    assert run(tmp_path / "b", server, "backend.dialect=tgi", output_len=2).ok
    assert len(server.log()) == 8


@pytest.mark.timing
def test_a_connection_that_closes_after_each_stream_fails_no_request(quirky, tmp_path):
    server = quirky("close-after")
    results = run(tmp_path, server, "scenario.num_requests=24", output_len=2)
    assert (figure(results, "requests_ok"), len(server.log())) == (24, 24)
    assert figure(results, "requests_resent") == measured_requests(results)["resent"].sum() > 0


def test_any_root_works_with_its_query(quirky, tmp_path):
    server = quirky("no-v1")
    assert run(tmp_path / "a", server, f"backend.base_url='{server.url}/api/v3?api-version=7'", output_len=2).ok
    assert set(server.log()["path"]) == {"/api/v3/completions?api-version=7"}
    assert "404 for /v1/completions" in error_of(run(tmp_path / "b", server, "backend.model=m", output_len=2))


def test_a_model_is_known_without_its_tag(quirky, model, tmp_path):
    assert run(tmp_path, quirky("tagged-name"), f"backend.model={model}", output_len=2).ok


@pytest.mark.parametrize(
    "mode, cause",
    [
        ("not-streamed", "ignores stream=true"),
        ("redirect", "HTTP 308: it has moved to /moved/v1/models"),
        ("gzip-error", "HTTP 400: the quota is used up"),
        ("endless-list", "longer than the limit of 16 MiB"),
    ],
)
def test_what_cannot_be_measured_is_named(quirky, tmp_path, mode, cause):
    assert cause in error_of(run(tmp_path, quirky(mode), output_len=2))


def test_a_server_that_drops_a_request_after_working_on_it_has_failed(quirky, tmp_path):
    server = quirky("crashes")
    results = run(tmp_path, server, "scenario.concurrency=1", output_len=2)
    assert (figure(results, "requests_failed"), len(server.log())) == (1, 4)


def test_a_row_that_is_refused_for_its_own_sake_sets_off_no_search(quirky, tmp_path):
    (tmp_path / "rows.txt").write_text("ba " * 30 + "\nda\nfa\nga\n")
    server = quirky("no-long-prompts")
    results = run(tmp_path, server, "workload=file", f"workload.path={tmp_path}/rows.txt", output_len=2)
    assert (figure(results, "requests_failed"), len(server.log())) == (1, 4)


def test_a_long_trial_is_not_waited_out_while_everything_is_refused(quirky, tmp_path):
    server = quirky("text-only")
    results = run(tmp_path, server, "scenario.num_requests=40", output_len=2)
    assert figure(results, "requests_ok") == 40 and len(server.log()) < 2 * 40


def test_servers_that_share_no_form_of_request_are_named(quirky, tmp_path):
    servers = [quirky(mode) for mode in ("new-length-only", "old-length-only")]
    results = run(tmp_path, servers[0], CHAT, f"backend.base_url={[server.url for server in servers]}", output_len=2)
    assert "which another of the servers refuses" in error_of(results)


def test_a_rows_tools_reach_the_server_whole(quirky, tmp_path):
    server, path = quirky("plain"), next(DATA.rglob("messages_tools.jsonl"))
    run(
        tmp_path,
        server,
        CHAT,
        "workload=file",
        f"workload.path={path}",
        "scenario.concurrency=1",
        "workload.reuse_prompts=true",
    )
    row, sent = json.loads(path.read_text().splitlines()[0]), server.log().iloc[0]
    assert {key: sent[key] for key in row} == row
