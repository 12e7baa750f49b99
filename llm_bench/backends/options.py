"""The base class of a packaged backend's options."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from llm_bench.backends.base import Backend
from llm_bench.host import machine


class Ability(NamedTuple):
    """One line of `llm-bench doctor`. If it does not work, `detail` gives the remedy."""

    what: str
    works: bool
    detail: str


def package_ability(what: str, package: str, extra: str) -> Ability:
    """Something that works if `package` is installed, which llm-bench's `extra` sees to."""
    if version := machine.version(package):
        return Ability(what, True, f"{package} {version}")
    return Ability(what, False, f"pip install 'llm-bench[{extra}]'")


class BackendOptions(ABC):
    """A dataclass derived from this, in a module of backends/, is offered as `backend=<the module's name>`.

    Its fields are the config's keys. Its class methods tell the command's process what it must know of the backend,
    so that no other module checks a backend's name.
    """

    starts_engine: ClassVar[bool] = True  # False if it measures a server that may change between two commands
    label_keys: ClassVar[tuple[str, ...]] = ("serving_mode", "core")  # keys that `label` shows, so a sweep need not

    @abstractmethod
    def create(self) -> Backend:
        """Called in the launch's own process."""

    @classmethod
    def label(cls, keys: Mapping[str, Any]) -> str:
        """What the console and the page call a case with these keys under `backend`, a user's own included."""
        words = [str(keys.get("serving_mode") or keys["name"])]
        if keys.get("core") == "inline":
            words.append("inline")
        if keys.get("device") == "simulated":
            words.append("(forecast)" if keys.get("step_model") else "(simulated)")
        return " ".join(words)

    @classmethod
    def ask_server(cls, keys: Mapping[str, Any]) -> Mapping[str, object] | None:
        """The settings that a launch would get today from the running server in these keys. None if unknown."""
        return None

    @classmethod
    def serve_command(cls, keys: Mapping[str, Any]) -> list[str]:
        """The words of a command that serves the engine of these keys, which are masked. Empty if there is none."""
        return []

    @classmethod
    def why_idle(cls, key: str, keys: Mapping[str, Any], vllm: str | None, settings: Mapping[str, Any]) -> str:
        """Why `key`, which is under `backend`, does nothing beside these keys. Empty if it may do something.

        `vllm` is the version that the launch has. `settings` are the engine's, or empty before it has started.
        """
        return ""

    @classmethod
    def real_keys(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        """If these keys give a forecast, the changes to them that measure the engine that it is about."""
        return {}

    @classmethod
    def abilities(cls) -> Iterable[Ability]:
        """What it can do on this machine. It must import no engine."""
        return ()
