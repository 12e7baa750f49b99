"""What a bisection is asked: its values, and the config and criteria of its gates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import msgspec

from llm_bench.config.hydra_api import plain_errors, written_keys
from llm_bench.config.hydra_grammar import parsed_override
from llm_bench.config.identity import digest
from llm_bench.config.options import flatten
from llm_bench.config.overrides import in_full, is_quoted, items_of, key_of, spelled, value_of
from llm_bench.config.secrets import ENVIRONMENT, Redactor
from llm_bench.errors import UsageError
from llm_bench.experiment.sweep import Cases, Sweep, compose, open_config
from llm_bench.launch.spawn import versions_in
from llm_bench.store.layout import BISECTION
from llm_bench.store.manifest import Criteria
from llm_bench.workflows.gate.bisect.building import check_command
from llm_bench.workflows.gate.bisect.state import read_bisect_record
from llm_bench.workflows.gate.run import Gate, check_budget, check_metrics, compose_gate

_OF_THE_FOLDER = ("output_dir", "resume")


class BisectPlan:
    """`values` is KEY=V1,...,VN. All that can be checked before anything is built is checked here."""

    def __init__(
        self,
        values: str,
        config_name: str,
        config_dir: str | Path | None,
        overrides: Sequence[str],
        criteria: Criteria,
        budget_s: float,
        prepare: str | None,
    ) -> None:
        self.key, self.criteria, self.budget_s, self.prepare = in_full(key_of(values)), criteria, budget_s, prepare
        self._config = config_name, config_dir
        self._overrides = [line for line in overrides if key_of(line) not in _OF_THE_FOLDER]
        check_budget(budget_s)
        if not (self.key and value_of(values)):
            raise UsageError("bisect needs KEY=V1,V2,...,VN first, with the good value first and the bad one last")
        if self.key in ("repeat", *_OF_THE_FOLDER, *map(key_of, overrides)):
            raise UsageError(f"the values of a bisection cannot be those of {self.key}, or it is given twice")
        lines = [*overrides, f"{self.key}={value_of(values)}"]
        composer = open_config(config_name, config_dir, lines)
        with plain_errors(lines):
            axes = composer.axes(multirun=True)
            axes.pop("repeat", None)
            self._read_values(value_of(values), axes[self.key])
            cases = Cases(composer, axes, multirun=True)
            if others := set(cases.swept) - {self.key}:
                raise UsageError(f"bisect follows one case, so {min(others)} cannot have several values too")
            first, last = (cases.keys([own[end] for own in axes.values()]) for end in (0, -1))
            written = {key: each for key, each in written_keys(composer.master).items() if key not in _OF_THE_FOLDER}
        if prepare is not None:
            check_command(prepare, self.values)
        self._refuse_alike(flatten(first), flatten(last))
        self.variables, self.resume, self._output_dir = cases.variables, first.get("resume", True), first["output_dir"]
        self.redactor = Redactor({**first, "prepare": {"command": prepare}, "values": self.values})
        self.names = [self.redactor.text(str(self.redactor.tree(value, self.key))) for value in self.values]
        asked = [self.key, self.names, self.redactor.config(written), msgspec.to_builtins(criteria)]
        self.question, self._name = digest(asked), Path(composer.config_name).stem
        if self.key != "workload.path":  # that file, like the environment, may be yet to be built
            check_metrics(self.sweep(0, "backend.python=null").launches[0], criteria)

    def _read_values(self, typed: str, lines: Sequence[str]) -> None:
        """As they were typed, where Hydra would make 0.1 of the version 0.10."""
        items = [each.strip() for each in items_of(typed)]
        self._spellings = items or list(map(value_of, lines))
        parsed = [parsed_override(line).value() for line in lines]
        self.values = [each if isinstance(each, str) else spelled(each) for each in parsed]
        for place, item in enumerate(items):
            if not is_quoted(item):
                self.values[place] = item
        if {"", "..."} & set(self.values):
            raise UsageError(f"bisect needs every value of {self.key} written out, but one is empty or ...")
        if len(self.values) < 2 or min(len(set(self.values)), len(set(lines))) < len(self.values):
            raise UsageError(f"bisect needs two or more values of {self.key}, and each only once")
        if math.inf in parsed and (text := self.values[parsed.index(math.inf)]) != "inf":
            raise UsageError(f"Hydra reads {text} as a number. Quote it, as in \"{self.key}='{text}',...\".")

    def _refuse_alike(self, first: dict[str, object], last: dict[str, object]) -> None:
        """The two sides of a gate are loaded together, so a build cannot replace the one before it."""
        differing = (key for key in first | last if first.get(key) != last.get(key))
        if all(key.startswith(("tags.", ENVIRONMENT)) for key in differing):
            raise UsageError(
                f"the values of {self.key} change nothing that runs. Build each value into a place of its own, and "
                f"name that, as in 'backend.python=envs/${{{self.key}}}/bin/python'."
            )

    def sweep(self, place: int, *more: str) -> Sweep:
        return compose(*self._config, [*self._overrides, f"{self.key}={self._spellings[place]}", *more], multirun=True)

    def why_unusable(self, place: int) -> str:
        """Once it has been built."""
        try:
            versions_in(self.sweep(place).launches[0].python)
        except UsageError as error:
            return str(error)
        return ""

    def gate(self, base: int, candidate: int, criteria: Criteria, folder: Path) -> Gate:
        sides = f"{self.key}={self._spellings[base]},{self._spellings[candidate]}"
        overrides = [*self._overrides, f"output_dir={spelled(folder)}"]
        return compose_gate(sides, *self._config, overrides, criteria, self.budget_s)

    def folder(self) -> Path:
        """By default that of an unfinished search with the same question, or else a new one."""
        if self._output_dir:
            return Path(self._output_dir).expanduser()
        numbered = (Path("results", f"{self._name}-bisect-{self.question[:8]}-{each}") for each in itertools.count(1))
        return next(
            each for each in numbered if not (each / BISECTION).exists() or not read_bisect_record(each).is_finished
        )
