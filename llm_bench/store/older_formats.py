"""What differs in the stored files of earlier releases. docs/results.md lists the formats.

Some of them hold a fact only in the words of a message. Those words are frozen here, and no other code reads them.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llm_bench.records import Finding, Flag
from llm_bench.store.run_record import RunRecord

# The workloads' classes, as the configs in raw files of version 1 name them.
_TARGETS = {
    "llm_bench.load.file.File": "llm_bench.workloads.file.File",
    "llm_bench.load.synthetic.Synthetic": "llm_bench.workloads.synthetic.Synthetic",
}
_SKIPPED = re.compile(r"skipped (\d+) request\(s\) that (.*) \(the first")
_WRONG_LENGTH = re.compile(r"(\d+) of ([1-9]\d*) requests had the wrong (\w+) length, such as (\d+) tokens, not (\d+)")
_CAUSES = {
    r"are too long for the model's limit of (\d+)": "max_len={}",
    r"hold token ids beyond the model's vocabulary of (\d+)": "vocab_size={}",
    r"have images": "images",
    r"the model's chat template refuses": "chat_template",
}
_NOTES = {
    Flag.PARTIAL: "partial: ",
    Flag.SURVIVORS: "only of the requests that succeeded",
    Flag.UNSAMPLED: "no sample fell inside the window",
}


def current_target(target: str) -> str:
    return _TARGETS.get(target, target)


def complete(record: RunRecord, findings: Sequence[Finding]) -> None:
    """Fills in the keys that an older run.json lacks."""
    if record.resets_cache is None:
        record.resets_cache = record.local and not record.is_from_command
    if record.skipped is None:
        matches = (_SKIPPED.match(finding.detail) for finding in findings if finding.check == "rows_skipped")
        record.skipped = {_cause(match[2]): int(match[1]) for match in matches if match}


def _cause(words: str) -> str:
    known = (cause.format(*match.groups()) for text, cause in _CAUSES.items() if (match := re.match(text, words)))
    return next(known, words)


def baseline_with_flags(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has neither flags nor work. What is not a list of figures is left for the reader to refuse."""
    for figure in content["figures"] if isinstance(content.get("figures"), list) else ():
        if isinstance(figure, list) and len(figure) == 7:
            figure.append(sum(flag.value for flag, words in _NOTES.items() if words in str(figure[5])))
    return content | {"work": []}


def work_in(figures: Mapping[str, float], record: RunRecord, findings: Sequence[Finding]) -> tuple[Any, ...]:
    """The fields of a launch's work at one point, from its figures there in a baseline of format 1."""
    served = figures["requests_ok"]

    def tokens(side: str, is_forced: bool) -> tuple[float | None, ...]:
        """A finding tells of one trial, and has one example. It is taken to stand for the launch."""
        done = figures.get(f"{side}_tokens")
        for match in (_WRONG_LENGTH.match(each.detail) for each in findings if each.check == "wrong_length"):
            if match and match[3] == side:
                count, among, got, asked = map(int, match.group(1, 2, 4, 5))
                short, lacking = served * count / among, max(0, asked - got)
                done = served * asked - short * lacking if done is None else done
                return done, None, short * lacking, short * (lacking > max(asked / 10, 2))
        return done, None, 0 if is_forced else None, 0

    may_stop = any(finding.check in ("may_stop_early", "not_forced") for finding in findings)
    hit_rate = max(0.0, figures.get("cache_hit_rate", 0.0) - figures.get("planned_cache_hit_rate", 0.0))
    return (
        int(served),
        0 if "max_rate" in figures else int(figures.get("requests_failed", 0)),
        min(1.0, hit_rate) * served,
        tokens("prompt", is_forced=True),
        tokens("output", is_forced=record.config["workload"].get("ignore_eos") is not False and not may_stop),
    )


def tuning_with_version(content: dict[str, Any]) -> dict[str, Any]:
    """A tuning.json without a version has each key's values as a `repr`, such as `Between(low=1, ...)`."""
    try:
        space = content["question"]["space"]
        for key, text in space.items():
            call: Any = ast.parse(text, mode="eval").body
            fields = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
            space[key] = {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}
    except (AttributeError, KeyError, SyntaxError, TypeError):
        raise ValueError("it has no version, and no space of the first format") from None
    return content
