"""Engines with several workers and ranks, on the simulated device and the stand-in NVML.

Each layout is one launch of the real command, since a start takes a minute or two.
"""

import os
import secrets
import sys

import pytest

import llm_bench
from tests.helpers import cli, error_of, figure, need_module, need_program, raw
from tests.tiny_model import WEIGHTS_BYTES

# One layout alone fills the cores, so one worker takes them in turn.
pytestmark = [pytest.mark.simulated, pytest.mark.extended, pytest.mark.xdist_group("layouts")]
BYTES_PER_TOKEN = 2 * 2 * 128 * 4  # K and V, layers, width, bytes
CACHE_TOKENS = 524_288
BATCH, OUTPUT_LEN = 16, 100
ONE_PASS = f"scenario.batch_size={BATCH}", f"workload.output_len={OUTPUT_LEN}", "scenario.iterations=1"


def launch(model, folder, env, mode, layout, prefix=()):
    need_module("vllm")
    args = {"dtype": "float32", "max_model_len": 1024, "worker_cls": "tests.gpu_worker.OnStandInGpu"} | layout
    engine = [f"backend.engine_args.{key}={value}" for key, value in args.items()]
    backend = f"backend.model={model}", "backend.device=simulated", f"backend.serving_mode={mode}", "backend.step_ms=40"
    done = cli(*backend, *engine, *ONE_PASS, "scenario.warmup=1", f"output_dir={folder}", env=env, prefix=prefix)
    assert done.returncode == 0, done.stderr
    return llm_bench.read(folder)


def check_totals(results, ranks, workers):
    (record,) = results.records.values()
    assert (record.setting("workers"), record.setting("data_parallel_size")) == (workers, ranks)
    assert record.engine_gpus == [f"GPU-{letter}" for letter in "abcd"[:workers]]
    assert figure(results, "weights_bytes") == pytest.approx(ranks * WEIGHTS_BYTES, rel=0.01)  # norms are not counted
    # On 0.35 the cache is first reserved at twice this size, as it is on a GPU, and then cut down.
    assert figure(results, "kv_cache_tokens") == ranks * CACHE_TOKENS
    assert figure(results, "kv_cache_bytes") == ranks * CACHE_TOKENS * BYTES_PER_TOKEN
    assert figure(results, "requests_running") == BATCH
    watts = sum([100, 200, 300, 400][:workers])
    assert figure(results, "gpu_power") == pytest.approx(watts, rel=0.05)
    tokens_per_s = figure(results, "output_throughput")
    assert figure(results, "energy_per_token") == pytest.approx(watts / tokens_per_s, rel=0.05)
    assert figure(results, "output_tokens") == BATCH * OUTPUT_LEN
    steps = raw(results, "steps.csv.gz")
    measured = steps[steps["trial"].isin(results.requests["trial"])]
    assert (measured["core"].nunique(), measured["decode_requests"].sum()) == (ranks, BATCH * (OUTPUT_LEN - 1))
    assert figure(results, "decode_time") > 0.9 * 0.04 * (OUTPUT_LEN - 1)


def test_tensor_and_pipeline_parallel_offline(model, nvml, tmp_path):
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    check_totals(launch(model, tmp_path / "out", nvml("more"), "offline", layout), ranks=1, workers=4)


def test_data_parallel_online(model, nvml, tmp_path):
    results = launch(model, tmp_path / "out", nvml(), "online", {"data_parallel_size": 2})
    check_totals(results, ranks=2, workers=2)


def test_data_parallel_server_has_an_api_server_for_each_rank(model, nvml, tmp_path):
    results = launch(model, tmp_path / "out", nvml(), "server", {"data_parallel_size": 2})
    check_totals(results, ranks=2, workers=2)
    assert next(iter(results.records.values())).setting("api_server_count") == 2


def test_data_parallel_offline_is_refused_with_the_reason(model, nvml, tmp_path):
    results = launch(model, tmp_path / "out", nvml(), "offline", {"data_parallel_size": 2})
    assert results.runs["status"][0] == "unsupported"
    assert "every request to the first" in error_of(results)


def test_the_ray_executor_joins_the_running_cluster(model, nvml, tmp_path):
    """A cluster of the launch's own would have no GPUs, and the engine would never start."""
    need_module("ray")
    script = f"""
        mount -t tmpfs none /dev/shm
        {need_program("ip")} link set lo up
        export TMPDIR=/dev/shm VLLM_HOST_IP=127.0.0.1 RAY_AUTH_MODE=token RAY_AUTH_TOKEN={secrets.token_hex(32)}
        {os.path.dirname(sys.executable)}/ray start --head --node-ip-address=127.0.0.1 --num-cpus=1 --num-gpus=2 \\
            --object-store-memory=100000000 --include-dashboard=false --disable-usage-stats
        "$@" limits.start_s=300
    """
    private = need_program("unshare"), "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
    layout = {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}
    results = launch(model, tmp_path / "out", nvml(), "online", layout, prefix=(*private, "sh", "-ec", script, "sh"))
    check_totals(results, ranks=1, workers=2)
    # The cluster started the two workers. They join the front end and the core in the memory once they are known.
    memory = raw(results, "samples.csv").query("meter == 'host_memory'")
    loaded_s = raw(results, "trials.csv").query("kind == 'load'")["end_s"].item()
    assert figure(results, "host_memory") > 1.5 * memory[memory["time_s"] < loaded_s]["value"].max()
