"""What a launch asks only of the HTTP client. It is no part of the interface that a user's backend implements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from llm_bench.backends.base import Backend, EngineError
from llm_bench.records import Reply


class StartOver(EngineError):
    """The server refused a launch's first requests, and may accept them in another form."""


class ClientHooks:
    """A backend that has these can also spread its requests over `needs.clients` processes."""

    def expect(self, streams: int) -> None:
        """Get ready for this many requests at once, just before a timed window."""

    def hand_over_to(self, take: Callable[[Reply], bool] | None) -> None:
        """Inside `poll`, it may give a served reply to `take` at once instead of returning it. None ends the offer.

        `take` submits what follows, which then need not wait for other streams to be read. If it returns True, `poll`
        must return soon.
        """

    def clients_cpu_s(self) -> Sequence[float]:
        """The CPU time that each of its client processes has used, if it has any."""
        return ()

    def confirm_accepted(self) -> None:
        """Called after each window, before it is stored. Like `poll`, it may raise StartOver until one has been."""

    def start_over(self) -> bool:
        """After StartOver: drop every job, and say whether any may have been served. `prompt_form` may change."""
        return False

    def conclude(self) -> Mapping[str, object]:
        """The settings that are known only once requests have been sent. Called even if the scenario fails."""
        return {}


def hooks_of(backend: Backend) -> ClientHooks:
    """Those of any other backend do nothing."""
    return backend if isinstance(backend, ClientHooks) else ClientHooks()
