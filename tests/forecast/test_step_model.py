"""The fit against known step times, the range that it covers, and tables of steps as people save them."""

import gzip

import numpy as np
import pytest

from llm_bench.backends.vllm import Vllm
from llm_bench.backends.vllm.calibrated import calibrated_for
from llm_bench.errors import UsageError
from llm_bench.forecast import coverage, fitting
from llm_bench.forecast.step_model import ModeCost, StepModel, StepShape
from llm_bench.forecast.table import read_steps

HEADER = "prefill_requests,prefill_tokens,prefill_pairs,decode_requests,decode_context,model_s"


def like_a_gpu(prompts, tokens, pairs, decoding, context):
    """Level up to 128 tokens, and attention costs three times as much beside a prefill."""
    return max(0.016, (tokens + decoding) / 8000) + pairs * 2e-9 + context * (6e-7 if tokens else 2e-7)


def shapes(count=2000, seed=0):
    random = np.random.default_rng(seed)
    tokens = np.exp(random.uniform(1, np.log(2048), count)).round() * (random.random(count) < 0.5)
    decoding = np.exp(random.uniform(0, np.log(256), count)).round()
    pairs = tokens * (random.integers(0, 2000, count) + tokens / 2)
    return np.column_stack([tokens > 0, tokens, pairs, decoding, decoding * random.integers(16, 1000, count)])


def steps(own, factors=1.0):
    seconds = np.array([like_a_gpu(*shape) for shape in own]) * factors
    return fitting.in_stretches(own, seconds, np.arange(len(own)) // 50)


def ratios(model):
    return np.array([model.step_s(StepShape(*shape)) / like_a_gpu(*shape) for shape in shapes(300, seed=1)])


def test_the_three_constants_are_a_step_model():
    model = StepModel.of_constants(10, 0.02, 0.1)
    assert model.step_s(StepShape(2, 500, 1e5, 30, 9000)) == pytest.approx(0.010 + 0.010 + 0.0032)
    assert model.scaled(2, 1).step_s(StepShape(0, 0, 0, 30, 9000)) == pytest.approx(2 * 0.013)


def test_a_bend_and_the_two_costs_of_attention_are_recovered():
    fit = fitting.fit(steps(shapes()), ModeCost())
    assert ratios(fit.model) == pytest.approx(1, rel=0.002)
    assert fit.errors == (0.01, 0.01)


def test_noise_does_not_make_the_model_too_quick():
    noise = np.random.default_rng(0).gamma(16, 1 / 16, 2000)  # a mean of 1, and 25% of scatter
    fit = fitting.fit(steps(shapes(), noise), ModeCost())
    assert ratios(fit.model).mean() == pytest.approx(1, abs=0.02)
    assert fit.step_error == pytest.approx(0.17, abs=0.03)


def test_a_kernel_that_is_compiled_once_hardly_moves_the_model():
    stalls = np.where(np.arange(2000) % 500 == 7, 300.0, 1.0)
    assert np.median(ratios(fitting.fit(steps(shapes(), stalls), ModeCost()).model)) == pytest.approx(1, abs=0.01)


def test_a_drift_widens_the_interval_where_scatter_of_the_same_size_does_not():
    random = np.random.default_rng(0)
    drift, scatter = np.repeat(random.lognormal(0, 0.1, 40), 50), random.lognormal(0, 0.1, 2000)
    assert fitting.fit(steps(shapes(), drift), ModeCost()).errors == pytest.approx((0.22, 0.22), abs=0.07)
    assert max(fitting.fit(steps(shapes(), scatter), ModeCost()).errors) < 0.08


def test_a_count_that_never_varied_costs_nothing():
    model = fitting.fit(steps(shapes()), ModeCost()).model
    assert model.step_s(StepShape(8, 1024, 1e5, 0, 0)) == pytest.approx(like_a_gpu(8, 1024, 1e5, 0, 0), rel=0.01)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ((0, 0, 0, 100, 50_000), ""),
        ((0, 0, 0, 600, 60_000), "only decode with up to 600 tokens"),
        ((0, 0, 0, 2, 20_000), "up to 10,000 tokens of context for each decoding request"),
        ((1, 8192, 8192 * 300, 4, 400), "prefill with up to 8,196 tokens"),
        ((1, 16, 16 * 30_000, 4, 400), "up to 30,000 tokens of context for each prompt token"),
    ],
)
def test_steps_beyond_the_calibration_are_named(shape, words):
    why = coverage.why_outside(steps(np.array([shape] * 5, float)), coverage.ranges_of(steps(shapes())))
    assert words in why
    assert bool(why) == bool(words)


def test_steps_below_the_calibration_and_of_a_kind_that_it_lacks_are_outside_too():
    ranges = coverage.ranges_of(steps(np.array([(0, 0, 0, 64, 6400)] * 20, float)))
    assert "as few as 1 " in coverage.why_outside(steps(np.array([(0, 0, 0, 1, 100)], float)), ranges)
    assert "too few of those" in coverage.why_outside(steps(np.array([(1, 64, 2048, 64, 6400)], float)), ranges)


ROWS = [HEADER, "1,33,544.5,2,100,0.025", "0,0,0,4,2048,0.0125"]
SAVED = {
    "plain.csv": "\n".join(ROWS).encode(),
    "excel.csv": "\r\n".join([*ROWS, ",,,,,", ""]).encode("utf-8-sig"),
    "german.csv": "\n".join(ROWS).replace(",", ";").replace(".", ",").encode(),
    "unicode.txt": "\n".join(ROWS).replace(",", "\t").encode("utf-16"),
    "titled.csv": "\n".join(["Steps of one card", *(f"{row},x" for row in ROWS)]).upper().encode(),
    "zipped.csv.gz": gzip.compress("\n".join(ROWS).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    found = read_steps(tmp_path / name)
    assert found.shapes.tolist() == [[1, 33, 544.5, 2, 100], [0, 0, 0, 4, 2048]]
    assert found.seconds.tolist() == [0.025, 0.0125]


@pytest.mark.parametrize(
    "row",
    ['0,0,0,4,"2,000",0.01', "0,0,0,4,2.000,0.01", "0,0,0,4,64,", "0,0,0,4,64,nan", "0,9,40,4,64,0.01", "0,0,0,4"],
)
def test_a_row_that_is_no_step_is_refused_by_its_line(tmp_path, row):
    (tmp_path / "steps.csv").write_text("\n".join([*ROWS, row]))
    with pytest.raises(UsageError, match="line 4 of"):
        read_steps(tmp_path / "steps.csv")


def test_a_table_cannot_speak_for_another_dtype_and_needs_enough_steps(tmp_path):
    (path := tmp_path / "steps.csv").write_bytes(SAVED["plain.csv"])
    with pytest.raises(UsageError, match=r"engine_args\.dtype may change the steps' times"):
        calibrated_for(vars(Vllm(step_model=str(path), engine_args={"dtype": "float16"})))
    with pytest.raises(UsageError, match="2 steps, too few"):
        calibrated_for(vars(Vllm(step_model=str(path))))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"clock": "virtual"}, "needs backend.step_model"),
        ({"clock": "virtual", "device": "simulated"}, "needs backend.step_model"),
        ({"step_model": "nowhere"}, "neither an experiment's folder nor a file"),
        ({"step_model": __file__, "device": "cuda"}, "needs backend.device=simulated"),
        ({"step_model": __file__, "clock": "virtual", "serving_mode": "server", "replicas": 2}, "runs one core"),
    ],
)
def test_keys_that_cannot_give_a_forecast_are_refused(keys, words):
    with pytest.raises(UsageError, match=words):
        Vllm(**keys)
