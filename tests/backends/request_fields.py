"""Tests of a request's further fields, for a class that already has a real engine as its `backend`."""

import pytest

from llm_bench.host.model import Model
from tests.helpers import error_of, file_of, found, in_process, saved_outputs

ONCE = "scenario.iterations=1", "scenario.warmup=0", "workload.save_outputs=true"


class Texts:
    @pytest.fixture
    def texts(self, backend, tmp_path):
        """What the engine says to each of these rows."""

        def texts(*records, keys=()):
            folder = tmp_path / str(len(list(tmp_path.iterdir())))
            file = file_of(folder, *({"prompt": "ba da", "max_tokens": 12} | record for record in records))
            keys = *file, *ONCE, f"scenario.batch_size={len(records)}", *keys
            results = in_process(folder / "out", *keys, backend=backend)
            assert error_of(results) is None and not len(found(results, "wrong_length"))
            return [line["text"] for line in saved_outputs(results)]

        return texts


class SamplingFields(Texts):
    def test_each_field_of_a_row_has_its_effect(self, texts, model):
        a, b = (Model(model).encode(letter)[0] for letter in "ab")
        only_a = {"logit_bias": {a: 50, b: 49}}
        assert texts(only_a, only_a | {"stop": "aaa"}, only_a | {"bad_words": ["a"]}) == ["a" * 12, "", "b" * 12]
        penalised, kept = texts(
            only_a | {"frequency_penalty": 2}, only_a | {"stop": ["aa"], "include_stop_str_in_output": True}
        )
        assert (penalised, kept) == ("ab" * 6, "aa")

    def test_seeds_and_top_k_steer_the_sampling(self, texts):
        one, again, other, greedy = texts(
            {"seed": 1}, {"seed": 1}, {"seed": 2}, {"top_k": 1}, keys=["workload.temperature=1"]
        )
        assert one == again != other
        assert [greedy] == texts({})
