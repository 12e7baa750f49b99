"""What a search has found, in a few plain sentences. The console, the page and best.yaml all open with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from llm_bench.analysis.comparison.difference import Standing
from llm_bench.analysis.names import short_keys
from llm_bench.records.findings import ROWS_SKIPPED, SHARED_DEVICE
from llm_bench.records.words import counted
from llm_bench.reporting import phrases
from llm_bench.reporting.figures import in_brackets, method_marks
from llm_bench.reporting.numbers import percent, show, show_ratio
from llm_bench.store.run_record import RunStatus
from llm_bench.workflows.tune.result import Conclusion, Confirmation, Effect, SettingResult, Tuning
from llm_bench.workflows.tune.scores import Score, Status, pooled_as

_STATUS_WORDS = {
    Status.OVER_LIMIT: "broke a limit",
    Status.FAILED: "failed",
    Status.REFUSED: "had an invalid config",
    Status.UNKNOWN: "lacked a figure",
    Status.NOT_COMPARABLE: "could not be compared with the rest",
    Status.UNFINISHED: "did not finish",
}


def value_text(entry: SettingResult, key: str) -> str:
    """Nothing if its case does not use the key."""
    value = entry.value_of(key)
    if value is None:
        return "default" if entry.uses(key) else ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def setting_text(tuning: Tuning, entry: SettingResult) -> str:
    return " ".join(
        f"{name}={text}" for key, name in short_keys(tuning.keys).items() if (text := value_text(entry, key))
    )


def figure_text(score: Score) -> str:
    sought = score.known(score.goal.selector)
    return f"{sought.key.name} {show(score.value, sought.metric.unit)}{_marks(score)}"


def _marks(score: Score) -> str:
    cells = score.at_points(score.goal.selector)
    pooling = [f"{pooled_as(cells[0].metric)} over {len(cells)} points"] if cells[1:] else []
    return in_brackets([*method_marks(cells), *pooling])


def answer(tuning: Tuning) -> list[str]:
    fresh = tuning.confirmation
    if tuning.record.why_unconfirmed and tuning.winner and not fresh:
        sentences = [
            f"The best forecast is {setting_text(tuning, tuning.winner)}, with {figure_text(tuning.winner.score)}.",
            f"It has not been confirmed, since {tuning.record.why_unconfirmed}, so there is no winner yet.",
        ]
    elif tuning.verdict == Conclusion.UNFINISHED:
        sentences = ["The search has not finished, so there is no answer yet. The same command resumes it."]
    elif fresh is None:
        sentences = [_why_no_winner(tuning)]
    else:
        sentences = [
            *_about_winner(tuning, fresh),
            *_about_forecast(tuning),
            *_about_limits(tuning, fresh),
            *_about_other_work(tuning),
        ]
    sentences += _about_unsettled(tuning)
    if tuning.chosen is tuning.start:
        sentences.append("best.yaml keeps the starting settings.")
    elif tuning.chosen and tuning.verdict == Conclusion.NO_BETTER:
        sentences.append("best.yaml holds that one, whose mean was the better.")
    if fresh and fresh.results.host_was_busy:
        sentences.append(phrases.BUSY_HOST)
    return sentences


def _why_no_winner(tuning: Tuning) -> str:
    if any(entry.score.is_measured for entry in tuning.others):
        return f"No setting of the search kept {phrases.listed([str(limit) for limit in tuning.goal.limits])}."
    reasons = Counter(phrases.in_short(entry.score.cause) for entry in tuning.others)
    if not reasons:
        return "The space has nothing but the starting settings."
    return f"No setting of the search gave a result. Most often, {reasons.most_common(1)[0][0]}."


def _about_other_work(tuning: Tuning) -> Iterator[str]:
    assert tuning.winner
    of_work = [key for key in tuning.keys if key.startswith("workload") or key == "scenario"]
    if keys := [key for key in of_work if tuning.winner.value_of(key) != tuning.start.value_of(key)]:
        yield f"The two differ in {phrases.listed(keys)}, so they do not do the same work."
    if skipped := tuning.winner.score.case and tuning.winner.score.case.checks.get(ROWS_SKIPPED.name):
        yield f"No setting did more of the work than the winner, which {skipped.detail}."


def _about_unsettled(tuning: Tuning) -> Iterator[str]:
    """A capacity search that ran out of probes has no max_rate, however high the rates that it passed."""
    reached = tuning.winner.score.passed_rate if tuning.winner else 0.0
    if higher := [each for each in tuning.entries if not each.score.is_measured and each.score.passed_rate > reached]:
        top = max(higher, key=lambda entry: entry.score.passed_rate)
        rate, why = show(top.score.passed_rate, "requests/s"), phrases.in_short(top.score.cause)
        yield f"{setting_text(tuning, top)} passed {rate}, and may be the best, but has no result: {why}."


def _about_winner(tuning: Tuning, fresh: Confirmation) -> Iterator[str]:
    assert tuning.winner
    winner = setting_text(tuning, tuning.winner)
    start = f"the starting settings ({setting_text(tuning, tuning.as_measured(tuning.start))})".removesuffix(" ()")
    launches = len(tuning.record.confirming)
    if not fresh.winner.has_figures:
        yield f"The search's winner, {winner}, did not hold up: {phrases.in_short(fresh.winner.cause)}."
        return
    if not fresh.start.has_figures:
        yield f"{winner} gives {figure_text(fresh.winner)}, on {launches} fresh launches."
        yield f"There is no gain to report, since {start} give no result: {phrases.in_short(fresh.start.cause)}."
        return
    if fresh.obstacle:
        yield f"Whether {winner} is better than {start} is not known ({phrases.in_short(fresh.obstacle)})."
        return
    sought, differs = fresh.winner.known(tuning.goal.selector), fresh.standing in (Standing.BETTER, Standing.WORSE)
    standing = f"{fresh.standing} than" if differs else "no better than"
    if tuning.verdict == Conclusion.NO_WINNER:
        yield f"The search's winner, {winner}, breaks a limit when it is measured again."
    elif tuning.verdict == Conclusion.NEEDED:
        yield f"{winner} is the best setting found within the limits."
    elif tuning.verdict == Conclusion.NO_BETTER:
        yield f"The search found nothing that is shown to be better than {start}."
        start = "they are"
    subjects = {Conclusion.BETTER: winner, Conclusion.NO_BETTER: f"The best that it tried, {winner},"}
    claim = f"{subjects.get(tuning.verdict, 'Limits aside, it')} is {standing} {start}"
    if differs:
        yield f"{claim}, with {sought.key.name} {phrases.change(tuning.ratio, tuning.ci_low, tuning.ci_high)}."
    else:
        ratio = show_ratio(tuning.ratio, tuning.ci_low, tuning.ci_high)
        yield f"{claim}, as far as the noise shows: their ratio in {sought.key.name} is x{ratio} (95% interval)."
    new, old = (show(side.value, sought.metric.unit) for side in (fresh.winner, fresh.start))
    yield f"That is {new} against {old}{_marks(fresh.winner)}, on {launches} fresh launches of each."


def _about_forecast(tuning: Tuning) -> Iterator[str]:
    """The start's forecast has the calibration's limits, which need not be those that the config gets."""
    if not (tuning.is_forecast and tuning.winner):
        return
    start, unit = tuning.start, tuning.winner.score.known(tuning.goal.selector).metric.unit
    is_alike = start.score.has_figures and setting_text(tuning, start) == setting_text(
        tuning, tuning.as_measured(start)
    )
    against = f" against {show(start.score.value, unit)}" if is_alike else " for the winner"
    yield f"The forecast was {show(tuning.winner.score.value, unit)}{against}."
    if passed_over := len(tuning.record.candidates) - 1:
        yield f"{passed_over} with a better forecast failed or broke a limit when measured."


def _about_limits(tuning: Tuning, fresh: Confirmation) -> Iterator[str]:
    """Both sides are held to a limit by their means."""
    for limit in tuning.goal.limits:
        for side in (fresh.winner, fresh.start):
            cell = side.known(limit.selector, limit) if side.has_figures else None
            if cell is None or cell.value is None:
                continue
            keeps = limit.excess(cell.value) <= 0
            is_sure = all((limit.excess(edge) <= 0) == keeps for edge in cell.interval or ())
            if side is fresh.winner or not (keeps and is_sure):
                doubt = "" if is_sure else ", but only on average"
                subject, ending = ("The winner", "s") if side is fresh.winner else ("The starting settings", "")
                value, spread, bound = (
                    show(each, cell.metric.unit) for each in (cell.value, cell.half_width, limit.value)
                )
                yield (
                    f"{subject} {'keep' if keeps else 'break'}{ending} the limit of {bound} on {cell.key.name}, with "
                    f"{value} ± {spread}{in_brackets(method_marks([cell]))}{doubt}."
                )


def failures(tuning: Tuning) -> list[str]:
    """The settings whose launches failed, in one line. In a search, some are expected to."""
    failed = [each for each in tuning.entries if each.score.record and each.score.record.status == RunStatus.FAILED]
    if not failed:
        return []
    cause, count = Counter(phrases.in_short(each.score.cause) for each in failed).most_common(1)[0]
    among = ", among them the starting ones" if tuning.start in failed else ""
    most = f" For {count} of them, the" if count < len(failed) else " The"
    return [f"{len(failed)} of {len(tuning.entries)} settings failed{among}.{most} cause is: {cause}."]


def about_the_search(tuning: Tuning) -> list[str]:
    counts = Counter(entry.score.status for entry in tuning.others)
    bad = [f"{counts[status]} {words}" for status, words in _STATUS_WORDS.items() if counts[status]]
    left = ", and found no other" if tuning.record.is_exhausted else ""
    sentences = [f"The search tried {counted(len(tuning.others), 'setting')}{left}."]
    sentences += [f"Of these, {phrases.listed(bad)}. tuning.csv says why."] if bad else []
    if tuning.record.start_setting:
        sentences.append("The config cannot run without the searched keys, so it starts from the first value of each.")
    if any(row.check == SHARED_DEVICE.name for row in tuning.search.check_rows):
        sentences.append("Some of its launches shared a device, which may have misled it. Give each job its own.")
    return [*sentences, _about_keys(tuning)]


def effect_text(effect: Effect) -> str:
    return f"x{effect.factor:.2g}" if 2 <= effect.factor < 100 else percent(effect.factor - 1)


def _about_keys(tuning: Tuning) -> str:
    if not tuning.effects:
        return "Too few settings were measured to say which keys mattered."
    names = short_keys(tuning.keys)
    clear = [f"{names[effect.key]} (about {effect_text(effect)})" for effect in tuning.effects if effect.is_clear]
    if not clear:
        return "No key had an effect that stands out from the scatter."
    return f"What mattered, from its worst value to its best, was {phrases.listed(clear)}."
