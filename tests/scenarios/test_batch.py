"""The trials that a batch scenario runs."""

import pytest

from tests.helpers import in_process, measured_requests, raw
from tests.stand_ins import Recording
from tests.virtual import VirtualEngine


@pytest.mark.parametrize("duration_s, batches", [(0.1, 2), (0.3, 5)])
def test_a_batch_run_has_a_cold_pass_a_warm_up_and_enough_iterations_and_time(tmp_path, duration_s, batches):
    """A batch takes 70 ms."""
    keys = "scenario.batch_size=[1,3]", "scenario.iterations=2", f"scenario.duration_s={duration_s}"
    shape = "workload.output_len=4", "workload.input_len=9"
    backends = [VirtualEngine(), VirtualEngine()]
    results, _ = (in_process(tmp_path / str(i), *keys, *shape, backend=backend) for i, backend in enumerate(backends))
    measured = ["measure"] * batches
    kinds = ["load", "cold", "warmup", *measured, "warmup", "warmup", *measured]
    assert raw(results, "trials.csv")["kind"].tolist() == kinds
    prompts = [[tuple(job.prompt) for job in backend.seen] for backend in backends]
    assert len(set(prompts[0])) == len(prompts[0]) and {len(prompt) for prompt in prompts[0]} == {9}
    assert prompts[0] == prompts[1]


def test_no_warm_up_sends_nothing_extra(tmp_path):
    results = in_process(tmp_path, "scenario.warmup=0", "scenario.iterations=3", backend=(backend := Recording(0)))
    assert len(backend.seen) == len(measured_requests(results)) == 3
