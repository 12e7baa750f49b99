"""The child's link to its parent."""

from __future__ import annotations

from collections.abc import Callable
from typing import IO, Any, TypeVar

from llm_bench.errors import RunError
from llm_bench.launch import messages
from llm_bench.launch.messages import FromChild, FromParent, Proceed, Waiting

M = TypeVar("M", bound=FromParent)


class Link:
    """A link to nobody, for a bench that stands alone."""

    def send(self, message: FromChild) -> None: ...

    def wait_for_turn(self, trial: Waiting) -> None:
        """Return when the trial may run."""


class PipeLink(Link):
    def __init__(self, from_parent: IO[bytes], to_parent: IO[bytes]) -> None:
        self._from_parent, self._to_parent = from_parent, to_parent
        self.order = self.receive(messages.Order)

    def send(self, message: FromChild) -> None:
        self._to_parent.write(messages.encode(message))
        self._to_parent.flush()

    def receive(self, kind: type[M]) -> M:
        line = self._from_parent.readline()
        if not line:
            raise RunError("the command that started this launch has ended")
        message = messages.decode_from_parent(line)
        assert isinstance(message, kind), f"expected {kind.__name__}, but got {type(message).__name__}"
        return message

    def wait_for_turn(self, trial: Waiting) -> None:
        if self.order.take_turns:
            self.send(trial)
            self.receive(Proceed)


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
            return messages.Described(extra=fields)
        case "stage":
            total = fields.get("total")
            return messages.Stage(str(fields["stage"]), str(fields.get("label", "")), int(total) if total else None)
        case "started":
            return messages.Started(dict(fields["settings"]), [str(uuid) for uuid in fields["gpus"]])
        case "warn":
            return messages.Warn(str(fields["text"]))
    return messages.Progress(int(fields["done"]) if "done" in fields else None)
