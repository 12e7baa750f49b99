"""What every backend must do. Subclass `Contract` with a `backend` fixture that gives a started one."""

import pytest

from llm_bench import records
from llm_bench.records import Request, Sampling, now
from llm_bench.workloads.prompts import Prompter


def collect(backend, count):
    replies, deadline = [], now() + 120
    while len(replies) < count:
        assert now() < deadline
        replies += backend.poll(now() + 0.2)
    return sorted(replies, key=lambda reply: reply.id)


class Contract:
    ids = iter(range(10**6, 10**7))

    @pytest.fixture
    def send(self, backend):
        prompter = Prompter(backend.open_model(), backend.prompt_form)

        def send(input_len, output_len, **fields):
            id = next(self.ids)
            prompt = prompter.from_units(prompter.draw(1, [id], input_len))
            backend.submit(id, backend.prepare(Request(prompt, output_len, input_len, **fields)))
            return id

        return send

    def test_every_request_gets_one_reply_of_its_exact_length(self, backend, send):
        lengths = [(5, 1), (17, 9), (130, 4)]
        ids = [send(*pair) for pair in lengths]
        replies = collect(backend, 3)
        assert [(reply.id, reply.status, reply.error) for reply in replies] == [(id, "ok", "") for id in ids]
        assert [(reply.prompt_tokens, reply.output_tokens) for reply in replies] == lengths
        assert backend.poll(now() + 0.05) == []

    def test_stamps_are_in_order_on_the_harness_clock(self, backend, send):
        before = now()
        send(8, 6)
        (reply,) = collect(backend, 1)
        stamps = [before, reply.sent, *reply.times, reply.done, now()]
        assert stamps == sorted(stamps)
        assert len(reply.times) == len(reply.counts)
        assert min(reply.counts) >= 1

    def test_an_idle_poll_comes_back_empty(self, backend):
        assert backend.poll(now() + 0.02) == []

    def test_a_cancelled_request_gets_one_reply_and_the_engine_goes_on(self, backend, send):
        id = send(8, 900)
        backend.cancel(id)
        backend.cancel(id)
        backend.cancel(-5)
        assert [(reply.id, reply.status) for reply in collect(backend, 1)] == [(id, "cancelled")]
        later = send(8, 2)
        assert [(reply.id, reply.status) for reply in collect(backend, 1)] == [(later, "ok")]

    def test_the_output_is_kept_when_asked_for(self, backend, send):
        send(8, 5, keep_output=True)
        (reply,) = collect(backend, 1)
        assert len(reply.token_ids or reply.text.split()) == 5

    def test_a_command_that_it_lacks_is_a_failed_job(self, backend):
        missing = records.Sleep(1)
        if type(missing) in backend.commands:
            pytest.skip("this engine sleeps")
        backend.submit(next(self.ids), missing)
        (reply,) = collect(backend, 1)
        assert reply.status == "error"
        assert backend.why_not(type(missing)) in reply.error


class VllmContract(Contract):
    def test_a_request_that_the_engine_refuses_is_a_failed_job(self, backend, send):
        send(1500, 4)
        (reply,) = collect(backend, 1)
        assert reply.status == "error"
        assert "1024" in reply.error

    def test_samples_of_one_prompt_are_told_apart(self, backend, send):
        send(8, 5, sampling=Sampling(temperature=1.0, top_p=0.9, n=3))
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
