"""The baseline: transformers' `generate` on static batches, stamped at each token."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llm_bench.backends.base import DEFAULT_MODEL, Backend, EngineError, sleep_until
from llm_bench.backends.options import Ability, BackendOptions, package_ability
from llm_bench.config.options import Count, Text
from llm_bench.host import machine
from llm_bench.host.model import Model, fetch
from llm_bench.records import Command, Reply, Request, now


@dataclass
class Transformers(BackendOptions):
    model: Text = DEFAULT_MODEL
    no_weights: bool = False
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    threads: Count | None = None
    max_batch_size: Count = 256
    trust_remote_code: bool = False

    def create(self) -> TransformersBackend:
        return TransformersBackend(self)

    @classmethod
    def abilities(cls) -> Iterable[Ability]:
        yield package_ability("backend=transformers", package="torch", extra="transformers")


class _Stamps:
    """A `generate` streamer. Tokens reach it already on the host, so each stamp follows the device's work."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(now())

    def end(self) -> None:
        del self.times[0]  # the prompt


class TransformersBackend(Backend):
    blocking = True

    def __init__(self, options: Transformers) -> None:
        self.options = options
        self._model: Any = None
        self._waiting: dict[int, tuple[Request, Reply]] = {}
        self._replies: list[Reply] = []
        self._phases: dict[str, float] = {}

    def open_model(self) -> Model:
        if not machine.version("torch"):
            raise EngineError("torch is not installed. Run: pip install 'llm-bench[transformers]'")
        folder = fetch(self.options.model, weights=not self.options.no_weights)
        model = Model(folder, trust_remote_code=self.options.trust_remote_code)
        model.max_len = model.declared_len
        return model

    def start(self) -> Mapping[str, object]:
        options, folder, began = self.options, self.open_model().folder, now()
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

        imported = now()
        if options.device == "cuda" and not torch.cuda.is_available():
            raise EngineError("backend.device=cuda, but torch finds no GPU. Use backend.device=cpu.")
        device = options.device if options.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu":
            torch.set_num_threads(options.threads or machine.default_threads())
        torch.manual_seed(0)
        trust = {"trust_remote_code": options.trust_remote_code}
        if options.no_weights:
            config = AutoConfig.from_pretrained(folder, **trust)
            dtype = config.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
            with torch.device(device):
                model = AutoModelForCausalLM.from_config(config, dtype=dtype, **trust)
        else:
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=options.dtype, **trust).to(device)
        eos = model.generation_config.eos_token_id
        self._eos = eos if isinstance(eos, list) else [] if eos is None else [eos]
        model.generation_config = GenerationConfig()  # the model's own sampling defaults apply in no backend
        self._model = model.eval()
        self._phases = {"import": imported - began, "weights": now() - imported}
        return {
            "device": device,
            "dtype": str(model.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads() if device == "cpu" else None,
            "max_num_seqs": options.max_batch_size,
            "attention": model.config._attn_implementation,
            "weights_bytes": model.get_memory_footprint(return_buffers=False),
        }

    def start_phases(self) -> Mapping[str, float]:
        return self._phases

    def gpus(self) -> Sequence[str]:
        import torch

        device = self._model.device
        return [f"GPU-{torch.cuda.get_device_properties(device).uuid}"] if device.type == "cuda" else []

    def submit(self, id: int, job: Request | Command) -> None:
        reply = Reply(id, sent=now())
        if isinstance(job, Command):
            self._replies.append(reply.finish("error", self.why_not(type(job))))
        elif not job.prompt or max(job.prompt) >= self._model.get_input_embeddings().num_embeddings:
            self._replies.append(reply.finish("error", "the prompt is empty or has a token outside the vocabulary"))
        else:
            self._waiting[id] = job, reply

    def cancel(self, id: int) -> None:
        if id in self._waiting:
            self._replies.append(self._waiting.pop(id)[1].finish("cancelled"))

    def poll(self, until: float) -> list[Reply]:
        if self._replies:
            replies, self._replies = self._replies, []
            return replies
        if not self._waiting:
            sleep_until(until)
            return []
        sampling = next(iter(self._waiting.values()))[0].sampling
        ids = [id for id, (job, _) in self._waiting.items() if job.sampling == sampling]
        return self._generate([self._waiting.pop(id) for id in ids[: self.options.max_batch_size]])

    def _generate(self, batch: list[tuple[Request, Reply]]) -> list[Reply]:
        import torch

        sampling, stamps = batch[0][0].sampling, _Stamps()
        prompts = [list(job.prompt) for job, _ in batch]
        width = max(map(len, prompts))
        inputs = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=self._model.device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=self._model.device)
        stops = [] if sampling.ignore_eos else self._eos
        random = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
        with torch.inference_mode():
            output = self._model.generate(
                input_ids=inputs,
                attention_mask=mask,
                max_new_tokens=max(job.output_len for job, _ in batch),
                eos_token_id=stops or None,
                pad_token_id=0,
                streamer=stamps,
                **(random if sampling.temperature > 0 else {}),
            )
        for (job, reply), row in zip(batch, output[:, width:].tolist(), strict=True):
            tokens = row[: job.output_len]
            stop = next((index for index, token in enumerate(tokens) if token in stops), None)
            tokens = tokens if stop is None else tokens[: stop + 1]
            reply.times.extend(stamps.times[: len(tokens)])
            reply.counts.extend([1] * len(tokens))
            reply.prompt_tokens, reply.cached_tokens = len(job.prompt), 0
            reply.finish_reason = "length" if stop is None else "stop"
            reply.token_ids = tokens if job.keep_output else None
        return [reply.finish() for _, reply in batch]

    def stop(self) -> None:
        self._model = None
