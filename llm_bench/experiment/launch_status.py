"""What a launch is doing at the moment, as its messages tell it, and in words."""

from __future__ import annotations

from llm_bench.launch import messages
from llm_bench.load.tally import Standing
from llm_bench.records import TrialKind, now
from llm_bench.records.clock import show_duration
from llm_bench.reporting.numbers import show

_STAGE_WORDS = {TrialKind.LOAD: "loading", TrialKind.MEASURE: "measuring", TrialKind.WARMUP: "warming up"}


def _figures(standing: Standing) -> list[str]:
    words = [f"{standing.failed:,} failed"]
    if standing.tokens_per_s is not None:
        words.append(show(standing.tokens_per_s, "tokens/s"))
    for name, seconds in (("TTFT", standing.ttft_s), ("TPOT", standing.tpot_s)):
        if seconds is not None:
            words.append(f"{name} {show(seconds, 's')}")
    return words


class LaunchStatus:
    """`name` tells it from the launches that it takes turns with."""

    def __init__(self, name: str = "") -> None:
        self._name = name
        self._stage = messages.Stage(TrialKind.LOAD)
        self._began = self._trial_began = now()  # of the stage, and of its latest trial
        self._done = 0
        self._standing: Standing | None = None
        self._result: messages.Measured | None = None  # of a point that may get more trials

    def follow(self, message: messages.FromChild) -> str | None:
        """Returns the line of a point that has just finished, if any has."""
        finished = None
        match message:
            case messages.Stage():
                if (message.stage, message.label) != (self._stage.stage, self._stage.label):
                    finished = self.finished_point()
                    self._began, self._standing = now(), None
                self._stage, self._done, self._trial_began = message, message.done, now()
            case messages.Progress(done) if done is not None:
                self._done = self._stage.done + done
            case messages.Lately(standing):
                self._standing = standing
            case messages.Measured():
                self._result, self._standing, self._done = message, message.standing, message.standing.requests
            case messages.Ended():
                finished = self.finished_point()
        return finished

    def finished_point(self) -> str | None:
        result, self._result = self._result, None
        if result is None or not result.standing.requests:
            return None
        standing = result.standing
        words = [f"{standing.requests:,} request(s)", *_figures(standing)]
        if not standing.is_exact:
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
            return [doing, so_far]
        count = f"{self._done:,} of {stage.total:,} done" if stage.total else f"{self._done:,} done"
        left_s = self._seconds_left()
        progress = f"{count}, {so_far if left_s is None else f'{show_duration(left_s)} left'}"
        return [doing, progress, ", ".join(_figures(self._standing))] if self._standing else [doing, progress]
