"""Each turn starts on the same core, and nothing stays confined."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_bench.host.placement import Placement

WORKER = "import sys\nfor line in sys.stdin: print(sum(range(5_000_000)), flush=True)"


def test_the_busiest_thread_and_this_one_are_parted_only_inside_the_context():
    cores, placement = os.sched_getaffinity(0), Placement()
    if len(cores) < 2 or not placement._applies:
        pytest.skip("it needs several cores on one memory node")
    with subprocess.Popen([sys.executable, "-c", WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        with placement.on_usual_core():
            worker.stdin.write(b"\n")
            worker.stdin.flush()
            worker.stdout.readline()
        with placement.on_usual_core():
            assert (os.sched_getaffinity(worker.pid), os.sched_getaffinity(0)) == ({max(cores)}, cores - {max(cores)})
        assert os.sched_getaffinity(worker.pid) == os.sched_getaffinity(0) == cores


def test_a_thread_that_starts_inside_the_context_is_not_left_confined():
    cores, placement = os.sched_getaffinity(0), Placement()
    with ThreadPoolExecutor(1) as pool:
        with placement.on_usual_core():
            pass
        with placement.on_usual_core():
            pool.submit(int).result()
        assert pool.submit(os.sched_getaffinity, 0).result() == cores
