"""The interface that every engine implements."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llm_bench.errors import RunError, describe
from llm_bench.host.download import Hub
from llm_bench.host.model import Model
from llm_bench.records import SYSTEM_CLOCK, Cause, Clock, Command, Finding, Footprint, Reading, Reply, Request, now
from llm_bench.records.steps import StepBatch
from llm_bench.store.run_record import Forecast

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING_OPTIONS = frozenset({"n", "logprobs", "prompt_logprobs"})  # those that not every engine serves
PromptForm = Literal["ids", "text", "messages"]
Feature = Literal["embeddings", "images"]
_LACKS = {"embeddings": "this backend only generates", "images": "this backend takes no images"}


class EngineError(RunError):
    """The engine failed to start, or died."""


class JobError(RunError):
    """One request or command failed, and the engine lives on."""

    def __init__(self, message: str, cause: Cause = Cause.OTHER) -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class Needs:
    """What a launch wants switched on before the engine starts."""

    adapters: int = 0
    adapter_rank: int = 0
    sleep: bool = False
    profile_dir: str | None = None
    interleaved: bool = False  # other engines are loaded beside this one
    spare_gpu_share: float = 0.0  # of each GPU's memory, to be left free, as for a trainer
    reloads_weights: bool = False
    largest_layer: int | None = None  # of the weights that it reloads, in parameters
    clients: int = 1  # processes that send the requests


@dataclass(frozen=True)
class Traffic:
    """What kind of requests a launch will send."""

    embeds: bool = False
    has_images: bool = False
    is_chat: bool = False  # its prompts must be messages, if the backend can choose
    params: tuple[str, ...] = ()  # the names of its further fields, whether or not the backend has them
    temperature: float = 0.0
    top_p: float = 1.0


def _discard(finding: Finding) -> None: ...


class Backend(ABC):
    """Reports what arrived and when. Every job yields exactly one `Reply`; a failed job is data, a dead engine raises.

    The five abstract methods are enough. The constructor must be cheap: load in `start`.
    """

    commands: frozenset[type[Command]] = frozenset()  # what this engine, on this device, really does
    sampling_supported: frozenset[str] = frozenset()  # which of SAMPLING_OPTIONS it serves
    params_supported: frozenset[str] = frozenset()  # the fields of `Request.params` that it honours
    features: frozenset[Feature] = frozenset()
    prompt_form: PromptForm = "ids"
    local = True  # the engine runs in this process tree, so local meters describe it
    simulated = False
    blocking = False  # `poll` computes, so a request that falls due meanwhile waits through no fault of the client
    client_apart = False  # this process holds only a client, and no part of the engine
    has_prefix_cache = True  # otherwise a prompt may be sent twice as it is
    takes_cache_salt = False  # it is known to honour `Request.cache_salt`. A server may know only once it has started.
    compiles = False  # its first start on a machine leaves code that later ones find
    speculative = False  # it decodes speculatively, so random weights distort its speed
    clock: Clock = SYSTEM_CLOCK  # that its replies are stamped by
    virtual = False  # that clock is the simulated device's own, so no time on this machine counts
    forecast: Forecast | None = None  # its times come from a step model

    # The launch sets these two.
    needs = Needs()
    report: Callable[[Finding], None] = staticmethod(_discard)  # for whatever the user should know, once it is known

    @abstractmethod
    def start(self) -> Mapping[str, object]:
        """Load the engine, and return its effective settings."""

    @abstractmethod
    def submit(self, id: int, job: Request | Command) -> None: ...

    @abstractmethod
    def poll(self, until: float) -> list[Reply]:
        """Finished jobs. Returns at a completion, at the time `until`, or after one step of the engine."""

    @abstractmethod
    def cancel(self, id: int) -> None:
        """End a request, whose reply then has the status `cancelled`. An unknown or finished id is ignored."""

    @abstractmethod
    def stop(self) -> None:
        """Free everything. Idempotent, and safe after a failed start."""

    def open_model(self) -> Model:
        """The model's config and tokenizer. Called before `start`, so that downloads are not timed."""
        name = getattr(self, "model", None)
        return Model(Hub().fetch(name) if isinstance(name, str) else None)

    def plan_for(self, traffic: Traffic) -> None:  # noqa: B027 - optional
        """Called after `open_model`. `prompt_form` and `params_supported` may change."""

    def why_not(self, missing: type[Command] | str) -> str:
        """Why a command, a field or a feature is missing from `commands`, `params_supported` or `features`."""
        if isinstance(missing, str):
            return _LACKS.get(missing, "this backend cannot honour it")
        return f"this backend has no {missing.kind} command"

    def prepare(self, request: Request) -> Request:
        """Do ahead of time what can be done then, such as encoding a body. In a long trial, a thread calls this."""
        return request

    # Before it starts

    def estimate_footprint(self) -> Footprint:
        """The memory that `start` will take. It is asked for only if the engine is to take turns with others."""
        return Footprint() if self.local else Footprint(host_bytes=0, gpu_bytes=0)

    def estimate_cache_tokens(self) -> int | None:
        """The most tokens that the KV cache will hold, over all replicas."""
        return None

    def other_weight_files(self) -> Sequence[Path]:
        """Those that it loads from outside its model's folder. A cold start drops them from the page cache too."""
        return ()

    # Once it has started

    def cache_room(self, length: int) -> int | None:
        """The most requests of this length that the KV caches hold. Asked if the settings lack `kv_cache_tokens`."""
        return None

    def start_phases(self) -> Mapping[str, float]:
        """Seconds that each part of `start` took."""
        return {}

    def gpus(self) -> Sequence[str]:
        """UUIDs of the GPUs that the engine uses."""
        return ()

    def worker_pids(self) -> Sequence[int]:
        """The engine's processes on this machine. Only those that it did not start itself need be named."""
        return ()

    def readings(self) -> list[Reading]:
        """The engine's gauges since the last call. Called on both sides of each timed window."""
        return []

    def gathered_readings(self) -> list[Reading]:
        """Those of `readings` that are at hand without waiting. Called now and then inside a long window."""
        return []

    def steps(self) -> StepBatch | None:
        """What the engine's cores have recorded since the last call, which may come from another thread."""
        return None

    def err_on_one_side(self, is_slower: bool) -> None:
        """For a forecast on a virtual clock: from now on, be as slow or as fast as the calibration's errors allow."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, object]:
        """A cold start sends the backend to another process, which the launch's sink cannot follow."""
        return {name: value for name, value in vars(self).items() if name != "report"}


def fail(reply: Reply, error: BaseException) -> Reply:
    """Finish a reply with the exception that ended its job."""
    cause = error.cause if isinstance(error, JobError) else None
    return reply.finish("error", describe(error), cause)


def sleep_until(until: float) -> None:
    time.sleep(max(0.0, until - now()))
