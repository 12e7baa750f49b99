"""Real vLLM on a virtual clock, against times that are worked out by hand."""

import gzip
import shutil

import pandas as pd
import pytest

import llm_bench
from llm_bench.analysis.results.results import read_folder_or_baseline
from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.calibrated import calibrated_for
from tests.forecast.test_step_model import HEADER
from tests.helpers import error_of, figure, found, in_process, measured_requests, need_module, raw, rows

pytestmark = [pytest.mark.simulated, pytest.mark.xdist_group("virtual")]
ARGS = "backend.engine_args."
CONSTANTS = (
    "backend.device=simulated", "backend.step_ms=10", "backend.prefill_token_ms=0.1", "backend.sequence_ms=1",
    f"{ARGS}block_size=16",
)  # fmt: skip
LIMITS = f"{ARGS}max_num_seqs=16", f"{ARGS}max_num_batched_tokens=256", f"{ARGS}num_gpu_blocks_override=200"
LOAD = (
    "scenario=serve", "scenario.rate=12", "scenario.num_requests=60", "workload.input_len=150",
    "workload.output_len=20", "workload.input_spread=0.5", "workload.output_spread=0.5",
)  # fmt: skip


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    need_module("vllm")

    def launch(*overrides):
        own = f"backend.model={model}", "backend.serving_mode=online", "backend.clock=virtual"
        return in_process(tmp_path_factory.mktemp("virtual"), *own, *overrides)

    return launch


@pytest.fixture(scope="module")
def calibration(run):
    return run(*CONSTANTS, *LIMITS, "scenario=calibrate", "scenario.budget_s=25", "scenario.rate=3")


@pytest.fixture(scope="module")
def forecast(run, calibration):
    return lambda *overrides: run(f"backend.step_model={calibration.output_dir}", *overrides)


@pytest.fixture(scope="module")
def under_load(forecast):
    return forecast(*LOAD)


@pytest.mark.parametrize("overlaps", ["true", "false"])
def test_a_batch_takes_what_its_steps_add_up_to(run, overlaps):
    shape = "scenario.batch_size=3", "workload.input_len=100", "workload.output_len=11"
    results = run(*CONSTANTS, *LIMITS, *shape, f"{ARGS}async_scheduling={overlaps}")
    # 256 tokens of three prompts, and then the last 44 beside two replies. Those two end a step before the third.
    first_s, second_s = 0.010 + 0.0256 + 0.003, 0.010 + 0.0044 + 0.003
    assert figure(results, "prefill_latency") == pytest.approx(first_s + second_s, abs=3e-6)
    assert figure(results, "decode_latency") == pytest.approx(9 * 0.013 + 0.011, abs=3e-6)
    assert set(rows(results.summary, "ttft")["method"]) == {"simulated"}
    assert not {"load_time", "host_memory"} & set(results.summary.dropna(subset="value")["metric"])


@pytest.mark.parametrize(
    ("keys", "ttft_s"),
    [
        ([f"{ARGS}async_scheduling=false"], 0.15),  # it joins the step after the one in progress
        ([], 0.25),  # that one has been scheduled already
        ([f"{ARGS}async_scheduling=false", "backend.serving_mode=offline"], 0.25),  # it is sent only when a step ends
        ([f"{ARGS}async_scheduling=false", "backend.serving_mode=offline", "backend.core=inline"], 0.15),
    ],
)
def test_a_request_that_falls_due_in_a_step_waits_as_it_does_in_each_mode(run, tmp_path, keys, ttft_s):
    (trace := tmp_path / "trace.csv").write_text("start_s,input_len,output_len\n0,10,20\n0.45,10,2\n")
    own = "backend.device=simulated", "backend.step_ms=100", "scenario=serve", "workload=file", f"workload.path={trace}"
    requests = measured_requests(run(*own, *keys)).sort_values("due_s")
    assert (requests["first_s"] - requests["due_s"]).tolist() == pytest.approx([0.1, ttft_s], abs=3e-6)


def test_a_calibration_reaches_the_limits_within_its_budget_and_finds_the_constants(calibration):
    assert raw(calibration, "trials.csv")["end_s"].max() <= 25
    assert figure(calibration, "step_error") < 0.001
    assert (figure(calibration, "calibrated_requests"), figure(calibration, "calibrated_tokens")) == (16, 256)
    assert figure(calibration, "calibrated_length") > 2000
    assert figure(calibration, "calibrated_context") > 0.7 * 3200


def test_a_forecast_equals_the_engine_that_it_was_calibrated_on(run, under_load):
    truth = run(*CONSTANTS, *LIMITS, *LOAD)
    for key in ("ttft", "mean"), ("tpot", "p50"), ("output_throughput", "value"):
        assert figure(under_load, *key) == pytest.approx(figure(truth, *key), rel=0.005)
    assert set(under_load.summary["method"]) == {"forecast"}
    (settings,) = (record.settings for record in under_load.records.values())
    assert (settings["kv_cache_tokens"], settings["max_num_seqs"], settings["max_num_batched_tokens"]) == (
        3200,
        16,
        256,
    )

    gate = llm_bench.compare(truth.output_dir, under_load.output_dir)
    assert gate.verdict not in ("pass", "regression")
    assert gate.table["ratio"].isna().all()


def test_a_forecast_is_the_same_every_time(forecast, under_load):
    again = forecast(*LOAD)
    pd.testing.assert_frame_equal(again.summary, under_load.summary, check_exact=True)
    pd.testing.assert_frame_equal(raw(again, "steps.csv.gz"), raw(under_load, "steps.csv.gz"), check_exact=True)


def test_the_interval_is_what_slower_steps_would_do_to_the_queue(run, forecast):
    """At this rate a wait grows several times as much as the steps do."""
    load = *LOAD, "scenario.rate=26", "scenario.num_requests=200"
    slower = "backend.step_ms=10.1", "backend.prefill_token_ms=0.101", "backend.sequence_ms=1.01"
    own = rows((results := forecast(*load)).summary, "ttft", "mean").iloc[0]
    assert own["ci_high"] == pytest.approx(figure(run(*CONSTANTS, *slower, *LIMITS, *load), "ttft", "mean"), rel=0.005)
    assert own["ci_low"] < own["value"] / 1.015 < own["value"] * 1.015 < own["ci_high"]
    llm_bench.report(results.output_dir)
    stored = read_folder_or_baseline(results.output_dir / "baseline.json").summary
    assert rows(stored, "ttft", "mean")["ci_high"].item() == pytest.approx(own["ci_high"])


def test_a_point_outside_the_calibration_has_no_figure_and_says_what_to_calibrate(forecast):
    results = forecast("scenario.batch_size=[8,64]", "workload.input_len=16", f"{ARGS}max_num_seqs=64")
    assert figure(results, "decode_latency", batch_size=8) == pytest.approx(31 * 0.018, rel=0.001)
    assert results.summary[results.summary["batch_size"] == 64]["value"].isna().all()
    assert results.metrics[results.metrics["batch_size"] == 64]["value"].isna().all()
    (detail,) = found(results, "outside_calibration")["detail"]
    assert "up to 64 " in detail
    assert "scenario=calibrate" in detail


@pytest.mark.parametrize(
    "override",
    [
        f"{ARGS}dtype=float16", f"{ARGS}tensor_parallel_size=2", f"{ARGS}async_scheduling=false", "backend.step_ms=3",
        f"{ARGS}speculative_config={{method:ngram}}", "backend.serving_mode=server", "backend.model=other/model",
        "workload.temperature=0.7", "workload.params.repetition_penalty=1.2",
    ],
)  # fmt: skip
def test_a_setting_that_changes_the_steps_times_is_refused(forecast, override):
    results = forecast(override)
    assert "scenario=calibrate" in error_of(results)
    assert results.summary.empty


def test_a_forecast_is_no_calibration(run, under_load):
    assert "it is a forecast itself" in error_of(run(f"backend.step_model={under_load.output_dir}"))


def test_capacity_and_a_job_need_no_real_time(forecast):
    # One request at a time takes 11 ms for each of its 10 steps, and 1.6 ms for its prompt.
    alone = f"{ARGS}max_num_seqs=1", "workload.input_len=16", "workload.output_len=10"
    job = forecast(*alone, "scenario=job", "scenario.num_requests=50")
    assert figure(job, "job_time") == pytest.approx(50 * 0.1116, rel=0.002)
    search = "scenario=capacity", "scenario.slo.ttft=0.1", "scenario.arrival=constant", "scenario.duration_s=2"
    rate = rows(forecast(*alone, *search).summary, "max_rate").iloc[0]
    assert rate["ci_low"] < rate["value"] <= 1.01 / 0.1116 < rate["ci_high"] < 1.12 / 0.1116


def test_a_fleet_replays_every_share_and_has_an_interval(forecast, tmp_path):
    """Ten requests come together, and each takes 112 ms. Only a replica's first two start within the limit."""
    (trace := tmp_path / "trace.csv").write_text("start_s,input_len,output_len\n" + "0,16,10\n" * 10 + "900,16,10\n")
    keys = "scenario=fleet", "scenario.slo.ttft=0.2", "workload=file", f"workload.path={trace}", f"{ARGS}max_num_seqs=1"
    answer = rows(forecast(*keys).summary, "replicas_needed").iloc[0]
    assert (answer["ci_low"], answer["value"], answer["ci_high"]) == (5, 5, 5)
    assert answer["note"] == "all of the trace was replayed"


def test_a_timeout_frees_the_engine_and_conversations_hit_its_cache(run):
    talk = "scenario=serve", "scenario.num_requests=8", "scenario.concurrency=2", "workload.input_len=32"
    results = run(*CONSTANTS, *talk, "workload.turns=2", "workload.think_s=100", "workload.output_len=17")
    assert sorted(measured_requests(results)["cached_tokens"]) == [0] * 4 + [48] * 4
    late = run(*CONSTANTS, "scenario.timeout_s=0.2", "workload.output_len=[100,2]", "scenario.warmup=0")
    assert figure(late, "requests_failed", output_len=100) == 5
    assert figure(late, "requests_ok", output_len=2) == 5


def test_the_modes_own_cost_is_measured_and_added(run, calibration, model, tmp_path):
    """The calibration's files are changed to those of a front end that takes 3 ms on the way in, and 2 ms back."""
    (launch,) = (shutil.copytree(calibration.output_dir, tmp_path / "slow") / "runs").iterdir()
    shifts = {"requests.csv": (["due_s", "sent_s"], 0.005), "events.csv.gz": ("time_us", 2000)}
    for name, (columns, earlier) in (shifts | {"steps.csv.gz": ("start_us", 2000)}).items():
        table = pd.read_csv(launch / name, dtype=str)
        table[columns] = table[columns].astype(type(earlier)) - earlier
        table.to_csv(launch / name, index=False)
    keys = vars(Vllm(model=str(model), serving_mode="online", step_model=str(tmp_path / "slow")))
    assert calibrated_for(keys).model.mode.inbound.of(1, 16) == pytest.approx(0.003, rel=0.01)
    results = run(f"backend.step_model={tmp_path / 'slow'}", "workload.input_len=16")
    assert figure(results, "ttft", "mean") == pytest.approx(0.003 + 0.0126 + 0.002, rel=0.005)
    assert figure(results, "front_end_time", "mean") == pytest.approx(0.005, rel=0.01)


def test_a_pass_that_dies_fails_the_launch_and_leaves_no_interval(forecast, monkeypatch):
    monkeypatch.setattr("llm_bench.backends.vllm.virtual.VirtualMode.err_on_one_side", lambda *_, **__: 1 / 0)
    results = forecast(*LOAD)
    assert "replay for the forecast's interval" in error_of(results)
    assert results.summary["ci_high"].isna().all()


def test_a_table_of_steps_serves_on_either_clock(run, calibration, tmp_path):
    steps = raw(calibration, "steps.csv.gz")[HEADER.split(",")]
    (table := tmp_path / "steps.csv.gz").write_bytes(gzip.compress(steps.to_csv(index=False).encode()))
    own = f"backend.step_model={table}", "scenario.batch_size=4", "workload.input_len=16", "scenario.iterations=1"
    virtual = run(*own)
    assert figure(virtual, "tpot", "p50") == pytest.approx(0.014, rel=0.001)
    assert rows(virtual.summary, "front_end_time")["value"].isna().all()
    modes = llm_bench.compare(
        virtual.output_dir, run(*own, "workload.temperature=1").output_dir, across=["workload.temperature"]
    )
    assert "know nothing of workload.temperature" in modes.table["reason"][0]
    real = run(*own, "backend.clock=real", "backend.serving_mode=offline", "backend.core=inline")
    assert figure(real, "tpot", "p50") > 0.0135
    assert set(real.summary["method"]) == {"forecast"}
