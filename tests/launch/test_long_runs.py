"""One long trial against a real server: what survives its interruption, and what is shown while it runs."""

import gc
import os
import pty
import re
import resource
import select
import signal
import subprocess
import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import llm_bench
from llm_bench.backends.http.client import HttpBackend
from llm_bench.load import tally
from llm_bench.load.trial_writer import TrialWriter
from tests.helpers import (
    DATA,
    cli,
    edit_info,
    error_of,
    figure,
    found,
    in_process,
    measured_requests,
    need_program,
    own,
    raw,
    rows,
    wait_for,
)
from tests.launch.test_faults import alive, family, running
from tests.virtual import VirtualEngine

pytestmark = pytest.mark.slow
SERVE = "scenario=serve", "scenario.warmup=0", "workload.output_len=4"
STEADY = "-cd", DATA, "-cn", "steady"
EIGHT_HOURS = "scenario.rate=100", "scenario.duration_s=28800", "workload.input_len=512"


def served(server):
    return len(server.log())


def assert_all_but_the_last_2_s_are_kept(results, server, cut_at):
    log = server.log()
    must_have = set(log["request"][(log["outcome"] == "ok") & (log["last"] < cut_at - 2)])
    assert len(must_have) > 50 and must_have <= set(raw(results, "requests.csv")["request"])
    assert len(must_have) <= figure(results, "requests_ok") <= len(log)
    assert rows(results.summary, "ttft", "p50")["note"].item().startswith("partial")
    assert found(results, "partial")["severity"].item() == "error"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_keeps_the_finished_requests_as_a_partial_result(paced, tmp_path, number):
    server, out = paced(), tmp_path / "out"
    with running(*server.overrides, *SERVE, *EIGHT_HOURS, f"output_dir={out}") as command:
        wait_for(lambda: served(server) > 300, 60)
        processes, cut_at = family(command), time.monotonic()
        os.killpg(command.pid, number)
        command.wait(60)
        wait_for(lambda: not alive(processes), 15)
    assert (out / "report.html").exists() == (out / "summary.csv").exists() == (number != signal.SIGKILL)
    assert_all_but_the_last_2_s_are_kept(llm_bench.read(out), server, cut_at)
    if number == signal.SIGKILL:
        assert "(partial)" in cli("report", out).stdout
        copy = subprocess.run(["cp", "-r", out, tmp_path / "copy"], check=True).args[-1]
        edit_info(next(copy.glob("runs/*")), lambda info: info.update(started_at=info["started_at"] + 60))
        comparison = llm_bench.compare(out, copy, tolerance=0.5)
        assert comparison.verdict == "inconclusive" and "partial" in comparison.table["reason"][0]


def test_a_server_that_freezes_keeps_what_it_had_served(paced, tmp_path):
    server = paced()
    keys = "scenario.num_requests=100000", "limits.stall_s=3", f"output_dir={tmp_path}"
    with running(*server.overrides, *SERVE, *keys) as command:
        wait_for(lambda: served(server) > 100, 60)
        server.process.send_signal(signal.SIGSTOP)
        assert command.wait(60) == 1
    results = llm_bench.read(tmp_path)
    assert "hangs" in error_of(results) and (tmp_path / "report.html").exists()
    assert figure(results, "requests_ok") == pytest.approx(served(server), abs=1)


@pytest.mark.extended
def test_a_full_disk_keeps_a_partial_trial(tmp_path):
    (tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=256k none small; "$@"; status=$?; cp -r small/out kept; exit $status'
    prefix = need_program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, "sh"
    keys = "scenario=serve", "scenario.rate=200", "scenario.duration_s=600", "workload.output_len=2"
    done = cli(*STEADY, *keys, "output_dir=small/out", prefix=prefix, cwd=tmp_path)
    assert done.returncode == 1 and "No space left" in done.stderr and "Traceback" not in done.stderr
    results = llm_bench.read(tmp_path / "kept")
    assert figure(results, "requests_ok") > 500 and len(found(results, "partial"))


def test_a_full_temporary_folder_is_named(tmp_path):
    (tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=64k none small; TMPDIR=$PWD/small "$@"'
    prefix = need_program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, "sh"
    keys = "backend.trouble=bad_load", "meters.energy=false", "output_dir=out"
    done = cli(*own("tests.stand_ins.Troubled"), *keys, prefix=prefix, cwd=tmp_path)
    assert f"The temporary folder {tmp_path}/small is full" in " ".join(done.stdout.split())


@pytest.mark.timing
def test_ctrl_z_holds_the_load_and_is_no_hang(paced, tmp_path):
    server = paced()
    keys = "scenario.rate=50", "scenario.arrival=constant", "scenario.num_requests=150", "limits.stall_s=2"
    with running(*server.overrides, *SERVE, *keys, f"output_dir={tmp_path}") as command:
        wait_for(lambda: served(server) > 20, 60)
        command.send_signal(signal.SIGSTOP)  # the kernel drops SIGTSTP for a group that no shell looks after
        time.sleep(4)
        command.send_signal(signal.SIGCONT)
        assert command.wait(60) == 0
    results = llm_bench.read(tmp_path)
    assert np.diff(np.sort(server.log()["arrived"])).max() > 3 and len(found(results, "suspended"))
    assert figure(results, "requests_ok") == 150 and figure(results, "ttft", "max") < 1
    assert figure(results, "request_throughput") == pytest.approx(50, rel=0.15)


@pytest.mark.extended
def test_a_probe_that_was_suspended_is_run_again(paced, tmp_path):
    server = paced("--slots", 4)  # 50 requests/s
    keys = (
        "scenario=capacity",
        "scenario.arrival=constant",
        "scenario.slo.ttft=0.5",
        "scenario.rate=60",
        "scenario.duration_s=4",
    )
    keys += "scenario.max_probes=1", "workload.output_len=4", f"output_dir={tmp_path}"
    with running(*server.overrides, *keys) as command:
        wait_for(lambda: served(server) > 40, 60)
        command.send_signal(signal.SIGSTOP)
        time.sleep(2)
        command.send_signal(signal.SIGCONT)
        command.wait(60)
    results = llm_bench.read(tmp_path)
    assert raw(results, "trials.csv")["kind"].tolist().count("invalid") == 1 and figure(results, "probe_passed") == 0


@pytest.mark.extended
def test_a_terminal_shows_live_figures_and_the_sweep_outlives_it(paced, tmp_path):
    server, (ours, theirs), shown = paced(), pty.openpty(), b""
    args = *server.overrides, *SERVE, "scenario.duration_s=3", "-m", "repeat=0,1", f"output_dir={tmp_path}"
    live = rb"measuring concurrency=8.*\s+\d+ done, \d s left\s+0 failed, \d+ tokens/s, TTFT \d+.* ms, TPOT \d+.* ms"
    with running(*args, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as command:
        os.close(theirs)
        while not re.search(live, shown):
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        os.close(ours)
        assert command.wait(120) == 0
    assert pd.read_csv(tmp_path / "runs.csv")["status"].tolist() == ["ok", "ok"]


def bytes_held_after(requests, server, folder):
    """Of what a trial allocated, once all is stored. Until then it holds the last second's requests, however many."""
    hand_over_to, finish, drivers, sizes = HttpBackend.hand_over_to, TrialWriter.finish, [], []

    def trace(backend, take):
        hand_over_to(backend, take)
        if take:
            drivers.append(take.__self__)  # so that what it holds is weighed too
            tracemalloc.start()

    def weigh(writer):
        finish(writer)
        gc.collect()
        # pathlib interns its names, and the interpreter's table of those doubles at a moment of its own.
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/pathlib*")])
        tracemalloc.stop()
        sizes.append(sum(each.size for each in snapshot.traces))

    keys = "scenario.concurrency=32", f"scenario.num_requests={requests}", "workload.input_len=256"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HttpBackend, "hand_over_to", trace)
        patch.setattr(TrialWriter, "finish", weigh)
        results = in_process(folder / str(requests), *server.overrides, *SERVE, *keys)
    assert figure(results, "requests_ok") == requests
    return sizes[0]


@pytest.mark.extended
def test_ten_times_the_requests_take_the_same_memory(paced, tmp_path, monkeypatch):
    monkeypatch.setattr(tally, "_SAMPLED_REQUESTS", 100)  # so that the short trial fills the sample too
    server = paced("--ttft-ms", 0, "--itl-ms", 0)
    bytes_held_after(32, server, tmp_path)  # what is imported or cached on first use
    few, many = (bytes_held_after(requests, server, tmp_path) for requests in (1000, 10_000))
    assert many - few < 50_000  # one pointer for each further request would be 72,000


def test_a_closed_loop_builds_its_requests_only_a_little_ahead(tmp_path):
    class Counting(VirtualEngine):
        built = most_ahead = 0

        def prepare(self, request):
            self.built += 1
            self.most_ahead = max(self.most_ahead, self.built - len(self.seen))
            return request

    keys = "scenario.concurrency=32", "scenario.num_requests=3000", "workload.input_len=250"
    in_process(tmp_path, *SERVE, *keys, backend=(engine := Counting()))
    assert engine.built == 3000 and engine.most_ahead < 1100  # 250,000 tokens are 1,000 of them


@pytest.mark.parametrize(
    "keys, named",
    [
        ("scenario.batch_size=1000000000", "scenario.batch_size"),
        ("scenario.batch_size=100000 workload.input_len=100000", "10,000,000,000 prompt tokens"),
        ("-m repeat=range(10000000)", "10,000,000 launches"),
        ("-m repeat=range(1000) workload.seed=range(1000)", "1,000,000 launches"),
        ("workload.input_len=1000000000", "workload.input_len"),
        ("workload.input_spread=1e9", "workload.input_spread"),
        ("scenario=serve scenario.rate=1e-9", "scenario.rate"),
        ("scenario=serve workload=file workload.path=stray.csv", "stray.csv, line 4: the run would wait"),
        ("workload=file workload.path=long.csv", "long.csv, line 3: a length of 1,000,000,000"),
    ],
)
def test_a_size_beyond_the_limits_is_refused_in_little_memory(tmp_path, keys, named):
    (tmp_path / "stray.csv").write_text("start_s,input_len,output_len\n0,8,2\n1,8,2\n1700000000,8,2\n2,8,2\n")
    (tmp_path / "long.csv").write_text("input_len,output_len\n8,2\n1000000000,2\n")

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    done = cli(*STEADY, *keys.split(), cwd=tmp_path, preexec_fn=cap, timeout=60)
    assert done.returncode == 2 and named in done.stderr and "Traceback" not in done.stderr


def test_a_cap_above_the_number_of_requests_opens_no_spare_connections(paced, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    keys = "scenario.num_requests=8", "scenario.concurrency=5000", f"output_dir={tmp_path}"
    assert cli(*paced().overrides, *SERVE, *keys, preexec_fn=cap).returncode == 0
    assert len(measured_requests(llm_bench.read(tmp_path))) == 8
