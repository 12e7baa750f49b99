"""What the engines that give token ids, and vLLM in every mode, must do beyond the contract of any backend."""

from llm_bench import records
from llm_bench.backends.contract import Contract, collect
from llm_bench.records import Request, Sampling


class ContractWithIds(Contract):
    def test_the_output_is_kept_when_asked_for(self, backend):
        self.send(backend, 8, 5, keep_output=True)
        assert len(collect(backend, 1)[0].token_ids) == 5


class VllmContract(ContractWithIds):
    def test_a_request_that_the_engine_refuses_is_a_failed_job(self, backend):
        self.send(backend, 1500, 4)
        (reply,) = collect(backend, 1)
        assert reply.status == "error"
        assert "1024" in reply.error

    def test_samples_of_one_prompt_are_told_apart(self, backend):
        self.send(backend, 8, 5, sampling=Sampling(temperature=1.0, top_p=0.9, n=3))
        (reply,) = collect(backend, 1)
        tokens = [
            sum(n for n, choice in zip(reply.counts, reply.choices, strict=True) if choice == i) for i in range(3)
        ]
        assert (tokens, reply.output_tokens) == ([5, 5, 5], 15)

    def test_a_repeated_prompt_hits_the_cache_until_it_is_reset(self, backend):
        def cached():
            backend.submit(next(self.ids), Request(list(range(5, 262)), 1, 257, conversation=1))
            return collect(backend, 1)[0].cached_tokens or 0

        def reset():
            backend.submit(next(self.ids), records.ResetCache())
            return collect(backend, 1)[0].status

        assert [reset(), cached(), cached(), reset(), cached()] == ["ok", 0, 256, "ok", 0]
