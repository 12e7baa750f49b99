"""The verdict on `output_agreement`. It is a count of the requests that were sent, so it has no interval."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from llm_bench.analysis.comparison.rules import FAILURE_MARGIN, Kind, Obstacle, Pair
from llm_bench.analysis.comparison.verdict import Judgement, Verdict
from llm_bench.analysis.results.cell import Case
from llm_bench.analysis.results.outputs import OTHER_FORMS, Agreement, Total, agreements_between
from llm_bench.records import Point
from llm_bench.store.run_record import Damaged

_ONLY_ABOUT_SPEED = ("no_max_rate", "shared_device", "unplanned_cache_hits")


class JudgedOutputs(NamedTuple):
    point: Point
    total: Total
    launches: int
    judgement: Judgement


def judge_agreement(pair: Pair, tolerance: float) -> Iterator[JudgedOutputs]:
    """Requests are matched by their contents, so no difference between the set-ups stands in the way."""
    by_point: dict[Point, list[Agreement]] = defaultdict(list)
    why_none = "the two have no request in common that both stored a hash of"
    if pair.base and pair.candidate:
        why_none = _why_no_hashes(pair.base) or _why_no_hashes(pair.candidate) or why_none
        base, candidate = ([each.outputs for each in case.launches if each.outputs] for case in pair.cases)
        try:
            for found in agreements_between(base, candidate):
                by_point[found.point].append(found)
        except Damaged as damage:
            by_point, why_none = {}, str(damage)
    faults = [
        each
        for each in pair.obstacles
        if each.kind in (Kind.MISSING, Kind.INVALID, Kind.COPY) and each.check not in _ONLY_ABOUT_SPEED
    ]
    for point, parts in by_point.items() or [(Point(), [])]:
        total = Total.of(parts) if parts else Total(why_none)
        yield JudgedOutputs(point, total, len(parts), _judged(total, faults, tolerance))


def _why_no_hashes(case: Case) -> str:
    if case.record.embeds:
        return "embeddings are not compared"
    is_baseline = any(each.figures and not each.outputs for each in case.launches)
    return "a baseline file holds no outputs. Give its folder." if is_baseline else ""


def _judged(total: Total, faults: list[Obstacle], tolerance: float) -> Judgement:
    why_not = total.why_unknown
    if not (faults or why_not):
        if _is_beyond(
            total.compared - total.agreed, total.expected if total.why_too_few else total.compared, tolerance
        ):
            return Judgement(Verdict.REGRESSION)
        why_not = _why_no_pass(total, tolerance)
    obstacles = [*faults, *([Obstacle(Kind.UNKNOWN, why_not)] if why_not else [])]
    return Judgement(Verdict.INCONCLUSIVE, obstacles) if obstacles else Judgement(Verdict.PASS)


def _is_beyond(count: int, among: int, tolerance: float) -> bool:
    return count > tolerance * among + 1e-9


def _why_no_pass(total: Total, tolerance: float) -> str:
    if total.failed > FAILURE_MARGIN * total.compared:
        return f"{total.failed:,} request(s) that the base served failed, and have no output"
    served = total.compared + total.unlike
    if total.unlike and _is_beyond(served - total.agreed, served, tolerance):
        return f"for {total.unlike:,} request(s), {OTHER_FORMS}"
    return total.why_too_few
