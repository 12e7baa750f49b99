"""A request's latency in parts, on an engine whose every time can be worked out by hand."""

import gzip

import numpy as np
import pytest

import llm_bench
from llm_bench.analysis.metrics import catalog
from llm_bench.backends.vllm.step_log import Ring
from llm_bench.records.steps import StepBatch
from tests.helpers import figure, found, in_process, raw, rows
from tests.stepping import Stepping
from tests.virtual import VirtualEngine

PARTS = [metric.name for metric in catalog.LATENCY_PARTS]
ONE_BATCH = "scenario.iterations=1", "scenario.warmup=0", "workload.input_len=20", "workload.output_len=5"


def parts_ms(results):
    """Front end, queue, own prefill, decoding, behind others' prefill, preempted, and between steps."""
    return (results.requests[PARTS].to_numpy() * 1000).round(2).tolist()


def test_one_request_alone(tmp_path):
    results = in_process(tmp_path, *ONE_BATCH, backend=Stepping(gap_s=0.002, way_in_s=0.003, way_out_s=0.004))
    assert parts_ms(results) == [[7, 0, 30, 40, 0, 0, 8]]
    assert figure(results, "step_gap", "p50") == pytest.approx(0.002, abs=2e-6)
    assert figure(results, "ttft_overhead") == pytest.approx(0.007, abs=2e-6)
    assert figure(results, "tpot_overhead") == pytest.approx(0.002, abs=2e-6)
    assert figure(results, "overhead_share") == pytest.approx(15 / 85, rel=1e-3)


def test_a_batch_that_is_too_large_for_the_seats(tmp_path):
    """Two share a prefill of 10 + 40 ms and four steps of 10 ms, and the third waits for all of that."""
    results = in_process(tmp_path, *ONE_BATCH, "scenario.batch_size=3", backend=Stepping(seats=2))
    assert parts_ms(results) == [[0, 0, 30, 40, 20, 0, 0]] * 2 + [[0, 90, 30, 40, 0, 0, 0]]
    assert figure(results, "queue_time", "max") == pytest.approx(0.09, abs=2e-6)


def test_decoding_beside_the_prefill_of_another(tmp_path):
    """A budget of 20 leaves the second request 19 tokens in the second step, and 1 in the third."""
    results = in_process(tmp_path, *ONE_BATCH, "scenario.batch_size=2", backend=Stepping(budget=20))
    assert parts_ms(results) == [[0, 0, 30, 40, 20, 0, 0], [0, 30, 40, 40, 0, 0, 0]]


def test_a_preemption_lasts_until_its_tokens_are_computed_again(tmp_path):
    """The second request sits out a step of 10 ms, and then takes 10 + 22 ms for its prompt and its two tokens."""
    results = in_process(tmp_path, *ONE_BATCH, "scenario.batch_size=2", backend=Stepping(preempts_at=2))
    assert parts_ms(results) == [[0, 0, 30, 40, 42, 0, 0], [0, 0, 30, 30, 20, 42, 0]]


def test_steps_after_a_stop_string_are_the_way_back_and_no_decoding(tmp_path):
    class Stops(Stepping):
        def poll(self, until):
            """The front end finds it in the second token. The core has made all five before that arrives."""
            replies = super().poll(until)
            for reply in replies:
                del reply.times[2:], reply.counts[2:]
            return replies

    results = in_process(tmp_path, *ONE_BATCH, "workload.ignore_eos=false", backend=Stops(way_out_s=0.045))
    assert parts_ms(results) == [[45, 0, 30, 10, 0, 0, 0]]


def test_a_wait_for_the_clients_own_slot_is_queueing_and_no_overhead(tmp_path):
    load = "scenario=serve", "scenario.rate=100", "scenario.arrival=constant", "scenario.concurrency=1"
    results = in_process(tmp_path, *load, "scenario.num_requests=3", *ONE_BATCH[1:], backend=Stepping())
    assert [own[:2] for own in parts_ms(results)] == [[0, 0], [0, 60], [0, 120]]
    assert figure(results, "ttft_overhead") == pytest.approx(0, abs=2e-6)


@pytest.mark.parametrize("seed", range(4))
def test_the_parts_add_up_under_any_load(tmp_path, seed):
    rng = np.random.default_rng(seed)
    gap_s, way_in_s, way_out_s = rng.uniform(0, 0.004, 3)
    engine = Stepping(0.01, 0.0005, gap_s, way_in_s, way_out_s, int(rng.integers(2, 9)), 32, preempts_at=3)
    load = "scenario=serve", "scenario.rate=20", "scenario.num_requests=60", f"workload.seed={seed}"
    results = in_process(tmp_path, *load, "workload.input_len=40", "workload.output_len=8", backend=engine)
    requests = results.requests
    assert requests[PARTS].sum(axis=1).to_numpy() == pytest.approx(requests["e2e_latency"].to_numpy(), rel=1e-3)
    assert requests["front_end_time"].to_numpy() == pytest.approx(way_in_s + way_out_s, abs=5e-6)
    means = sum(figure(results, name, "mean") for name in PARTS)
    assert means == pytest.approx(figure(results, "e2e_latency", "mean"), rel=1e-3)


def test_the_raw_file_has_each_steps_shape(tmp_path):
    steps = raw(in_process(tmp_path, *ONE_BATCH, "scenario.batch_size=2", backend=Stepping()), "steps.csv.gz")
    shapes = steps[["prefill_requests", "prefill_tokens", "decode_requests", "model_s"]]
    assert shapes.to_numpy().tolist() == [[2, 40, 0, 0.05]] + [[0, 0, 2, 0.01]] * 4


def test_a_backend_without_steps_says_so_and_loses_nothing_else(tmp_path):
    results = in_process(tmp_path, *ONE_BATCH, backend=VirtualEngine())
    (row,) = rows(results.summary, "queue_time").itertuples()
    assert np.isnan(row.value) and row.note == "the backend recorded no steps"
    assert figure(results, "e2e_latency", "mean") == pytest.approx(0.08)
    assert results.requests[PARTS].isna().all(axis=None)


@pytest.mark.parametrize("table", [0, 1])
def test_a_lost_row_leaves_the_whole_point_unknown(tmp_path, table):
    class Lossy(Stepping):
        def steps(self):
            batch = list(super().steps())
            if self.steps_made == 5 and len(batch[table]):
                batch[table] = np.delete(batch[table], 1, axis=0)
            return StepBatch(*batch)

    results = in_process(tmp_path, *ONE_BATCH, "scenario.iterations=2", backend=Lossy())
    (row,) = rows(results.summary, "front_end_time").itertuples()
    assert np.isnan(row.value) and row.note == "not all of the engine's steps were recorded"
    assert rows(results.summary, "decode_time").empty


@pytest.mark.parametrize("name", ["steps.csv.gz", "events.csv.gz"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: b"",
        lambda text: text.replace(b"\n0,0,", b"\n0,x,"),
        lambda text: text.replace(b"core,", b"kern,", 1),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage):
    in_process(tmp_path, *ONE_BATCH, backend=Stepping())
    (path,) = tmp_path.glob(f"runs/*/{name}")
    text = gzip.decompress(path.read_bytes())
    assert damage(text.replace(b"\n1,0,", b"\n0,0,")) != text
    path.write_bytes(gzip.compress(damage(text.replace(b"\n1,0,", b"\n0,0,"))))
    assert name in found(llm_bench.read(tmp_path), "run_damaged")["detail"].item()


def test_a_ring_gives_each_row_once_and_drops_the_oldest_when_it_is_overrun(tmp_path):
    (tmp_path / "ring").write_bytes(bytes(8 + 5 * 2 * 8))
    writer, reader = Ring(tmp_path / "ring", 2), Ring(tmp_path / "ring", 2)
    for numbers, kept in [(range(3), range(3)), ((), ()), (range(3, 7), range(3, 7)), (range(7, 20), range(16, 20))]:
        writer.write([value for number in numbers for value in (number, -number)])
        assert reader.read().tolist() == [[number, -number] for number in kept]
