"""A client that stands still or cannot keep up, against a real server whose TTFT is 100 ms."""

import math
import os
import signal
import subprocess
import time

import psutil
import pytest

import llm_bench
from llm_bench.host import machine
from tests.helpers import COMMAND, QUIET, figure, found, in_process, raw, wait_for
from tests.processes import started_with

pytestmark = [pytest.mark.slow, pytest.mark.timing]


def stalled_twice(server, folder, *keys, process="llm_bench.launch.child", **options):
    command = [*COMMAND, *server.overrides, *QUIET, "workload.output_len=4", *keys]
    with subprocess.Popen([*command, f"output_dir={folder}"], stdout=subprocess.DEVNULL, **options) as run:
        wait_for(lambda: len(server.log()) > 16, 60)
        victim = started_with(process, psutil.Process(run.pid).children(recursive=True))[0]
        for _ in range(2):
            victim.send_signal(signal.SIGSTOP)
            time.sleep(0.4)
            victim.send_signal(signal.SIGCONT)
            time.sleep(0.2)
    assert run.returncode == 0
    return llm_bench.read(folder)


@pytest.mark.parametrize(
    "keys, process",
    [
        (["scenario=serve", "scenario.rate=40", "scenario.num_requests=100"], "llm_bench.launch.child"),
        (
            ["scenario=serve", "scenario.num_requests=120", "scenario.clients=2"],
            "llm_bench.backends.http.client_process",
        ),
        (["scenario.batch_size=4", "scenario.iterations=10"], "llm_bench.launch.child"),
        (["scenario=job", "scenario.concurrency=8"], "llm_bench.launch.child"),
    ],
    ids=["a loop", "one of its clients", "batches", "a job"],
)
def test_a_short_trial_runs_again(paced, tmp_path, keys, process):
    results = stalled_twice(paced("--ttft-ms", 100), tmp_path / "out", *keys, process=process)
    assert figure(results, "e2e_latency", "max") < 0.25 and found(results, "client_stalled").empty
    assert "invalid" in set(raw(results, "trials.csv")["kind"])


@pytest.mark.parametrize("load, per_s", [("scenario.rate=40", 40), ("scenario.concurrency=8", 8 / 0.13)])
def test_a_trial_that_does_not_run_again_leaves_the_stalls_out_and_says_so(paced, tmp_path, load, per_s):
    (tmp_path / "sitecustomize.py").write_text("from llm_bench.load import plan\nplan._SHORT_S = 0\n")
    keys = "scenario=serve", load, "scenario.duration_s=5", "scenario.slo.ttft=0.2"
    results = stalled_twice(
        paced("--ttft-ms", 100), tmp_path / "out", *keys, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert figure(results, "ttft", "max") < 0.2 and figure(results, "itl", "max") < 0.15
    assert figure(results, "request_throughput") == pytest.approx(per_s, rel=0.1)
    assert figure(results, "slo_attainment") == 1 and "stood still" in found(results, "client_stalled")["detail"].item()


def test_a_job_that_does_not_run_again_has_no_time(paced, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from llm_bench.load import plan\nplan._SHORT_S = 0\n")
    keys, env = ("scenario=job", "scenario.concurrency=8"), os.environ | {"PYTHONPATH": str(tmp_path)}
    summary = stalled_twice(paced("--ttft-ms", 100), tmp_path / "out", *keys, env=env).summary
    (row,) = summary[(summary["metric"] == "job_time") & summary["note"].str.contains("stood still")][:1].itertuples()
    assert math.isnan(row.value)


def test_a_client_that_runs_out_of_cpu_gets_help_where_there_are_cores(paced, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: [0, 1, 2, 3])
    monkeypatch.setattr("llm_bench.bench._FULL_CORE", 0.0)
    results = in_process(
        tmp_path, *paced().overrides, "scenario=serve", "scenario.duration_s=1.1", "workload.output_len=2"
    )
    assert raw(results, "trials.csv")["kind"].tolist() == ["warmup", "invalid", "measure"]
    assert set(raw(results, "requests.csv").query("trial == 2")["client"]) == {0, 1}
