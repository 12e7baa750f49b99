"""Progress on standard error: a few lines for each launch, and a status that is live on a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from llm_bench.experiment.launch_status import LaunchStatus
from llm_bench.experiment.screen import Screen
from llm_bench.launch import messages
from llm_bench.launch.parent import Listener
from llm_bench.launch.spec import LaunchSpec
from llm_bench.records import now
from llm_bench.records.clock import show_duration
from llm_bench.store.run_record import RunRecord, RunStatus

_REDRAW_S = 0.5
_LOG_S = 30.0
_LARGE_SWEEP = 10  # launches


def announce_size(launches: int, cases: int) -> None:
    """Composing and checking a large sweep takes a while, and its size may be a slip."""
    if launches >= _LARGE_SWEEP:
        Screen().say(f"This sweep is {launches:,} launches of {cases:,} case(s).")


def announce_left_out(keys: Mapping[str, Iterable[str]]) -> None:
    for choice, names in keys.items():
        Screen().say(f"{choice} does not have {', '.join(names)}, which only the other cases get.")


class _Follower(Listener):
    def __init__(self, display: ProgressDisplay, status: LaunchStatus) -> None:
        self._display, self._status = display, status

    def on_message(self, message: messages.FromChild) -> None:
        if isinstance(message, messages.Warn):
            self._display.say(f"warning: {message.text}" if message.is_warning else f"  {message.text}")
        if line := self._status.follow(message):
            self._display.say(line)
        if isinstance(message, messages.Stage):
            self._display.status = self._status

    def on_tick(self) -> None:
        self._display.refresh()

    def on_resume(self, suspended_s: float) -> None:
        self._status.skip(suspended_s)
        self._display.screen.forget_status()


class ProgressDisplay:
    """`total` counts the launches, if that is known. A command that ends by printing the failures needs no `causes`."""

    def __init__(self, total: int | None, quiet: bool, causes: bool = True) -> None:
        self._total, self._quiet, self._causes = total, quiet, causes
        self.screen = Screen()
        self.status: LaunchStatus | None = None  # of the launch whose turn it is
        self._period_s = _REDRAW_S if self.screen.is_terminal else _LOG_S
        self._began = self._shown = now()
        self._begun = 0

    def say(self, text: str) -> None:
        if not self._quiet:
            self.screen.say(text)

    def begin(self, specs: Sequence[LaunchSpec]) -> None:
        """One launch, or several that take turns."""
        place = f"{self._begun + 1}" if len(specs) == 1 else f"{self._begun + 1}-{self._begun + len(specs)}"
        of_total = f"/{self._total}" if self._total else ""
        self.say(
            f"[{place}{of_total}] {', '.join(spec.label for spec in specs)} repeat={specs[0].repeat}{self._left()}"
        )
        self._begun += len(specs)
        self._shown = now()

    def _left(self) -> str:
        if not (self._total and self._begun):
            return ""
        return f" (about {show_duration((now() - self._began) * (self._total / self._begun - 1))} left in all)"

    def follow(self, name: str = "") -> Listener:
        """For one launch. It needs a `name` if it takes turns with others."""
        self.status = LaunchStatus(name)
        return _Follower(self, self.status)

    def refresh(self) -> None:
        if self._quiet or self.status is None or now() - self._shown < self._period_s:
            return
        self._shown = now()
        doing, *rest = self.status.parts()
        if not self.screen.is_terminal:
            self.say(f"  {doing}: {', '.join(rest)}")
            return
        self.screen.show_status([f"  {doing}", *(f"    {part}" for part in rest)])

    def clear_status(self) -> None:
        self.status = None
        self.screen.clear_status()

    def take_back(self, launches: int, why: str) -> None:
        """These launches begin again."""
        self._begun -= launches
        self.say(f"warning: {why}")

    def loaded(self, seconds: float) -> None:
        self.say(f"  loaded after {seconds:.0f} s, and now taking turns")

    def end(self, records: Sequence[RunRecord]) -> None:
        if self._total == 1 and records[0].bad_input:  # that becomes the command's own error
            return
        if all(record.status == RunStatus.OK for record in records):
            self.say(f"  ok after {max(map(_seconds, records)):.0f} s")
            return
        for record in records:
            who = f"{record.label}: " if len(records) > 1 else ""
            cause = f": {record.error}" if record.error and self._causes else ""
            self.say(f"  {who}{record.status} after {_seconds(record):.0f} s{cause}")


def _seconds(record: RunRecord) -> float:
    assert record.ended_at
    return record.ended_at - record.started_at
