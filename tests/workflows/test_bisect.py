"""`llm-bench bisect`: its decisions on exact and on noisy gates, and the command on engines with known speeds."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pandas as pd
import pytest

import llm_bench
from benchmarks.bisection import outcomes
from benchmarks.gate_power import MACHINES
from llm_bench.analysis.comparison.verdict import Verdict
from llm_bench.cli import execute
from llm_bench.store.manifest import Criteria
from llm_bench.workflows.gate.bisect.plan import BisectPlan
from llm_bench.workflows.gate.bisect.report import answer
from llm_bench.workflows.gate.bisect.search import Search
from llm_bench.workflows.gate.bisect.state import GateResult, Purpose
from tests.helpers import COMMAND, QUIET, launch_here, own, snapshot, wait_for
from tests.nights import nights
from tests.virtual import VirtualEngine

BATCH = *QUIET, "scenario.iterations=1", "scenario.warmup=0", "scenario.duration_s=0", "workload.output_len=4"


def searched(times, misjudged=None):
    """A time of None cannot be built. `misjudged` has, by the gate's number, the verdict that noise gives it."""
    asked = []

    def gate(purpose, base, candidate, tolerance):
        asked.append(candidate)
        if unusable := {place: "broken" for place in (base, candidate) if times[place] is None}:
            return GateResult(purpose, base, candidate, unusable=unusable)
        loss = times[candidate] / times[base] - 1
        verdict = Verdict.REGRESSION if loss > (tolerance or 0.05) else Verdict.PASS
        verdict, loss = (misjudged or {}).get(len(asked), (verdict, loss))
        return GateResult(purpose, base, candidate, verdict, loss, differs=purpose == Purpose.ENDS and loss > 0.05)

    (search := Search(len(times), gate)).run()
    return search, asked


def test_every_place_among_64_takes_at_most_8_gates():
    for culprit in range(1, 64):
        search, asked = searched([1.0] * culprit + [1.1] * (64 - culprit))
        assert search.first_bad == culprit and len(asked) <= 8


@pytest.mark.parametrize(
    "times, first_bad, suspects",
    [
        ([1, 1, 1, 1.02], None, []),
        ([1.2, 1.2, 1, 1], None, []),
        ([1, 1.2], 1, [1]),
        ([1, 1, None, None, 1, 1.2, 1.2], 5, [5]),
        ([1, 1, None, None, 1.2, 1.2], None, [2, 3, 4]),
        ([None, 1, 1, 1.2, None], 3, [3]),
        ([1, 1.06, 1.06, 1.06, 2, 2], 4, [4]),
        ([1, 1, 1, 1, 1, 50], 5, [5]),
    ],
)
def test_it_names_a_value_only_if_its_predecessor_was_measured(times, first_bad, suspects):
    search, _ = searched(times)
    assert (search.first_bad, list(search.suspects)) == (first_bad, suspects)


def test_a_steady_drift_has_no_culprit():
    search, _ = searched([1 + 0.01 * place for place in range(33)])
    assert search.first_bad is None and len(search.suspects) > 1


@pytest.mark.parametrize("noise", [(Verdict.REGRESSION, 0.2), (Verdict.INCONCLUSIVE, 0.11)])
def test_a_step_that_went_the_wrong_way_names_no_innocent_value(noise):
    search, _ = searched([1.0] * 12 + [1.2] * 4, {2: noise})
    assert 12 in search.suspects and search.first_bad in (12, None)
    assert search.first_bad == 12 or noise[0] == Verdict.REGRESSION


def test_a_confirmation_that_never_settles_names_nothing():
    search, _ = searched([1, 1, 1.2], dict.fromkeys((3, 4, 5), (Verdict.INCONCLUSIVE, 0.2)))
    assert (search.first_bad, list(search.suspects)) == (None, [2])


@pytest.mark.slow
@pytest.mark.extended
def test_a_tenth_among_64_noisy_values_is_found_and_no_other_is_named():
    shares, _ = outcomes(MACHINES["as measured"], 1.1, searches=100)
    assert shares["found"] >= 0.95 and shares["wrong value"] <= 0.01


@pytest.mark.parametrize(
    "args, words",
    [
        (["backend.step_ms"], "KEY=V1,V2"),
        (["backend.step_ms=5"], "two or more values"),
        (["backend.step_ms=5,6,5"], "each only once"),
        (["backend.step_ms=0.1,0.10"], "each only once"),
        (["tags.commit=a,"], "one is empty"),
        (["tags.commit=OLDEST,...,NEWEST"], "written out"),
        (["backend.python=a,12e4567"], "reads 12e4567 as a number"),
        (["backend.python=a,'b;touch c'", "--prepare", "sh -c 'echo {}'"], "outside any quotes"),
        (["backend.step_ms=5,6", "backend.step_ms=7"], "given twice"),
        (["backend.step_ms=5,6", "workload.input_len=8,16"], "workload.input_len cannot have several"),
        (["backend.step_ms=5,6", "--prepare", "make"], "needs {}"),
        (["backend.python=a,b", "--prepare", "touch {}", "scenario.warmpu=1"], "Did you mean scenario.warmup"),
        (["backend.python=a,b", "--prepare", "touch {}", "--metric", "speed"], "speed is not a metric"),
        (["tags.commit=a,b", "--prepare", "touch {}"], "change nothing that runs"),
        (["backend.step_ms=5,6", "--budget-s", "0min"], "positive number"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(args, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert execute(["bisect", *args, *map(str, own())]) == 2
    assert words in capsys.readouterr().err and os.listdir() == []


def test_a_quoted_tag_leaves_the_others_as_they_were_typed():
    keys = ["backend.engine_args.revision=r${tags.v}"]
    plan = BisectPlan("tags.v=0.1,0.10,12e4567,'a, b'", "default", None, keys, Criteria(), 60, None)
    tags = [plan.sweep(place).launches[0].config["tags"]["v"] for place in range(4)]
    assert plan.values == tags == ["0.1", "0.10", "12e4567", "a, b"]


class Broken(VirtualEngine):
    def start(self):
        raise RuntimeError("no kernel image")


@pytest.fixture
def bisect(monkeypatch, tmp_path):
    """`engines` has a value's seconds a token, or its backend."""
    monkeypatch.chdir(tmp_path)

    def run(engines, *overrides, **options):
        def made(spec):
            engine = engines[spec.config["tags"]["commit"]]
            return engine() if callable(engine) else VirtualEngine(tpot_s=engine * (1 + spec.repeat % 2 / 1000))

        launch_here(monkeypatch, made)
        keys = *BATCH, "scenario.batch_size=1", "interleave=false", "repeat=range(3)", *overrides
        keys += "backend.no_weights=true", "backend.device=cuda", "backend.engine_args.revision=r${tags.commit}"
        return llm_bench.bisect(f"tags.commit={','.join(engines)}", "default", keys, quiet=True, **options)

    return run


@pytest.mark.slow
def test_it_builds_what_it_needs_skips_what_fails_and_confirms_the_culprit(bisect, browser, tmp_path):
    engines = {"0.10": 0.01, "012": 0.01, "c": 0.01, "d": 0.01, "e": Broken, "f": 0.01, "g": 0.01, "1e5": 0.012}
    engines |= {"i": 0.012}
    found = bisect(engines, prepare="echo {} >> built; test {} != c || { echo no compiler; exit 2; }")
    table = pd.read_csv(found.output_dir / "bisect.csv", dtype={"value": str}).set_index("value")
    assert list(table.index) == list(engines) and found.suspects == [found.first_bad] == ["1e5"]
    assert table["verdict"].dropna().to_dict() == {
        **dict.fromkeys(["0.10", "g"], "good"), **dict.fromkeys("ce", "skipped"), **dict.fromkeys(["1e5", "i"], "bad")
    }  # fmt: skip
    assert table["first_bad"].tolist() == [0] * 7 + [1, 0] and table["ratio"]["1e5"] == pytest.approx(1.2)
    assert "no compiler" in table["note"]["c"] and "no kernel image" in table["note"]["e"]
    assert (tmp_path / "built").read_text().split() == ["0.10", "i", "e", "c", "g", "1e5"]
    assert answer(found)[:2] == [
        "The first bad value of tags.commit is 1e5.",
        "On fresh launches, decode_latency is 20% higher (95% interval 20% to 20%) from g to 1e5.",
    ]
    browser.open(tmp_path / found.output_dir / "report.html")
    assert browser.text("#answer").startswith("The first bad value") and "1e5" in browser.text("#lead")
    assert (
        browser.find("#gates a").get_attribute("href") == (tmp_path / found.output_dir / "gates/1/report.html").as_uri()
    )
    assert browser.layout_faults_at_all_widths() == []


@pytest.mark.slow
def test_skips_beside_the_culprit_leave_a_range_and_a_finished_search_is_kept(bisect, tmp_path, capsys):
    engines = {"a": 0.01, "b": Broken, "c": 0.02}
    found = bisect(engines, output_dir="out")
    assert (found.first_bad, found.suspects) == (None, ["b", "c"]) and not found.table["first_bad"].any()
    assert answer(found)[0] == "The first bad value of tags.commit is b or c."
    stored = snapshot(tmp_path / "out")
    assert bisect(dict.fromkeys(engines, Broken), output_dir="out").suspects == ["b", "c"]
    with pytest.raises(llm_bench.UsageError, match="other values, keys or criteria"):
        bisect(engines, "workload.input_len=9", output_dir="out")
    assert execute(["report", "out", "--json"]) == 0 and json.loads(capsys.readouterr().out)["suspects"] == ["b", "c"]
    assert snapshot(tmp_path / "out") == stored


@pytest.mark.slow
@pytest.mark.extended
def test_ends_that_are_alike_or_both_broken_end_the_search_at_once(bisect):
    found = bisect({"a": 0.01, "b": 0.02, "c": 0.01})
    assert answer(found)[0].startswith("There is no bad value to find between a and c") and found.suspects == []
    assert found.table["verdict"].fillna("").tolist() == ["good", "", "good"]
    with pytest.raises(llm_bench.RunError, match="neither end can be measured"):
        bisect({"a": Broken, "b": Broken}, prepare="true {}")
    assert bisect({"a": 0.01, "b": 0.02}, prepare="touch {}").first_bad == "b" and {"a", "b"} < set(os.listdir())


@pytest.mark.slow
def test_without_the_good_end_no_value_is_called_good(bisect):
    found = bisect({"a": Broken, "b": 0.02, "c": 0.02})
    assert answer(found)[1] == "If there is a slowdown, it comes at or before b."
    assert found.table["verdict"].tolist() == ["skipped", "inconclusive", "inconclusive"]


@pytest.mark.slow
@pytest.mark.extended
def test_a_smaller_slowdown_before_the_culprit_is_named_too(bisect):
    found = bisect({"a": 0.01, "b": 0.011, "c": 0.02})
    assert found.first_bad == "c" and answer(found)[-1].startswith("That is not all: from a to b, decode_latency is 10")


@pytest.mark.slow
@pytest.mark.extended
def test_a_value_that_fails_requests_is_found_too(bisect):
    class Failing(VirtualEngine):
        def poll(self, until):
            return [reply.finish("error", "boom") if reply.id % 2 else reply for reply in super().poll(until)]

    keys = "scenario.batch_size=32", "scenario.max_failure_rate=1"
    found = bisect({"a": 0.01, "b": 0.01, "c": Failing, "d": Failing}, *keys)
    assert found.first_bad == "c" and "fails more requests" in answer(found)[1]


@pytest.mark.slow
@pytest.mark.extended
def test_the_line_that_a_history_prints_finds_the_commit_though_it_is_killed(tmp_path, template, capsys):
    def git(*args):
        env = os.environ | {f"GIT_{who}_{what}": "x" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
        return subprocess.run(["git", *args], cwd=tmp_path, env=env, check=True, capture_output=True, text=True).stdout

    git("init")
    for place in range(3):
        (tmp_path / "step_ms").write_text("30" if place else "10")
        git("add", "step_ms")
        git("commit", "--allow-empty", "--message", str(place))
    commits = git("rev-list", "--reverse", "HEAD").split()
    (tmp_path / "build.sh").write_text(
        "#!/bin/sh\necho $1 >> built\nmkdir -p envs/$1/bin\n"
        f"""printf '#!/bin/sh\\nSTEP_MS=%s exec {sys.executable} "$@"' $(git show $1:step_ms) > envs/$1/bin/python\n"""
        "chmod +x envs/$1/bin/python\n"
    )
    (tmp_path / "build.sh").chmod(0o755)
    keys = *own("tests.stand_ins.AsItsEnvironment"), *BATCH, "scenario.batch_size=1"

    def tagged(night, info):
        info["config"]["tags"]["commit"] = commits[0 if night < 4 else -1]
        info["command"] = shlex.join(["llm-bench", "-m", *map(str, keys), "repeat=range(3)", "tags.commit=x"])

    execute(["history", str(nights(tmp_path / "nights", template, [1, 1.01, 0.99, 1, 3, 3.03, 2.97], tagged))])
    (line,) = (each for each in capsys.readouterr().out.splitlines() if each.startswith("  llm-bench bisect"))
    command = line.replace("llm-bench", f"exec {shlex.join(COMMAND)}", 1) + " --budget-s 30"
    with subprocess.Popen(command, shell=True, cwd=tmp_path, stderr=subprocess.DEVNULL) as killed:
        wait_for(lambda: list(tmp_path.glob("results/*/gates/2/runs/*")) or killed.poll(), 300)
        killed.send_signal(signal.SIGKILL)
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith(f"The first bad value of tags.commit is {commits[1][:12]}.")
    assert "Gate 1 " not in done.stderr and sorted((tmp_path / "built").read_text().split()) == sorted(commits)
