"""A search of forecasts, with real vLLM on the simulated device as the engine."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import llm_bench
from llm_bench.workflows.tune.answer import answer
from llm_bench.workflows.tune.confirmation import Confirmer
from llm_bench.workflows.tune.scores import Status
from tests.helpers import QUIET, need_module


@pytest.mark.extended
@pytest.mark.engine
@pytest.mark.slow
def test_only_the_best_forecast_is_launched_and_its_gain_is_measured(model, tmp_path):
    need_module("vllm")
    engine = [f"backend.model={model}", "backend.core=inline", *QUIET]
    constants = "backend.device=simulated", "backend.step_ms=40", "backend.sequence_ms=5"
    calibrate = (
        "scenario=calibrate",
        "scenario.budget_s=60",
        "backend.clock=virtual",
        "backend.engine_args.max_num_seqs=16",
    )
    llm_bench.run("default", [*engine, *constants, *calibrate], output_dir=tmp_path / "steps", quiet=True)
    (tmp_path / "mine.yaml").write_text("defaults: [default, _self_]\nbackend: {engine_args: {max_num_seqs: 2}}\n")
    overrides = [
        *engine, f"backend.step_model={tmp_path / 'steps'}", "repeat=range(2)", "scenario.batch_size=16",
        "scenario.iterations=1", "scenario.warmup=1", "workload.output_len=8", "workload.input_len=16",
        "backend.engine_args.max_num_seqs=1,4,8,16", "backend.engine_args.async_scheduling=true,false",
    ]  # fmt: skip
    tuning = llm_bench.tune(
        "mine",
        overrides,
        config_dir=tmp_path,
        maximize="output_throughput",
        limits=["tpot<=100ms"],
        output_dir=tmp_path / "out",
    )
    # A step of 8 takes 80 ms, and one of 16 takes 120.
    assert tuning.best == {"backend.engine_args.max_num_seqs": 8}
    assert set(tuning.table["method"]) == {"forecast"}
    fresh = tuning.confirmation.results.records.values()
    assert [(record.forecast, record.is_virtual) for record in fresh] == [(None, False)] * 4
    assert tuning.ratio == pytest.approx((8 / 80) / (2 / 50), rel=0.15)
    assert any(sentence.startswith("The forecast was") for sentence in answer(tuning))
    backend = yaml.safe_load((tmp_path / "out/best.yaml").read_text())["backend"]
    assert (backend["step_ms"], backend.get("step_model"), backend.get("clock")) == (40, None, None)


def test_after_a_broken_limit_the_next_candidate_has_the_margin_that_was_missing():
    def score(run_id, merit, excess):
        return SimpleNamespace(run_id=run_id, merit=merit, excess=(excess,), status=Status.OK, is_measured=True)

    scores = [score("best", 3, -0.01), score("as near", 2, -0.03), score("safe", 1, -0.07), score("safer", 0, -0.2)]
    plan, record = SimpleNamespace(real_cases=lambda fixed: None), SimpleNamespace(candidates=["best"])
    confirmer = Confirmer(plan, Path(), record, scores, None)
    assert confirmer._following(scores[0], score("measured", 3, 0.04)).run_id == "safe"
