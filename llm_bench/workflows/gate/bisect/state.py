"""bisect.json: what was asked, what has been built, and the result of each gate so far."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path

import msgspec

from llm_bench.analysis.comparison.verdict import Verdict
from llm_bench.errors import UsageError
from llm_bench.records import Better
from llm_bench.store.layout import BISECTION
from llm_bench.store.text_files import write_json

FORMAT = 1


class Purpose(StrEnum):
    ENDS = "ends"
    STEP = "step"
    CONFIRMATION = "confirmation"


class Followed(msgspec.Struct, frozen=True):
    """The figure in which the ends differ. Every later gate judges only that."""

    metric: str
    stat: str
    point: str  # as JSON
    name: str  # in words
    better: Better
    tolerance: float = 0.05  # the user's


class GateResult(msgspec.Struct):
    """`base` and `candidate` are places in the list of values."""

    purpose: Purpose
    base: int
    candidate: int
    verdict: Verdict = Verdict.INCONCLUSIVE
    loss: float | None = None  # the share by which the candidate is worse, if the figure has a ratio
    unusable: dict[int, str] = {}  # why each such side could not be built, started or compared
    differs: bool = False  # for the ends: the candidate is really worse, whether or not it is shown to be a regression
    followed: Followed | None = None
    ratio: tuple[float, float, float] | None = None  # with its interval
    method: str = ""
    answer: list[str] = []
    cause: list[str] = []
    folder: str = ""


class BisectRecord(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    question: str  # a digest of the values, the config and the criteria
    key: str
    values: list[str]  # without secrets
    built: list[int] = []
    gates: list[GateResult] = []
    is_finished: bool = False

    def write(self, folder: Path) -> None:
        write_json(folder / BISECTION, msgspec.to_builtins(self))


def read_bisect_record(folder: Path) -> BisectRecord:
    try:
        record = msgspec.json.decode((folder / BISECTION).read_bytes(), type=BisectRecord)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {folder / BISECTION}: {error}") from None
    if record.format > FORMAT:
        raise UsageError(f"{folder} was written by a newer llm-bench (format {record.format}). Upgrade to use it.")
    return record
