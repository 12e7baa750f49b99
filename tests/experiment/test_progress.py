"""What is printed while an experiment runs, and before."""

from llm_bench.experiment import progress
from llm_bench.experiment.sweep import compose
from llm_bench.launch import diagnosis, messages
from llm_bench.load.tally import LiveStats
from llm_bench.records.phases import announce_phase, latest_phase
from llm_bench.store.run_record import RunStatus


def test_a_log_gets_a_line_every_30_s_and_each_point_as_it_finishes(monkeypatch, capsys):
    time = 0
    monkeypatch.setattr(progress, "now", lambda: time)
    listener = progress.ProgressDisplay(1, quiet=False).follow()
    listener.on_message(messages.Stage("measure", "rate=10", total=1000))
    for time in range(1, 70):
        listener.on_message(messages.Progress(10 * time))
        listener.on_message(messages.StatsUpdate(LiveStats(10 * time, 3, 320.0, 0.05, 0.01)))
        listener.on_tick()
    listener.on_message(messages.Measured(LiveStats(1000, 3, 321.0, 0.051, 0.01)))
    listener.on_message(messages.Stage("measure", "rate=20", total=1000))
    listener.on_message(messages.Ended(RunStatus.OK))
    assert capsys.readouterr().err.splitlines() == [
        "  measuring rate=10: 300 of 1,000 done, 1 min 10 s left, 3 failed, 320 tokens/s, TTFT 50 ms, TPOT 10 ms",
        "  measuring rate=10: 600 of 1,000 done, 40 s left, 3 failed, 320 tokens/s, TTFT 50 ms, TPOT 10 ms",
        "  rate=10: 1,000 requests, 3 failed, 321 tokens/s, TTFT 51 ms, TPOT 10 ms",
    ]


def test_the_line_of_a_start_names_its_latest_phase(monkeypatch, capsys):
    time = 0
    monkeypatch.setattr(progress, "now", lambda: time)
    listener = progress.ProgressDisplay(1, quiet=False).follow()
    for phase in ("loading the weights", "compiling, and warming up"):
        announce_phase(phase)
    log = "".join(f"(EngineCore pid=7) {line}\nINFO more\n" for line in capsys.readouterr().err.splitlines())
    listener.on_phase(latest_phase(log))
    time = 95
    listener.on_tick()
    assert capsys.readouterr().err == "  loading: compiling, and warming up, 1 min 35 s so far\n"


def test_a_large_sweep_says_its_size_and_each_case_is_what_it_would_be_alone(capsys):
    fixed = ["workload.output_len=${workload.input_len}", "backend.engine_args={a:1}"]
    swept = ["scenario=batch,serve", "workload.input_len=8,16", "backend.engine_args.b=x,null", "repeat=0,1"]
    launches = compose("default", None, [*fixed, *swept], multirun=True, announce=True).launches
    assert capsys.readouterr().err == "This sweep is 16 launches of 8 cases.\n"
    assert len({launch.run_id for launch in launches}) == 16
    chosen = ["scenario=serve", "workload.input_len=16", "backend.engine_args.b=null", "repeat=1"]
    assert launches[-1].config == compose("default", None, [*fixed, *chosen], multirun=False).launches[0].config


def test_advice_and_errors_of_a_start_that_succeeded_are_not_quoted_as_a_cause(tmp_path):
    start = "ImportError: no flash_attn, falling back\nThis can cause `OSError: [Errno 24] Too many open files`.\n"
    (log := tmp_path / "log").write_text(start)
    assert diagnosis.cause_in_log(log) == "ImportError: no flash_attn, falling back"
    assert diagnosis.cause_in_log(log, since_byte=len(start)) == ""
