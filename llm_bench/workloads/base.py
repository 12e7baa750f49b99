"""What every workload has: its sampling keys, and the interface through which scenarios draw requests."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_bench.config.limits import Few, Wait
from llm_bench.config.options import NonNegative, Whole
from llm_bench.errors import UsageError
from llm_bench.load.backlog import Task
from llm_bench.records import Finding, Sampling
from llm_bench.workloads import params as request_params
from llm_bench.workloads.extras import Extras
from llm_bench.workloads.images import MOST_IMAGES, USUAL_SIDE, ImageSize
from llm_bench.workloads.prompts import Prompter

__all__ = ["Outline", "Shape", "Target", "Task", "Workload"]

Shape = dict[str, int]  # the lengths of a point's requests, such as input_len and output_len

_ONLY_FOR_GENERATING = ("temperature", "n", "logprobs", "prompt_logprobs", "images", "save_outputs")


@dataclass(frozen=True)
class Target:
    """The engine that a workload is fitted to. Each `why` is empty if there is no obstacle."""

    max_len: int | None = None  # of a prompt with its reply. An engine may cut a longer one silently.
    vocab_size: int | None = None
    has_random_weights: bool = False  # so where a reply ends means nothing
    why_no_images: str = ""
    why_not_field: Callable[[str], str] = lambda name: ""
    report: Callable[[Finding], object] = lambda finding: None  # each is stored once, however often it is reported


@dataclass(frozen=True, eq=False)
class Outline:
    """What a scenario may know of a workload's tasks before it draws any."""

    size: int | None = None  # how many there are; None if they never run out
    turns_each: float = 1.0  # the requests in one, on average
    wait_s: float = 0.0  # before a later turn, on average
    due_s: NDArray[np.float64] | None = None  # if they carry their own arrival times
    has_images: bool = False  # of their own
    makes_up_images: bool = False  # as many as each row says
    has_only_chats: bool = False  # every prompt passes through a chat template
    fields: Collection[str] = ()  # the further fields that some of them have

    def last_due_s(self, most_tasks: int | None, until_s: float) -> float | None:
        """When the last task within these limits is due, if they carry times."""
        if self.due_s is None:
            return None
        return float(self.due_s[:most_tasks].max(where=self.due_s[:most_tasks] <= until_s, initial=0.0))

    @property
    def is_timed(self) -> bool:
        return self.due_s is not None

    @property
    def requests(self) -> int | None:
        return round(self.size * self.turns_each) if self.size else None

    def task_s(self, request_s: float) -> float:
        """How long a task takes, if each of its requests takes this long."""
        return self.turns_each * request_s + (self.turns_each - 1) * self.wait_s


@dataclass
class Workload(ABC):
    """Only `tasks` must be written. A class in a module of workloads/ is offered as `workload=<the module's name>`."""

    point_keys: ClassVar[tuple[str, ...]] = ()  # keys that `points` turns into labels

    seed: Whole | None = None
    temperature: NonNegative = 0.0
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    n: Few = 1
    logprobs: Whole | None = None
    prompt_logprobs: Whole | None = None
    ignore_eos: bool = True
    think_s: Wait = 0.0
    _: KW_ONLY
    task: Literal["generate", "embed"] = "generate"
    params: dict[str, Any] = field(default_factory=dict)
    images: Annotated[int, msgspec.Meta(ge=0, le=MOST_IMAGES)] = 0
    image_size: int | str | list[int] = USUAL_SIDE
    save_outputs: bool = False
    reuse_prompts: bool | None = None

    def __post_init__(self) -> None:
        self.reuse_prompts = self.reuse_prompts or None  # false is the default, and so no part of an id
        if isinstance(stops := self.params.get("stop"), str | list):  # a command line cannot spell a line break
            self.params = {**self.params, "stop": request_params.with_line_breaks(stops)}
        if self.n > 1 and self.temperature == 0:
            raise UsageError(f"workload.n={self.n} needs workload.temperature above 0: greedy samples are all alike")
        if self.extras.embeds:
            for key in _ONLY_FOR_GENERATING:
                if getattr(self, key) != getattr(Workload, key):
                    raise UsageError(f"workload.{key} does not apply to workload.task=embed, which generates nothing")

    @cached_property
    def extras(self) -> Extras:
        return Extras(
            embeds=self.task == "embed",
            params=request_params.of_config(self.params),
            left_out=request_params.left_out_by(self.params),
            images=self.images,
            image_size=ImageSize.of(self.image_size),
            save_outputs=self.save_outputs,
        )

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            n=self.n,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            ignore_eos=bool(self.ignore_eos),
        )

    @property
    def has_text(self) -> bool:
        """Whether its prompts are the same whatever the seed."""
        return False

    @property
    def outline(self) -> Outline:
        """It is asked for first, so an input file that is read here is refused before anything loads."""
        return Outline(wait_s=self.think_s)

    def points(self) -> list[Shape]:
        """The shapes that it is measured at."""
        return [{}]

    def fit(self, target: Target) -> Workload:
        """The workload as this engine gets it. It raises for what the engine cannot take, and leaves itself as it is.

        It is asked before the engine loads, and again once the engine has said what its limits are.
        """
        return self

    @abstractmethod
    def tasks(self, prompter: Prompter, shape: Shape, seed: int, draw: int = 0) -> Iterator[Task]:
        """One task for each request or conversation. Made-up tokens differ with `seed`, and lengths with `draw`."""
