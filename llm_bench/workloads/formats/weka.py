"""Weka's traces of coding agents. A record is one task: the requests of an agent and of its subagents."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from llm_bench.workloads.formats.builder import NO_PROMPT, NO_RESPONSE, RowsBuilder
from llm_bench.workloads.formats.cells import is_absent, is_list_of, parse_amount, parse_block_ids, parse_length
from llm_bench.workloads.formats.rows import FileError, Record, SkippedRow, Turn, excerpt, listed

_WEKA_BLOCK_SIZE = 64
_ROUNDING_S = 0.002  # of the recorded times
_OF_THE_TASK = ("block_size", "hash_id_scope")
_OF_A_REQUEST = ("t", "type", "in", "out", "hash_ids", "api_time", "requests", "duration_ms")


class _Call(NamedTuple):
    agent: tuple[int, ...]  # the main agent is (), and a subagent adds its place to its parent's
    turn: Turn
    at_s: float
    end_s: float | None  # if it was recorded
    agent_end_s: float | None  # likewise, of its subagent


def is_task(record: Record, requests: Any) -> bool:
    """Other files have a list of prompts or of plain records under the same key."""
    if requests == []:
        return "block_size" in record
    return is_list_of(requests, dict) and ({"in", "out"} <= requests[0].keys() or requests[0].get("type") == "subagent")


def task_turns(record: Record, requests: list[Record], line: int, rows: RowsBuilder) -> list[Turn]:
    given = {name: record[name] for name in _OF_THE_TASK if not is_absent(record.get(name))}
    size = parse_length(given.get("block_size", _WEKA_BLOCK_SIZE), "block_size", line)
    if not size or size != (rows.stated_block_size or size):
        raise FileError(f"block_size is {size}, but must be above 0 and the same for all of a file's traces", line)
    rows.stated_block_size = size
    if (scope := given.get("hash_id_scope", "local")) not in ("local", "global"):
        raise FileError(f"hash_id_scope is {excerpt(scope)}, but must be local or global", line)
    for name in given:
        rows.unused.pop(name, None)
    # Local ids mean other text in each trace.
    mask = int(np.random.default_rng(len(rows)).integers(1 << 62)) if scope == "local" else 0
    task = _Task(mask, _counts_from_subagents(requests, line), line, rows)
    calls = sorted(task.calls(requests, (), 0.0, None), key=lambda call: call.at_s)
    if not calls:
        raise SkippedRow("no request")
    return list(_linked(calls))


def _counts_from_subagents(requests: list[Record], line: int) -> bool:
    """Some producers count a subagent's times from its own start, and others from the trace's."""
    subagents = (each for each in requests if is_list_of(each.get("requests"), dict))
    starts = ([parse_amount(entry.get("t"), "t", line) for entry in (each, each["requests"][0])] for each in subagents)
    return any(first_s < start_s / 2 for start_s, first_s in starts)


class _Task(NamedTuple):
    mask: int  # for its block ids
    counts_from_subagents: bool
    line: int
    rows: RowsBuilder

    def calls(self, entries: Any, agent: tuple[int, ...], origin_s: float, end_s: float | None) -> Iterator[_Call]:
        mask, counts_from_subagents, line, rows = self
        if entries and not is_list_of(entries, dict):
            raise FileError(f"a subagent's requests are {excerpt(entries)}, but must be a list of objects", line)
        for place, entry in enumerate(entries or ()):
            is_subagent = entry.get("type") == "subagent"
            needed = ("t",) if is_subagent else ("t", "in", "out")
            if any(is_absent(entry.get(name)) for name in needed):
                raise FileError(f"a request is {excerpt(entry)}, but must have {listed(needed)}", line)
            rows.unused |= {f"a request's {name}": None for name in entry if name not in _OF_A_REQUEST}
            at_s = origin_s + parse_amount(entry["t"], "t", line)
            if is_subagent:
                own_origin_s, own_end_s = at_s * counts_from_subagents, _later(at_s, entry, "duration_ms", 1000, line)
                yield from self.calls(entry.get("requests"), (*agent, place), own_origin_s, own_end_s)
                continue
            input_len, output_len = (parse_length(entry[name], name, line) for name in ("in", "out"))
            if not (input_len and output_len):
                rows.skip(line, f"{NO_RESPONSE if input_len else NO_PROMPT}, among an agent's requests")
                continue
            blocks = array("q", (np.asarray(parse_block_ids(entry.get("hash_ids") or [], line)) ^ mask).tobytes())
            turn = Turn(input_len=input_len, blocks=blocks, output_len=output_len, is_whole=True, at_s=at_s)
            yield _Call(agent, turn, at_s, _later(at_s, entry, "api_time", 1, line), end_s)


def _later(at_s: float, entry: Record, name: str, ticks_per_s: int, line: int) -> float | None:
    return None if is_absent(entry.get(name)) else at_s + parse_amount(entry[name], name, line) / ticks_per_s


def _linked(calls: list[_Call]) -> Iterator[Turn]:
    """Each request waits for those of its agent, its parent or its subagents that had ended before it was sent.

    It then takes as long as it did, for its tools or its user. Where no end was recorded, it keeps its own time:
    an agent's own requests follow one another, and those of two agents run side by side.
    """
    last_of_agent = {call.agent: place for place, call in enumerate(calls)}
    unawaited: dict[tuple[int, ...], list[int]] = {}  # for each agent, the requests that it has still to wait for
    for place, call in enumerate(calls):
        parent = call.agent[:-1]
        if call.agent not in unawaited:
            unawaited[call.agent] = [at for at in unawaited.get(parent, ()) if calls[at].agent == parent]
        after = tuple(at for at in unawaited[call.agent] if _has_ended(calls[at], call))
        unawaited[call.agent] = [*(at for at in unawaited[call.agent] if at not in after), place]
        if call.agent and last_of_agent[call.agent] == place:  # its result goes to its parent
            unawaited.setdefault(parent, []).append(place)
        before = (at for at in reversed(range(place)) if calls[at].agent in (call.agent, parent))
        ends_s = [end_s for at in after if (end_s := calls[at].end_s) is not None]
        delay_s = max(0.0, call.at_s - max(ends_s)) if after and len(ends_s) == len(after) else None
        timed_from = None if after or not place else next(before, 0)
        yield call.turn._replace(after=after, timed_from=timed_from, delay_s=delay_s)


def _has_ended(earlier: _Call, call: _Call) -> bool:
    end_s = earlier.end_s
    if end_s is None and len(earlier.agent) > len(call.agent):
        end_s = earlier.agent_end_s
    return earlier.agent == call.agent if end_s is None else end_s <= call.at_s + _ROUNDING_S
