"""The real nvidia-ml-py on a stand-in driver, and the real codecarbon on a made-up RAPL folder."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import llm_bench
from llm_bench.analysis.comparison.contrasts import Contrasts
from llm_bench.analysis.results.overview import Overview
from llm_bench.config.meters import Meters
from llm_bench.meters.cpu import CpuEnergy
from llm_bench.meters.sampler import Sampler
from tests.helpers import COMMAND, cli, figure, found, need_program, own, rows, wait_for

GIB = 1 << 30
ONE_PASS = "scenario.batch_size=2", "scenario.iterations=1", "scenario.warmup=0", "backend.step_ms=20"


@pytest.fixture
def rapl(tmp_path):
    """A package that draws 50 W, with a counter that wraps every 2.4 s."""
    zone = tmp_path / "rapl" / "intel-rapl:0"
    zone.mkdir(parents=True)
    (zone / "name").write_text("package-0\n")
    (zone / "max_energy_range_uj").write_text("120000000\n")
    stop = threading.Event()

    def count():
        while not stop.wait(0.005):
            (zone / "next").write_text(str(int(time.monotonic() * 50e6) % 120_000_000))
            (zone / "next").replace(zone / "energy_uj")

    thread = threading.Thread(target=count)
    thread.start()
    wait_for((zone / "energy_uj").exists, 5)
    yield zone.parent
    stop.set()
    thread.join()


def on_gpus(folder, env, *overrides):
    done = cli(*own("tests.stand_ins.OnGpus"), f"output_dir={folder / 'out'}", *overrides, env=env)
    assert done.returncode == 0, done.stderr
    return llm_bench.read(folder / "out"), done.stdout


@pytest.mark.slow
def test_engines_that_take_turns_on_a_gpu_say_that_their_figures_include_each_other(tmp_path, nvml):
    keys = "-m", "backend.step_ms=20,21", "interleave=true", "repeat=range(2)", "meters.idle_s=0"
    results, console = on_gpus(tmp_path, nvml(), *ONE_PASS, "workload.output_len=60", *keys)
    for metric in ("gpu_energy", "energy_per_token", "gpu_memory"):
        assert rows(results.summary, metric)["note"].str.contains("idle engines").tolist() == [True, True]
    assert rows(results.summary, "host_memory")["note"].isna().all()
    assert len(found(results, "idle_neighbours")) == 4
    assert console.count(" 5 GiB*") == 2 and "\n* with idle engines\n" in console
    overview = Overview(results)
    cells = [(row, column) for row in overview.measured[1].rows.values() for column in row.cells]
    (memory,) = (Contrasts(overview).to_base(row, column) for row, column in cells if column.metric == "gpu_memory")
    assert memory.ratio is None and "engine" in memory.why_not


def cell(results, metric, **labels):
    (row,) = rows(results.summary, metric, **labels).itertuples()
    return row


@pytest.mark.slow
@pytest.mark.timing
def test_energy_is_within_two_percent_and_only_for_the_engines_gpus(nvml, rapl, tmp_path):
    prices = "meters.grid_intensity=400", "meters.price_per_kwh=0.3", f"meters.rapl_dir={rapl}"
    results, _ = on_gpus(tmp_path, nvml(CUDA_VISIBLE_DEVICES="2,1"), *ONE_PASS, "workload.output_len=260", *prices)
    seconds = figure(results, "e2e_latency", "max")
    assert seconds > 5
    within = lambda value: pytest.approx(value, rel=0.02)  # noqa: E731
    assert rows(results.summary, "gpu_energy", device="0").empty
    assert [figure(results, "gpu_energy", device=device) for device in "12"] == within([200 * seconds, 300 * seconds])
    assert (figure(results, "gpu_energy"), figure(results, "gpu_power")) == within((500 * seconds, 500))
    assert figure(results, "gpu_energy", phase="decode") == within(500 * figure(results, "decode_latency"))
    assert figure(results, "cpu_energy") == within(50 * seconds)
    assert figure(results, "energy_per_token") == within(550 * seconds / 520)
    assert figure(results, "tokens_per_joule") == within(520 / (550 * seconds))
    assert figure(results, "gpu_power", phase="idle") == pytest.approx(500, rel=0.1)
    methods = [
        cell(results, name).method
        for name in ("gpu_energy", "cpu_energy", "ram_energy", "energy_per_token", "total_energy")
    ]
    assert methods == ["nvml", "rapl", "estimated", "nvml+rapl", "estimated"]
    kwh = figure(results, "total_energy") / 3.6e6 / 520 * 1e6
    assert figure(results, "co2_per_million_tokens") == pytest.approx(400 * kwh)
    assert figure(results, "cost_per_million_tokens") == pytest.approx(0.3 * kwh)
    prefill = cell(results, "gpu_energy", phase="prefill")
    assert np.isnan(prefill.value) and "too short" in prefill.note
    assert (figure(results, "gpu_memory"), figure(results, "gpu_memory", phase="load")) == (5 * GIB, 5 * GIB)
    assert figure(results, "gpu_process_memory") == GIB
    assert 200 << 20 < figure(results, "host_memory") < 400 << 20
    assert not {"meter_fault", "gpu_shared", "gpu_throttled"} & set(results.checks["check"])


@pytest.mark.slow
@pytest.mark.timing
def test_a_short_phase_is_repeated_and_estimates_are_labelled(nvml, tmp_path):
    env = nvml("no_counter", "hidden", "hot", "intruder")
    results, _ = on_gpus(
        tmp_path, env, "backend.step_ms=40", "scenario.batch_size=2", "workload.output_len=4", "meters.rapl_dir=/none"
    )
    assert figure(results, "gpu_energy", phase="prefill") == pytest.approx(
        500 * figure(results, "prefill_latency"), rel=0.1
    )
    assert figure(results, "energy_per_token") == pytest.approx(500 / figure(results, "output_throughput"), rel=0.1)
    assert "integrated from power" in cell(results, "gpu_energy").note
    assert [cell(results, name).method for name in ("cpu_energy", "energy_per_token")] == ["estimated", "nvml"]
    hidden = cell(results, "gpu_process_memory")
    assert np.isnan(hidden.value) and "container" in hidden.note
    assert "temperature" in found(results, "gpu_throttled")["detail"].iloc[0]
    assert len(found(results, "gpu_shared")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "faults, reason", [(("wraps",), "wrapped"), (("no_counter", "no_power"), "no energy or power")]
)
def test_a_bad_counter_leaves_empty_cells_and_a_reason(nvml, rapl, tmp_path, faults, reason):
    results, _ = on_gpus(
        tmp_path, nvml(*faults), *ONE_PASS, "workload.output_len=70", f"meters.rapl_dir={rapl}", "meters.idle_s=0"
    )
    for metric in ("gpu_energy", "energy_per_token", "total_energy"):
        assert np.isnan(cell(results, metric).value) and reason in cell(results, metric).note
    assert figure(results, "cpu_energy") > 0 and figure(results, "requests_ok") == 2


@pytest.mark.slow
def test_a_gpu_that_is_lost_in_mid_run_leaves_the_latencies(nvml, rapl, tmp_path):
    keys = "scenario.iterations=3", "workload.output_len=70", f"meters.rapl_dir={rapl}", f"output_dir={tmp_path}/out"
    command = subprocess.Popen([*COMMAND, *map(str, own("tests.stand_ins.OnGpus")), *ONE_PASS, *keys], env=nvml())
    wait_for(lambda: any("measure" in path.read_text() for path in tmp_path.glob("out/runs/*/trials.csv")), 60)
    time.sleep(0.4)
    (tmp_path / "lost").touch()
    assert command.wait(60) == 0
    results = llm_bench.read(tmp_path / "out")
    assert rows(results.metrics, "gpu_energy")["value"].notna().tolist() == [True, False, False]
    assert np.isnan(figure(results, "gpu_energy")) and figure(results, "requests_ok") == 6
    assert len(found(results, "meter_fault"))


@pytest.mark.slow
@pytest.mark.timing
def test_a_remote_server_is_measured_only_on_the_gpus_that_the_user_names(nvml, paced, tmp_path):
    common = (
        *paced().overrides,
        "scenario.iterations=1",
        "scenario.warmup=0",
        "workload.output_len=200",
        "meters.idle_s=0",
    )
    cli(*common, f"output_dir={tmp_path}/plain", env=nvml())
    metered = llm_bench.read(tmp_path / "plain").summary.query("unit in ('J', 'W', 'bytes', 'J/token')")
    assert len(metered) and metered["value"].isna().all() and metered["note"].notna().all()
    cli(*common, f"output_dir={tmp_path}/named", "meters.gpus=[0,GPU-c]", env=nvml())
    named = llm_bench.read(tmp_path / "named")
    assert figure(named, "gpu_power") == pytest.approx(400, rel=0.06)
    assert np.isnan(figure(named, "cpu_energy")) and np.isnan(figure(named, "host_memory"))
    wrong = cli(*common, f"output_dir={tmp_path}/wrong", "meters.gpus=7", env=nvml())
    assert wrong.returncode == 2 and "0 (GPU-a)" in wrong.stderr


@pytest.mark.slow
@pytest.mark.timing
def test_with_no_gpu_estimates_are_labelled_on_the_console_and_nothing_reaches_the_network(tmp_path):
    strace = (
        need_program("strace"),
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto,sendmsg",
        "-o",
        tmp_path / "calls",
    )
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        keys = "workload.output_len=150", "meters.country=fra", "meters.rapl_dir=/none", f"output_dir={tmp_path}/out"
        done = cli(*own(), *ONE_PASS, *keys, prefix=strace)
    finally:
        busy.kill()
        busy.wait()
    assert "J/token (estimated)" in done.stdout
    assert "AF_INET" not in (tmp_path / "calls").read_text()
    results = llm_bench.read(tmp_path / "out")
    assert np.isnan(figure(results, "gpu_energy")) and "GPU" in cell(results, "gpu_energy").note
    assert cell(results, "co2_per_million_tokens").method == "estimated"
    assert len(found(results, "busy_host")) == (os.cpu_count() < 10)  # one busy core is a tenth of ten


def test_an_unreadable_rapl_counter_falls_back_to_a_labelled_estimate(tmp_path):
    zone = tmp_path / "intel-rapl:0"
    (zone / "energy_uj").mkdir(parents=True)  # unreadable even for root
    (zone / "name").write_text("package-0\n")
    (reading,) = CpuEnergy(str(tmp_path))()
    assert reading.method == "estimated" and "RAPL cannot be read" in reading.note


def test_a_meter_that_raises_is_dropped_with_its_reason():
    sampler = Sampler(Meters(energy=False), os.getpid(), local=True, simulated=False)
    sampler._meters["cpu_energy"] = lambda: 1 / 0
    failed = [reading for reading in sampler.sample() if reading.value is None]
    assert [(reading.meter, "ZeroDivisionError" in reading.note) for reading in failed] == [("cpu_energy", True)]
    assert [reading.meter for reading in sampler.sample()] == ["host_memory"]


@pytest.mark.parametrize("setting, visible", [("2,0", "2 0"), ("GPU-b", "GPU-b"), ("1,9,0", "1"), ("", ""), ("-1", "")])
def test_visible_gpus_follow_cudas_rules(nvml, setting, visible):
    code = "from llm_bench.host import machine; print(*machine.visible_gpus())"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=nvml(CUDA_VISIBLE_DEVICES=setting), text=True).strip()
        == visible
    )


def test_too_few_gpus_are_refused_before_anything_starts(monkeypatch, model):
    from llm_bench.backends.vllm import Vllm
    from llm_bench.backends.vllm.server import share_out
    from llm_bench.host import machine

    monkeypatch.setattr(machine, "vllm_version", lambda: "0.35.0")
    monkeypatch.setattr(machine, "visible_gpus", lambda: ["0", "1", "2"])
    backend = Vllm(str(model), serving_mode="server", replicas=2, engine_args={"tensor_parallel_size": 2}).create()
    with pytest.raises(llm_bench.EngineError, match="need 4 GPUs, but 3"):
        backend.start()
    assert share_out(["5", "3", "1", "0", "2"], 2, 2) == [["5", "3"], ["1", "0"]]


def test_doctor_names_each_gpu_and_what_is_estimated(nvml):
    done = cli("doctor", env=nvml("no_counter"))
    assert done.returncode == 0
    assert "GPU-c: integrated from power" in done.stdout and "always estimated" in done.stdout


@pytest.mark.slow
@pytest.mark.timing
@pytest.mark.parametrize("faults, ratio", [((), 1), (("half_power",), 0.5)])
def test_the_counter_is_held_against_the_power_readings(tmp_path, nvml, faults, ratio):
    results, _ = on_gpus(tmp_path, nvml(*faults), *ONE_PASS, "workload.output_len=150")
    assert figure(results, "gpu_energy_from_power") == pytest.approx(ratio * figure(results, "gpu_energy"), rel=0.05)
    assert len(found(results, "energy_disagrees")) == (0 if ratio == 1 else 2)
    assert [figure(results, "gpu_clock", device=card) for card in "12"] == [1200, 1300]
    card = results.runs[["gpu_driver", "gpu_power_limit_w", "gpu_max_clock_mhz", "gpu_max_memory_clock_mhz"]]
    assert card.values.tolist() == [["1.2.3", 700, 1980, 2619]]
