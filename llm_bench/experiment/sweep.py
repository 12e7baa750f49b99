"""From a config name and overrides to the launches of an experiment, in the order in which they run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llm_bench.config.hydra_api import Composer, plain_errors, written_keys
from llm_bench.config.limits import check_launches
from llm_bench.config.lookup import check_config_name
from llm_bench.config.options import flatten
from llm_bench.errors import UsageError
from llm_bench.experiment import by_device
from llm_bench.experiment.cases import LOOK_ALIKE, Cases, Planned
from llm_bench.experiment.command_line import config_flags, with_command
from llm_bench.experiment.progress import announce_left_out, announce_size
from llm_bench.launch.spawn import versions_in
from llm_bench.launch.spec import LaunchSpec


@dataclass(frozen=True)
class Sweep:
    name: str
    launches: list[LaunchSpec]
    overrides: dict[str, list[str]]  # for each run id, what a cluster's worker composes its config from
    cases: Cases
    batch_size: int | None  # the most launches that a cluster runs at once

    @classmethod
    def of(cls, cases: Cases, planned: Sequence[Planned]) -> Sweep:
        overrides = {launch.run_id: lines for launch, lines in planned}
        name = Path(cases.composer.config_name).stem
        return cls(name, [each.launch for each in planned], overrides, cases, cases.composer.batch_size)

    @property
    def composer(self) -> Composer:
        return self.cases.composer

    def run_by(self, arguments: Sequence[str]) -> Sweep:
        """The same, with each launch knowing the command that has these arguments."""
        return replace(self, launches=with_command(self.launches, arguments))


def open_config(config_name: str, config_dir: str | Path | None, overrides: Sequence[str]) -> Composer:
    check_config_name(config_name, config_dir)
    by_device.register()
    versions_in.cache_clear()  # a notebook may have changed its packages since its last experiment
    with plain_errors(overrides):
        return Composer(config_name, config_dir, overrides)


def compose(
    config_name: str,
    config_dir: str | Path | None,
    overrides: Sequence[str],
    multirun: bool,
    announce: bool = False,
) -> Sweep:
    """With `announce`, a large sweep says its size before it is composed."""
    composer = open_config(config_name, config_dir, overrides)
    with plain_errors(overrides):
        sweep = _expand(composer, multirun, announce)
    flags = ["-m"] if multirun and len(sweep.launches) > 1 else []
    return sweep.run_by([*flags, *config_flags(config_name, config_dir), *overrides])


def _refuse_lookalike(earlier: LaunchSpec, launch: LaunchSpec) -> None:
    """Two launches with one id are two spellings of one case, unless they differ in a secret."""
    if earlier.public == launch.public and earlier.config != launch.config:
        ours, theirs = flatten(launch.config), flatten(earlier.config)
        key = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
        raise UsageError(f"two cases differ only in a secret in {key}: {LOOK_ALIKE}")


def _expand(composer: Composer, multirun: bool, announce: bool) -> Sweep:
    axes = composer.axes(multirun)
    repeats = axes.pop("repeat", [""])  # with no override, the config's own value stands
    case_count = math.prod(map(len, axes.values()))
    check_launches(case_count * len(repeats), "the sweep")
    cases = Cases(composer, axes, multirun)
    if announce and not cases.mix.keys:
        announce_size(case_count * len(repeats), case_count)
    planned: dict[str, Planned] = {}  # by run id, so that two spellings of one case run once
    for repeat in repeats:  # the outer loop, so that drift hits every case alike
        for chosen in itertools.product(*axes.values()):
            new = cases.plan(chosen, repeat)
            _refuse_lookalike(planned.setdefault(new.launch.run_id, new).launch, new.launch)
    sweep = Sweep.of(cases, list(planned.values()))
    if announce and cases.mix.keys:  # only now is it known how many cases are left
        announce_size(len(planned), len(planned) // len(repeats))
        announce_left_out(cases.left_out)
    # A name with the time in it may change while the launches are composed. The first launch's is used.
    output_dir = str(written_keys(composer.master).get("output_dir"))
    has_time = any(part in output_dir for part in ("${now:", "${hydra:run.dir}", "${hydra:sweep.dir}"))
    if len({launch.output_dir for launch in sweep.launches}) > 1 and not has_time:
        raise UsageError("output_dir must be the same for every launch: a sweep is one experiment")
    for key in ("interleave", "resume"):
        if len({launch.config[key] for launch in sweep.launches}) > 1:
            raise UsageError(f"{key} cannot be swept or differ between cases: it says how the whole experiment runs")
    return sweep
