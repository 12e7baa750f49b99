"""Every command reads the same launches in the same way, and none rewards doing less."""

import dataclasses
import json
import math
import random
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest

import llm_bench
from llm_bench.cli import execute
from llm_bench.records import Request, ResetCache, Selector
from llm_bench.store.manifest import Manifest
from llm_bench.workflows.gate.answer import gate_answer
from llm_bench.workflows.tune.state import Goal, Question, SettingAttempt, TuningRecord
from tests.helpers import cli, edit_info, file_of, in_process, planted, rows, said
from tests.virtual import VirtualEngine

KEY = "backend.engine_args.seed"
ROWS = 40
WAYS = "skipping", "cutting", "ending early", "failing", "hitting a cache"
SERVE = "scenario=serve", "scenario.warmup=0", "scenario.max_failure_rate=1"
LOADS = {
    "closed loop": (*SERVE, "scenario.concurrency=4"),
    "open loop": (*SERVE, "scenario.rate=20", "scenario.arrival=constant"),
    "job": ("scenario=job", "scenario.max_failure_rate=1"),
}


class Shirking(VirtualEngine):
    """It leaves out `share` of the work in the given `way`. Every `tail`th request waits 300 ms more."""

    def __init__(self, way="", share=0.0, tail=0, **keys):
        super().__init__(**keys)
        self.way, self.share, self.tail, self.usual_s = way, share, tail, self.ttft_s

    def open_model(self):
        model = super().open_model()
        if self.way == "skipping":
            model.max_len = 60
        return model

    def submit(self, id, job):
        self.ttft_s = self.usual_s + (0.3 if self.tail and id % self.tail == 0 else 0)
        if not isinstance(job, Request):
            return super().submit(id, job)
        if self.way == "cutting":
            job = dataclasses.replace(job, prompt=job.prompt[: round(len(job.prompt) * (1 - self.share))])
        if self.way == "ending early":
            job = dataclasses.replace(job, output_len=round(job.output_len * (1 - self.share)))
        super().submit(id, job)

    def end(self, reply, status="ok"):
        if self.way == "hitting a cache" and reply.prompt_tokens:
            reply.cached_tokens = round(reply.prompt_tokens * self.share)
        fails = self.way == "failing" and reply.id % ROWS < ROWS * self.share
        super().end(reply, "error" if fails else status)


def measured(folder, engines, *keys, repeats=3):
    """`engines` makes each side's, for a repeat. They differ by 0.1% from launch to launch."""
    run_ids = []
    for repeat in range(repeats):
        for side, make in enumerate(engines):
            engine = make(repeat)
            engine.tpot_s *= 1 + 0.001 * ((repeat + side) % 3)
            results = in_process(folder, *keys, f"{KEY}={side}", f"repeat={repeat}", backend=engine, swept=[KEY])
            run_ids += set(results.records) - set(run_ids)
    Manifest(id="x", runs=run_ids).write(folder)
    return llm_bench.report(folder)


def texts(folder, model, long_share):
    """The last rows are too long for a limit of 60 tokens."""
    long = round(ROWS * long_share)
    prompts = [f"{row} " + "a b " * (8 if row < ROWS - long else 40) for row in range(ROWS)]
    file = file_of(folder, *({"prompt": prompt} for prompt in prompts))
    return *file, "workload.output_len=20", "workload.ignore_eos=false", f"backend.model={model}"


def only(results, side, folder, days=0, repeats=3):
    """One side's launches as an experiment of their own."""
    for run_id in list(results.records)[side::2][:repeats]:
        run = shutil.copytree(results.output_dir / "runs" / run_id, folder / "runs" / run_id)
        edit_info(run, lambda info: info.update(started_at=info["started_at"] + days * 86_400, ended_at=None, swept=[]))
    return folder


def as_nights(results, folder):
    """Four nights of the base, and four of the candidate."""
    for night in range(8):
        only(results, night // 4, folder / f"night-{night}", days=night, repeats=1 + night % 2)
    return llm_bench.history(folder).changes


def as_search(results, folder, metric, maximize):
    """The base as a search's start, and the candidate as its one setting."""
    shutil.copytree(results.output_dir, folder)
    shutil.copytree(results.output_dir, folder / "confirmation")
    start, other, *fresh = results.records
    question = Question(Goal(Selector.parse(metric), maximize), {KEY: {}}, start, seed=0)
    TuningRecord(
        question=question,
        start_setting={},
        attempts=[SettingAttempt({KEY: "1"}, other)],
        is_searched=True,
        confirming=list(zip(fresh[::2], fresh[1::2], strict=True)),
        import_paths=[],
        variables={},
        secrets={},
    ).write(folder)
    llm_bench.report(folder)
    return pd.read_csv(folder / "tuning.csv")["status"][1], (folder / "best.yaml").read_text()


def verdicts(results, folder):
    """Of the gate's comparison, of two folders, and of a baseline against a folder."""
    base, candidate = (only(results, side, folder / str(side)) for side in (0, 1))
    llm_bench.report(base)
    within = llm_bench.compare(results.output_dir, by=KEY)
    return [within, llm_bench.compare(base, candidate), llm_bench.compare(base / "baseline.json", candidate)]


@pytest.mark.slow
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.extended
def test_no_command_rewards_doing_less(tmp_path, model, way, load):
    chance = random.Random(f"{way} {load}")
    share, speed = chance.uniform(0.2, 0.8), chance.choice([0.5, 0.8, 1])
    engines = (
        lambda _: Shirking(model=str(model)),
        lambda _: Shirking(way, share, model=str(model), ttft_s=0.04 * speed, tpot_s=0.01 * speed),
    )
    results = measured(tmp_path / "out", engines, *LOADS[load], *texts(tmp_path, model, share))
    assert set(results.runs["status"]) == {"ok"}
    assert "Whether seed=1 is faster or slower than seed=0 is not known" in said(results)
    page = (tmp_path / "out/report.html").read_text().partition('id="overview"')[2].partition("</table>")[0]
    assert "not compared" in page and "better" not in page
    for comparison in verdicts(results, tmp_path):
        assert comparison.verdict == ("regression" if way == "failing" else "inconclusive")
        assert "pass" not in set(comparison.table["verdict"]) and comparison.table["ratio"].isna().all()
    changes = as_nights(results, tmp_path / "nights")
    assert changes[["kind", "experiment"]].values.tolist() == [["failures" if way == "failing" else "work", "night-4"]]
    for metric, maximize in (("e2e_latency", False), ("output_throughput", True)):
        status, best = as_search(results, tmp_path / metric, metric, maximize)
        assert status == "failed" and "seed: 0" in best


@pytest.mark.slow
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("speed, way", [(1, ""), (0.5, "skipping"), (1.5, "ending early"), (0.5, "hitting a cache")])
@pytest.mark.extended
def test_all_commands_agree_on_equal_work_even_if_both_sides_leave_out_the_same(tmp_path, model, load, speed, way):
    engines = [
        lambda _, own=own: Shirking(way, 0.5, model=str(model), ttft_s=0.04 * own, tpot_s=0.01 * own)
        for own in (1, speed)
    ]
    results = measured(tmp_path / "out", engines, *LOADS[load], *texts(tmp_path, model, 0.5), repeats=5)
    word = {1: "the same as", 0.5: "faster than", 1.5: "slower than"}[speed]
    assert said(results).startswith(f"seed=1 is {word} seed=0")
    assert {each.verdict for each in verdicts(results, tmp_path)} == {"regression" if speed > 1 else "pass"}
    steps = as_nights(results, tmp_path / "nights")
    expected = {("step", "night-4", "worse" if speed > 1 else "better")} if speed != 1 else set()
    assert set(map(tuple, steps[["kind", "experiment", "direction"]].values)) == expected
    status, best = as_search(results, tmp_path / "search", "e2e_latency", maximize=False)
    assert status == "ok" and ("is better than the starting" in best) == (speed < 1)


def test_hits_in_a_cache_that_was_emptied_are_the_engines_own_gain(tmp_path, model):
    class Emptied(Shirking):
        commands = frozenset({ResetCache})

    engines = [
        lambda _, share=share: Emptied("hitting a cache", share, model=str(model), ttft_s=0.2 * (1 - share))
        for share in (0, 0.5)
    ]
    results = measured(tmp_path / "out", engines, *LOADS["closed loop"], *texts(tmp_path, model, 0))
    assert said(results).startswith("seed=1 is faster than seed=0")


def test_replies_that_differ_by_the_luck_of_their_sampling_are_the_same_work(tmp_path):
    lengths = (94, 102, 97), (100, 95, 89)  # 3% apart in all, and in both directions
    engines = [lambda repeat, own=own: Shirking("ending early", 1 - own[repeat] / 200) for own in lengths]
    keys = "workload.output_len=200", "workload.ignore_eos=false", "workload.temperature=1", "scenario.num_requests=4"
    results = measured(tmp_path, engines, *SERVE, *keys)
    assert llm_bench.compare(results.output_dir, by=KEY).table["ratio"].notna().all()


def test_replies_that_are_shorter_night_after_night_are_other_work_though_each_night_may_be_luck(tmp_path):
    class Sampling(VirtualEngine):
        def submit(self, id, job):
            super().submit(id, dataclasses.replace(job, output_len=self.mean + (30 if id % 2 else -30)))

    for night in range(10):
        engine = Sampling()
        engine.mean = 50 - 8 * (night >= 5) + night % 2
        keys = "workload.output_len=99", "workload.ignore_eos=false", "workload.temperature=1"
        in_process(tmp_path / f"night-{night}", *SERVE, "scenario.num_requests=20", *keys, backend=engine)
    changes = llm_bench.history(tmp_path).changes
    assert ["work", "night-5"] in changes[["kind", "experiment"]].values.tolist()
    assert "better" not in set(changes["direction"])


def lengths_file(folder, lengths):
    return file_of(folder, *({"input_len": prompt, "output_len": reply} for prompt, reply in lengths))


@pytest.mark.slow
@pytest.mark.parametrize("is_free", [False, True])
def test_a_side_that_only_got_further_through_the_file_did_equal_work(tmp_path, is_free):
    class ByPrompt(VirtualEngine):
        def submit(self, id, job):
            super().submit(id, dataclasses.replace(job, output_len=len(job.prompt)))

    chance = random.Random(1)
    sizes = [2 + int(chance.lognormvariate(2.5, 1)) % 120 for _ in range(2000)]
    file = lengths_file(tmp_path, [(size, 128 if is_free else size) for size in sizes])
    engines = [lambda _, own=own: ByPrompt(ttft_s=0.04 * own, tpot_s=0.01 * own) for own in (1, 4)]
    keys = "scenario.duration_s=4", f"workload.ignore_eos={not is_free}"
    results = measured(tmp_path / "out", engines, *SERVE, *file, *keys)
    lengths = [work.replies.mean for case in results.cases for work, *_ in case.work.values()]
    assert min(lengths) < 0.9 * max(lengths) and said(results).startswith("seed=1 is slower than seed=0")


@pytest.mark.slow
def test_a_slower_side_cannot_pass_by_not_reaching_the_longer_rows(tmp_path):
    file = lengths_file(tmp_path, [(8, 2 + row // 4) for row in range(2000)])
    engines = [lambda _, own=own: VirtualEngine(ttft_s=0.001, tpot_s=0.01 * own) for own in (1, 1.4)]
    measured(tmp_path / "out", engines, *SERVE, *file, "scenario.duration_s=4")
    (row,) = llm_bench.compare(tmp_path / "out", by=KEY, metrics=["e2e_latency"], tolerance=0.25).table.itertuples()
    assert row.candidate < 1.25 * row.base and row.verdict == "inconclusive" and "replies are shorter" in row.reason


@pytest.mark.slow
def test_cutting_only_the_longest_prompts_meets_no_slo(tmp_path):
    class Cutting(VirtualEngine):
        def submit(self, id, job):
            self.ttft_s = 0.001 * len(job.prompt[: self.most])
            super().submit(id, dataclasses.replace(job, prompt=job.prompt[: self.most]))

    engines = [lambda _, most=most: type("Own", (Cutting,), {"most": most})() for most in (None, 190)]
    file = lengths_file(tmp_path, [(100 if row % 50 else 290, 4) for row in range(100)])
    results = measured(tmp_path / "out", engines, *SERVE, "scenario.slo.ttft=0.2", *file)
    assert "2.0% of seed=1's prompts were cut" in said(results)
    assert {each.verdict for each in verdicts(results, tmp_path)} == {"inconclusive"}
    assert as_nights(results, tmp_path / "nights")["kind"].tolist() == ["work"]
    assert as_search(results, tmp_path / "search", "ttft:p99", maximize=False)[0] == "failed"


@pytest.mark.slow
def test_slightly_shorter_replies_that_empty_a_queue_give_no_better_ttft(tmp_path):
    engines = [lambda _, share=share: Shirking("ending early", share, slots=1) for share in (0, 0.09)]
    load = "scenario.rate=1.05", "scenario.arrival=constant", "scenario.num_requests=30"
    measured(tmp_path, engines, *SERVE, *load, "workload.output_len=100", "workload.ignore_eos=false")
    assert llm_bench.compare(tmp_path, by=KEY, metrics=["ttft"]).verdict == "inconclusive"


@pytest.mark.parametrize("key, values", [("scenario.concurrency", (8, 16)), ("workload.seed", (1, 2))])
def test_a_key_that_is_meant_to_differ_excuses_no_skipped_row_of_a_job(tmp_path, model, key, values):
    file = lengths_file(tmp_path, [(20 if row else 100, 2) for row in range(200)])
    for way, value in zip(("", "skipping"), values, strict=True):
        for repeat in range(2):
            keys = "scenario=job", *file, f"backend.model={model}", f"{key}={value}", f"repeat={repeat}"
            in_process(tmp_path / f"by {way}", *keys, backend=Shirking(way, model=str(model)))
    (row,) = llm_bench.compare(tmp_path / "by ", tmp_path / "by skipping", across=[key]).table.itertuples()
    assert row.verdict == "inconclusive" and "the jobs are not the same" in row.reason


def test_outputs_do_not_agree_by_the_rows_that_are_left(tmp_path, model):
    engines = [lambda _, way=way: Shirking(way, model=str(model)) for way in ("", "skipping")]
    results = measured(tmp_path / "out", engines, *LOADS["closed loop"], *texts(tmp_path, model, 0.6), repeats=1)
    (row,) = rows(results.summary, "output_agreement").itertuples()
    assert math.isnan(row.value) and "only 16 of 40 requests could be compared" in row.note


def test_a_capacity_that_skips_rows_leads_no_ranking(tmp_path, model):
    engines = [
        lambda _, own=own: Shirking(own[0], model=str(model), slots=own[1]) for own in (("", 2), ("skipping", 4))
    ]
    keys = "scenario=capacity", "scenario.slo.ttft=0.3", "scenario.duration_s=2", "scenario.num_requests=40"
    text = said(measured(tmp_path / "out", engines, *keys, *texts(tmp_path, model, 0.5), repeats=1))
    assert "reached by seed=0" in text and "seed=1 skipped 20 more requests" in text


def with_tails(folder, *tails, keys=()):
    engines = [lambda _, tail=tail: Shirking(tail=tail) for tail in tails]
    measured(folder, engines, *LOADS["open loop"], "scenario.num_requests=100", "workload.output_len=4", *keys)
    return llm_bench.compare(folder, by=KEY)


def test_a_tail_that_is_shown_to_be_worse_is_a_regression_and_a_step(tmp_path):
    comparison = with_tails(tmp_path / "out", 0, 25)
    table = comparison.table.set_index(["metric", "stat"])
    assert table["verdict"]["ttft"].to_dict() == {"p50": "pass", "p99": "regression"}
    assert gate_answer(comparison)[0].startswith("seed=1 is slower than seed=0, with ttft p99 750% higher")  # 340 / 40
    changes = as_nights(llm_bench.read(tmp_path / "out"), tmp_path / "nights").set_index(["metric", "stat"])
    assert changes["ratio"]["ttft"].to_dict() == {"p99": pytest.approx(8.5)}


@pytest.mark.slow
def test_an_answer_that_found_a_worse_tail_does_not_go_on_to_ask_whether_it_is_slower(tmp_path):
    engines = lambda _: Shirking(), lambda repeat: Shirking(tail=25, ttft_s=(0.04, 0.035, 0.046)[repeat])
    measured(tmp_path, engines, *LOADS["open loop"], "scenario.num_requests=100", "workload.output_len=4")
    comparison = llm_bench.compare(tmp_path, by=KEY)
    verdicts = comparison.table.set_index(["metric", "stat"])["verdict"]["ttft"].to_dict()
    assert verdicts == {"p50": "inconclusive", "p99": "regression"}
    (sentence,) = gate_answer(comparison)
    assert sentence.startswith("seed=1 is slower than seed=0, with ttft p99")


@pytest.mark.slow
@pytest.mark.parametrize(
    "failing_side, tail, verdict", [(0, 25, "inconclusive"), (1, 25, "regression"), (0, 0, "pass"), (1, 0, "pass")]
)
def test_one_failed_request_hides_no_worse_tail_and_blocks_no_pass(tmp_path, failing_side, tail, verdict):
    def engine(side, repeat):
        own = Shirking(tail=tail * side)
        fails = side == failing_side and not repeat
        own.end = lambda reply, status="ok": Shirking.end(own, reply, "error" if fails and reply.id == 3 else status)
        return own

    engines = [lambda repeat, side=side: engine(side, repeat) for side in (0, 1)]
    measured(tmp_path, engines, *LOADS["open loop"], "scenario.num_requests=110", "workload.output_len=40")
    comparison = llm_bench.compare(tmp_path, by=KEY)
    assert comparison.verdict == verdict and ("ttft p99" in gate_answer(comparison)[0]) == bool(tail)


@pytest.mark.slow
def test_a_tail_that_is_uncertain_blocks_no_pass_and_says_what_was_ruled_out(tmp_path):
    engines = lambda _: Shirking(), lambda repeat: Shirking(tail=98 if repeat == 1 else 0)
    measured(tmp_path, engines, *SERVE, "scenario.num_requests=100", "workload.output_len=100")
    comparison = llm_bench.compare(tmp_path, by=KEY)
    assert comparison.verdict == "pass" and "uncertain: none is shown to be beyond" in gate_answer(comparison)[1]
    assert "no p99 is worse by over" in gate_answer(comparison)[1]


def test_an_slo_that_is_set_is_gated_and_leads_the_answer(tmp_path):
    comparison = with_tails(tmp_path, 0, 7, keys=["scenario.slo.ttft=0.1"])
    assert comparison.verdict == "regression" and gate_answer(comparison)[0] == (
        "seed=1 met the SLO (ttft 100 ms) for 85.0% of requests, against 100.0% for seed=0, which is beyond the "
        "tolerance of 5%."
    )


@pytest.mark.slow
@pytest.mark.parametrize("tails, verdict", [((0, 1), "regression"), ((1, 1), "inconclusive"), ((1, 0), "pass")])
@pytest.mark.parametrize("metrics", [["goodput"], []])
def test_a_fall_to_zero_is_a_regression_and_zero_on_both_sides_says_nothing(tmp_path, tails, metrics, verdict):
    with_tails(tmp_path, *tails, keys=["scenario.slo.ttft=0.1"])
    assert (
        execute(["compare", str(tmp_path), "--by", KEY, *(f"--metric={name}" for name in metrics)])
        == {
            "pass": 0,
            "regression": 1,
            "inconclusive": 3,
        }[verdict]
    )


def test_a_load_that_neither_side_can_serve_does_not_block_a_pass_at_the_others(tmp_path):
    keys = *SERVE, "scenario.concurrency=[1,8]", "scenario.num_requests=16", "workload.output_len=4"

    class Crowded(VirtualEngine):
        def admit(self):
            self.ttft_s = 0.04 if self.most_at_once < 2 and len(self.seen) <= 16 else 0.2
            super().admit()

    measured(tmp_path, [lambda _: Crowded()] * 2, *keys, "scenario.slo.ttft=0.1")
    comparison = llm_bench.compare(tmp_path, by=KEY)
    assert comparison.verdict == "pass" and comparison.table.query("metric == 'slo_attainment'")["base"].tolist() == [
        1,
        0,
    ]


@pytest.mark.slow
def test_the_interval_of_a_capacity_covers_its_searchs_bracket(tmp_path):
    """One slot serves 10 requests a second at 100 ms each, and 9.43 at 106 ms."""
    engines = [lambda _, own=own: VirtualEngine(ttft_s=own, slots=1) for own in (0.1, 0.106)]
    keys = (
        "scenario=capacity",
        "scenario.arrival=constant",
        "scenario.slo.ttft=0.11",
        "workload.output_len=1",
        "workload.input_len=4",
    )
    results = measured(tmp_path, engines, *keys, repeats=2)
    (row,) = llm_bench.compare(tmp_path, by=KEY).table.itertuples()
    assert row.verdict == "inconclusive" and row.ci_low < 100 / 106 < row.ci_high and "scenario.precision" in row.reason
    capacities = rows(results.summary, "max_rate")
    assert (capacities["ci_low"].values <= [10, 1 / 0.106]).all() and (
        capacities["ci_high"].values >= [10, 1 / 0.106]
    ).all()


@pytest.mark.parametrize(
    "edit, across",
    [
        (lambda info: info["hardware"].update(cpu="A faster one"), "hardware"),
        (lambda info: info["hardware"].update(cpu_count=64), "hardware"),
        (lambda info: info["hardware"].update(gpu_models=["H200"]), "hardware"),
        (
            lambda info: (info["case"].update({"backend.model": "b"}), info["config"]["backend"].update(model="b")),
            "model",
        ),
    ],
)
def test_other_hardware_or_another_model_gets_a_ratio_only_if_that_is_meant(tmp_path, template, edit, across):
    base, new = (planted(tmp_path / str(own), template, {1: [own, 1.01 * own, 0.99 * own]}) for own in (1, 0.5))
    for run in new.glob("runs/*"):
        edit_info(run, edit)
    refused = llm_bench.compare(base, new)
    assert refused.verdict == "inconclusive" and refused.table["ratio"].isna().all()
    assert f"--across {across}" in said(llm_bench.report(base, new, output=tmp_path / "both"))
    assert execute(["compare", str(base), str(new), "--across", across]) == 0
    assert pd.read_csv(new / "comparison.csv")["ratio"].tolist() == pytest.approx([0.5, 0.5, 2], rel=1e-3)
    assert "0.5 is faster than 1" in said(llm_bench.report(base, new, output=tmp_path / "both", across=[across]))
    assert execute(["compare", str(base), str(new), "--across", "hardwear"]) == 2


def test_a_copy_is_no_other_side(tmp_path, template, capsys):
    llm_bench.report(base := planted(tmp_path / "base", template, {1: [1, 1.01, 0.99]}))
    copy = shutil.copytree(base, tmp_path / "copy")
    for sides in ((base, copy), (base / "baseline.json", base), (copy, base / "baseline.json")):
        assert execute(["compare", *map(str, sides)]) == 2 and "hold the same launches" in capsys.readouterr().err
    assert "a copy of the other" in said(llm_bench.report(base, copy, output=tmp_path / "both"))


def test_a_method_that_must_be_told_is_marked_in_a_comparison_too(tmp_path):
    class Remote(VirtualEngine):
        local = False

    file = file_of(tmp_path, {"input_len": 8, "output_len": 2})
    results = measured(tmp_path / "out", [lambda _: Remote()] * 2, "scenario=job", *file, repeats=2)
    execute(["compare", str(results.output_dir), "--by", KEY])
    assert "(work_only" in said(results) and "job_time (work_only)" in (tmp_path / "out/comparison.md").read_text()


@pytest.mark.parametrize("odd", ["\uffff", "\udcff", "\x1b"])
def test_any_text_in_stored_results_gives_valid_files(tmp_path, template, odd):
    base, new = (planted(tmp_path / str(own), template, {1: [own, 1.01 * own]}) for own in (1, 2))
    for run in new.glob("runs/*"):
        edit_info(run, lambda info: info.update(status="failed", error=f"a{odd}b", label=f"c{odd}"))
        edit_info(run, lambda info: info["config"].update(tags={"commit": f"d{odd}"}))
    for command, status in (
        (["report", new], 0),
        (["compare", base, new], 3),
        (["history", base, new, "--output", new], 0),
    ):
        assert execute(list(map(str, command))) == status
    assert ElementTree.parse(new / "comparison.xml").findall(".//error")
    assert json.loads((new / "baseline.json").read_text())["records"]


def test_a_tag_that_is_not_text_is_refused_before_anything_runs(tmp_path):
    done = cli("tags.commit=a\udcffb", "output_dir=out", cwd=tmp_path)
    assert done.returncode == 2 and "tags.commit" in done.stderr and not list(tmp_path.iterdir())
