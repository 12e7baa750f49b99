"""Every example composes, and those that need no GPU run. The startup example runs in test_end_to_end.py."""

import pytest

import llm_bench
from llm_bench.analysis.metrics.catalog import BY_NAME
from llm_bench.experiment.sweep import compose
from llm_bench.host import machine
from llm_bench.reporting.numbers import show
from tests.helpers import QUIET, ROOT, figure, need_module, rows, small_vllm

EXAMPLES = ROOT / "examples"
RUN_ELSEWHERE = {"startup", "own_backend", "vllm_and_llama_cpp"}
RUN_ELSEWHERE |= {"job", "structured_outputs", "speculative", "images", "embeddings"}  # in test_vllm_requests.py
NOT_ON_THIS_VLLM = {"gpu_sglang", "gpu_ray_sweep", "gpu_slurm_sweep"}
ON_VLLM = {"lora": "cycle_time", "weight_sync": "sync_bandwidth", "perf_gate": "output_throughput"}

ON_THE_PAGE = {
    "lora": ("rank 8 takes {} to load", "load_adapter_latency", {"operation": "swap", "rank": 8}, '"load_adapter"'),
    "weight_sync": ("by checkpoint takes {},", "sync_weights_latency", {"transport": "checkpoint"}, '"sync_weights"'),
    "perf_gate": ("Output throughput is {}", "output_throughput", {}, '"decoding"'),
}


def example(name):
    """The fast tests run with no extras installed, and a sweep's launcher is one."""
    return pytest.param(name, marks=[pytest.mark.slow] if name.endswith("_sweep") else [])


@pytest.mark.parametrize("name", [example(path.stem) for path in sorted(EXAMPLES.glob("*.yaml"))])
def test_it_composes_and_is_run_by_a_test_unless_it_needs_a_gpu(name, monkeypatch):
    monkeypatch.setenv("GGUF", "model.gguf")
    assert compose(name, EXAMPLES, [], multirun=False).launches
    assert name.startswith("gpu_") or name in {*RUN_ELSEWHERE, *ON_VLLM, "running_server"}


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("gpu_*.yaml")} - NOT_ON_THIS_VLLM))
def test_on_a_cpu_a_gpus_example_is_refused_before_any_launch(name, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "vllm_version", lambda: "0.32.0+cpu")
    monkeypatch.setattr("llm_bench.experiment.runner.run_what_is_left", lambda *_: pytest.fail("it would launch"))
    with pytest.raises(llm_bench.UsageError, match="needs an NVIDIA GPU"):
        llm_bench.run(name, ["repeat=0"], config_dir=EXAMPLES, output_dir=tmp_path)


@pytest.mark.slow
def test_running_server(paced, tmp_path):
    overrides = {"backend.base_url": paced().url, "scenario.num_requests": 12}
    results = llm_bench.run("running_server", overrides, config_dir=EXAMPLES, output_dir=tmp_path, quiet=True)
    assert [figure(results, "slo_attainment", rate=rate) for rate in (10, 40)] == [1, 1]


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("name", ON_VLLM)
@pytest.mark.extended
def test_on_vllm(name, model, tmp_path, browser):
    """With the core inline, which starts fastest. test_vllm.py runs these scenarios in the other modes."""
    need_module("vllm")
    overrides = [*small_vllm(model), *QUIET, "backend.serving_mode=offline", "backend.core=inline"]
    results = llm_bench.run(name, overrides, config_dir=EXAMPLES, output_dir=tmp_path, quiet=True)
    assert results.ok, results.runs["error"][0]
    assert rows(results.summary, ON_VLLM[name])["value"].min() > 0
    browser.open(tmp_path / "report.html")
    words, metric, labels, command = ON_THE_PAGE[name]
    (row, *_) = rows(results.summary, metric, BY_NAME[metric].main_stat, **labels).itertuples()
    assert words.format(show(row.value, row.unit)) in browser.text("#answer")
    assert command in browser.run("return document.getElementById('chart-data').textContent")
