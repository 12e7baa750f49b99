"""One run, in a process of its own. Orders come on standard input, and events go back on a pipe."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llm_bench.backends.base import Backend, EngineError
from llm_bench.bench import Bench, Context
from llm_bench.config.options import instantiate
from llm_bench.config.secrets import Redactor
from llm_bench.errors import Unsupported, UsageError, describe
from llm_bench.host import machine
from llm_bench.store.writer import RunFiles


def make_backend(node: dict[str, Any]) -> Backend:
    made = instantiate(node, "backend")
    backend = made.create() if hasattr(made, "create") else made
    if not isinstance(backend, Backend):
        raise UsageError(f"backend._target_={node['_target_']} must give an llm_bench.Backend")
    return backend


def _caveats(bench: Bench, config: dict[str, Any]) -> None:
    for caveat in bench.backend.caveats():
        bench.finding(*caveat)
        bench.emit("warn", text=caveat.detail)
    if bench.backend.simulated:
        bench.finding(
            "simulated", "info", "the device is simulated: the figures show the engine's own cost, and no model's"
        )
    elif bench.context.no_weights:
        detail = "the weights are random: load time, expert routing and speculative acceptance are not a real model's"
        bench.finding("no_weights", "warning" if bench.backend.speculative else "info", detail)


def run(order: dict[str, Any], emit: Callable[..., None], cleanup: contextlib.ExitStack) -> int:
    config = order["config"]
    sys.path += order["import_paths"]
    backend = make_backend(config["backend"])
    cleanup.callback(backend.stop)
    scenario, workload = instantiate(config["scenario"], "scenario"), instantiate(config["workload"], "workload")
    workload.read()
    no_weights = bool(config["backend"].get("no_weights"))
    traits = {name: getattr(backend, name) for name in ("local", "simulated", "blocking")}
    emit(
        "backend",
        **traits,
        client_apart=backend.client_apart,
        no_weights=no_weights,
        versions=machine.versions(),
    )
    meters = json.loads(sys.stdin.readline())  # the parent has opened its meters
    files = RunFiles(Path(order["folder"]), order["origin"], Redactor(config).text)
    bench = Bench(backend, workload, files, emit, Context(config["repeat"], no_weights, **meters))
    _caveats(bench, config)
    scenario.run(bench)
    return files.trials


def main() -> None:
    pipe = os.fdopen(int(sys.argv[1]), "w", buffering=1)
    os.set_inheritable(pipe.fileno(), False)

    def emit(event: str, **fields: Any) -> None:
        pipe.write(json.dumps([event, fields], default=str) + "\n")

    order = json.loads(sys.stdin.readline())
    with contextlib.ExitStack() as cleanup:
        try:
            emit("end", status="ok", trials=run(order, emit, cleanup))
        except Unsupported as error:
            emit("end", status="unsupported", error=str(error))
        except Exception as error:
            traceback.print_exc()
            sys.stderr.flush()
            cause = describe(error)
            if isinstance(error, OSError) and error.errno in (27, 28, 122):  # too large, no space, over quota
                cause = f"the disk is full ({error.strerror}). Make room, and run the same command to resume."
            emit(
                "end",
                status="failed",
                error=cause,
                usage=isinstance(error, UsageError),
                engine=isinstance(error, EngineError),
            )
    sys.stdout.flush()
    os._exit(0)  # an engine's threads can keep an interpreter from ending


if __name__ == "__main__":
    main()
