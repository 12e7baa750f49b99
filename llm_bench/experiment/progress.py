"""Progress on standard error: a few lines for each launch, and a status that is live on a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from llm_bench.experiment.screen import Screen
from llm_bench.launch import messages
from llm_bench.launch.parent import Listener
from llm_bench.launch.spec import LaunchSpec
from llm_bench.load.tally import LiveStats
from llm_bench.records import TrialKind, now
from llm_bench.records.clock import show_duration
from llm_bench.records.words import counted
from llm_bench.reporting.numbers import show
from llm_bench.store.run_record import RunRecord, RunStatus

_STAGE_WORDS = {TrialKind.LOAD: "loading", TrialKind.MEASURE: "measuring", TrialKind.WARMUP: "warming up"}
_REDRAW_S = 0.5
_LOG_S = 30.0
_LARGE_SWEEP = 10  # launches


def _figures(stats: LiveStats) -> list[str]:
    words = [f"{stats.failed:,} failed"]
    if stats.tokens_per_s is not None:
        words.append(show(stats.tokens_per_s, "tokens/s"))
    for name, seconds in (("TTFT", stats.ttft_s), ("TPOT", stats.tpot_s)):
        if seconds is not None:
            words.append(f"{name} {show(seconds, 's')}")
    return words


class LaunchStatus:
    """What a launch is doing, as its messages tell it. `name` tells it from the launches that it takes turns with."""

    def __init__(self, name: str = "") -> None:
        self._name = name
        self._stage = messages.Stage(TrialKind.LOAD)
        self._began = self._trial_began = now()  # of the stage, and of its latest trial
        self._done = 0
        self.phase = ""  # of the start
        self._stats: LiveStats | None = None
        self._result: messages.Measured | None = None  # of a point that may get more trials

    def follow(self, message: messages.FromChild) -> str | None:
        """Returns the line of a point that has just finished, if any has."""
        finished = None
        match message:
            case messages.Stage():
                if (message.stage, message.label) != (self._stage.stage, self._stage.label):
                    finished = self.finished_point()
                    self._began, self._stats = now(), None
                self.phase = ""
                self._stage, self._done, self._trial_began = message, message.done, now()
            case messages.Progress(done) if done is not None:
                self._done = self._stage.done + done
            case messages.StatsUpdate(stats):
                self._stats = stats
            case messages.Measured():
                self._result, self._stats, self._done = message, message.stats, message.stats.requests
            case messages.Started():
                self.phase = ""
            case messages.Ended():
                finished = self.finished_point()
        return finished

    def finished_point(self) -> str | None:
        result, self._result = self._result, None
        if result is None or not result.stats.requests:
            return None
        stats = result.stats
        words = [counted(stats.requests, "request"), *_figures(stats)]
        if not stats.is_exact:
            words[-1] += " (medians of a sample)"
        remark = f"{result.remark}; " if result.remark else ""
        return f"  {self._subject('') or 'measured'}: {remark}{', '.join(words)}"

    def skip(self, seconds: float) -> None:
        """The launch has stood still for this long."""
        self._began += seconds
        self._trial_began += seconds

    def _subject(self, doing: str) -> str:
        return " ".join(filter(None, [self._name, doing, self._stage.label]))

    def _seconds_left(self) -> float | None:
        """Whichever of the stage's limits comes first."""
        stage, left_s = self._stage, []
        if stage.duration_s is not None:
            left_s.append(max(0.0, stage.duration_s - (now() - self._trial_began)))
        if stage.total and self._done and not (stage.duration_s and stage.is_timed):
            left_s.append((now() - self._began) * max(0, stage.total - self._done) / self._done)
        return min(left_s, default=None)

    def parts(self) -> list[str]:
        """What it does, how far it has come, and its latest figures if it has any."""
        stage = self._stage
        doing = self._subject(_STAGE_WORDS.get(stage.stage, stage.stage))  # type: ignore[call-overload]
        so_far = f"{show_duration(now() - self._began)} so far"
        if stage.stage == TrialKind.LOAD:
            return [doing, ", ".join(filter(None, [self.phase, so_far]))]
        count = f"{self._done:,} of {stage.total:,} done" if stage.total else f"{self._done:,} done"
        left_s = self._seconds_left()
        progress = f"{count}, {so_far if left_s is None else f'{show_duration(left_s)} left'}"
        return [doing, progress, ", ".join(_figures(self._stats))] if self._stats else [doing, progress]


def announce_size(launches: int, cases: int) -> None:
    """Composing and checking a large sweep takes a while, and its size may be a slip."""
    if launches >= _LARGE_SWEEP:
        Screen().say(f"This sweep is {launches:,} launches of {counted(cases, 'case')}.")


def announce_left_out(keys: Mapping[str, Iterable[str]]) -> None:
    for choice, names in keys.items():
        Screen().say(f"{choice} does not have {', '.join(names)}, which only the other cases get.")


class _Follower(Listener):
    def __init__(self, display: ProgressDisplay, status: LaunchStatus) -> None:
        self._display, self._status = display, status

    def on_message(self, message: messages.FromChild) -> None:
        if isinstance(message, messages.Warn):
            self._display.say(f"warning: {message.text}" if message.is_warning else f"  {message.text}")
        if line := self._status.follow(message):
            self._display.say(line)
        if isinstance(message, messages.Stage):
            self._display.status = self._status

    def on_phase(self, phase: str) -> None:
        self._status.phase = phase

    def on_tick(self) -> None:
        self._display.refresh()

    def on_resume(self, suspended_s: float) -> None:
        self._status.skip(suspended_s)
        self._display.screen.forget_status()


class ProgressDisplay:
    """`total` counts the launches, if that is known. A command that ends by printing the failures needs no `causes`."""

    def __init__(self, total: int | None, quiet: bool, causes: bool = True) -> None:
        self._total, self.is_quiet, self._causes = total, quiet, causes
        self.screen = Screen()
        self.status: LaunchStatus | None = None  # of the launch whose turn it is
        self._period_s = _REDRAW_S if self.screen.is_terminal else _LOG_S
        self._began = self._shown = now()
        self._begun = 0

    def say(self, text: str) -> None:
        if not self.is_quiet:
            self.screen.say(text)

    def begin(self, specs: Sequence[LaunchSpec]) -> None:
        """One launch, or several that take turns."""
        place = f"{self._begun + 1}" if len(specs) == 1 else f"{self._begun + 1}-{self._begun + len(specs)}"
        of_total = f"/{self._total}" if self._total else ""
        self.say(
            f"[{place}{of_total}] {', '.join(spec.label for spec in specs)} repeat={specs[0].repeat}{self._left()}"
        )
        self._begun += len(specs)
        self._shown = now()

    def _left(self) -> str:
        if not (self._total and self._begun):
            return ""
        return f" (about {show_duration((now() - self._began) * (self._total / self._begun - 1))} left in all)"

    def follow(self, name: str = "") -> Listener:
        """For one launch. It needs a `name` if it takes turns with others."""
        self.status = LaunchStatus(name)
        return _Follower(self, self.status)

    def refresh(self) -> None:
        if self.is_quiet or self.status is None or now() - self._shown < self._period_s:
            return
        self._shown = now()
        doing, *rest = self.status.parts()
        if not self.screen.is_terminal:
            self.say(f"  {doing}: {', '.join(rest)}")
            return
        self.screen.show_status([f"  {doing}", *(f"    {part}" for part in rest)])

    def clear_status(self) -> None:
        self.status = None
        self.screen.clear_status()

    def take_back(self, launches: int, why: str) -> None:
        """These launches begin again."""
        self._begun -= launches
        self.say(f"warning: {why}")

    def loaded(self, seconds: float) -> None:
        self.say(f"  loaded after {seconds:.0f} s, and now taking turns")

    def end(self, records: Sequence[RunRecord]) -> None:
        if self._total == 1 and records[0].bad_input:  # that becomes the command's own error
            return
        if all(record.status == RunStatus.OK for record in records):
            self.say(f"  ok after {max(map(_seconds, records)):.0f} s")
            return
        for record in records:
            who = f"{record.label}: " if len(records) > 1 else ""
            cause = f": {record.error}" if record.error and self._causes else ""
            self.say(f"  {who}{record.status} after {_seconds(record):.0f} s{cause}")


def _seconds(record: RunRecord) -> float:
    assert record.ended_at
    return record.ended_at - record.started_at
