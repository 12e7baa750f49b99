"""What the keys that all workloads share add to each request: further fields, images, and its hash."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from llm_bench.load.backlog import Task
from llm_bench.records import Message, Reply, Request
from llm_bench.records.outputs import hash_of
from llm_bench.records.params import Params, is_constrained, schema_of
from llm_bench.workloads import images
from llm_bench.workloads.formats.rows import PARTS
from llm_bench.workloads.images import ImageSize
from llm_bench.workloads.params import merged
from llm_bench.workloads.prompts import salt

_USUAL_SIZE = ImageSize.of(images.USUAL_SIDE)


@dataclass(frozen=True)
class Extras:
    embeds: bool = False
    params: Params = field(default_factory=dict)
    left_out: frozenset[str] = frozenset()  # the fields that a null in `workload.params` takes out of a file's rows
    images: int = 0
    image_size: ImageSize = _USUAL_SIZE
    save_outputs: bool = False
    unanswered: set[int] = field(default_factory=set, compare=False)  # the replies in a history that only reasoned

    def added_to(self, tasks: Iterable[Task], seed: int, mark: str = "") -> Iterator[Task]:
        """Every turn of a conversation has the same images, since they are part of its history.

        `mark` makes the images new to the engine, which keeps what it has computed of them apart from its prefix cache.
        """
        for index, task in enumerate(tasks):
            urls = self._new_images(seed, index) if self.images else []
            yield with_each_request(task, partial(self._request, new_urls=urls, mark=mark), self._note)

    def _new_images(self, seed: int, index: int) -> list[str]:
        return [images.made_up(salt(seed, "image", index, place), self.image_size) for place in range(self.images)]

    def _note(self, reply: Reply) -> None:
        if reply.text is not None and not reply.text.strip() and (reply.reasoned or reply.reasoning):
            self.unanswered.add(reply.id)

    def _request(self, request: Request, new_urls: list[str], mark: str) -> Request:
        params = merged(self.params, request.params or {}) if self.params else request.params
        if self.embeds:
            return replace(request, embeds=True, output_len=0, params=params)
        prompt, sampling = request.prompt, request.sampling
        urls: list[str] = []
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            prompt, urls = _with_images(prompt, new_urls, mark)
        if params and is_constrained(params):  # a grammar allows nothing after its end
            sampling = replace(sampling, ignore_eos=False)
        content = request.prompt if request.content_hash is None else request.content_hash
        asked = request.output_len, float(sampling.temperature), float(sampling.top_p), sampling.n, sampling.ignore_eos
        return replace(
            request,
            prompt=prompt,
            sampling=sampling,
            params=params,
            keep_output=request.keep_output or self.save_outputs or bool(params and schema_of(params) is not None),
            image_bytes=sum(map(len, urls)),
            request_hash=hash_of(content, urls, asked, sorted(params.items()) if params else None),
        )


def with_each_request(
    task: Task, change: Callable[[Request], Request], see: Callable[[Reply], None] = lambda reply: None
) -> Task:
    """Changes its request and those of its later turns. `see` gets each reply that a turn follows."""
    then = task.then

    def follow(reply: Reply) -> Task | None:
        following = then(reply) if then else None
        if not following:
            return None
        see(reply)
        return with_each_request(following, change, see)

    job = change(task.job) if isinstance(task.job, Request) else task.job
    beside = [with_each_request(other, change, see) for other in task.beside] if task.beside else ()
    return Task(job, task.due_s, follow if then else None, task.is_canary, beside)


def _with_images(messages: list[Message], new_urls: list[str], mark: str) -> tuple[list[Message], list[str]]:
    """The messages as they are sent, and the URLs of all their images without the mark.

    Made-up images follow the text of the user's first message, so that they do not break a shared prefix.
    """
    sent, urls = [], []
    for message in messages:
        added = new_urls if message.get("role") == "user" else []
        if added or PARTS in message:
            parts = message.get(PARTS) or _as_parts(message["content"])
            parts = [*(_with_url(part, images.loaded) for part in parts), *map(images.image_part, added)]
            urls += [part["image_url"]["url"] for part in parts if "image_url" in part]
            parts = [_with_url(part, partial(images.marked, mark=mark)) for part in parts] if mark else parts
            message = {key: value for key, value in message.items() if key != PARTS} | {"content": parts}
            new_urls = [] if added else new_urls
        sent.append(message)
    return sent, urls


def _as_parts(content: Any) -> list[dict[str, Any]]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _with_url(part: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    if "image_url" not in part:
        return part
    return part | {"image_url": part["image_url"] | {"url": change(part["image_url"]["url"])}}
