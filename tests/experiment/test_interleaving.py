"""Cases that stay loaded together and take turns, in real processes."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pandas as pd
import psutil
import pytest

import llm_bench
from llm_bench.experiment import interleaving
from llm_bench.experiment.interleaving import InterleavedRepeat, turn_orders
from llm_bench.host import machine, memory
from llm_bench.meters.host import Tree
from tests.helpers import QUIET, ROOT, found, measured_requests, raw, rows, said
from tests.processes import started_with

BATCH = "scenario.batch_size=1", "scenario.iterations=4", "scenario.warmup=1", "workload.output_len=2"


def interleaved(folder, *overrides, config="own_backend"):
    keys = [*QUIET, "interleave=true", *map(str, overrides)]
    return llm_bench.run(config, keys, config_dir=ROOT / "examples", output_dir=folder / "out", quiet=True)


def noting(folder, *overrides):
    target = "backend._target_=tests.stand_ins.Noting"
    return interleaved(folder, target, f"backend.notes={folder}", "backend.side=a,b", *overrides)


def trials_of(results):
    """Those of every launch, on the machine's clock, in the order in which they ran."""
    tables = []
    for place, record in enumerate(results.records.values()):
        table = raw(results, "trials.csv", place).query("kind != 'load'").assign(label=record.label)
        table[["start_s", "end_s"]] += record.monotonic_origin_s
        tables.append(table)
    return pd.concat(tables).sort_values("start_s")


def children():
    return started_with("llm_bench.launch.child", psutil.Process().children())


def test_orders_are_seeded_and_give_every_launch_every_place_equally_often():
    orders = list(itertools.islice(turn_orders(2, seed=0), 200))
    assert (
        orders == list(itertools.islice(turn_orders(2, seed=0), 200)) != list(itertools.islice(turn_orders(2, 1), 200))
    )
    assert Counter(order[0] for order in orders) == {0: 100, 1: 100}
    assert len({tuple(order) for order in itertools.islice(turn_orders(3, seed=0), 100)}) == 6


def test_a_users_backend_takes_turns_on_the_same_prompts_and_only_one_works_at_a_time(tmp_path):
    results = noting(tmp_path, *BATCH, "scenario.batch_size=[1,3]")
    trials = trials_of(results)
    assert (trials["start_s"].to_numpy()[1:] >= trials["end_s"].to_numpy()[:-1]).all()
    assert trials["round"].tolist() == [round for round in range(2 * 5) for _ in "ab"]
    assert trials.groupby("round")["label"].first().value_counts().tolist() == [5, 5]
    prompts = [(tmp_path / f"prompts-{side}").read_text().splitlines() for side in "ab"]
    assert prompts[0] == prompts[1] and len(set(prompts[0])) == 5 * (1 + 3)
    assert results.ok and set(results.checks["check"]) <= {"approximate_prompts", "busy_host"}
    assert "loading or loaded" in rows(results.summary, "load_time")["note"].iloc[0]
    assert rows(results.metrics, "ttft", "p50", batch_size=1)["round"].tolist() == [1, 2, 3, 4] * 2


@pytest.mark.slow
@pytest.mark.timing
def test_the_faster_case_sets_the_number_of_rounds(tmp_path):
    results = interleaved(tmp_path, *BATCH, "backend.step_ms=2,50", "scenario.iterations=1", "scenario.duration_s=0.05")
    counts = trials_of(results).query("kind == 'measure'")["label"].value_counts()
    assert results.ok and counts.iloc[0] == counts.iloc[1] > 1


@pytest.mark.slow
def test_an_engine_that_waits_for_longer_than_its_stall_limit_is_not_hung(tmp_path):
    """Four requests of 0.7 s each, one after the other, are one turn of the slow case."""
    keys = "scenario=serve", "scenario.warmup=0", "scenario.concurrency=1", "scenario.num_requests=8"
    results = interleaved(
        tmp_path, "~scenario.batch_size", *keys, "backend.step_ms=1,700", "workload.output_len=1", "limits.stall_s=2"
    )
    assert results.ok


@pytest.mark.slow
def test_if_one_dies_the_other_finishes_nothing_is_left_and_the_repeat_is_resumed_whole(tmp_path):
    (tmp_path / "die-b").touch()
    results = noting(tmp_path, *BATCH)
    assert results.runs["status"].tolist() == ["ok", "failed"] and children() == []
    assert rows(results.summary, "requests_ok")["value"].tolist() == [4, 2]
    assert said(results).startswith("error: run_failed") and "is not known (side=b has run_failed" in said(results)
    (tmp_path / "die-b").unlink()
    results = noting(tmp_path, *BATCH, "repeat=range(2)")
    assert results.ok and len(list(tmp_path.glob("out/attempts/*/trials.csv"))) == 2
    together = [record.interleaving.id for record in results.records.values()]
    assert together[0] == together[1] != together[2] == together[3]
    assert [record.started_at for record in noting(tmp_path, *BATCH, "repeat=range(2)").records.values()] == [
        record.started_at for record in results.records.values()
    ]


@pytest.mark.slow
def test_an_interrupt_leaves_no_child_and_keeps_the_finished_trials(tmp_path, monkeypatch):
    run_round = InterleavedRepeat._run_round

    def interrupted(self):
        if self._round == 3:
            raise KeyboardInterrupt
        run_round(self)

    monkeypatch.setattr(InterleavedRepeat, "_run_round", interrupted)
    with pytest.raises(KeyboardInterrupt):
        noting(tmp_path, *BATCH)
    results = llm_bench.read(tmp_path / "out")
    assert children() == [] and results.runs["status"].tolist() == ["interrupted"] * 2
    assert rows(results.summary, "requests_ok")["value"].tolist() == [2, 2]


def assert_alternated(results, reason):
    assert results.ok and not any(record.interleaving for record in results.records.values())
    details = found(results, "not_interleaved")["detail"]
    assert len(details) == len(results.records) and details.str.contains(reason).all()
    assert found(results, "shared_device").empty and not (results.output_dir / "attempts").exists()


@pytest.mark.slow
def test_engines_that_say_they_would_not_fit_are_never_loaded_together(tmp_path):
    each_gib = int(memory.free_host_bytes() * 0.6 / 2**30) + 1
    assert_alternated(noting(tmp_path, *BATCH, f"backend.claims_gib={each_gib}"), f"{2 * each_gib}.0 GiB more memory")


@pytest.mark.slow
@pytest.mark.parametrize("free_mib, fits", [(200, False), (600, True)])
def test_an_engine_of_unknown_size_is_measured_before_the_next_is_loaded(tmp_path, monkeypatch, free_mib, fits):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: free_mib << 20)
    results = noting(tmp_path, *BATCH, "backend.ballast_mib=300")
    if fits:
        assert all(record.interleaving for record in results.records.values())
    else:
        assert_alternated(results, "0.3 GiB more memory")


def test_gpu_memory_is_checked_too():
    engines = [llm_bench.records.Footprint(1, 5 << 30)] * 2
    interleaving.require_room(engines, interleaving.Free(100, 11 << 30))
    with pytest.raises(interleaving.CannotInterleave, match=r"10\.0 GiB more GPU memory, and 9\.0 GiB is free"):
        interleaving.require_room(engines, interleaving.Free(100, 9 << 30))
    assert not interleaving.can_load_at_once(engines)


def test_a_containers_limit_counts_as_the_free_memory(tmp_path, monkeypatch):
    for name, text in {"max": "1000\n", "current": "900\n", "stat": "active_file 30\ninactive_file 200\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert memory.free_host_bytes() == 330


@pytest.mark.slow
def test_a_scenario_that_cannot_take_turns_alternates_whole_launches_and_says_so(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "backend:\n  _target_: steady_backend.SteadyBackend\n"
        "scenario:\n  name: capacity\n  slo: {ttft: 0.0001}\n  rate: 5\n  warmup: 0\n"
    )
    keys = [*QUIET, "interleave=true", "backend.step_ms=1,2", "workload.output_len=1"]
    results = llm_bench.run("mine", keys, config_dir=tmp_path, output_dir=tmp_path / "out", quiet=True)
    assert_alternated(results, "the capacity scenario cannot be cut into rounds")


@pytest.mark.slow
@pytest.mark.timing
def test_a_neighbours_work_does_not_count_as_a_busy_host():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            trees = Tree(os.getpid()), Tree(os.getpid(), [neighbour.pid])
            for tree in trees:  # this process stands for the engine, without the neighbour that it has started
                tree._find_processes(force=True)
                tree.processes, tree._find_processes = {os.getpid(): psutil.Process()}, lambda force: None
                list(tree.rescan())
            began, used_s = time.monotonic(), psutil.Process(neighbour.pid).cpu_times().user
            time.sleep(1.1)
            (as_stranger,), (as_neighbour,) = (tree.rescan() for tree in trees)
            cores = (psutil.Process(neighbour.pid).cpu_times().user - used_s) / (time.monotonic() - began)
        finally:
            neighbour.kill()
    assert cores > 0.2 and as_stranger.value - as_neighbour.value == pytest.approx(cores, abs=0.15)


@pytest.mark.slow
@pytest.mark.timing  # a round in which the client stalls runs again, with other prompts
@pytest.mark.parametrize("load", ["scenario.rate=40", "scenario.concurrency=2"])
def test_two_servers_get_the_same_prompts_and_arrivals_in_rounds(tmp_path, paced, load):
    servers = [paced("--ttft-ms", ttft_ms, "--log-requests") for ttft_ms in (10, 30)]
    urls = f"backend.base_url={servers[0].url},{servers[1].url}"
    keys = "scenario=serve", "scenario.num_requests=100", "workload.output_len=2", "workload.input_spread=0.3"
    results = interleaved(tmp_path, "backend=openai", urls, load, *keys, config="default")
    sent = [measured_requests(results, side).sort_values("request") for side in (0, 1)]
    logs = [server.log().set_index("request")["body"] for server in servers]
    prompts = [[str(body["prompt"]) for body in log[own["request"]]] for log, own in zip(logs, sent, strict=True)]
    assert prompts[0] == prompts[1] and len(set(prompts[0])) == 100
    assert all(log.map(lambda body: str(body["prompt"])).is_unique for log in logs)
    trials = trials_of(results)
    assert (trials["start_s"].to_numpy()[1:] >= trials["end_s"].to_numpy()[:-1]).all()
    assert trials.query("kind == 'measure'")["round"].nunique() >= 2
    if "rate" in load:
        starts = [raw(results, "trials.csv", side)["start_s"] for side in (0, 1)]
        due = [own["due_s"] - own["trial"].map(start) for own, start in zip(sent, starts, strict=True)]
        assert np.allclose(*due, atol=1e-6)


@pytest.mark.slow
def test_cases_on_one_server_get_other_tokens_so_that_neither_finds_the_others_in_the_cache(tmp_path, paced):
    server = paced("--ttft-ms", 1, "--log-requests")
    interleaved(tmp_path, *server.overrides, "backend.extra_body.side=1,2", *BATCH, config="default")
    prompts = [json.dumps(body["prompt"]) for body in server.log()["body"]]
    assert len(prompts) == len(set(prompts)) == 2 * 5


@pytest.mark.slow
@pytest.mark.timing
@pytest.mark.parametrize("rate, rounds, served", [(25, 2, 25), (70, 1, 50)])
def test_a_load_that_one_side_cannot_keep_up_with_is_not_cut(tmp_path, paced, rate, rounds, served):
    """The second server takes 50 requests a second."""
    urls = ",".join(paced("--slots", slots, "--ttft-ms", 20).url for slots in (8, 1))
    keys = f"scenario.rate={rate}", "scenario.arrival=constant", "scenario.num_requests=100", "workload.output_len=1"
    results = interleaved(
        tmp_path, "backend=openai", f"backend.base_url={urls}", "scenario=serve", *keys, config="default"
    )
    assert len(trials_of(results).query("kind == 'measure'")) == 2 * rounds
    assert rows(results.summary, "request_throughput")["value"].tolist() == pytest.approx([rate, served], rel=0.1)
    assert len(found(results, "not_steady")) == (served < rate)


@pytest.mark.slow
def test_resume_false_measures_afresh_and_keeps_the_earlier_launches(tmp_path):
    first = interleaved(tmp_path, *BATCH, "repeat=range(2)")
    second = interleaved(tmp_path, *BATCH, "resume=false")
    assert len(second.runs) == 1 and len(list(tmp_path.glob("out/attempts/*/run.json"))) == 2
    assert min(r.started_at for r in second.records.values()) > max(r.ended_at for r in first.records.values())


@pytest.mark.slow
def test_the_idle_time_of_a_light_load_counts_in_its_throughput(tmp_path):
    """Six requests of about 10 ms arrive a quarter of a second apart."""
    load = "scenario.rate=4", "scenario.arrival=constant", "scenario.num_requests=6", "workload.output_len=2"
    results = interleaved(tmp_path, "scenario=serve", "~scenario.batch_size", *load, "backend.step_ms=5,6")
    assert rows(results.summary, "request_throughput")["value"].tolist() == pytest.approx([4, 4])


@pytest.mark.slow
@pytest.mark.parametrize("at_request", [2, 3])  # in one of these rounds the victim's turn is still to come
def test_an_engine_may_die_while_it_waits_for_its_turn(tmp_path, at_request):
    results = interleaved(
        tmp_path,
        "backend._target_=tests.stand_ins.Restless",
        f"backend.kills={at_request},0",
        *BATCH,
        "scenario.warmup=0",
    )
    assert results.runs["status"].tolist() == ["ok", "failed"]


@pytest.mark.slow
@pytest.mark.timing
def test_an_engine_that_is_busy_while_it_waits_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: [0, 1])
    keys = "backend._target_=tests.stand_ins.Restless", "backend.spins=false,true", "backend.step_ms=100"
    results = interleaved(tmp_path, *keys, *BATCH)
    assert found(results, "busy_while_waiting")["run_id"].tolist() == [results.runs["run_id"][1]]


@pytest.mark.slow
def test_a_trace_takes_its_turn_whole(tmp_path):
    rows_of_trace = "".join(f"{row / 20},4,2\n" for row in range(25))
    (tmp_path / "trace.csv").write_text(f"start_s,input_len,output_len\n{rows_of_trace}")
    keys = "scenario=serve", "~scenario.batch_size", "workload=file", f"workload.path={tmp_path / 'trace.csv'}"
    results = interleaved(tmp_path, "backend.step_ms=5,5.1", *keys)
    assert trials_of(results).query("kind == 'measure'")["requests"].tolist() == [25, 25]
