"""The backends that need no vLLM, against the contract."""

import pytest
from steady_backend import SteadyBackend

from llm_bench.backends.openai import OpenAI
from llm_bench.backends.transformers import Transformers
from tests.contract import Contract
from tests.helpers import figure, in_process, need_module


def started(backend):
    backend.stop()  # safe before a start
    backend.open_model()
    backend.start()
    yield backend
    backend.stop()
    backend.stop()


class TestExample(Contract):
    @pytest.fixture
    def backend(self):
        yield from started(SteadyBackend(1))


class TestOpenAI(Contract):
    @pytest.fixture
    def backend(self, paced):
        yield from started(OpenAI(base_url=paced("--ttft-ms", 2, "--itl-ms", 1).url).create())


@pytest.mark.engine
class TestTransformers(Contract):
    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, model):
        need_module("torch")
        yield from started(Transformers(model=str(model), no_weights=True).create())

    def test_saved_weights_are_loaded_and_measured(self, model, tmp_path):
        import shutil

        from transformers import AutoConfig, AutoModelForCausalLM

        folder = shutil.copytree(model, tmp_path / "model")
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).save_pretrained(folder)
        results = in_process(tmp_path, "backend=transformers", f"backend.model={folder}", "scenario.batch_size=3")
        assert figure(results, "output_tokens") == 5 * 3 * 32
        # Two embeddings, and in each of two layers four attention and three MLP matrices; five norms.
        assert figure(results, "weights_bytes") == 4 * (2 * 512 * 128 + 2 * (4 * 128 * 128 + 3 * 128 * 256) + 5 * 128)
