"""The parent tells a loaded child when to run its next trial."""

import contextlib
import itertools
import json
import time

import pandas as pd
import psutil
import pytest

from llm_bench.experiment.sweep import compose
from llm_bench.launch.parent import Launch, watch
from tests.helpers import QUIET, ROOT

KEYS = *QUIET, "scenario.batch_size=1", "scenario.warmup=1", "scenario.iterations=2", "workload.output_len=4"


def launch_of(folder, *overrides):
    (spec,) = compose("own_backend", ROOT / "examples", [*KEYS, *overrides], False).launches
    return Launch(spec, folder, take_turns=True)


def children():
    return [child for child in psutil.Process().children() if "llm_bench.launch.child" in child.cmdline()]


def windows(folder):
    """The start and end of each trial after the load, on the machine's clock."""
    origin = json.loads((folder / "run.json").read_text())["monotonic_origin_s"]
    trials = pd.read_csv(folder / "trials.csv").query("kind != 'load'")
    return [(origin + trial.start_s, origin + trial.end_s, folder.name) for trial in trials.itertuples()]


def test_two_loaded_launches_run_their_trials_in_the_order_that_the_parent_chooses(tmp_path):
    launches = {name: launch_of(tmp_path / name) for name in "ab"}
    announced = []
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(launch.running()) for launch in launches.values()]
        for name in "abbaab":
            watch(running)
            announced.append(launches[name].waiting.kind)
            launches[name].proceed()
        watch(running)
    assert announced == ["cold", "cold", "measure", "measure", "measure", "measure"]
    assert [launch.record.status for launch in running] == ["ok", "ok"]
    in_order = sorted(windows(tmp_path / "a") + windows(tmp_path / "b"))
    assert "".join(name for _, _, name in in_order) == "abbaab"
    assert all(end <= start for (_, end, _), (start, _, _) in itertools.pairwise(in_order))


def test_a_child_that_waits_for_longer_than_its_stall_limit_is_not_hung(tmp_path):
    with launch_of(tmp_path / "run", "limits.stall_s=2").running() as launch:
        watch([launch])
        time.sleep(2.2)
        while not launch.is_over:
            launch.proceed()
            watch([launch])
    assert launch.record.status == "ok"


def test_a_child_that_dies_while_it_waits_fails_when_its_turn_comes(tmp_path):
    with launch_of(tmp_path / "run").running() as launch:
        watch([launch])
        (child,) = children()
        child.kill()
        launch.proceed()
        watch([launch])
    assert launch.record.status == "failed" and "signal 9" in launch.record.error


def test_a_waiting_child_does_not_outlive_a_parent_that_gives_up(tmp_path):
    with pytest.raises(KeyboardInterrupt), launch_of(tmp_path / "run").running() as launch:
        watch([launch])
        (child,) = children()
        raise KeyboardInterrupt
    assert launch.record.status == "interrupted" and not child.is_running()
