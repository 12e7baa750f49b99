"""What every workload has: its sampling keys, and the interface through which scenarios draw requests."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from llm_bench.config.limits import Few, Wait
from llm_bench.config.options import NonNegative, Whole
from llm_bench.errors import UsageError
from llm_bench.load.backlog import Task
from llm_bench.records import Finding, Sampling, unused_key
from llm_bench.records.findings import ONLY_REASONING
from llm_bench.records.params import Params
from llm_bench.workloads import params as request_params
from llm_bench.workloads.extras import Extras
from llm_bench.workloads.images import Size
from llm_bench.workloads.prompts import Prompter

Shape = dict[str, int]  # the lengths of a point's requests, such as input_len and output_len

_IMAGE_SIZE = 512
_ONLY_FOR_GENERATING = ("temperature", "n", "logprobs", "prompt_logprobs", "images", "save_outputs")


@dataclass
class Workload(ABC):
    """A dataclass derived from this, in a module of workloads/, is offered as `workload=<the module's name>`."""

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
    images: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 0
    image_size: int | str | list[int] = _IMAGE_SIZE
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
            image_size=Size.of(self.image_size),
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
    def sampling_needed(self) -> set[str]:
        """The options that it uses, of those that not every backend serves."""
        used = {
            "n": self.n > 1,
            "logprobs": self.logprobs is not None,
            "prompt_logprobs": self.prompt_logprobs is not None,
        }
        return {name for name, is_used in used.items() if is_used}

    def read(self) -> None:  # noqa: B027 - optional
        """Read any input file. Called first, so that a bad one is refused before anything loads."""

    @property
    def timed(self) -> bool:
        """Whether its tasks carry their own arrival times."""
        return False

    @property
    def size(self) -> int | None:
        """How many tasks it has; None if it never runs out."""
        return None

    @property
    def turns_each(self) -> float:
        """Requests in a task, on average."""
        return 1.0

    @property
    def has_text(self) -> bool:
        """Whether its prompts are the same whatever the seed."""
        return False

    @property
    def has_only_messages(self) -> bool:
        """Whether every prompt passes through a chat template."""
        return False

    @property
    def has_images(self) -> bool:
        """Whether any of its rows has images that are to be sent."""
        return False

    @property
    def fields_in_rows(self) -> Mapping[str, int]:
        """The further fields that its rows send, each with the first line that has it."""
        return {}

    def all_params(self) -> Iterator[Params]:
        yield self.extras.params

    def fit_random_weights(self) -> None:  # noqa: B027 - optional
        """The weights are random or absent, so where a reply ends means nothing."""

    def leave_out_images(self, why: str) -> None:  # noqa: B027 - optional
        """Skip the rows that have images."""

    def leave_out_field(self, name: str) -> None:  # noqa: B027 - optional
        """Send its rows without one of `fields_in_rows`."""

    def doubts(self) -> Iterator[Finding]:
        """Those of `notes` that are warnings, and are known before any task is drawn."""
        return iter(())

    def check(self, max_len: int) -> None:  # noqa: B027 - optional
        """Refuse lengths that the model cannot take, since an engine cuts them silently."""

    def check_without_limit(self) -> None:  # noqa: B027 - optional
        """In place of `check`, where the model's limit is unknown: refuse lengths that no model takes."""

    def last_due_s(self, most_tasks: int | None, until_s: float) -> float | None:
        """When the last task within these limits is due. None if that is unknown, or its tasks carry no times."""
        return None

    def check_waits(self, last_due_s: float | None) -> None:  # noqa: B027 - optional
        """Refuse a wait that is beyond the limit. With `last_due_s`, its tasks' times are used up to then."""

    def points(self) -> list[Shape]:
        """The shapes that it is measured at."""
        return [{}]

    def tokens_held(self, shape: Shape, requests: int) -> int | None:
        """The tokens in the KV cache while this many requests run together, at their peak. None if unknown."""
        return None

    @abstractmethod
    def tasks(self, prompter: Prompter, shape: Shape, seed: int, draw: int = 0) -> Iterator[Task]:
        """One task for each request or conversation. Made-up tokens differ with `seed`, and lengths with `draw`."""

    def sample(self, prompter: Prompter, shape: Shape, seed: int, draw: int, count: int) -> Iterator[Task]:
        """Its tasks in an order in which the first `count` stand for all of them."""
        return self.tasks(prompter, shape, seed, draw)

    def warm_tasks(self, prompter: Prompter, shape: Shape, seed: int) -> Iterator[Task]:
        """Tasks for warming up, which use up none of the user's rows."""
        return self.tasks(prompter, shape, seed)

    def unused_keys(self) -> Iterator[Finding]:
        """A finding for each key that is set, and that the other keys leave without effect."""
        if self.top_p != 1 and self.temperature == 0:
            yield unused_key("workload.top_p", "workload.temperature is 0")
        for name in ("top_k", "min_p", "seed"):
            if name in self.extras.params and self.temperature == 0:
                yield unused_key(f"workload.params.{name}", "workload.temperature is 0")
            elif name in self.fields_in_rows and self.temperature == 0:
                yield unused_key(f"the file's {name}", "workload.temperature is 0")
        if self.extras.image_size != Size.of(_IMAGE_SIZE) and not self.extras.images:
            yield unused_key("workload.image_size", "workload.images is 0")
        if self.think_s and self.turns_each == 1:
            yield unused_key("workload.think_s", "no request has a later turn")

    def unmeasured(self, requests: int) -> Iterator[Finding]:
        """A finding if a launch that measured this many requests has left some of the user's rows out."""
        return iter(())

    def skipped(self) -> dict[str, int]:
        """How many of its requests it has left out so far, for each cause. Equal causes leave out the same ones."""
        return {}

    def notes(self) -> list[Finding]:
        """Findings so far."""
        if not self.extras.unanswered:
            return []
        detail = (
            f"{len(self.extras.unanswered):,} of the conversations' replies were all reasoning, which stands for the "
            "answer in the history. A longer output length leaves room for an answer."
        )
        return [ONLY_REASONING(detail)]
