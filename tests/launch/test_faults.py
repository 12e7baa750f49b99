"""Signals, crashes, hangs and a full disk: nothing is left running, and nothing finished is lost."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import llm_bench
from tests.helpers import COMMAND, QUIET, cli, need_module, need_program, own, rows, small_vllm, wait_for
from tests.processes import started_with

pytestmark = pytest.mark.slow
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
TROUBLED = (
    *own("tests.stand_ins.Troubled"),
    *QUIET,
    "scenario.batch_size=1",
    "scenario.warmup=0",
    "workload.output_len=8",
)


@contextlib.contextmanager
def running(*args, **options):
    """In a session of its own, like a terminal's foreground job."""

    def heed_signals():  # which the tests' own process ignores in the background, or under nohup
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    command = subprocess.Popen([*COMMAND, *map(str, args)], start_new_session=True, preexec_fn=heed_signals, **options)
    try:
        yield command
    finally:
        command.kill()
        command.wait()


def alive(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if lives(process)]


def measuring(folder, mode=""):
    return any("measure" in path.read_text() for path in folder.glob(f"runs/*{mode}*/trials.csv"))


def family(command):
    return psutil.Process(command.pid).children(recursive=True)


@pytest.mark.parametrize("stage", ["slow_load", "none"])
@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_leaves_nothing_and_the_sweep_resumes(tmp_path, number, stage):
    out, notes = tmp_path / "out", tmp_path / "notes"
    args = *TROUBLED, f"backend.notes={notes}", "scenario.iterations=30", f"output_dir={out}"
    with running(*args, env=os.environ | {"STAND_IN_TROUBLE": stage}) as command:
        wait_for(lambda: notes.exists() and (stage == "slow_load" or measuring(out)), 60)
        held, processes = json.loads(notes.read_text()), family(command)
        os.killpg(command.pid, number)
        wait_for(lambda: not alive(processes) and not any(map(os.path.exists, held["files"])), 15)
        assert command.wait(15) == (-9 if number == signal.SIGKILL else 128 + number)
    socket.create_server(("127.0.0.1", held["port"])).close()
    assert not Path(held["files"][0]).parent.exists()
    results = llm_bench.read(out)
    assert results.runs["status"].tolist() == ["interrupted"]
    assert len(rows(results.summary, "ttft", "p50")) == (stage == "none")
    if number == signal.SIGKILL:
        assert cli(*args).returncode == 0
        assert rows(llm_bench.read(out).summary, "requests_ok")["value"].tolist() == [30]


@pytest.mark.extended
def test_a_run_that_dies_or_hangs_ends_with_its_cause_and_the_sweep_goes_on(tmp_path):
    done = cli(
        *TROUBLED,
        "-m",
        "backend.trouble=killed,oom,hang,slow_load,none",
        "limits.stall_s=2",
        "limits.start_s=10",
        f"output_dir={tmp_path}",
    )
    results = llm_bench.read(tmp_path)
    assert (done.returncode, results.runs["status"].tolist()) == (1, ["failed"] * 4 + ["ok"])
    for error, cause in zip(
        results.runs["error"],
        ["signal 9", "gpu_memory_utilization", "limits.stall_s=2", "limits.start_s=10"],
        strict=False,
    ):
        assert cause in error and "engine.log" in error
    assert rows(results.summary, "requests_ok")["value"].tolist() == [2, 2, 2, 5]


def test_a_full_disk_is_named_and_finished_trials_are_kept(tmp_path):
    (tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=128k none small; "$@"; status=$?; cp -r small/out kept; exit $status'
    prefix = need_program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, "sh"
    done = cli(
        *own(),
        *QUIET,
        "backend.step_ms=0",
        "scenario.batch_size=16",
        "scenario.iterations=9999",
        "output_dir=small/out",
        prefix=prefix,
        cwd=tmp_path,
    )
    assert done.returncode == 1 and "No space left" in done.stderr and "Traceback" not in done.stderr
    assert rows(llm_bench.read(tmp_path / "kept").summary, "requests_ok")["value"].item() >= 16


def core_of(command):
    return started_with("EngineCore", family(command))[0]


def endless(model, folder):
    need_module("vllm")
    return *small_vllm(model), *QUIET, "scenario.warmup=0", "scenario.duration_s=300", f"output_dir={folder}"


@pytest.mark.engine
@pytest.mark.extended
def test_a_killed_core_or_replica_ends_the_run_in_every_mode(model, tmp_path):
    with running(*endless(model, tmp_path), "-m", "backend.serving_mode=offline,online,server") as command:
        for mode in ("offline", "online", "server"):
            wait_for(lambda mode=mode: measuring(tmp_path, mode), 300)
            processes, core = family(command), core_of(command)
            (core.parent() if mode == "server" else core).kill()
            wait_for(lambda processes=processes: not alive(processes), 30)
        assert command.wait(60) == 1
    results = llm_bench.read(tmp_path)
    for error, cause in zip(results.runs["error"], ["core died", "core died", "replica 0 died"], strict=True):
        assert cause in error and "engine.log" in error
    assert len(rows(results.summary, "ttft", "p50")) == 3


@pytest.mark.engine
@pytest.mark.extended
def test_a_hung_core_meets_its_deadline_and_a_killed_command_leaves_no_server(model, tmp_path):
    with running(
        *endless(model, tmp_path), "limits.stall_s=20", "-m", "backend.serving_mode=offline,server"
    ) as command:
        wait_for(lambda: measuring(tmp_path, "offline"), 300)
        processes = family(command)
        core_of(command).suspend()
        wait_for(lambda: not alive(processes), 20 + 15)
        wait_for(lambda: measuring(tmp_path, "server"), 300)
        processes = family(command)
        scratch = started_with("llm_bench.launch.child", processes)[0].environ()["TMPDIR"]
        command.kill()
        wait_for(lambda: not alive(processes) and not os.path.exists(scratch), 15)
    runs = llm_bench.read(tmp_path).runs
    assert runs["status"].tolist() == ["failed", "interrupted"] and "limits.stall_s=20" in runs["error"][0]


@pytest.mark.engine
@pytest.mark.extended
def test_ctrl_c_while_the_online_engine_loads_leaves_nothing(model, tmp_path):
    with running(*endless(model, tmp_path), "backend.serving_mode=online") as command:
        wait_for(lambda: started_with("spawn_main", family(command)), 300)
        processes = family(command)
        os.killpg(command.pid, signal.SIGINT)
        wait_for(lambda: not alive(processes), 15)
        assert command.wait(15) == 130
