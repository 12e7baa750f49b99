"""Real vLLM on this machine's device, in every mode: the contract, and the scenarios on the same engines."""

import contextlib
import http.client

import psutil
import pytest

from llm_bench.backends.base import Needs
from llm_bench.backends.contract import collect
from llm_bench.records import Profile
from tests.backends.cache_salt import client_of, hits_by_salt
from tests.backends.request_fields import SamplingFields
from tests.backends.shared_engines import engine
from tests.contract import VllmContract
from tests.helpers import DATA, error_of, figure, found, in_process, measured_requests, raw, rows
from tests.processes import listening_addresses
from tests.tiny_model import WEIGHTS_BYTES

pytestmark = pytest.mark.engine
SHORT = "workload.input_len=16", "workload.output_len=96"


class TestModes(VllmContract, SamplingFields):
    @pytest.fixture(scope="class", params=["offline", "online", "server"])
    @classmethod
    def backend(cls, request, model):
        replicas = 2 if request.param == "server" else 1
        yield from engine(model, request.param, Needs(adapters=2, adapter_rank=16), replicas=replicas, threads=1)

    def test_only_the_launch_can_use_its_servers(self, backend):
        def status(pool, method, route, **headers):
            with contextlib.closing(http.client.HTTPConnection(pool.host, pool.port)) as connection:
                connection.request(method, route, headers=headers)
                return connection.getresponse().status

        if backend.options.serving_mode != "server":
            pytest.skip("only a server has routes")
        closed = "/collective_rpc", "/reset_prefix_cache", "/sleep", "/v1/load_lora_adapter", "/v1/completions"
        for pool in backend.pools:
            assert {status(pool, "POST", route) for route in closed} == {401}
            assert status(pool, "POST", closed[0], **{"x-llm-bench-token": "wrong"}) == 401
            assert status(pool, "GET", "/health") == 200

    def test_every_mode_has_the_settings_of_vllms_server(self, backend, model):
        """Left alone, vLLM's engine classes take other defaults than its server does."""
        from vllm import EngineArgs
        from vllm.usage.usage_lib import UsageContext

        args = EngineArgs(str(model), max_model_len=1024, dtype="float32", enforce_eager=True)
        config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
        for name in ("max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill", "async_scheduling", "policy"):
            assert backend.settings[name] == getattr(config.scheduler_config, name), name
        chosen = {"dtype": "float32", "max_model_len": 1024, "enforce_eager": True, "max_loras": 3, "max_lora_rank": 16}
        fixed = {"generation_config": "vllm", "enable_prefix_caching": True, "cudagraph_mode": "NONE"}
        assert {name: backend.settings[name] for name in chosen | fixed} == chosen | fixed
        assert backend.settings["threads"] == 1 or backend.settings["device"] == "cuda"
        replicas = backend.options.replicas
        assert backend.settings["kv_cache_bytes"] == replicas * (64 << 20)
        assert backend.settings["kv_cache_tokens"] == (64 << 20) // (2 * 2 * 128 * 4)  # K and V, layers, width, bytes
        assert backend.settings["trust_remote_code"] is False
        assert backend.settings["attention_backend"] == "CPU_ATTN" or backend.settings["device"] == "cuda"
        if backend.settings["device"] == "cpu":  # this one differs, and so is recorded
            assert ("libgomp" in backend.settings["preloaded"]) == (backend.options.core == "process")

    def test_nothing_listens_beyond_loopback(self, backend):
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert listening_addresses(family) <= {"127.0.0.1", "::1"}

    def test_batch(self, backend, tmp_path):
        results = in_process(
            tmp_path, "scenario.batch_size=[1,4]", "scenario.iterations=2", "workload.input_len=200", backend=backend
        )
        assert figure(results, "output_tokens", batch_size=4) == 2 * 4 * 32
        assert figure(results, "cache_hit_rate", batch_size=4) == 0
        assert figure(results, "preemptions", batch_size=4) == 0
        assert set(results.checks["check"]) <= {"batch_split", "no_weights", "busy_host"}
        assert set(raw(results, "samples.csv")["meter"]) >= {"kv_cache_usage", "requests_waiting", "preemptions"}

    def test_shared_prefixes_hit_as_planned(self, backend, tmp_path):
        shape = "workload.input_len=512", "workload.output_len=2", "workload.prefix_hit_rate=0.5"
        results = in_process(
            tmp_path, "scenario=serve", "scenario.concurrency=1", "scenario.num_requests=8", *shape, backend=backend
        )
        assert figure(results, "planned_cache_hit_rate") == 7 / 16
        assert figure(results, "cache_hit_rate") == (8 - backend.options.replicas) / 16  # each replica misses once
        if backend.options.replicas == 2:
            assert [figure(results, "requests_ok", replica=replica) for replica in "01"] == [4, 4]

    def test_only_requests_with_one_salt_share_the_cache(self, backend):
        ids, messages = list(range(7, 264)), [{"role": "user", "content": "ba " * 257}]
        assert backend.takes_cache_salt and hits_by_salt(backend, ids) == [False, True, False, True]
        if backend.options.serving_mode != "server":
            assert hits_by_salt(backend, messages) == [False, True, False, True]
            return
        for endpoint, prompt in (("completions", ids[::-1]), ("chat", messages)):
            with client_of(backend, endpoint=endpoint, model=backend.served_name) as client:
                assert client.takes_cache_salt and hits_by_salt(client, prompt) == [False, True, False, True]

    def test_a_conversation_finds_its_real_history_in_the_cache(self, backend, tmp_path):
        shape = "workload.input_len=100", "workload.output_len=40", "workload.turns=2"
        results = in_process(
            tmp_path, "scenario=serve", "scenario.concurrency=2", "scenario.num_requests=8", *shape, backend=backend
        )
        second_turns = measured_requests(results).query("prompt_tokens == 240")
        # The cached 128 tokens reach 28 into the first reply.
        # If one slot runs ahead, the limit on the requests leaves two conversations with only their first turn.
        assert second_turns["cached_tokens"].tolist() in ([128] * 4, [128] * 3)

    @pytest.mark.parametrize("shape, tokens", [("workload.logprobs=2", 32), ("workload.prompt_logprobs=1", 1)])
    def test_rollout_shapes(self, backend, tmp_path, shape, tokens):
        results = in_process(tmp_path, shape, "scenario.iterations=1", "scenario.warmup=0", backend=backend)
        assert measured_requests(results)[["prompt_tokens", "output_tokens", "status"]].values.tolist() == [
            [128, tokens, "ok"]
        ]

    def test_sharegpt(self, backend, tmp_path):
        results = in_process(
            tmp_path,
            "scenario=serve",
            "workload=file",
            f"workload.path={DATA}/workloads/sharegpt.json",
            backend=backend,
        )
        assert (figure(results, "requests_ok"), len(found(results, "wrong_length"))) == (3, 0)

    def test_lora(self, backend, tmp_path):
        trainer = backend.options.serving_mode == "online"
        keys = "scenario.rank=[8,16]", "scenario.weights=[3,1]", "scenario.num_requests=8", "scenario.swaps=2"
        keys += (f"backend.serving_mode={backend.options.serving_mode}",)
        results = in_process(tmp_path, "scenario=lora", *keys, f"scenario.trainer={trainer}", *SHORT, backend=backend)
        assert error_of(results) is None
        served = [
            figure(results, "requests_ok", adapters=2, adapter=f"adapter{i}", rank=r) for i, r in enumerate((8, 16))
        ]
        assert served == [6, 2]
        swap = {"operation": "swap", "rank": 16}
        assert figure(results, "swap_ttft", "p50", **swap) > figure(results, "load_adapter_latency", "p50", **swap) > 0
        assert len(found(results, "unload_only_forgets")) == (backend.options.serving_mode == "server")
        if trainer:
            parts = [figure(results, "cycle_time", phase=phase) for phase in ("train", "save", "swap", "generate")]
            assert figure(results, "cycle_time") == pytest.approx(sum(parts))

    def test_a_rank_over_the_limit_is_named(self, backend, tmp_path):
        assert "rank 32, over max_lora_rank=16" in error_of(
            in_process(tmp_path, "scenario=lora", "scenario.rank=32", backend=backend)
        )

    def test_sleep_is_unsupported_on_cpu(self, backend, tmp_path):
        if backend.spec.device != "cpu":
            pytest.skip("make test-gpu checks sleep on a card")
        results = in_process(tmp_path, "scenario=sleep", backend=backend)
        assert (results.runs["status"][0], len(results.summary)) == ("unsupported", 0)
        assert "frees nothing" in error_of(results)

    def test_weight_sync(self, backend, tmp_path):
        results = in_process(tmp_path, "scenario=weight_sync", "scenario.iterations=2", *SHORT, backend=backend)
        assert error_of(results) is None
        assert len(rows(results.summary, "sync_bandwidth").dropna(subset="value")) == 2
        assert set(raw(results, "commands.csv")["bytes"].dropna()) == {WEIGHTS_BYTES}
        assert measured_requests(results).query("probe == 1")["weight_version"].tolist() == [1, 2, 3, 4]
        assert len(found(results, "own_transport")) == 1


class TestInlineCore(VllmContract):
    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, model):
        yield from engine(model, "inline")

    def test_the_engine_reports_the_size_of_the_weights(self, backend):
        assert backend.settings["weights_bytes"] == WEIGHTS_BYTES


@pytest.mark.extended
class TestTensorParallel:
    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, model, tmp_path_factory):
        cls.traces = tmp_path_factory.mktemp("traces")
        needs = Needs(profile_dir=str(cls.traces))
        yield from engine(model, "server", needs, engine_args={"tensor_parallel_size": 2}, threads=1)

    def test_sizes_cover_both_workers(self, backend):
        assert backend.settings["weights_bytes"] == WEIGHTS_BYTES + 4 * 5 * 128  # each has a copy of the norms
        assert backend.settings["kv_cache_bytes"] == 2 * (64 << 20)
        assert backend.settings["kv_cache_tokens"] == (64 << 20) // (2 * 2 * 64 * 4)  # each holds one head of two

    def test_sharded_weights_are_synced_and_proven(self, backend, tmp_path):
        results = in_process(tmp_path, "scenario=weight_sync", "scenario.iterations=2", *SHORT, backend=backend)
        assert error_of(results) is None
        assert set(rows(results.summary, "sync_bandwidth").dropna(subset="value")["transport"]) == {
            "checkpoint",
            "gloo",
        }

    def test_a_server_can_be_profiled(self, backend):
        for start in (True, False):
            backend.submit(next(VllmContract.ids), Profile(start))
            assert collect(backend, 1)[0].error == ""
        assert any(self.traces.rglob("*.json*"))
