"""Stores interleaved experiments whose every trial has a given length."""

import dataclasses
from array import array

import llm_bench
from llm_bench.launch.messages import Ended
from llm_bench.launch.recorder import Recorder
from llm_bench.records import Done, Fact, Reading, Reply, Window
from llm_bench.store.manifest import Manifest
from llm_bench.store.run_record import Interleaving, RunStatus
from tests.helpers import spec_of


def batch_of_one(number, seconds, fails):
    """Two tokens, of which the first comes half-way."""
    start = 100.0 * (number + 1)
    reply = Reply(number, start, start + seconds, prompt_tokens=8, status="error" if fails else "ok")
    reply.times, reply.counts = array("d", [start + seconds / 2, start + seconds]), array("I", [1, 1])
    return Window(start, start + seconds, "batch", done=[Done(reply, start)], round=number)


def stored_rounds(folder, cases, *, busy=False, failing=(), together=True):
    """`cases` has, for each label, each launch's trial lengths: a list, or a dict of lists by batch size."""
    spec, run_ids = spec_of(), []
    for label, launches in cases.items():
        for repeat, points in enumerate(launches):
            run_ids.append(f"{label}-{repeat}")
            recorder = Recorder(
                dataclasses.replace(spec.repeated(repeat), swept=("side",)), folder / "runs" / run_ids[-1]
            )
            record, files = recorder.record, recorder.files
            record.label = record.variant_id = record.config["side"] = label
            record.interleaving = Interleaving(str(repeat), len(cases)) if together else None
            files.origin = 0
            recorder.create()
            files.add_trial("load", {}, Window(0, 5), [Fact("load_time", "s", 5.0 + repeat + len(label))])
            for size, lengths in (points if isinstance(points, dict) else {1: points}).items():
                for seconds in lengths:
                    fails = label in failing and files.trials == 1
                    files.add_trial("measure", {"batch_size": size}, batch_of_one(files.trials, seconds, fails))
            if busy:
                files.add_samples([Reading(200.5, "other_cpu", float(record.hardware.cpu_count))])
            recorder.ended(Ended(RunStatus.OK, trials=files.trials))
    Manifest(id="x", runs=run_ids).write(folder)
    return llm_bench.read(folder)


def launches(factor, offsets=(1.0, 1.004, 0.996, 1.0), rounds=(1.0, 2.0, 1.5)):
    return [[factor * offset * seconds for seconds in rounds] for offset in offsets]


BASE = launches(1.0, offsets=[1.0] * 4)
