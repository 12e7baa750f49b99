"""Progress on standard error: a bar on a terminal, and two lines for each launch anywhere."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

from llm_bench.launch import messages
from llm_bench.store.run_record import RunRecord


class ProgressDisplay:
    def __init__(self, total: int, quiet: bool) -> None:
        self._total, self._quiet = total, quiet
        self._begun = 0
        self._bar: Any = None

    def say(self, text: str) -> None:
        if not self._quiet:
            tqdm.write(text, file=sys.stderr)

    def begin(self, label: str) -> None:
        self._begun += 1
        self.say(f"[{self._begun}/{self._total}] {label}")

    def on_message(self, message: messages.FromChild) -> None:
        match message:
            case messages.Warn(text):
                self.say(f"warning: {text}")
            case messages.Stage(stage, label, total) if not self._quiet and sys.stderr.isatty():
                self.close_bar()
                self._bar = tqdm(desc=f"  {stage} {label}", total=total, unit="req", leave=False, file=sys.stderr)
            case messages.Progress(done) if done is not None and self._bar is not None:
                self._bar.update(max(0, done - self._bar.n))

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def end(self, record: RunRecord) -> None:
        assert record.ended_at
        cause = f": {record.error}" if record.error else ""
        self.say(f"  {record.status} after {record.ended_at - record.started_at:.0f} s{cause}")
