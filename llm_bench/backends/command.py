"""Any OpenAI-compatible server that a command line starts. The launch starts it, meters it and stops it."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from llm_bench.backends.base import EngineError
from llm_bench.backends.http.any_server import AnyServer, ServerOptions
from llm_bench.backends.http.connection import Pool
from llm_bench.backends.http.discovery import Listed
from llm_bench.backends.http.supervisor import ServerEnded, Supervisor, free_ports
from llm_bench.backends.options import Ability
from llm_bench.config import command_lines
from llm_bench.config.options import Text
from llm_bench.errors import UsageError
from llm_bench.host.model import Model
from llm_bench.records import Reading, Reply
from llm_bench.records.findings import MODEL_RENAMED, OUTSIDE_LAUNCH

_PORT = "{port}"
_OUTSIDE = (
    "the server runs outside the launch's processes, as in a container, so its host memory is unknown. It stops only "
    "if the command passes SIGTERM on. To meter its GPUs, set meters.gpus."
)


@dataclass
class Command(ServerOptions):
    command: Text | list[str | int | float] | None = None
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None  # by default a free one

    def __post_init__(self) -> None:
        if not self.command:
            raise UsageError(f"backend=command needs backend.command, such as 'llama-server -m m.gguf --port {_PORT}'")
        if self.port is None and _PORT not in str(self.command):
            raise UsageError(
                f"backend.command must have {_PORT} where the server's port goes, unless backend.port is set"
            )
        super().__post_init__()

    def create(self) -> CommandBackend:
        return CommandBackend(self)

    @classmethod
    def label(cls, keys: Mapping[str, Any]) -> str:
        """Unless the user has named it, a case is called after its program."""
        program = command_lines.program(keys.get("command")) if keys["name"] == "command" else None
        return Path(program).name if program else str(keys["name"])

    @classmethod
    def abilities(cls) -> Iterable[Ability]:
        yield Ability("backend=command", True, "starts any OpenAI-compatible server")


def _require_free(port: int) -> None:
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise EngineError(f"backend.port={port} is in use, so another server would be measured. Stop that one.")


class CommandBackend(AnyServer):
    options: Command
    compiles = True

    def __init__(self, options: Command) -> None:
        super().__init__(options, routing="round_robin")
        self._supervisor = Supervisor(self)

    def open_model(self) -> Model:
        return self.open_tokenizer(self.options.model or "", max_len=None)

    def other_weight_files(self) -> Sequence[Path]:
        return [path for path in command_lines.model_files(self.options.command) if path.is_file()]

    def _words(self, port: int) -> list[str]:
        command = self.options.command or ""
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        return [str(word).replace(_PORT, str(port)) for word in words]

    def start(self) -> Mapping[str, object]:
        port = self.options.port or free_ports(1)[0]
        _require_free(port)
        self._supervisor.start(self._words(port), os.environ)
        self.connect_with_key([f"http://127.0.0.1:{port}"])
        try:
            self._supervisor.wait_until_ready(self.pools)
        except ServerEnded as ended:
            raise self._explained(ended, f"before it answered on port {port}") from None
        if is_outside := not self._supervisor.listens_on(port):
            self.report(OUTSIDE_LAUNCH(_OUTSIDE))
        self.discover()
        if self.options.model not in (None, self.served_name):
            detail = f"the results are labelled {self.options.model}, and the server calls its model {self.served_name}"
            self.report(MODEL_RENAMED(detail))
        return self.finish_start() | {"outside_launch": is_outside}

    def choose_model(self, pool: Pool, models: Sequence[Listed]) -> Listed:
        """The command has chosen the model, whatever the server calls it. `backend.model` then names its tokenizer."""
        is_library = self.dialect.owner_is_namespace or any(model.name.endswith(":latest") for model in models)
        if len(models) == 1 and not models[0].is_called(self.served_name) and not is_library:
            self.served_name = models[0].name
        return super().choose_model(pool, models)

    def _explained(self, ended: ServerEnded, when: str) -> EngineError:
        sentences = [f"the server {ended.how} {when}"]
        if ended.status == 0:
            sentences.append("The command must keep it in the foreground")
        elif ended.status > 0 and ended.complaint:
            sentences.append(f"It said: {self.redactor.excerpt(ended.complaint)}")
        return EngineError(". ".join(sentences))

    def die(self, error: Exception) -> None:
        super().die(self._explained(error, "during the launch") if isinstance(error, ServerEnded) else error)

    def poll(self, until: float) -> list[Reply]:
        replies = super().poll(until)
        if any(reply.status == "error" for reply in replies):
            self._supervisor.suspect()
        return replies

    def readings(self) -> list[Reading]:
        self._supervisor.confirm_alive()
        return super().readings()

    def stop(self) -> None:
        super().stop()
        self._supervisor.stop(whole_family=True)
