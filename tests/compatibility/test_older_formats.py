"""Baselines, searches and raw files of earlier releases mean today what they meant then."""

import json

import pandas as pd
import pytest

import llm_bench
from llm_bench.analysis.results.results import read_folder_or_baseline
from llm_bench.store.older_formats import tuning_with_version
from llm_bench.workflows.tune.plan import Options, TunePlan
from llm_bench.workflows.tune.state import read_tuning_record
from tests.compatibility.frozen import unpack
from tests.helpers import ROOT, edit_info, file_of, in_process
from tests.virtual import VirtualEngine


@pytest.fixture
def stored(tmp_path):
    return unpack(tmp_path)


def known_of(works):
    """Format 1 has neither the prompts' tokens nor the scatter of the lengths."""
    return {point: (*work[:3], work.prompts.lacking, work.replies._replace(squares=0)) for point, work in works.items()}


@pytest.mark.parametrize("side", ["before", "sweep", "lossy", "curve", "capacity"])
def test_a_baseline_of_format_1_has_the_figures_and_the_work_of_its_folder(stored, side):
    assert json.loads((stored / side / "baseline.json").read_text())["llm_bench_baseline"] == 1
    old, raw = read_folder_or_baseline(stored / side / "baseline.json"), llm_bench.read(stored / side)
    assert old.launches.keys() == raw.launches.keys()
    for run_id, launch in old.launches.items():
        true = raw.launches[run_id]
        assert launch.figures
        for key, figure in launch.figures.items():
            assert figure.value == pytest.approx(true.figures[key].value)
            assert figure.flags == true.figures[key].flags
        if side != "capacity":  # it has no counts for a whole search
            assert known_of(launch.work) == known_of(true.work)


def test_a_baseline_of_format_1_gives_the_verdicts_of_its_folder(stored):
    old, raw = (llm_bench.compare(stored / base, stored / "after").table for base in ("kept.json", "before"))
    assert raw["ratio"].notna().all()
    pd.testing.assert_frame_equal(old, raw)


@pytest.mark.parametrize("cut_side", [0, 1])
def test_a_baseline_of_format_1_whose_prompts_were_cut_gets_no_ratio(stored, cut_side):
    paths = [stored / name / "baseline.json" for name in ("before", "after")]
    content = json.loads(paths[cut_side].read_text())
    detail = "4 of 4 requests had the wrong prompt length, such as 3 tokens, not 8"
    content["checks"] += [[record["launch"], "wrong_length", "warning", detail] for record in content["records"]]
    paths[cut_side].write_text(json.dumps(content))
    table = llm_bench.compare(*paths).table
    assert table["ratio"].isna().all() and table["reason"].str.contains("prompts are shorter").all()


def test_skipped_rows_are_recovered_from_a_launch_that_only_named_them(tmp_path, model):
    class Limited(VirtualEngine):
        def open_model(self):
            opened = super().open_model()
            opened.max_len = 60
            return opened

    file = file_of(tmp_path, *({"input_len": length, "output_len": 2} for length in (8, 80, 90)))
    (record,) = in_process(tmp_path / "out", "scenario=job", *file, backend=Limited(model=str(model))).records.values()
    edit_info(tmp_path / "out/runs" / record.run_id, lambda info: info.pop("skipped"))
    findings = tmp_path / "out/runs" / record.run_id / "findings.csv"
    findings.write_text(findings.read_text().replace("2 requests", "2 request(s)"))  # as it was worded then
    edit_info(findings.parent, lambda info: info["sizes"].update({findings.name: findings.stat().st_size}))
    assert llm_bench.read(tmp_path / "out").records[record.run_id].skipped == record.skipped == {"max_len=60": 2}


def plan_of(*space):
    keys = (
        "scenario.batch_size=1 scenario.iterations=3 scenario.warmup=1 scenario.duration_s=0 workload.output_len=4 "
        "workload.input_len=8 meters.energy=false meters.memory=false backend._target_=tests.stand_ins.Tunable"
    )
    options = Options("output_throughput", None, ["tpot<=15ms"], launches=30, parallel=None, seed=0)
    return TunePlan("own_backend", ROOT / "examples", [*keys.split(), *space], options)


def test_a_search_without_a_version_asks_the_question_of_its_command_and_so_resumes(stored):
    assert read_tuning_record(stored / "search").question == plan_of("backend.size=3,5,6,9").question


@pytest.mark.parametrize(
    "values, text",
    [
        ("range(8,65,8)", "Between(low=8, high=64, step=8, is_log=False)"),
        ("tag(log,interval(0.5,2))", "Between(low=0.5, high=2.0, step=None, is_log=True)"),
    ],
)
def test_a_range_without_a_version_is_the_same_space(values, text):
    migrated = tuning_with_version({"question": {"space": {"backend.size": text}}})
    assert migrated["question"]["space"] == plan_of(f"backend.size={values}").question.space


def test_a_search_of_a_newer_release_is_refused(stored):
    (stored / "search/tuning.json").write_text('{"llm_bench_tuning": 2}')
    with pytest.raises(llm_bench.UsageError, match="written by a newer llm-bench"):
        llm_bench.report(stored / "search")
