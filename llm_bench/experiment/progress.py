"""Progress on standard error: a bar on a terminal, and one line for each run anywhere."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm


class Progress:
    def __init__(self, total: int, quiet: bool) -> None:
        self._total, self._quiet, self._number = total, quiet, 0
        self._bar: Any = None

    def say(self, text: str) -> None:
        if not self._quiet:
            tqdm.write(text, file=sys.stderr)

    def begin(self, label: str) -> None:
        self._number += 1
        self._name = f"[{self._number}/{self._total}] {label}"
        self.say(self._name)

    def __call__(self, event: str, fields: dict[str, Any]) -> None:
        if event == "warn":
            self.say(f"warning: {fields['text']}")
        elif event == "stage" and not self._quiet and sys.stderr.isatty():
            self.close()
            text = f"  {fields['stage']} {fields.get('label', '')}"
            self._bar = tqdm(desc=text, total=fields.get("total"), unit="req", leave=False, file=sys.stderr)
        elif event == "progress" and self._bar is not None and "done" in fields:
            self._bar.update(max(0, fields["done"] - self._bar.n))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def end(self, info: dict[str, Any]) -> None:
        self.close()
        cause = f": {info['error']}" if info.get("error") else ""
        self.say(f"  {info['status']} after {info['ended_at'] - info['started_at']:.0f} s{cause}")
