"""What synthetic and file workloads send."""

import itertools
import json

import numpy as np
import pytest

from llm_bench.host.model import Model
from llm_bench.load import backlog
from llm_bench.workloads.file import File
from llm_bench.workloads.prompts import Prompter
from llm_bench.workloads.synthetic import Synthetic
from tests.helpers import DATA, error_of, figure, found, in_process, measured_requests
from tests.stand_ins import Recording

FILES = DATA / "workloads"
REPLAY = "scenario=serve", "scenario.warmup=0", "workload=file"


def drawn(workload, model, count, form="ids"):
    tasks = workload.tasks(Prompter(Model(model), form), workload.points()[0], 1)
    return [task.job for task in itertools.islice(tasks, count)]


def common_start(first, second):
    return next(place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)


@pytest.mark.parametrize("distribution", ["uniform", "normal", "lognormal"])
def test_lengths_have_the_mean_and_spread_asked_for(model, distribution):
    lengths = np.array(
        [
            len(job.prompt)
            for job in drawn(Synthetic(input_len=100, input_spread=0.3, distribution=distribution), model, 2000)
        ]
    )
    assert (lengths.mean(), lengths.std()) == pytest.approx((100, 30), rel=0.06)


def test_prompts_have_no_special_token_and_text_has_the_exact_length(model):
    assert min(min(job.prompt) for job in drawn(Synthetic(), model, 100)) == 2
    assert {len(Model(model).encode(job.prompt)) for job in drawn(Synthetic(input_len=57), model, 20, "text")} == {57}


def test_shared_prefixes(model):
    jobs = drawn(Synthetic(input_len=100, prefix_hit_rate=0.6, num_prefixes=2), model, 4)
    assert [common_start(jobs[0].prompt, job.prompt) for job in jobs[1:]] == [0, 60, 0]
    assert [job.planned_cached for job in jobs] == [0, 0, 60, 60]


def test_mooncake_blocks_become_a_real_shared_prefix(model):
    first, second = drawn(File(path=str(FILES / "mooncake.jsonl")), model, 9)
    assert (
        len(first.prompt),
        len(second.prompt),
        common_start(first.prompt, second.prompt),
        second.planned_cached,
    ) == (1100, 600, 512, 512)


@pytest.mark.slow
def test_sharegpt_goes_through_the_template_with_the_real_replies(model, tmp_path):
    backend = Recording(0, str(model))
    results = in_process(tmp_path, *REPLAY, f"workload.path={FILES}/sharegpt.json", backend=backend)
    decode = lambda ids: Model(model).tokenizer.decode(ids, skip_special_tokens=False)  # noqa: E731
    a, b, later = backend.seen
    assert decode(a.prompt) == "<s>system Answer briefly.</s><s>user Name a colour.</s><s>assistant"
    assert a.output_len == len(Model(model).encode("Green."))
    said = decode([backend.next_token(b, position) for position in range(b.output_len)])
    assert decode(later.prompt) == f"{decode(b.prompt)} {said}</s><s>user Merci.</s><s>assistant"
    assert "skipped 1 row" in found(results, "workload_file")["detail"].iloc[0]


@pytest.mark.parametrize("in_memory", [0, 10**6])
def test_a_trace_replays_its_window_at_its_speed(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(backlog, "MEMORY_TOKENS", in_memory)
    (tmp_path / "t.csv").write_text("start_s,input_len,output_len\n30,7,3\n0,5,1\n10,6,2\n14,9,4\n99,8,1\n")
    keys = f"workload.path={tmp_path}/t.csv", "workload.speed=100", "workload.start_s=5", "workload.end_s=50"
    requests = measured_requests(in_process(tmp_path, *REPLAY, *keys, backend=Recording(0)))
    assert requests[["prompt_tokens", "output_tokens"]].values.tolist() == [[6, 2], [9, 4], [7, 3]]
    assert np.diff(requests["due_s"]) == pytest.approx([0.04, 0.16], abs=1e-5)


def test_long_rows_and_a_short_file_are_counted_and_never_cut_or_reused(paced, tmp_path):
    class Limited(Recording):
        def start(self):
            return super().start() | {"max_model_len": 100}

    (tmp_path / "t.jsonl").write_text(
        "\n".join(json.dumps({"input_len": size, "output_len": 2}) for size in (10, 99, 98))
    )
    results = in_process(
        tmp_path, *REPLAY, f"workload.path={tmp_path}/t.jsonl", "scenario.num_requests=5", backend=Limited(0)
    )
    assert measured_requests(results)["prompt_tokens"].tolist() == [10, 98]
    assert "skipped 1 request that is too long" in found(results, "rows_skipped")["detail"].iloc[0]
    assert "2 requests, fewer than the 5" in found(results, "too_few_rows")["detail"].iloc[0]


def test_a_batch_goes_through_its_rows_again_and_refuses_too_few(tmp_path):
    keys = "workload=file", f"workload.path={FILES}/burstgpt.csv"
    results = in_process(tmp_path / "a", *keys, "scenario.batch_size=3", backend=Recording(0))
    assert figure(results, "output_tokens") == 5 * 28
    assert "too few for a batch of 4" in error_of(
        in_process(tmp_path / "b", *keys, "scenario.batch_size=4", backend=Recording(0))
    )


def test_a_backend_without_a_shape_says_so_before_it_starts(tmp_path):
    backend = Recording(0)
    assert "workload.n is unsupported" in error_of(
        in_process(tmp_path, "workload.n=2", "workload.temperature=1", backend=backend)
    )
    assert not hasattr(backend, "seen")


def test_each_batch_draws_its_own_lengths(tmp_path):
    results = in_process(tmp_path, "workload.input_spread=0.5", "scenario.warmup=0", backend=Recording(0))
    assert measured_requests(results)["prompt_tokens"].nunique() == 5
