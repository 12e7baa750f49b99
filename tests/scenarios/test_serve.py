"""Closed and open loops."""

import contextlib
import os
import subprocess

import numpy as np
import pytest

from tests.helpers import figure, found, in_process, measured_requests, rows
from tests.virtual import VirtualEngine

SERVE = "scenario=serve", "scenario.warmup=0"


@pytest.mark.parametrize("cap", [2, 6])
def test_a_closed_loop_holds_its_concurrency(tmp_path, cap):
    engine = VirtualEngine(ttft_s=0.04, tpot_s=0.01)
    keys = f"scenario.concurrency=[1,{cap}]", "scenario.num_requests=60", "workload.output_len=7"
    results = in_process(tmp_path, *SERVE, *keys, backend=engine)
    assert engine.most_at_once == cap
    for concurrency in (1, cap):
        assert figure(results, "output_throughput", concurrency=concurrency) == pytest.approx(
            concurrency * 70, rel=1e-6
        )
        # A chunk on the very edge of the steady span may fall on either side of it.
        steady = figure(results, "steady_output_throughput", concurrency=concurrency)
        assert steady == pytest.approx(concurrency * 70, rel=0.02)
    p99 = rows(results.summary, "ttft", "p99")
    assert p99["value"].isna().all() and set(p99["note"]) == {"p99 rests on 60 requests, and needs 100 or more"}


def test_waiting_behind_the_clients_cap_counts_and_is_said(tmp_path):
    load = "scenario.rate=100", "scenario.arrival=constant", "scenario.concurrency=1", "scenario.num_requests=5"
    results = in_process(
        tmp_path, *SERVE, *load, "workload.output_len=1", "scenario.slo.ttft=0.25", backend=VirtualEngine(ttft_s=0.1)
    )
    requests = measured_requests(results)
    assert np.diff(requests["due_s"]) == pytest.approx([0.01] * 4, abs=1e-6)
    assert (requests["first_s"] - requests["due_s"]).tolist() == pytest.approx([0.1, 0.19, 0.28, 0.37, 0.46], abs=1e-6)
    assert figure(results, "slo_attainment") == 0.4
    assert "scenario.concurrency=1" in found(results, "client_limited")["detail"].iloc[0]


FLOOD = "scenario.rate=1000000", "scenario.num_requests=600", "workload.output_len=1"


def test_a_client_that_cannot_keep_up_says_so(paced, tmp_path):
    results = in_process(tmp_path, *paced("--ttft-ms", 1).overrides, *SERVE, *FLOOD)
    assert "was the limit" in found(results, "client_limited")["detail"].iloc[0]


@pytest.mark.timing
def test_a_client_that_is_late_for_want_of_a_core_says_so(paced, tmp_path):
    server, cores = paced("--ttft-ms", 1), os.sched_getaffinity(0)
    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, {min(cores)})
        stack.callback(os.sched_setaffinity, 0, cores)
        for _ in range(4):
            stack.callback(stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])).kill)
        results = in_process(tmp_path, *server.overrides, *SERVE, *FLOOD)
    assert "waited for one" in found(results, "client_limited")["detail"].iloc[0]


@pytest.mark.parametrize("load, count", [("scenario.concurrency=2", 2 * 8), ("scenario.rate=40", 21)])
def test_a_duration_ends_the_arrivals_and_lets_requests_finish(tmp_path, load, count):
    """A request takes 70 ms, so a slot starts its eighth at 490 ms. Arrivals come every 25 ms, from 0 to 500 ms."""
    keys = load, "scenario.arrival=constant", "scenario.duration_s=0.51", "workload.output_len=4"
    requests = measured_requests(in_process(tmp_path, *SERVE, *keys, backend=VirtualEngine()))
    assert requests["status"].tolist() == ["ok"] * count


def test_a_rate_counts_every_turn_of_a_conversation(tmp_path):
    load = "scenario.rate=40", "scenario.arrival=constant", "scenario.duration_s=0.99", "workload.turns=4"
    results = in_process(tmp_path, *SERVE, *load, "workload.output_len=1", backend=VirtualEngine(ttft_s=0.001))
    assert figure(results, "requests_ok") == 40
