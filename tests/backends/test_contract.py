"""The backends that need no vLLM, against the contract."""

import dataclasses

import pytest
from steady_backend import SteadyBackend

import llm_bench
from llm_bench.backends.contract import Contract, collect, started
from llm_bench.backends.openai import OpenAI
from llm_bench.backends.transformers import Transformers
from llm_bench.records import Finding
from tests.contract import ContractWithIds
from tests.helpers import QUIET, cli, figure, found, in_process, need_module


class TestExample(ContractWithIds):
    @pytest.fixture
    def backend(self):
        with started(SteadyBackend(1)) as backend:
            yield backend


def test_a_backend_that_miscounts_breaks_the_contract():
    class Short(SteadyBackend):
        def submit(self, id, job):
            super().submit(id, dataclasses.replace(job, output_len=max(1, job.output_len - 1)))

    with pytest.raises(AssertionError, match=r"output tokens: expected \[1, 9, 4], found \[1, 8, 3]"):
        Contract().test_every_request_gets_one_reply_of_its_exact_length(Short(1))


class Doubtful(SteadyBackend):
    def start(self):
        for _ in range(2):
            self.report(Finding("homemade", "warning", "this engine is a toy"))
        return super().start()


@pytest.mark.slow
def test_what_a_backend_reports_is_shown_and_stored_once_though_a_cold_start_copies_it(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"backend: {{_target_: {__name__}.Doubtful}}\nscenario: {{name: startup}}")
    done = cli("--config-dir", tmp_path, "--config-name", "mine", *QUIET, f"output_dir={tmp_path / 'out'}")
    assert (done.returncode, done.stderr.count("this engine is a toy")) == (0, 1)
    assert found(llm_bench.read(tmp_path / "out"), "homemade")["detail"].item() == "this engine is a toy"


class TestOpenAI(Contract):
    @pytest.fixture(params=[{}, {"prompt_form": "text"}, {"endpoint": "chat"}], ids=["ids", "text", "messages"])
    def backend(self, paced, request):
        with started(OpenAI(base_url=paced("--ttft-ms", 2, "--itl-ms", 1).url, **request.param).create()) as backend:
            yield backend

    def test_the_text_of_every_token_is_kept(self, backend):
        self.send(backend, 8, 5, keep_output=True)
        assert collect(backend, 1)[0].text == " the" * 5


@pytest.mark.engine
class TestTransformers(ContractWithIds):
    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, model):
        need_module("torch")
        with started(Transformers(model=str(model), no_weights=True).create()) as backend:
            yield backend

    def test_saved_weights_are_loaded_and_measured(self, model, tmp_path):
        import shutil

        from transformers import AutoConfig, AutoModelForCausalLM

        folder = shutil.copytree(model, tmp_path / "model")
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).save_pretrained(folder)
        results = in_process(tmp_path, "backend=transformers", f"backend.model={folder}", "scenario.batch_size=3")
        assert figure(results, "output_tokens") == 5 * 3 * 32
        # Two embeddings, and in each of two layers four attention and three MLP matrices; five norms.
        assert figure(results, "weights_bytes") == 4 * (2 * 512 * 128 + 2 * (4 * 128 * 128 + 3 * 128 * 256) + 5 * 128)
