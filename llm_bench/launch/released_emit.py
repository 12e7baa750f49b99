"""Translates between messages and the calls `emit(event, **fields)` that the first release used instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llm_bench.launch import messages
from llm_bench.launch.link import Link
from llm_bench.launch.messages import FromChild


class CallbackLink(Link):
    """For a `Bench` that is built as in the first release, with a function `emit(event, **fields)`."""

    def __init__(self, emit: Callable[..., Any]) -> None:
        self._emit = emit

    def send(self, message: FromChild) -> None:
        match message:
            case messages.Described(seed, adapters, extra):
                known = {"seed": seed, "adapters": adapters or None}
                self._emit("describe", **{name: value for name, value in known.items() if value is not None}, **extra)
            case messages.Stage(stage, label, total):
                self._emit("stage", stage=stage, label=label, total=total)
            case messages.Started(settings, gpus):
                self._emit("started", settings=settings, gpus=gpus)
            case messages.Progress(done):
                self._emit("progress", **({} if done is None else {"done": done}))
            case messages.Warn(text):
                self._emit("warn", text=text)


def message_for(event: str, fields: dict[str, Any]) -> FromChild:
    """The message for a scenario's call of `bench.emit(event, **fields)`, as the first release had it."""
    match event:
        case "describe":
            extra = dict(fields)
            adapters = extra.pop("adapters", None)
            return messages.Described(adapters=adapters if isinstance(adapters, dict) else {}, extra=extra)
        case "stage":
            total = fields.get("total")
            return messages.Stage(str(fields["stage"]), str(fields.get("label", "")), int(total) if total else None)
        case "started":
            return messages.Started(dict(fields["settings"]), [str(uuid) for uuid in fields["gpus"]])
        case "warn":
            return messages.Warn(str(fields["text"]))
    return messages.Progress(int(fields["done"]) if "done" in fields else None)
