"""The verdict on `output_agreement`. It is a count of the requests that were sent, so it has no interval."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from llm_bench.analysis.comparison import failures
from llm_bench.analysis.comparison.pairs import Case, Pair, faults_of
from llm_bench.analysis.comparison.ratio import Verdict
from llm_bench.analysis.comparison.verdict import Judgement, without_figure
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.outputs import OTHER_FORMS, Agreement, Total, agreements_between
from llm_bench.records import Point
from llm_bench.store.run_record import Damaged

_ONLY_ABOUT_SPEED = ("no_max_rate", "shared_device", "unplanned_cache_hits")


def judge_agreement(pair: Pair, tolerance: float) -> Iterator[Judgement]:
    """Requests are matched by their contents, so no difference between the configs stands in the way."""
    by_point: dict[Point, list[Agreement]] = defaultdict(list)
    why_none = "the two have no request in common that both stored a hash of"
    if pair.base and pair.candidate:
        why_none = _why_no_hashes(pair.base) or _why_no_hashes(pair.candidate) or why_none
        base, candidate = (
            [case.results.outputs[run_id] for run_id in case.records if run_id in case.results.outputs]
            for case in (pair.base, pair.candidate)
        )
        try:
            for found in agreements_between(base, candidate):
                by_point[found.point].append(found)
        except Damaged as damage:
            by_point, why_none = {}, str(damage)
    for point, parts in by_point.items():
        yield _judged(pair, point, Total.of(parts), len(parts), tolerance)
    if not by_point:
        yield _judged(pair, Point(), Total(why_none), 0, tolerance)


def _why_no_hashes(case: Case) -> str:
    if case.record.embeds:
        return "embeddings are not compared"
    return "a baseline file holds no outputs. Give its folder." if case.results.output_dir.is_file() else ""


def _judged(pair: Pair, point: Point, total: Total, launches: int, tolerance: float) -> Judgement:
    faults = faults_of(pair.base, pair.candidate, but=_ONLY_ABOUT_SPEED)
    judgement = without_figure(pair, tolerance, [*faults, *filter(None, [total.why_unknown])])
    judgement.agreement = total
    row, metric = judgement.row, catalog.OUTPUT_AGREEMENT
    row.point, row.metric, row.stat = point.name, metric.name, metric.main_stat
    row.unit, row.better, row.paired = metric.unit, metric.better.value, True
    if total.why_unknown:
        return judgement
    row.base, row.base_runs, row.candidate_runs = 1.0, launches, launches
    if not total.why_too_few:
        row.candidate = row.ratio = total.share
    if judgement.obstacles:
        return judgement
    differing = total.compared - total.agreed
    if differing:
        row.reason = f"{differing:,} of {total.compared:,} outputs differ, first that of {total.first}"
    if _is_beyond(differing, total.expected if total.why_too_few else total.compared, tolerance):
        row.verdict = Verdict.REGRESSION.value
    elif why_not := _why_no_pass(total, tolerance):
        judgement.obstacles, row.reason = [why_not], why_not
    else:
        row.verdict = Verdict.PASS.value
    return judgement


def _is_beyond(count: int, among: int, tolerance: float) -> bool:
    return count > tolerance * among + 1e-9


def _why_no_pass(total: Total, tolerance: float) -> str:
    if total.failed > failures.MARGIN * total.compared:
        return f"{total.failed:,} request(s) that the base served failed, and have no output"
    served = total.compared + total.unlike
    if total.unlike and _is_beyond(served - total.agreed, served, tolerance):
        return f"for {total.unlike:,} request(s), {OTHER_FORMS}"
    return total.why_too_few
