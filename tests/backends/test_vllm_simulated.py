"""vLLM on the simulated device, in every mode. `make test-latest` runs this on the newest official release."""

import numpy as np
import pytest

from llm_bench.analysis.metrics import catalog
from llm_bench.backends.base import Needs
from llm_bench.backends.http.scraping import GAUGES, filtered_page
from llm_bench.backends.vllm.spec import WorkerCall
from tests.backends.shared_engines import MODES, engine
from tests.contract import VllmContract
from tests.helpers import error_of, figure, found, in_process, measured_requests, raw, rows
from tests.tiny_model import WEIGHTS_BYTES

pytestmark = pytest.mark.simulated
CACHE_TOKENS = 2048
PARTS = [metric.name for metric in catalog.LATENCY_PARTS]


class TestModes(VllmContract):
    @pytest.fixture(scope="class", params=MODES)
    @classmethod
    def backend(cls, request, model):
        args = {
            "kv_cache_memory_bytes": CACHE_TOKENS * 2 * 2 * 128 * 4,
            "max_num_batched_tokens": 256,
            "max_num_seqs": 64,
        }
        yield from engine(model, request.param, Needs(sleep=True), engine_args=args, device="simulated", step_ms=20)

    def once(self, backend, folder, size, input_len, output_len):
        shape = f"scenario.batch_size={size}", f"workload.input_len={input_len}", f"workload.output_len={output_len}"
        backend.call_workers(WorkerCall("step_ends"))
        results = in_process(folder, *shape, "scenario.iterations=1", "scenario.warmup=0", backend=backend)
        return results, np.array(backend.call_workers(WorkerCall("step_ends"))[0])

    def test_the_cache_is_sized_from_the_config(self, backend):
        assert backend.settings["kv_cache_tokens"] == CACHE_TOKENS

    def test_tpot_is_within_a_percent_of_the_workers_own_record(self, backend, tmp_path):
        results, ends = self.once(backend, tmp_path, 1, 16, 200)
        assert len(ends) == 200
        assert figure(results, "tpot", "mean") == pytest.approx(np.diff(ends).mean(), rel=0.01)
        assert np.diff(ends).min() == pytest.approx(0.02)
        assert figure(results, "step_time") == pytest.approx(np.diff(ends).mean(), rel=0.05)
        assert set(results.summary["method"].dropna()) == {"simulated"}

    def test_the_next_step_is_scheduled_while_the_device_works(self, backend, tmp_path):
        """So most steps follow each other with no gap at all, which no host could manage in turn."""
        _, ends = self.once(backend, tmp_path, 1, 16, 40)
        assert backend.settings["async_scheduling"] is True
        assert np.isclose(np.diff(ends), 0.02, rtol=0, atol=1e-7).sum() >= 10

    def test_a_long_prompt_is_prefilled_in_chunks(self, backend, tmp_path):
        results, ends = self.once(backend, tmp_path, 1, 1000, 3)
        assert len(ends) == 4 + 2  # 1000 tokens at 256 a step, then two more tokens
        chunks = [[1, n, n * (before + n / 2), 0, 0] for before, n in [(0, 256), (256, 256), (512, 256), (768, 232)]]
        shapes = ["prefill_requests", "prefill_tokens", "prefill_pairs", "decode_requests", "decode_context"]
        decodes = [[0, 0, 0, 1, 1000], [0, 0, 0, 1, 1001]]
        assert raw(results, "steps.csv.gz")[shapes].to_numpy().tolist() == chunks + decodes

    def test_the_steps_and_the_parts_of_a_latency_match_the_devices_own_log(self, backend, tmp_path):
        """64 of the 70 requests get a seat. Each of the others is prefilled once one of those has ended."""
        results, ends = self.once(backend, tmp_path, 70, 4, 12)
        steps, requests = raw(results, "steps.csv.gz"), results.requests
        late_s = steps["start_us"] / 1e6 + steps["model_s"] - (ends - ends[0])
        assert np.median(np.abs(late_s - late_s.median())) < 0.002
        assert steps["model_s"].median() == pytest.approx(0.02, rel=0.05)
        assert requests[PARTS].sum(axis=1).to_numpy() == pytest.approx(requests["e2e_latency"].to_numpy(), rel=0.01)
        running_s = requests[["prefill_time", "decode_time", "behind_prefill_time", "between_steps_time"]].sum(axis=1)
        assert running_s.median() == pytest.approx(np.median(ends[11:] - ends[:-11]) + 0.02, rel=0.1)
        assert steps["running"].max() <= 64 and steps["decode_requests"].sum() == 70 * 11

    def test_a_full_cache_preempts_and_every_length_stays_exact(self, backend, tmp_path):
        results, _ = self.once(backend, tmp_path, 24, 64, 48)  # the prompts fit, but not with their replies
        assert figure(results, "preemptions") > 0
        assert figure(results, "kv_cache_usage") > 0.8
        assert raw(results, "steps.csv.gz")["preempted"].sum() == figure(results, "preemptions")
        lost_s = results.requests["preempted_time"]
        assert 0 < (lost_s > 0).sum() <= figure(results, "preemptions") and lost_s[lost_s > 0].min() > 0.015
        assert set(measured_requests(results)["output_tokens"]) == {48}
        assert found(results, "unplanned_cache_hits").empty
        (warning,) = found(results, "kv_cache_too_small")["detail"]
        assert "needs 2,664 tokens of KV cache, and there is room for at most 2,048" in warning  # 24 * (64 + 47)

    def test_one_workload_gives_the_same_counts_and_cache_figures_in_every_mode(self, backend, tmp_path):
        """12 prompts of 96 tokens share their first 64, which are whole blocks. Their 24 replies overflow the cache."""
        shape = "scenario.batch_size=12", "workload.input_len=96", "workload.output_len=88"
        sharing = "workload.n=2", "workload.temperature=1", "workload.prefix_hit_rate=0.667"
        results = in_process(tmp_path, *shape, *sharing, "scenario.iterations=1", "scenario.warmup=0", backend=backend)
        requests = measured_requests(results)
        assert figure(results, "preemptions") > 0
        assert requests[["prompt_tokens", "output_tokens"]].values.tolist() == [[96, 176]] * 12
        assert results.requests[PARTS].sum(axis=1).to_numpy() == pytest.approx(
            results.requests["e2e_latency"], rel=0.01
        )
        assert sorted(requests["cached_tokens"]) == [0] + [64] * 11
        assert figure(results, "cache_hit_rate") == figure(results, "planned_cache_hit_rate") == 11 * 64 / (12 * 96)

    def test_tools_pass_through_the_chat_template_and_a_stop_is_accepted(self, backend, tmp_path):
        def run(count):
            tools = ",".join(f"{{type:function,function:{{name:f{place}}}}}" for place in range(count))
            fields = f"workload.params.tools=[{tools}]", "workload.params.stop=never", "workload.output_len=4"
            once = "scenario.batch_size=1", "scenario.iterations=1", "scenario.warmup=0"
            return in_process(tmp_path / str(count), *once, *fields, backend=backend).requests.iloc[0]

        one, three = run(1), run(3)
        assert three["prompt_tokens"] - one["prompt_tokens"] == 2  # the template writes one token for each
        assert one["output_tokens"] == 4

    def test_what_needs_a_model_is_unsupported(self, backend, tmp_path):
        assert in_process(tmp_path, "scenario=lora", backend=backend).runs["status"][0] == "unsupported"

    def test_sleep_and_wake_at_both_levels(self, backend, tmp_path):
        results = in_process(tmp_path, "scenario=sleep", "scenario.iterations=2", backend=backend)
        assert error_of(results) is None
        held = WEIGHTS_BYTES + CACHE_TOKENS * 2 * 2 * 128 * 4
        for level in (1, 2):
            assert figure(results, "memory_freed", level=level) == pytest.approx(held, rel=0.001)
            assert figure(results, "wake_ttft", "p50", level=level) > 0.02
        assert set(results.summary["method"].dropna()) == {"simulated"}

    def test_the_gauges_page_of_a_server_has_nothing_else(self, backend):
        if backend.options.serving_mode != "server":
            pytest.skip("only a server has pages")
        _, page = backend.wait(backend.pools[0].call("GET", filtered_page(GAUGES)))
        assert len([line for line in page.splitlines() if not line.startswith(b"#")]) == 4

    def test_a_running_server_gives_what_its_metrics_page_can(self, backend, model, tmp_path):
        if backend.options.serving_mode != "server":
            pytest.skip("only a server has pages")
        (access,) = (pool.access for pool in backend.pools)
        headers = (f"+backend.headers.{name}='{value}'" for name, value in access.headers.items())
        server = "backend=openai", f"backend.base_url={access.url.geturl()}", f"backend.tokenizer={model}", *headers
        results = in_process(
            tmp_path, *server, "workload.input_len=8", "workload.output_len=21", "scenario.iterations=2"
        )
        assert figure(results, "decode_time") == pytest.approx(20 * 0.02, rel=0.15)
        parts = sum(figure(results, name, "mean") for name in PARTS[:4])
        assert parts == pytest.approx(figure(results, "e2e_latency", "mean"), rel=0.01)
        assert (figure(results, "preemptions"), figure(results, "requests_running")) == (0, 1)
        assert rows(results.summary, "queue_time")["method"].tolist() == ["scraped"]
