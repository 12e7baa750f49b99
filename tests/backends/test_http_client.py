"""The HTTP client, scored against the paced server's own log."""

import socket

import pytest
import trustme

import llm_bench
from llm_bench.backends.contract import collect
from llm_bench.records import Request
from tests.backends.cache_salt import client_of
from tests.helpers import cli, error_of, figure, found, in_process, measured_requests, rows, snapshot

FAST = "--ttft-ms", 40, "--itl-ms", 8
TEN = (
    "scenario=serve",
    "scenario.num_requests=10",
    "scenario.concurrency=5",
    "scenario.warmup=0",
    "workload.output_len=17",
)


def scored(results, server):
    return measured_requests(results).merge(server.log(), on="request", suffixes=("", "_true"))


@pytest.mark.timing
@pytest.mark.parametrize(
    "quirk, endpoint, tokens",
    [(None, "completions", 17), ("burst", "completions", 17), ("short", "completions", 8)]
    + [(quirk, "chat", 17) for quirk in ("role-first", "burst", "reasoning", "split", "crlf", "no-usage")],
)
def test_every_quirk_gives_the_right_figures(paced, tmp_path, quirk, endpoint, tokens):
    server = paced(*FAST, *(["--quirk", quirk] if quirk else []))
    results = in_process(tmp_path, *server.overrides, f"backend.endpoint={endpoint}", *TEN)
    true = scored(results, server)
    assert true["output_tokens"].tolist() == true["output_tokens_true"].tolist() == [tokens] * 10
    assert figure(results, "ttft", "p50") == pytest.approx((true["first"] - true["arrived"]).median(), abs=0.01)
    assert figure(results, "tpot", "p50") == pytest.approx(
        ((true["last"] - true["first"]) / (tokens - 1)).median(), rel=0.08
    )
    assert len(found(results, "wrong_length")) == (quirk == "short")
    assert set(true["counted_by"]) == {"limit" if quirk == "no-usage" else "usage"}
    if quirk == "burst":
        assert figure(results, "tokens_per_chunk") == 17 / 5
        assert figure(results, "itl", "p50") == pytest.approx(0.032, rel=0.2)


def test_a_count_that_nothing_bears_out_stays_unknown(paced, tmp_path):
    """The server says that it has reached the limit, half way there."""
    results = in_process(tmp_path, *paced(*FAST, "--quirk", "no-usage", "--quirk", "short").overrides, *TEN)
    assert set(measured_requests(results)["counted_by"]) == {"chunks"}
    assert (len(found(results, "chunks_counted")), len(found(results, "wrong_length"))) == (1, 0)


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("500", "HTTP 500: injected fault"),
        ("429", "HTTP 429"),
        ("drop", "connection closed"),
        ("error-event", "error event: injected fault"),
        ("stall", "timeout_s"),
        ("no-finish", "no finish reason"),
        ("garbage", "unreadable event"),
    ],
)
def test_every_fault_is_a_failed_request_with_its_cause_and_no_retry(paced, tmp_path, fault, cause):
    server = paced(*FAST, "--fault", fault)
    results = in_process(tmp_path, *server.overrides, *TEN, "scenario.timeout_s=0.7", "scenario.slo.ttft=5")
    true = scored(results, server)
    assert len(server.log()) == 10
    assert (true["status"] == "ok").tolist() == (true["outcome"] == "ok").tolist()
    assert true["error"].dropna().str.contains(cause).tolist() == [True, True]
    assert [figure(results, name) for name in ("requests_failed", "output_tokens", "slo_attainment")] == [
        2,
        8 * 17,
        0.8,
    ]
    assert rows(results.metrics, "e2e_latency", "max")["n"].tolist() == [8]
    assert "2 of 10 requests failed" in error_of(results)


def test_failures_within_the_allowed_rate_leave_the_run_ok(paced, tmp_path):
    assert in_process(tmp_path, *paced(*FAST, "--fault", "500").overrides, *TEN, "scenario.max_failure_rate=0.2").ok


def test_a_refused_connection_is_named_before_the_run(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert f"cannot connect to {url}: Connection refused" in error_of(
            in_process(tmp_path, "backend=openai", f"backend.base_url={url}")
        )


@pytest.mark.parametrize(
    "flags, override, cause",
    [(("--api-key", "k"), "repeat=0", "OPENAI_API_KEY"), ((), "backend.model=other", "does not serve the model other")],
)
def test_a_401_and_an_unknown_model_are_named_before_the_run(paced, tmp_path, flags, override, cause):
    server = paced(*flags)
    assert cause in error_of(in_process(tmp_path, *server.overrides, override))
    assert server.log().empty


def test_https_checks_the_certificate(paced, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    server = paced(*FAST, "--certificate", tmp_path / "server.pem")
    assert "CERTIFICATE_VERIFY_FAILED" in error_of(in_process(tmp_path / "a", *server.overrides, *TEN))
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert figure(in_process(tmp_path / "b", *server.overrides, *TEN), "requests_ok") == 10


@pytest.mark.slow
def test_keys_and_headers_reach_the_server_and_no_file(paced, tmp_path, monkeypatch):
    server = paced(*FAST, "--api-key", "sk-right-key", "--log-requests")
    extra = (
        "+backend.headers.X-Tenant=tenant-secret",
        "backend.extra_body.top_k=3",
        f"backend.base_url={server.url}/v1/",
    )
    outputs = ""
    for key, status in (("sk-wrong-key", 1), ("sk-right-key", 0)):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        done = cli("backend=openai", *extra, *TEN, "output_dir=out", cwd=tmp_path)
        assert done.returncode == status
        outputs += done.stdout + done.stderr
    assert "HTTP 401" in outputs
    assert (server.log()["headers"][0]["x-tenant"], server.log()["body"][0]["top_k"]) == ("tenant-secret", 3)
    everything = b"".join(snapshot(tmp_path).values()) + outputs.encode()
    assert not [secret for secret in (b"sk-right-key", b"sk-wrong-key", b"tenant-secret") if secret in everything]


@pytest.mark.timing
@pytest.mark.parametrize("routing", ["round_robin", "least_in_flight"])
def test_routing_over_a_slow_and_a_fast_server(paced, tmp_path, routing):
    slow, fast = paced("--ttft-ms", 300), paced("--ttft-ms", 1)
    load = "scenario.num_requests=12", "scenario.concurrency=2", "workload.output_len=1"
    results = in_process(
        tmp_path,
        "backend=openai",
        f"backend.base_url=['{slow.url}','{fast.url}']",
        f"backend.routing={routing}",
        *TEN,
        *load,
    )
    served = [figure(results, "requests_ok", replica=replica) for replica in "01"]
    assert served == [len(slow.log()), len(fast.log())]
    assert served == [6, 6] if routing == "round_robin" else served[0] <= 2


@pytest.mark.timing
def test_sticky_routing_keeps_a_conversation_and_its_real_replies_on_one_server(paced, tmp_path):
    servers = [paced("--ttft-ms", 1, "--itl-ms", 1, "--log-requests") for _ in range(2)]
    keys = (
        "backend.routing=sticky",
        "backend.endpoint=chat",
        "workload.turns=3",
        "workload.output_len=2",
        "workload.think_s=0.05",
    )
    results = in_process(
        tmp_path,
        "backend=openai",
        f"backend.base_url={[s.url for s in servers]}",
        *TEN,
        "scenario.num_requests=12",
        "scenario.concurrency=2",
        *keys,
    )
    requests = measured_requests(results)
    assert requests.groupby("conversation")["replica"].nunique().tolist() == [1] * 4
    first = requests[requests["conversation"] == 0]
    assert (first["due_s"].to_numpy()[1:] - first["end_s"].to_numpy()[:-1] >= 0.05).all()
    longest = max((body["messages"] for body in servers[0].log()["body"]), key=len)
    assert [message["role"] for message in longest] == ["user", "assistant", "user", "assistant", "user"]
    assert longest[1]["content"] == " the the"


def test_a_model_with_no_tokenizer_is_measured_and_said_to_be_approximate(paced, tmp_path):
    results = in_process(tmp_path, *paced(*FAST, "--model", "house-model").overrides, *TEN)
    assert results.ok and len(found(results, "approximate_prompts")) == 1
    assert set(results.summary["model"]) == {"house-model"}


def test_a_shape_that_the_endpoint_lacks_is_refused_before_the_run(paced, tmp_path):
    server = paced()
    with pytest.raises(llm_bench.UsageError, match=r"workload\.prompt_logprobs is unsupported"):
        llm_bench.run(
            overrides=[*server.overrides, "backend.endpoint=chat", "workload.prompt_logprobs=1"], output_dir=tmp_path
        )
    assert server.log().empty


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["-Sn", "-n"])
def test_the_open_file_limit_is_raised_or_named(paced, tmp_path, limit):
    server = paced("--ttft-ms", 5000)
    load = "scenario.num_requests=300", "scenario.concurrency=300", "workload.output_len=1", f"output_dir={tmp_path}"
    done = cli(*server.overrides, *TEN, *load, prefix=["sh", "-c", f'ulimit {limit} 128; exec "$@"', "sh"])
    if limit == "-n":
        assert done.returncode == 1 and "ulimit -n is 128" in " ".join(done.stdout.split())
    else:
        log = server.log()
        assert done.returncode == 0 and log["arrived"].max() < log["first"].min()  # all were open at once


def test_a_connection_is_reused_though_its_body_ends_after_the_last_event(scripted, tmp_path):
    scripted.body_ends_after_s = 0.001
    in_process(tmp_path, *scripted.overrides, *TEN, "scenario.concurrency=1", "scenario.warmup=0")
    assert (len(scripted.peers), len(set(scripted.peers))) == (10, 1)


def test_a_body_that_ends_long_after_the_last_event_does_not_slow_the_loop(scripted, tmp_path):
    scripted.body_ends_after_s = 3
    results = in_process(tmp_path, *scripted.overrides, *TEN, "scenario.concurrency=1", "scenario.warmup=0")
    assert figure(results, "requests_ok") == 10 and figure(results, "request_throughput") > 1


EMPTY_SALT = "Parameter 'cache_salt' must be a non-empty string if provided."


@pytest.mark.parametrize(
    "version, refusal, keys, takes",
    [
        ("0.32.0", EMPTY_SALT, {}, True),
        ("0.32.0", EMPTY_SALT, {"vllm_fields": False}, False),
        ("0.32.0", EMPTY_SALT, {"extra_body": {"cache_salt": None}}, False),
        ("0.32.0", "unknown field: cache_salt", {}, False),
        ("0.32.0", None, {}, False),
        (None, None, {}, False),
    ],
)
def test_a_salt_goes_only_to_a_server_that_is_seen_to_read_it(scripted, version, refusal, keys, takes):
    scripted.model["owned_by"], scripted.version, scripted.salt_refusal = "vllm", version, refusal
    with client_of(scripted.url, **keys) as client:
        client.submit(0, Request([5], 1, cache_salt="pepper"))
        collect(client, 1)
    assert (client.takes_cache_salt, scripted.bodies[-1].get("cache_salt")) == (takes, "pepper" if takes else None)
