"""Lasting steps in a history, and what is no step."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import llm_bench
from benchmarks.history import false_alarm_share, found_share
from llm_bench.cli import execute
from llm_bench.reporting.text import as_text
from llm_bench.workflows.history.change_points import segment
from llm_bench.workflows.history.report import summary
from tests.helpers import edit_info, figure, planted
from tests.nights import nights

USUAL, SLOW = [1, 1.01, 0.99, 1], [1.2, 1.212, 1.188, 1.2]


def steps_of(segmentation):
    return [step for step in segmentation.steps if step.kind != "unconfirmed"]


@pytest.mark.slow
@pytest.mark.extended
def test_a_step_of_5_percent_is_found_and_an_unchanged_history_has_none():
    assert found_share(np.random.default_rng(1), histories=1500) >= 0.95
    assert false_alarm_share(np.random.default_rng(2), histories=400) <= 0.05


@pytest.mark.parametrize("place, length", [(0, 1), (1, 1), (30, 1), (30, 2), (58, 1), (59, 1), (58, 2)])
@pytest.mark.parametrize("factor", [1.25, 0.5, 100])
def test_a_bad_night_or_two_are_no_step(place, length, factor):
    values = np.random.default_rng(place).lognormal(0, 0.02, 60)
    values[place : place + length] *= factor
    segmentation = segment(values, figures=1)
    assert (steps_of(segmentation), segmentation.odd) == ([], list(range(place, place + length)))
    assert [(step.kind, step.places) for step in segmentation.steps] == [("unconfirmed", segmentation.odd)] * (
        59 in segmentation.odd
    )


def test_a_step_and_its_revert_are_both_found_beside_a_bad_night():
    values = np.random.default_rng(0).lognormal(0, 0.02, 60) * np.repeat([1, 1.2, 1], [20, 25, 15])
    values[5] *= 3
    up, down = steps_of(segment(values, figures=6))
    assert (up.places[0], down.places[0]) == (20, 45) and up.low < 1.2 < up.high and down.low < 1 / 1.2 < down.high


def test_values_with_no_noise_step_only_by_a_size_that_matters():
    assert not steps_of(segment([1.0] * 10 + [1.005] * 10, figures=1))
    assert [step.places[0] for step in steps_of(segment([1.0] * 10 + [1.02] * 3, figures=1))] == [10]


def test_a_step_names_its_first_experiment_its_commit_its_size_and_what_changed(tmp_path, template, capsys):
    def upgrade(night, info):
        info["versions"]["vllm"] = "0.33" if night >= 8 else "0.32"

    nights(tmp_path, template, USUAL * 2 + SLOW, upgrade)
    assert execute(["history", str(tmp_path)]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert said.startswith("It became slower in night-8 (commit c8): ") and (
        "is 20% higher" in said or "is 17% lower" in said
    )
    assert "before was night-7 (commit c7), and between them these changed: vllm from 0.32 to 0.33." in said
    changes = pd.read_csv(tmp_path / "changes.csv").set_index("metric")
    assert changes["ratio"].to_dict() == pytest.approx(
        {"prefill_latency": 1.2, "decode_latency": 1.2, "output_throughput": 1 / 1.2}, rel=1e-3
    )
    assert set(map(tuple, changes[["kind", "tags.commit", "direction"]].values)) == {("step", "c8", "worse")}
    table = pd.read_csv(tmp_path / "history.csv").query("metric == 'decode_latency'")
    assert table["experiment"].tolist() == [f"night-{night}" for night in range(12)]
    assert table["value"].iloc[0] == pytest.approx(figure(llm_bench.read(template), "decode_latency"))


def other_cpu(info):
    info["hardware"]["cpu"] = "Another"


def other_lengths(info):
    info["case_id"], info["case"]["workload.input_len"] = "other", 999
    info["config"]["workload"]["input_len"] = 999


@pytest.mark.parametrize(
    "edit, kind, words",
    [(other_cpu, "hardware", "to Another"), (other_lengths, "workload", "input_len from 128 to 999")],
)
@pytest.mark.parametrize("taken_back", [False, True])
def test_other_hardware_or_another_workload_is_shown_as_that(tmp_path, template, edit, kind, words, taken_back):
    stretches = USUAL + SLOW + (USUAL if taken_back else [])
    found = llm_bench.history(nights(tmp_path, template, stretches, lambda night, info: 4 <= night < 8 and edit(info)))
    expected = [[kind, "night-4"], [kind, "night-8"]] if taken_back else [[kind, "night-4"]]
    assert found.changes[["kind", "experiment"]].values.tolist() == expected and words in found.changes["detail"][0]


def test_two_jobs_in_one_folder_are_followed_apart(tmp_path, template):
    stretches = [value for pair in zip(USUAL * 2, SLOW * 2, strict=True) for value in pair]
    found = llm_bench.history(
        nights(tmp_path, template, stretches, lambda night, info: night % 2 and other_lengths(info))
    )
    assert found.changes.empty and len(found.trends.cases) == 2


def test_failed_nights_do_not_count_and_the_latest_is_said_first(tmp_path, template, capsys):
    def fail(night, info):
        if night >= 8:
            info.update(status="failed", error="out of memory")

    (nights(tmp_path, template, USUAL * 2 + SLOW, fail) / "night-0/runs/1-r0/run.json").write_text("{")
    execute(["history", str(tmp_path)])
    said = capsys.readouterr().out
    assert said.startswith("The latest figures of 1, in night-11 (commit c11), do not count: run_failed: out of memory")
    assert "No lasting step" in said and "night-0 is left out" in said


def test_a_slow_last_night_is_pointed_out_but_is_no_step_yet(tmp_path, template, capsys):
    execute(["history", str(nights(tmp_path, template, USUAL * 2 + [1.5]))])
    said = " ".join(capsys.readouterr().out.split())
    assert said.startswith("No lasting step") and "is 50% higher than usual" in said


def test_a_baseline_stands_in_for_its_folder(tmp_path, template, capsys):
    base = planted(tmp_path / "base", template, {1: [1, 1.01, 0.99, 1, 1]})
    new = planted(tmp_path / "new", template, {1: [1.2, 1.21, 1.19]})
    llm_bench.report(base)
    kept = (base / "baseline.json").rename(tmp_path / "kept.json")
    assert kept.stat().st_size < 30_000
    for sides in ((kept, new), (new, kept)):
        of_folders = llm_bench.compare(*(base if side == kept else side for side in sides), metrics=["ttft:p99"]).table
        pd.testing.assert_frame_equal(llm_bench.compare(*sides, metrics=["ttft:p99"]).table, of_folders, rtol=1e-6)
    assert execute(["compare", str(kept), str(new)]) == 1
    found = llm_bench.history(kept, base, new, output=tmp_path / "out")
    assert set(found.table["experiment"]) == {"kept", "new"} and "copy of kept" in found.trends.notes[0]


def test_a_baseline_that_its_raw_files_have_outgrown_is_not_believed(tmp_path, template):
    folder = planted(tmp_path / "one", template, {1: [1]})
    llm_bench.report(folder)
    edit_info(folder / "runs/1-r0", lambda info: info["config"].update(tags={"commit": "later"}))
    assert set(llm_bench.history(folder, output=tmp_path).table["commit"]) == {"later"}


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda text: text[:-200], "is not a whole baseline"),
        (lambda text: json.dumps({"other": 1}), "is not a baseline"),
        (lambda text: text.replace('baseline":2', 'baseline":3'), "newer llm-bench"),
        (lambda text: re.sub(r'{"0":[^}]*', '{"0":NaN', text), "has the value nan"),
        (lambda text: re.sub(r'{"0":[^}]*', '{"0":1e999', text), "has the value inf"),
        (lambda text: text.replace('{"0":', '{"7":'), "has no record"),
    ],
)
def test_a_bad_baseline_is_refused_with_its_cause(tmp_path, template, spoil, words):
    (tmp_path / "bad.json").write_text(spoil((template / "baseline.json").read_text()))
    with pytest.raises(llm_bench.UsageError, match=words):
        llm_bench.compare(tmp_path / "bad.json", template)


def history_says(folder):
    return " ".join(as_text(summary(llm_bench.history(folder))).split())


def test_two_steps_two_nights_apart_name_no_innocent_night():
    for seed in range(20):
        values = np.random.default_rng(seed).lognormal(0, 0.005, 40) * np.repeat([1, 1.1, 1.2], [20, 2, 18])
        assert {step.places[0] for step in steps_of(segment(values, figures=1))} <= {20, 22}


def test_another_value_of_a_swept_key_is_another_case_and_no_step(tmp_path, template):
    def sweep(night, info):
        size = 64 if night < 8 else 8
        info["case"]["backend.engine_args.max_num_seqs"], info["case_id"] = size, str(size)
        info["swept"] = ["backend.engine_args.max_num_seqs"]

    text = history_says(nights(tmp_path, template, USUAL * 2 + SLOW, sweep))
    assert text.startswith("No lasting step") and "was last measured in night-7 (commit c7)" in text


def test_new_hardware_says_that_no_step_can_show_yet(tmp_path, template):
    text = history_says(nights(tmp_path, template, USUAL * 2 + SLOW, lambda night, info: night > 7 and other_cpu(info)))
    assert "For 3 figures a step cannot show yet" in text and "and there are 4." in text


def test_runners_that_take_turns_are_told_once(tmp_path, template):
    text = history_says(nights(tmp_path, template, USUAL * 2, lambda night, info: night % 2 and other_cpu(info)))
    assert text.count("The hardware changed") == 1 and "back and forth 7 times, last in night-7" in text


def test_a_step_that_was_taken_back_says_so_and_names_another_host(tmp_path, template):
    def move(night, info):
        info["hardware"]["host"] = "new" if night >= 4 else "old"

    text = history_says(nights(tmp_path, template, USUAL + SLOW + USUAL, move))
    assert "until its next step, in night-8" in text and "these changed: host from old to new" in text


def test_a_baseline_survives_a_formatter_and_a_file_that_is_none_is_named(tmp_path, template):
    folder = planted(tmp_path / "run", template, {2: [2, 2.01], 1: [1, 1.01]})
    (folder / "experiment.json").write_text(
        '{"schema_version": 2, "id": "x", "runs": ["2-r0", "1-r0", "2-r1", "1-r1"]}'
    )
    llm_bench.report(folder)
    (kept := tmp_path / "kept").mkdir()
    (kept / "empty.json").touch()
    content = json.loads((folder / "baseline.json").read_text())
    (kept / "sorted.json").write_text(json.dumps(content, sort_keys=True, indent=4))
    found = llm_bench.history(kept)
    latency = found.table.query("metric == 'decode_latency'").set_index("label")["value"]
    assert (
        latency["2"] / latency["1"] == pytest.approx(2, rel=0.01) and "empty.json is left out" in found.trends.notes[0]
    )


def kinds_of(values, seed, noise=0.005):
    noisy = values * np.random.default_rng(seed).lognormal(0, noise, len(values))
    return segment(noisy.tolist(), figures=3).steps


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "values, noise",
    [
        (1.1 ** np.arange(8), 0.005),
        (1.1 ** np.arange(-12, 9).clip(0), 0.005),
        (1.1 ** np.arange(-12, 19).clip(0, 8), 0.005),
        (1.005 ** np.arange(60), 0.02),
        (0.995 ** np.arange(60), 0),
    ],
)
def test_a_drift_is_one_change_with_its_total(values, noise, seed):
    (drift,) = kinds_of(values, seed, noise)
    assert drift.kind == "drift" and drift.ratio == pytest.approx(values[-1] / values[0], rel=0.03)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "values, expected",
    [
        ([1] * 10 + [2] * 2, [("unconfirmed", 10)]),
        ([1] * 4 + [2] * 2, [("unconfirmed", 4)]),
        ([1] * 10 + [1.5, 1] * 5, [("intermittent", 10)]),
        ([1] * 20 + [1.2, 1, 1] * 5, [("intermittent", 20)]),
        ([1] * 3 + [1.2] * 3 + [1.44] * 4, [("step", 3), ("step", 6)]),
        ([1] * 4 + [1.2] * 4 + [1.44] * 2, [("step", 4), ("unconfirmed", 8)]),
        ([1] * 8 + [1.3, 2], [("unconfirmed", 8)]),
        ([1] * 8 + [1.3, 2, 4], [("unconfirmed", 8)]),
        ([1] * 8 + [0] * 4, [("step", 8)]),
    ],
)
def test_each_change_is_named_by_its_first_night(values, expected, seed):
    assert [(step.kind, step.places[0]) for step in kinds_of(np.array(values), seed)] == expected


def test_a_step_within_a_drift_is_still_a_step():
    (step,) = (s for s in kinds_of(1.005 ** np.arange(60) * np.repeat([1, 1.2], 30), 0, 0.02) if s.kind == "step")
    assert step.places == [30] and step.low < 1.2 < step.high


def test_a_drift_blames_no_commit(tmp_path, template):
    text = history_says(nights(tmp_path, template, [1.1**night for night in range(8)]))
    assert text.startswith("It drifted from night-0 to night-7, and became slower: in all, ") and "95% higher" in text
    changes = pd.read_csv(tmp_path / "changes.csv")
    assert "commit c" not in text and set(changes["kind"]) == {"drift"} and changes["commit"].isna().all()


@pytest.mark.parametrize(
    "last, words",
    [
        ([2, 2.01], "Since night-8 (commit c8), in the last 2 experiments, "),
        ([2, 2.01, 1.5], "Since night-8 (commit c8), in the last 3 experiments, "),
        ([2, 1, 2.01, 1, 2], "Since night-8 (commit c8) it has been slower on and off, in 3 experiments"),
    ],
)
def test_what_is_not_confirmed_names_its_first_commit(tmp_path, template, last, words):
    text = history_says(nights(tmp_path, template, USUAL * 2 + last))
    assert text.startswith(words) and "confirmed" in text and "before was night-7 (commit c7)" in text


def test_what_stood_out_before_other_hardware_is_not_called_the_latest(tmp_path, template):
    folder = nights(tmp_path, template, [*USUAL * 2, 2, 2.01, 1], lambda night, info: night == 10 and other_cpu(info))
    assert history_says(folder).startswith("From night-8 (commit c8) to night-9, ")


def test_failures_are_followed_back_to_their_first_night(tmp_path, template):
    def fail(night, info):
        if 2 <= night < 5 or night >= 8:
            info.update(status="failed", error="30 of 100 requests failed")

    text = history_says(nights(tmp_path, template, USUAL * 3, fail))
    assert "in all 4 experiments since night-8 (commit c8). The last without such failures was night-7" in text
    assert "failed in 3 experiments, from night-2 (commit c2) to night-4" in text
    changes = pd.read_csv(tmp_path / "changes.csv")
    assert changes[["kind", "commit"]].values.tolist() == [["failures", "c2"], ["failures", "c8"]]


def test_failures_that_come_and_go_are_told_though_the_last_night_is_fine(tmp_path, template):
    def fail(night, info):
        if night in (4, 6, 8, 10):
            info.update(status="failed", error="30 of 100 requests failed")

    text = history_says(nights(tmp_path, template, USUAL * 3, fail))
    assert "failed in 4 of 7 experiments, from night-4 (commit c4) to night-10" in text


def test_first_nights_at_another_level_are_named(tmp_path, template):
    text = history_says(nights(tmp_path, template, USUAL[:2] + SLOW * 2))
    assert "Values in night-0 (commit c0) and night-1 (commit c1) stood out" in text


def test_a_figure_that_one_request_can_move_changes_only_when_its_odds_do():
    rng = np.random.default_rng(0)

    def p99(slow_share):
        return np.quantile(rng.lognormal(0, 0.05, 100) + 3 * (rng.random(100) < slow_share), 0.99)

    def starts(values, *options):
        return [(step.kind, step.places[0]) for step in steps_of(segment(values, 3, *options, jumps=True))]

    assert np.mean([bool(starts([p99(0.01) for _ in range(30)], 0.25)) for _ in range(100)]) < 0.1
    assert np.mean([bool(starts(rng.binomial(100, 0.998, 30) / 100, 0.01, True)) for _ in range(100)]) < 0.1
    assert starts([p99(share) for share in [0] * 20 + [0.1] * 4], 0.25) == [("step", 20)]
    assert starts([p99(share) for share in [0] * 12 + [0.1, 0] * 5], 0.25) == [("intermittent", 12)]


def test_a_correction_to_the_analysis_reaches_the_history(tmp_path, template, monkeypatch):
    llm_bench.report(folder := planted(tmp_path / "one", template, {1: [1]}))
    stored = folder / "baseline.json"
    stored.write_text(re.sub(r'("decode_latency","value".*?"0":)[^}]*', r"\g<1>77", stored.read_text()))

    def decode_s():
        return llm_bench.history(folder, output=tmp_path).table.set_index("metric")["value"]["decode_latency"]

    assert decode_s() == 77
    monkeypatch.setattr("llm_bench.analysis.results.baseline.analysis_digest", lambda: "corrected")
    assert decode_s() == pytest.approx(figure(llm_bench.read(template), "decode_latency"))
