"""Progress on standard error: a bar on a terminal, and a few lines for each launch anywhere."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from llm_bench.launch import messages
from llm_bench.launch.spec import LaunchSpec
from llm_bench.records import Point
from llm_bench.store.run_record import RunRecord, RunStatus


class ProgressDisplay:
    """`total` counts the launches, if that is known."""

    def __init__(self, total: int | None, quiet: bool) -> None:
        self._total, self._quiet = total, quiet
        self._has_bars = not quiet and sys.stderr.isatty()
        self._begun = 0
        self._bar: Any = None

    def say(self, text: str) -> None:
        if not self._quiet:
            tqdm.write(text, file=sys.stderr)

    def begin(self, specs: Sequence[LaunchSpec]) -> None:
        """One launch, or several that take turns."""
        place = f"{self._begun + 1}" if len(specs) == 1 else f"{self._begun + 1}-{self._begun + len(specs)}"
        self._begun += len(specs)
        of_total = f"/{self._total}" if self._total else ""
        self.say(f"[{place}{of_total}] {', '.join(spec.label for spec in specs)} repeat={specs[0].repeat}")

    def take_back(self, launches: int, why: str) -> None:
        """These launches begin again."""
        self._begun -= launches
        self.say(f"warning: {why}")

    def loaded(self, seconds: float) -> None:
        self.say(f"  loaded after {seconds:.0f} s, and now taking turns")

    def on_warning(self, message: messages.FromChild) -> None:
        if isinstance(message, messages.Warn):
            self.say(f"warning: {message.text}")

    def on_message(self, message: messages.FromChild) -> None:
        self.on_warning(message)
        match message:
            case messages.Stage(stage, label, total) if self._has_bars:
                self.close_bar()
                self._bar = tqdm(desc=f"  {stage} {label}", total=total, unit="req", leave=False, file=sys.stderr)
            case messages.Progress(done) if done is not None and self._bar is not None:
                self._bar.update(max(0, done - self._bar.n))

    def at_point(self, point: Point, another_round: bool) -> None:
        if not another_round:
            self.close_bar()
        elif self._bar is not None:
            self._bar.update()
        elif self._has_bars:
            self._bar = tqdm(desc=f"  {point.name}", unit=" rounds", leave=False, file=sys.stderr)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def end(self, records: Sequence[RunRecord]) -> None:
        if self._total == 1 and records[0].bad_input:  # that becomes the command's own error
            return
        if all(record.status == RunStatus.OK for record in records):
            self.say(f"  ok after {max(map(_seconds, records)):.0f} s")
            return
        for record in records:
            who = f"{record.label}: " if len(records) > 1 else ""
            cause = f": {record.error}" if record.error else ""
            self.say(f"  {who}{record.status} after {_seconds(record):.0f} s{cause}")


def _seconds(record: RunRecord) -> float:
    assert record.ended_at
    return record.ended_at - record.started_at
