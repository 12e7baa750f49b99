"""A job on an engine whose every time is exact."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import llm_bench
from examples.steady_backend import SteadyBackend
from tests.helpers import QUIET, cli, edit_info, error_of, figure, file_of, found, in_process, raw, rows, said
from tests.virtual import VirtualEngine

TRACE = [{"start_s": 1000 * place, "input_len": 10, "output_len": 7} for place in range(6)]


class SlowToLoad(VirtualEngine):
    def start(self):
        self.block(20)
        return {}


class Compiling(SteadyBackend):
    """It compiles, unless it finds its kernels where FlashInfer keeps them."""

    compiles = True

    def start(self):
        kernels = Path(os.environ["FLASHINFER_WORKSPACE_BASE"]) / "kernels"
        settings = {"compiled": not kernels.exists()}
        kernels.mkdir(parents=True, exist_ok=True)
        return settings


class Limited(VirtualEngine):
    def open_model(self):
        model = super().open_model()
        model.max_len = self.max_len
        return model


@pytest.fixture
def job(tmp_path):
    """Three waves of two requests, each of 0.4 + 6 x 0.1 s."""
    engine = SlowToLoad(ttft_s=0.4, tpot_s=0.1, slots=2)
    return engine, in_process(tmp_path / "out", "scenario=job", *file_of(tmp_path, *TRACE), backend=engine)


@pytest.mark.slow
@pytest.mark.parametrize("cold", [True, False])
def test_the_first_launch_pays_no_more_for_compiling_than_the_second(cold, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    (tmp_path / "mine.yaml").write_text(f"backend: {{_target_: {__name__}.Compiling}}\nscenario: {{name: job}}")
    keys = "scenario.num_requests=2", "workload.output_len=2", f"scenario.cold_caches={cold}"
    config = "--config-dir", tmp_path, "--config-name", "mine"
    cli("-m", *config, *keys, *QUIET, "repeat=0,1", f"output_dir={tmp_path / 'out'}")
    assert [record.settings for record in llm_bench.read(tmp_path / "out").records.values()] == [{"compiled": cold}] * 2


def test_every_row_is_sent_once_with_no_warm_up_and_no_wait(job):
    engine, results = job
    assert [figure(results, "job_time", phase=phase) for phase in (None, "load", "work")] == pytest.approx([23, 20, 3])
    assert [len(engine.seen), figure(results, "prompt_tokens"), figure(results, "output_tokens")] == [6, 60, 42]
    assert "The job takes 23 s: 20 s to load and 3 s to work. It has 60 prompt tokens and 42 output" in said(results)
    assert set(results.checks["check"]) <= {"no_weights", "workload_file"}


def test_its_energy_and_cost_cover_the_load_too(job):
    _, results = job
    folder = results.output_dir / "runs" / results.runs["run_id"][0]
    times = np.arange(-1, raw(results, "trials.csv")["end_s"].max() + 1, 0.5)
    samples = {"time_s": times, "meter": "cpu_energy", "value": 100 * times, "method": "rapl", "device": "", "note": ""}
    pd.DataFrame(samples).to_csv(folder / "samples.csv", index=False)
    edit_info(folder, lambda info: info["config"]["meters"].update(energy=True, price_per_kwh=0.36, min_window_s=5))
    results = llm_bench.read(results.output_dir)
    assert [figure(results, "job_energy"), figure(results, "job_energy", phase="load")] == pytest.approx([2300, 2000])
    assert figure(results, "job_cost") == pytest.approx(2300 / 3.6e6 * 0.36)
    assert np.isnan(figure(results, "job_energy", phase="work"))  # alone, it is too short for the sensors


def test_a_running_server_has_no_load_and_a_failure_marks_the_time(answering, tmp_path):
    server = answering(answer=lambda body: None if body["prompt"] == "b" else "ba")
    keys = *server.overrides, "scenario=job", "backend.prompt_form=text", "scenario.max_failure_rate=0.5"
    keys += ("workload.reuse_prompts=true",)
    results = in_process(tmp_path / "out", *keys, *file_of(tmp_path, {"prompt": "a"}, {"prompt": "b"}))
    assert np.isnan(figure(results, "job_time", phase="load"))
    assert rows(results.summary, "job_time")[["method", "note"]].values.tolist() == [
        ["work_only", "only of the requests that succeeded"]
    ]


def test_a_start_that_read_more_than_the_others_is_named(tmp_path):
    for repeat in range(3):
        results = in_process(
            tmp_path, "scenario=job", "scenario.num_requests=1", f"repeat={repeat}", backend=VirtualEngine()
        )
    for run_id, mib in zip(results.records, (800, 300, 310), strict=True):
        edit_info(tmp_path / "runs" / run_id, lambda info, mib=mib: info.update(load_read_bytes=mib << 20))
    (row,) = found(llm_bench.read(tmp_path), "cold_disk").itertuples()
    assert row.run_id.endswith("-r0") and "500 MiB more" in row.detail


def test_a_job_that_skipped_rows_is_not_called_faster(tmp_path):
    file = file_of(tmp_path, TRACE[0], *[{**row, "input_len": 100} for row in TRACE[1:]])
    for repeat in range(2):
        for limit in (200, 50):
            engine = Limited(ttft_s=0.4, tpot_s=0.1, slots=1)
            engine.max_len = limit
            keys = "scenario=job", *file, f"tags.limit={limit}", f"repeat={repeat}"
            results = in_process(tmp_path / "out", *keys, backend=engine, swept=["tags.limit"])
    assert "the jobs are not the same" in said(results) and "%" not in said(results).partition("not the same")[0]
    comparison = llm_bench.compare(tmp_path / "out", by="tags.limit", baseline="200")
    assert comparison.verdict == "inconclusive"
    assert "the candidate has 1 request, and the base 6" in comparison.table["reason"].item()


def test_more_requests_than_the_file_has_are_said_to_be_unused(tmp_path):
    keys = "scenario=job", "scenario.num_requests=7", *file_of(tmp_path, *TRACE)
    assert (
        "the file has fewer"
        in found(in_process(tmp_path / "out", *keys, backend=VirtualEngine()), "unused_key")["detail"].item()
    )


def test_a_launch_runs_only_one_job(tmp_path):
    results = in_process(tmp_path, "scenario=job", "workload.input_len=[4,8]", backend=VirtualEngine())
    assert "Sweep them with -m" in error_of(results)
