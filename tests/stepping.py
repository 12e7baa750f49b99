"""An engine that batches in steps on a virtual clock, and records them. Every time follows from its constants."""

import math
from dataclasses import dataclass

import numpy as np

import llm_bench
from llm_bench import Reply
from llm_bench.records.steps import EVENT_FIELDS, STEP_FIELDS, Event, StepBatch
from llm_bench.store.layout import stored_run_ids
from llm_bench.store.manifest import Manifest
from tests.helpers import in_process
from tests.virtual import VirtualEngine


@dataclass
class Seat:
    job: object
    reply: Reply
    reached: float
    computed: int = 0
    is_prefilled: bool = False
    was_preempted: bool = False


@dataclass
class Stepping(VirtualEngine):
    """A step takes `step_s`, and `token_s` for each token that it prefills. Then `gap_s` passes."""

    step_s: float = 0.01
    token_s: float = 0.001
    gap_s: float = 0.0
    way_in_s: float = 0.0
    way_out_s: float = 0.0
    seats: int = 100
    budget: int = 10_000
    cached: int = 0  # of each prompt's tokens
    blocks: int = 1000
    preempts_at: int | None = None  # the last request, in the step that would give it a token after so many

    def __post_init__(self):
        VirtualEngine.__init__(self)
        self.waiting, self.seated, self.step, self.steps_made, self.last_end = [], [], None, 0, -math.inf
        self.rows = [], []

    def start(self):
        return {"max_num_seqs": self.seats, "max_num_batched_tokens": self.budget, "kv_cache_blocks": self.blocks}

    def steps(self):
        rows, self.rows = self.rows, ([], [])
        widths = len(STEP_FIELDS), len(EVENT_FIELDS)
        return StepBatch(*(np.array(own, float).reshape(-1, width) for own, width in zip(rows, widths, strict=True)))

    def note(self, seat, event, time, tokens=0):
        self.rows[1].append((0, seat.reply.id, 0, event, time, tokens))

    def submit(self, id, job):
        reply = Reply(id, sent=self.time, prompt_tokens=len(job.prompt))
        self.waiting.append(Seat(job, reply, self.time + self.way_in_s, self.cached))

    def begin(self, start):
        preempted = [each for each in self.seated[-1:] if len(each.reply.times) == self.preempts_at and self.seated[1:]]
        preempted = [each for each in preempted if not each.was_preempted]
        for seat in preempted:
            self.note(seat, Event.PREEMPTED, start)
            self.waiting.insert(0, self.seated.pop())
            seat.computed, seat.is_prefilled, seat.was_preempted = 0, False, True
        has_waited = bool(self.seated) or self.waiting[0].reached <= self.last_end
        chunks, left = {}, self.budget - sum(seat.is_prefilled for seat in self.seated)
        ready = [] if preempted else [seat for seat in self.waiting if seat.reached <= start]
        for seat in [each for each in self.seated if not each.is_prefilled] + ready[: self.seats - len(self.seated)]:
            needed = len(seat.job.prompt) + len(seat.reply.times) - seat.computed
            if left and seat in self.waiting:
                self.seated.append(self.waiting.pop(0))
                if not seat.reply.times:
                    self.note(seat, Event.REACHED, seat.reached, len(seat.job.prompt))
                self.note(seat, Event.SCHEDULED, start, needed)
            if left:
                chunks[seat.reply.id] = min(left, needed)
                left -= chunks[seat.reply.id]
        decoding, tokens = sum(seat.is_prefilled for seat in self.seated), sum(chunks.values())
        model_s, gap_s = self.step_s + tokens * self.token_s, start - self.last_end if has_waited else math.nan
        state = len(self.seated), len(self.waiting), len(preempted), 1.0 if preempted else 0.1
        shape = len(chunks), tokens, 0, decoding, decoding, 0
        self.rows[0].append((0, self.steps_made, start, *shape, model_s, gap_s, 0, *state))
        self.step, self.steps_made = (start + model_s, chunks), self.steps_made + 1

    def end_step(self):
        (end, chunks), self.step = self.step, None
        self.last_end = end
        for seat in list(self.seated):
            reply = seat.reply
            seat.computed += chunks.get(reply.id, 0)
            if not seat.is_prefilled and seat.computed >= len(seat.job.prompt) + len(reply.times):
                seat.is_prefilled = True
                self.note(seat, Event.PREFILLED, end)
            if seat.is_prefilled:
                reply.times.append(end + self.way_out_s)
                reply.counts.append(1)
            if len(reply.times) == seat.job.output_len:
                self.seated.remove(seat)
                self.note(seat, Event.FINISHED, end)
                reply.status, reply.done = "ok", reply.times[-1]
                self.finished.append(reply)

    def poll(self, until):
        while True:
            wanted = -math.inf if self.seated else self.waiting[0].reached if self.waiting else math.inf
            next_at = self.step[0] if self.step else max(wanted, self.last_end + self.gap_s)
            arrives = self.finished[0].done if self.finished else math.inf
            self.time = max(self.time, min(next_at, arrives, until))
            if arrives <= self.time or until < next_at:
                replies = [reply for reply in self.finished if reply.done <= self.time]
                del self.finished[: len(replies)]
                return replies
            self.end_step() if self.step else self.begin(next_at)


def stepped(folder, engines, *keys, key="backend.engine_args.seed", repeats=3):
    """`engines` has the constants of each value of the swept key. Each repeat's steps take a little longer."""
    order = []
    for repeat in range(repeats):
        for value, constants in engines.items():
            engine = Stepping(**constants)
            engine.step_s *= 1 + 0.002 * repeat
            in_process(folder, *keys, f"{key}={value}", f"repeat={repeat}", backend=engine, swept=[key])
            order += set(stored_run_ids(folder)) - set(order)
    Manifest(id="x", runs=order).write(folder)
    return llm_bench.read(folder)
