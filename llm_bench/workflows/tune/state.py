"""tuning.json: what a search looks for, and the settings that it has chosen. Their launches hold the results."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

import msgspec

from llm_bench.config.times import SECONDS
from llm_bench.errors import UsageError
from llm_bench.records import Selector
from llm_bench.store.layout import TUNING
from llm_bench.store.older_formats import tuning_with_version
from llm_bench.store.text_files import write_json

FORMAT = 1
# For each unit that a limit may have, the metric's own and the factor.
_UNITS = {
    **{unit: ("s", float(factor)) for unit, factor in SECONDS.items()},
    "%": ("share", 1e-2),
    "MiB": ("bytes", 2.0**20),
    "GiB": ("bytes", 2.0**30),
}


class Limit(msgspec.Struct, frozen=True):
    selector: Selector
    is_upper: bool
    value: float
    unit: str = ""  # that the metric must have, if the limit was written with one

    @classmethod
    def parse(cls, text: str) -> Limit:
        """From `NAME[:STAT]<=VALUE` or `>=VALUE`."""
        match = re.fullmatch(rf"\s*([\w:.]+)\s*([<>])=\s*([\d.e+-]+)\s*({'|'.join(_UNITS)})?\s*", text)
        try:
            if match and math.isfinite(number := float(match[3])):
                unit, factor = _UNITS.get(match[4], ("", 1.0))
                return cls(Selector.parse(match[1]), match[2] == "<", number * factor, unit)
        except ValueError:
            pass
        raise UsageError(
            f"--limit {text}: expected <= or >=, in quotes, as in 'ttft:p99<=0.5'. The number may end in "
            f"{', '.join(_UNITS)}."
        )

    def excess(self, value: float) -> float:
        """How far `value` is beyond it, as a logarithm where it can be one. It is not above 0 if the limit is kept."""
        above = math.log(value / self.value) if min(value, self.value) > 0 else value - self.value
        return above if self.is_upper else -above

    def __str__(self) -> str:
        return f"{':'.join(filter(None, self.selector))}{'<=' if self.is_upper else '>='}{self.value:g}"


class Goal(msgspec.Struct, frozen=True):
    selector: Selector
    maximize: bool
    limits: tuple[Limit, ...] = ()

    @property
    def selectors(self) -> list[Selector]:
        """The figure that is sought, and then those that have limits."""
        return [self.selector, *(limit.selector for limit in self.limits)]


class Question(msgspec.Struct, frozen=True):
    """A search resumes only if this is the same."""

    goal: Goal
    space: dict[str, dict[str, Any]]  # for each key, the fields of its `OneOf` or `Between`
    start: str  # the run id of the starting settings
    seed: int


class SettingAttempt(msgspec.Struct, frozen=True, omit_defaults=True):
    """It has a launch or a refusal. Settings that give the same case share one launch."""

    setting: dict[str, str]
    run_id: str = ""
    refusal: str = ""


class TuningRecord(msgspec.Struct, kw_only=True):
    format: int = msgspec.field(default=FORMAT, name="llm_bench_tuning")
    question: Question
    start_setting: dict[str, str]  # empty unless the config could not run without values from the space
    attempts: list[SettingAttempt] = []
    is_searched: bool = False  # the launches were used up, or the space was
    is_exhausted: bool = False
    confirming: list[tuple[str, str]] = []  # for each repeat, the run ids of the starting settings and of the winner
    # After a search of forecasts: the run ids of those that were chosen to be measured. The last is the winner.
    candidates: list[str] = []
    why_unconfirmed: str = ""
    # What best.yaml needs beyond a launch's config.
    import_paths: list[str]
    variables: dict[str, str]
    secrets: dict[str, str] = {}  # for a key that an older run.json masks, the interpolation that it was written as

    def write(self, folder: Path) -> None:
        write_json(folder / TUNING, msgspec.to_builtins(self))


def read_tuning_record(folder: Path) -> TuningRecord:
    try:
        content = msgspec.json.decode((folder / TUNING).read_bytes(), type=dict[str, Any])
        version = content.get("llm_bench_tuning")
        if isinstance(version, int) and version > FORMAT:
            raise UsageError(
                f"{folder / TUNING} was written by a newer llm-bench (format {version}). Upgrade to use it."
            )
        return msgspec.convert(tuning_with_version(content) if version is None else content, TuningRecord)
    except (OSError, ValueError) as error:
        raise UsageError(f"{folder / TUNING} cannot be read: {error}. Set another output_dir.") from None
