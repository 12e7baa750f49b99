"""`llm-bench tune`, on engines whose best settings are known. Most have a virtual clock, and so exact figures."""

import dataclasses
import math
import shlex
import signal
import subprocess

import pandas as pd
import pytest
import yaml

import llm_bench
from benchmarks import tuning as benchmark
from llm_bench import UsageError
from llm_bench.analysis.metrics import catalog
from llm_bench.cli import execute
from llm_bench.config.space import Between, OneOf
from llm_bench.experiment.sweep import compose
from llm_bench.reporting.charts.parts import GOOD
from llm_bench.reporting.text import as_text
from llm_bench.workflows.tune import search
from llm_bench.workflows.tune.plan import Options, TunePlan
from llm_bench.workflows.tune.report import summary
from llm_bench.workflows.tune.result import key_effects
from llm_bench.workflows.tune.scores import over_points
from tests.helpers import COMMAND, QUIET, cli, file_of, launch_here, need_module, own, snapshot, wait_for
from tests.virtual import VirtualEngine

SEQS = "backend.engine_args.max_num_seqs"
BATCH = *QUIET, "scenario.batch_size=8", "scenario.iterations=1", "scenario.warmup=0", "scenario.duration_s=0"
BATCH += "workload.output_len=10", "backend.no_weights=true"
REAL = *own("tests.stand_ins.Tunable"), *BATCH[:-1], "repeat=range(2)", "--maximize", "output_throughput"


class OutOfMemory(VirtualEngine):
    def start(self):
        raise MemoryError("out of memory")


def waves(args, repeat):
    """8 requests of 10 tokens run in waves of max_num_seqs, and a step takes 10 ms and 1 ms for each slot."""
    seqs = args.get("max_num_seqs", 1)
    step_s = 0.010 + 0.001 * seqs
    return OutOfMemory() if seqs > 12 else VirtualEngine(ttft_s=step_s, tpot_s=step_s, slots=seqs)


def throughput(seqs):
    return 80 / (math.ceil(8 / seqs) * 10 * (0.010 + 0.001 * seqs))


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """`engine` makes each launch's backend from its engine arguments and its repeat."""
    need_module("optuna")
    launched = []

    def run(*overrides, engine=waves, load=BATCH, **options):
        def made(spec):
            launched.append(spec)
            return engine(spec.config["backend"].get("engine_args", {}), spec.repeat)

        launch_here(monkeypatch, made)
        goal = {} if "minimize" in options else {"maximize": "output_throughput"}
        keys = ["backend.device=cuda", *load, *overrides]  # there, the starting settings have no engine arguments
        return llm_bench.tune("default", keys, output_dir=tmp_path / "out", quiet=True, **goal | options)

    run.launched = launched
    return run


def said(tuning):
    return " ".join(as_text(summary(tuning)).split())


def plan_of(*overrides, name="default"):
    return TunePlan(name, None, overrides, Options("output_throughput", None, (), 5, None, 0))


@pytest.mark.parametrize(
    "values, dimension",
    [
        ("range(8,513)", Between(8, 512, 1, False)),
        ("range(64,0,-8)", Between(8, 64, 8, False)),
        ("tag(log,range(8,513))", Between(8, 512, 1, True)),
        ("tag(log,int(interval(8,512)))", Between(8, 512, 1, True)),
        ("interval(0.5,0.9)", Between(0.5, 0.9, None, False)),
        ("tag(log,interval(1,100))", Between(1, 100, None, True)),
        ("range(0.5,1,0.25)", OneOf(("0.5", "0.75"), True)),
        ("2048,512,8192", OneOf(("512", "2048", "8192"), True)),
        ("choice(auto,fp8)", OneOf(("auto", "fp8"), False)),
        ('null,{"a": 1}', OneOf(("null", "{a:1}"), False)),
    ],
)
def test_the_space_is_in_hydras_grammar(values, dimension):
    assert plan_of(f"backend.engine_args.x={values}", "scenario.batch_size=4").space == {
        "backend.engine_args.x": dimension
    }


def test_the_ready_space_can_be_narrowed():
    plan = plan_of("space=vllm_scheduler", f"{SEQS}=64", "backend.serving_mode=online,server", "backend.device=cuda")
    assert len(plan.space) == 4 and plan.start.launch.config["backend"]["engine_args"] == {"max_num_seqs": 64}


@pytest.mark.parametrize(
    "device, left_out",
    [("cpu", ["async_scheduling"]), ("simulated", ["enforce_eager"]), ("cuda", []), ("cpu,simulated", [])],
)
def test_a_key_that_does_nothing_on_the_device_is_not_searched(device, left_out):
    plan = plan_of("space=vllm_scheduler", "backend.engine_args.enforce_eager=true,false", f"backend.device={device}")
    assert [key.rpartition(".")[2] for key in plan.left_out] == left_out
    args = plan.plan({key: values.examples[0] for key, values in plan.space.items()}).launch.config["backend"]
    assert {"async_scheduling", "enforce_eager"} - args["engine_args"].keys() == set(left_out)


def test_a_space_of_nothing_but_such_keys_is_refused():
    with pytest.raises(UsageError, match="async_scheduling, since it does nothing on a CPU"):
        plan_of("backend.engine_args.async_scheduling=true,false", "backend.device=cpu")


@pytest.mark.parametrize(
    "args, words",
    [
        (f"{SEQS}=1,2", "--maximize METRIC or --minimize"),
        ("--maximize ttft --minimize ttft", "either"),
        ("--minimize ttft", "a key with several values"),
        (f"{SEQS}=1,2 --minimize tftt", "tftt is not a metric"),
        (f"{SEQS}=1,2 --minimize ttft:p42", "It has: mean, p50"),
        (f"{SEQS}=1,2 --maximize max_rate", "needs scenario=capacity"),
        (f"{SEQS}=1,2 --minimize energy_per_token meters.energy=false", "needs meters.energy=true"),
        (f"{SEQS}=1,2 --minimize ttft --limit tpot=3", "ttft:p99<=0.5"),
        (f"{SEQS}=1,2 --minimize ttft --limit requests_failed<1", "expected <= or >="),
        (f"{SEQS}=1,2 --minimize ttft --limit tpot<=5GiB", "tpot is in s"),
        (f"{SEQS}=1,2 --minimize cost_per_million_tokens", "needs meters.price_per_hour, or meters.price_per_kwh"),
        (f"{SEQS}=1,2 --maximize goodput", "with an SLO"),
        ("backend.engine_args.x={api_key:abcdefgh},{a:1} --minimize ttft", "holds a secret"),
        (f"{SEQS}=1,2 --minimize ttft --launches 1", "at least 2"),
        (f"{SEQS}=1,2 --minimize ttft --parallel 2", "needs a cluster"),
        (f"{SEQS}=1,2 --minimize ttft repeat=1", "fresh launches"),
        (f"{SEQS}=tag(log,range(0,9)) --minimize ttft", "above 0"),
        (f"{SEQS}=tag(lg,range(1,9)) --minimize ttft", "the tag lg"),
        (f"{SEQS}=interval(2,1) --minimize ttft", "lower number"),
        ("backend.serving_mode=online,sever --minimize ttft", "sever"),
        ("backend.thread=1,2 --minimize ttft", "Did you mean backend.threads"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(args, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert execute(["tune", *args.split()]) == 2
    assert words in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "metric, overall", [(catalog.GOODPUT, 0), (catalog.SLO_ATTAINMENT, 0.5), (catalog.HOST_MEMORY, 1)]
)
def test_a_zero_at_one_point_does_not_change_the_kind_of_mean(metric, overall):
    assert over_points(metric, [1, 0]) == overall


def test_a_key_that_does_nothing_is_not_said_to_matter():
    settings = [{"idle": str(place * 7 % 5), "size": str(1 + place)} for place in range(20)]
    noise = [0.01 * math.sin(place**2) for place in range(20)]
    size, idle = key_effects(
        settings, [math.log(int(each["size"])) + error for each, error in zip(settings, noise, strict=True)]
    )
    assert (size.key, size.is_clear, idle.is_clear) == ("size", True, False) and size.factor == pytest.approx(
        20, rel=0.05
    )
    assert not any(effect.is_clear for effect in key_effects(settings, noise))
    assert key_effects(settings[:6], noise[:6]) == []


@pytest.mark.parametrize("tried, size, is_taken", [(19, "60", True), (19, "100", False), (18, "60", False)])
def test_late_in_a_search_the_steps_from_the_best_go_before_a_long_shot(tried, size, is_taken, monkeypatch):
    choice = {"size": size, "mode": "b"}
    monkeypatch.setattr(search, "_ask", lambda *_: choice)
    space = {"size": Between(0, 100, step=1, is_log=False), "mode": OneOf.of(["a", "b"])}
    history = [search.Tried({"size": str(each), "mode": "a"}, -abs(each - 50)) for each in (*range(tried - 1), 50)]
    steps = [{"size": "46", "mode": "a"}, {"size": "54", "mode": "a"}, {"size": "50", "mode": "b"}]
    assert search.next_setting(space, history, seed=0) in ([choice] if is_taken else steps)
    history[:3] = [search.Tried(step, -4) for step in steps]
    assert search.next_setting(space, history, seed=0) == choice


@pytest.mark.slow
@pytest.mark.extended
class TestSearch:
    def test_it_finds_the_best_learns_from_failures_and_writes_a_config_that_gives_the_same_case(self, tune, browser):
        tuning = tune(f"{SEQS}=range(2,33)", launches=18)
        table = pd.read_csv(tuning.output_dir / "tuning.csv")
        assert tuning.best == {SEQS: 8} and len(table) == 18 and len(tune.launched) == 18 + 2 * 4
        assert table["status"].tolist() == ["failed" if seqs > 12 else "ok" for seqs in table[SEQS]]
        assert (table["status"][9:] == "failed").sum() <= 3 and "out of memory" in table["note"].dropna().iloc[0]
        ok = table[table["status"] == "ok"]
        assert ok["value"].tolist() == pytest.approx([throughput(seqs) for seqs in ok[SEQS].fillna(1)])
        assert tuning.ratio == pytest.approx(throughput(8) / throughput(1)) and tuning.verdict == "better"
        assert "max_num_seqs=8 is better than the starting settings" in said(tuning) and "389% higher" in said(tuning)
        (launch,) = compose("best", tuning.output_dir, [], False).launches
        assert launch.run_id == table.loc[table["role"] == "winner", "run_id"].item()
        assert shlex.split((tuning.output_dir / "serve.sh").read_text())[3:] == ["--max-num-seqs", "8"]
        (tuning.output_dir / "report.html").unlink()
        llm_bench.report(tuning.output_dir)
        browser.open(tuning.output_dir / "report.html")
        assert "389% higher" in browser.text("#answer") and "--max-num-seqs 8" in browser.text("#serve")
        assert "Throughput against latency" in browser.text("nav") and browser.layout_faults_at_all_widths() == []
        assert "settings failed" in browser.text("#failures") and "out of memory" in browser.text("#findings")
        ticks = browser.texts("#chart-by-key .xtick")
        assert list(map(float, ticks)) == sorted(map(float, ticks))

    def test_a_switch_that_the_engine_overrules_is_not_named_in_the_winner(self, tune):
        def never_caching(args, repeat):
            made = waves(args, repeat)
            made.start = lambda: {"enable_prefix_caching": False}
            made.tpot_s *= 0.999 if args.get("enable_prefix_caching") else 1  # its luck
            return made

        tuning = tune(f"{SEQS}=2,8", "backend.engine_args.enable_prefix_caching=true,false", engine=never_caching)
        assert tuning.winner.setting["backend.engine_args.enable_prefix_caching"] == "True"
        assert tuning.best == {SEQS: 8, "backend.engine_args.enable_prefix_caching": None}
        assert said(tuning).startswith("max_num_seqs=8 is better")
        best = yaml.safe_load((tuning.output_dir / "best.yaml").read_text())
        assert best["backend"]["engine_args"] == {"max_num_seqs": 8}
        assert shlex.split((tuning.output_dir / "serve.sh").read_text())[3:] == ["--max-num-seqs", "8"]

    def test_a_winner_that_was_compiled_on_a_cpu_stays_compiled(self, tune):
        def on_a_cpu(*launch):
            made = waves(*launch)
            made.start = lambda: {"device": "cpu"}
            return made

        tuning = tune(f"{SEQS}=2,8", "backend.device=cpu", "backend.engine_args.enforce_eager=null", engine=on_a_cpu)
        (launch,) = compose("best", tuning.output_dir, [], False).launches
        assert launch.config["backend"]["engine_args"] == {"max_num_seqs": 8}

    def test_a_lucky_winner_is_no_better_and_its_luck_is_in_no_figure(self, tune, browser):
        def lucky(args, repeat):
            step_s = 0.005 if args and not repeat else 0.010 + 0.001 * ((repeat + bool(args)) % 2)
            return VirtualEngine(ttft_s=step_s, tpot_s=step_s)

        tuning = tune(f"{SEQS}=2,3", engine=lucky)
        assert tuning.verdict == "no better" and tuning.ratio == pytest.approx(1) and tuning.ci_low < 0.9
        assert said(tuning).startswith("The search found nothing that is shown to be better than the starting settings")
        assert "and found no other" in said(tuning)
        browser.open(tuning.output_dir / "report.html")
        assert browser.texts("#lead .annotation-text")[0].startswith("start: max_num_seqs=default")
        assert GOOD.colour not in [trace["marker"]["color"] for trace in browser.traces("fresh")]
        assert browser.layout_faults_at_all_widths() == []
        # The logarithms are +-ln(1.1) in turn, and Student's t for 3 degrees of freedom is 3.182.
        assert tuning.ci_high == pytest.approx(math.exp(3.182 * math.log(1.1) / math.sqrt(3)), rel=1e-3)

    def test_where_the_start_is_best_it_is_kept(self, tune):
        tuning = tune(
            "backend.engine_args.max_num_seqs=2,3",
            maximize="tpot",
            engine=lambda args, _: waves(args or {"max_num_seqs": 9}, 0),
        )
        assert "is worse than they are" in said(tuning) and "keeps the starting settings" in said(tuning)
        assert "engine_args" not in yaml.safe_load((tuning.output_dir / "best.yaml").read_text())["backend"]

    def test_a_limit_holds_the_winner_back(self, tune):
        tuning = tune(f"{SEQS}=2,4,8", limits=["tpot:p99<=15ms"])
        assert tuning.best == {SEQS: 4} and "keeps the limit of 15 ms on tpot p99, with 14 ms" in said(tuning)
        over = tuning.table[tuning.table["status"] == "over_limit"]
        assert over[[SEQS, "tpot_p99"]].values.tolist() == [[8, pytest.approx(0.018)]]

    def test_every_figure_says_how_it_was_obtained(self, tune, browser):
        def simulated(*launch):
            engine = waves(*launch)
            engine.simulated = True
            return engine

        tuning = tune(f"{SEQS}=2,4", "repeat=range(2)", engine=simulated, limits=["tpot<=15ms", "ttft<=1"])
        assert "(simulated)" in said(tuning).partition("keeps the limit")[2].partition(". ")[0]
        assert "output_throughput (simulated) tpot p50 (simulated)" in said(tuning)
        methods = pd.read_csv(tuning.output_dir / "tuning.csv")[["method", "ttft_p50_method"]]
        assert methods.values.tolist() == [["simulated", "simulated"]] * 3
        browser.open(tuning.output_dir / "report.html")
        assert "tpot p50 (ms, simulated)" in browser.text("#trade-off")

    def test_where_methods_differ_each_setting_says_its_own(self, tune):
        def engine(args, repeat):
            made = waves(args, repeat)
            made.simulated = args.get("max_num_seqs") == 2
            return made

        text = said(tune(f"{SEQS}=2,4", "repeat=range(2)", engine=engine))
        assert "output_throughput (partly simulated)" in text and "167 tokens/s (simulated)" in text
        assert "286 tokens/s" in text and "286 tokens/s (" not in text

    def test_with_nothing_within_the_limits_there_is_no_config(self, tune, browser):
        tuning = tune(f"{SEQS}=2,4", limits=["tpot<=1ms"])
        assert (tuning.verdict, tuning.best) == ("no winner", None) and not (tuning.output_dir / "best.yaml").exists()
        browser.open(tuning.output_dir / "report.html")
        assert browser.text("#lead figcaption") == "tpot p50" and "limit 1 ms" in browser.text("#lead")
        assert browser.layout_faults_at_all_widths() == []

    @pytest.mark.parametrize(
        "fails, words, best",
        [
            (lambda args, repeat: args and repeat == 2, "did not hold up: in 1 of 4 fresh launches", None),
            (lambda args, repeat: not args, "There is no gain to report", 4),
        ],
    )
    def test_a_side_that_fails_gives_no_gain(self, tune, fails, words, best):
        tuning = tune(f"{SEQS}=2,4", engine=lambda *launch: OutOfMemory() if fails(*launch) else waves(*launch))
        assert words in said(tuning) and math.isnan(tuning.ratio) and tuning.best == {SEQS: best}
        assert words in said(tune(f"{SEQS}=2,4")) and len(tune.launched) == 3 + 8  # the same command launches no more

    def test_a_start_that_is_over_a_limit_is_not_kept_however_fast_it_is(self, tune):
        def engine(args, repeat):
            return waves(args, 0) if args else VirtualEngine(ttft_s=0.01, tpot_s=[0.019, 0.014][repeat % 2])

        tuning = tune(f"{SEQS}=2,3", engine=engine, limits=["tpot<=15ms"])
        assert (tuning.verdict, tuning.best) == ("needed", {SEQS: 3})
        assert "Limits aside, it is worse" in said(tuning) and "starting settings break the limit" in said(tuning)
        assert "with 16.5 ms ± 4.59 ms, but only on average" in said(tuning)

    def test_both_sides_are_held_to_a_limit_alike(self, tune):
        def engine(args, repeat):
            return VirtualEngine(ttft_s=0.01, tpot_s=[0.0149, 0.019][repeat % 2] if args else 0.0155)

        tuning = tune(f"{SEQS}=2,3", engine=engine, limits=["tpot<=15ms"])
        assert (tuning.verdict, tuning.best) == ("no winner", None) and not (tuning.output_dir / "best.yaml").exists()
        assert "The winner breaks the limit" in said(tuning) and "The starting settings break" in said(tuning)

    def test_replies_that_end_early_keep_no_limit(self, tune):
        class Curt(VirtualEngine):
            def submit(self, id, job):
                super().submit(id, dataclasses.replace(job, output_len=3) if hasattr(job, "prompt") else job)

        def engine(args, _):
            return (Curt if args else VirtualEngine)(ttft_s=0.02, tpot_s=0.02)

        tuning = tune(f"{SEQS}=2,3", "workload.ignore_eos=false", engine=engine, limits=["e2e_latency<=0.1"])
        assert (tuning.verdict, tuning.best) == ("no winner", None) and "replies are shorter" in said(tuning)

    @pytest.mark.parametrize("start", [500, 20, None])
    def test_only_a_setting_that_does_the_most_rows_can_win(self, tune, tmp_path, start):
        """The start does as many as any, fewer, or runs out of memory."""

        class Limited(VirtualEngine):
            def open_model(self):
                model = super().open_model()
                model.max_len = self.max_len
                return model

        def engine(args, _):
            made = Limited()
            made.max_len = args.get("max_model_len", start)
            return made if made.max_len else OutOfMemory()

        file = file_of(tmp_path, *({"input_len": length, "output_len": 2} for length in (10, 100, 900)))
        load = *QUIET, BATCH[-1], "scenario=job", *file
        tuning = tune("backend.engine_args.max_model_len=50,200", load=load, engine=engine, minimize="job_time")
        assert tuning.table.set_index("backend.engine_args.max_model_len")["status"][[50, 200]].tolist() == [
            "failed",
            "ok",
        ]
        assert tuning.winner.setting == {"backend.engine_args.max_model_len": "200"}
        assert tuning.verdict == ("no better" if start == 500 else "needed") and "which skipped 1 request" in said(
            tuning
        )

    def test_other_work_is_said_to_be_so(self, tune):
        assert "do not do the same work" in said(tune("workload.input_len=8,16", "repeat=range(2)"))
        assert tune("scenario.batch_size=[1,2],[2,4]", "repeat=range(2)", "resume=false").verdict == "unknown"

    def test_several_points_count_by_their_geometric_mean(self, tune):
        tuning = tune(f"{SEQS}=4,8", "scenario.batch_size=[1,8]")
        assert tuning.table.set_index(SEQS)["value"][8] == pytest.approx(math.sqrt(throughput(8) / 0.018))
        assert "geometric mean over 2 points" in said(tuning)

    def test_a_capacity_search_has_the_figures_of_its_probe_at_the_highest_rate(self, tune):
        load = (
            *QUIET,
            *BATCH[-2:],
            "scenario=capacity",
            "scenario.arrival=constant",
            "scenario.slo.ttft=0.05",
            "scenario.duration_s=5",
        )
        tuning = tune(f"{SEQS}=2,4", "repeat=range(2)", load=load, maximize="max_rate", limits=["tpot<=1"])
        row = tuning.table.set_index(SEQS).loc[4]
        assert row["value"] == pytest.approx(4 / 0.14, rel=0.06) and row["tpot_p50"] == pytest.approx(0.014)

    def test_invalid_combinations_and_other_backends_keys_cost_no_launch(self, tune):
        space = "backend=vllm,transformers", "backend.serving_mode=offline,server", "backend.replicas=1,2"
        tuning = tune(*space, "repeat=range(2)")
        assert tuning.table["status"].value_counts().to_dict() == {"ok": 4, "refused": 1}
        assert len(tune.launched) == 4 + 2 * 2
        assert tuning.table.query("backend == 'transformers'")["backend.serving_mode"].isna().all()

    def test_a_figure_that_no_setting_has_stops_it_early(self, tune):
        with pytest.raises(UsageError, match="acceptance_rate is unknown"):
            tune(f"{SEQS}=range(2,12)", maximize="acceptance_rate")
        assert len(tune.launched) == 3 and tune(f"{SEQS}=2,4", "repeat=range(2)").best == {SEQS: 4}

    def test_more_launches_go_on_from_the_stored_ones_and_another_question_is_refused(self, tune):
        first = tune(f"{SEQS}=range(2,33)", "repeat=range(2)", launches=3)
        kept, tune.launched[:] = snapshot(first.output_dir / "runs"), []
        second = tune(f"{SEQS}=range(2,33)", "repeat=range(2)", launches=9)
        assert sum(launch.repeat == 0 for launch in tune.launched) == 6 and second.winner.setting != {}
        assert kept.items() <= snapshot(first.output_dir / "runs").items()
        assert llm_bench.read(first.output_dir / "confirmation").runs["case_id"].nunique() == 2
        before = snapshot(first.output_dir)
        with pytest.raises(UsageError, match="another config, space, goal or seed"):
            tune(f"{SEQS}=range(2,33)", minimize="ttft")
        with pytest.raises(UsageError, match="holds a search"):
            llm_bench.run("default", BATCH, output_dir=first.output_dir)
        assert snapshot(first.output_dir) == before
        assert len(tune(f"{SEQS}=2,4", "resume=false", "repeat=range(2)", minimize="ttft").table) == 3

    def test_a_finished_search_says_so_and_one_with_other_variables_starts_again(self, tune, capsys):
        for value, launches, start in ((1, 7, ""), (1, 7, "Nothing was measured now"), (2, 14, "")):
            tune(f"{SEQS}=2,4", "repeat=range(2)", f"+hydra.job.env_set.A={value}")
            assert (len(tune.launched), capsys.readouterr().out.partition(".")[0]) == (launches, start)

    def test_no_file_holds_a_secret(self, tune, monkeypatch):
        monkeypatch.setenv("OF_MINE", "abcdefgh12345")
        secrets = "backend.engine_args.hf_token=${oc.env:OF_MINE}", "backend.engine_args.a_key=zyxwvuts98765"
        secrets += ("+hydra.job.env_set.ARGS='--api-key mnopqrs4321'",)
        tuning = tune(f"{SEQS}=2,4", "repeat=range(2)", *secrets)
        every = b"".join(snapshot(tuning.output_dir).values())
        assert b"abcdefgh12345" not in every and b"zyxwvuts98765" not in every and b"mnopqrs4321" not in every
        args = yaml.safe_load((tuning.output_dir / "best.yaml").read_text())["backend"]["engine_args"]
        assert args == {"max_num_seqs": 4, "hf_token": "${oc.env:OF_MINE}", "a_key": "???"}

    @pytest.mark.extended
    def test_it_is_ahead_of_a_random_search(self):
        need_module("optuna")
        shares = benchmark.shares_of_best(benchmark.ENGINES[0], launches=30, noise=0.02, seeds=range(1))
        assert shares["tune"][0] > max(0.95, shares["random"][0])

    def test_it_resumes_after_a_kill_and_its_best_config_runs_elsewhere(self, tmp_path):
        need_module("optuna")
        args = "tune", *map(str, REAL), "backend.size=3,6,9", "output_dir=out", "+hydra.job.env_set.OF_HYDRA=1"
        with subprocess.Popen([*COMMAND, *args], cwd=tmp_path, stderr=subprocess.DEVNULL) as first:
            wait_for(lambda: len(list(tmp_path.glob("out/runs/*/run.json"))) >= 3, 60)
            first.send_signal(signal.SIGKILL)
        done = cli(*args, cwd=tmp_path)
        assert done.returncode == 0 and "of this search in out" in done.stderr, done.stderr
        assert pd.read_csv(tmp_path / "out/tuning.csv")["status"].tolist().count("ok") == 3
        assert len(list(tmp_path.glob("out/attempts/*"))) <= 1
        assert cli("--config-dir", "out", "--config-name", "best", "output_dir=again", cwd=tmp_path).returncode == 0
        (record,) = llm_bench.read(tmp_path / "again").records.values()
        assert (record.config["backend"]["size"], record.settings) == (6, {"variable": "1"})

    @pytest.mark.extended
    def test_a_launcher_runs_the_search_several_at_once_and_the_fresh_launches_alone(self, tmp_path):
        need_module("optuna")
        on_cluster = "hydra/launcher=submitit_local", "--parallel", "2", "output_dir=out"
        done = cli("tune", *REAL, "backend.size=3,6,9", *on_cluster, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert [done.stderr.count(f"Sending {jobs} to") for jobs in ("2 jobs", "1 job")] == [2, 4]
        assert yaml.safe_load((tmp_path / "out/best.yaml").read_text())["backend"]["size"] == 6
        assert "shared_device" not in set(llm_bench.read(tmp_path / "out/confirmation").checks["check"])
