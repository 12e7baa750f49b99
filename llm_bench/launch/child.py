"""The child's side of a launch: the process that holds the engine, runs the scenario and writes the raw tables.

Run as: python -m llm_bench.launch.child FD. The parent speaks on standard input, and the child answers on FD.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import msgspec

from llm_bench.analysis.metrics import catalog
from llm_bench.backends.base import Backend, EngineError
from llm_bench.bench import Bench, Context
from llm_bench.config.options import instantiate
from llm_bench.config.secrets import Redactor
from llm_bench.errors import Unsupported, UsageError, describe
from llm_bench.host import machine
from llm_bench.launch.diagnosis import DISK_FULL
from llm_bench.launch.link import PipeLink
from llm_bench.launch.messages import BackendMade, Ended, MayLoad, MetersOpen, ReadyToLoad
from llm_bench.launch.session import Session
from llm_bench.records import Footprint, ResetCache, Selector
from llm_bench.store.run_record import RunStatus, ScenarioMetrics
from llm_bench.store.writer import RunFiles

BackendMaker = Callable[[dict[str, Any]], Backend]
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def declared_metrics(scenario: type) -> ScenarioMetrics:
    """What a user's own scenario says of its metrics, for run.json. The analysis never imports a user's code.

    What it inherits from a packaged class is left out, so that a later release's choice applies to old results.
    """
    own_classes = [kind for kind in scenario.__mro__ if not kind.__module__.startswith("llm_bench.")]

    def declared(attribute: str) -> Any:
        return next((vars(kind)[attribute] for kind in own_classes if attribute in vars(kind)), ())

    found = {name: declared(f"{name}_metrics") for name in ("headline", "gated", "own")}
    try:
        metrics = msgspec.convert(msgspec.to_builtins(found, enc_hook=str), ScenarioMetrics)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{scenario.__name__} needs tuples of names in headline_metrics and gated_metrics, "
            f"and a tuple of Metric in own_metrics: {error}"
        ) from None
    for text in (*metrics.headline, *metrics.gated):
        name, stat = Selector.parse(text)
        metric = catalog.find(name, metrics.own)
        if metric is None:
            raise UsageError(f"{scenario.__name__} names the unknown metric {name}. Declare it in own_metrics.")
        if stat and stat not in metric.stats():
            raise UsageError(f"{scenario.__name__} names {text}, but {name} has only {', '.join(metric.stats())}")
    return metrics


def make_backend(node: dict[str, Any]) -> Backend:
    """The target is a backend, or options whose `create` gives one."""
    made = instantiate(node, "backend")
    backend = made.create() if hasattr(made, "create") else made
    if not isinstance(backend, Backend):
        raise UsageError(f"backend._target_={node['_target_']} must give an llm_bench.Backend")
    return backend


def _measure(link: PipeLink, backend: Backend) -> int:
    """Run the scenario, and return how many trials it stored."""
    order, config = link.order, link.order.config
    scenario = instantiate(config["scenario"], "scenario")
    workload = instantiate(config["workload"], "workload")
    workload.outline  # noqa: B018 - a bad file is refused before the meters open
    no_weights = bool(config["backend"].get("no_weights"))
    link.send(
        BackendMade(
            local=bool(backend.local),
            simulated=bool(backend.simulated),
            blocking=bool(backend.blocking),
            client_apart=bool(backend.client_apart),
            no_weights=no_weights,
            resets_cache=ResetCache in backend.commands,
            versions=machine.versions(),
            forecast=backend.forecast,
            scenario_metrics=declared_metrics(type(scenario)),
        )
    )
    meters = link.receive(MetersOpen)
    if order.take_turns and not getattr(scenario, "measures_in_rounds", False):
        obstacle = f"the {config['scenario']['name']} scenario cannot be cut into rounds"
        link.ask(ReadyToLoad(Footprint(obstacle=obstacle)), MayLoad)  # the parent ends the launch instead of answering
    context = Context(config["repeat"], no_weights, meters.energy_window_s, meters.idle_s)
    files = RunFiles(Path(order.folder), order.origin, scrub=Redactor(config).text)
    if backend.virtual:
        files.origin = backend.clock.now()
    Session(Bench(backend, workload, files, link, context, backend.clock)).run(scenario)
    return files.trials


def _failure(error: Exception) -> Ended:
    cause = describe(error)
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        cause = f"{DISK_FULL} ({error.strerror}). Make room, and run the same command to resume."
    return Ended(
        RunStatus.FAILED, cause, bad_input=isinstance(error, UsageError), engine_failed=isinstance(error, EngineError)
    )


def obey(link: PipeLink, make: BackendMaker = make_backend, stops_engine: bool = True) -> None:
    """Carry out the parent's order. The parent hears of the end before the engine is stopped, which may hang."""
    sys.path += [path for path in link.order.import_paths if path not in sys.path]
    with contextlib.ExitStack() as cleanup:
        try:
            backend = make(link.order.config["backend"])
            if stops_engine:
                cleanup.callback(backend.stop)
            ending = Ended(RunStatus.OK, trials=_measure(link, backend))
        except Unsupported as error:
            ending = Ended(RunStatus.UNSUPPORTED, str(error))
        except Exception as error:
            traceback.print_exc()
            sys.stderr.flush()
            ending = _failure(error)
        link.send(ending)


def _obey_further_orders(to_parent: IO[bytes]) -> None:
    """Each in a copy of this process, which has imported vLLM and read the model. A copy needs no tidying up."""
    gc.freeze()
    while True:
        link = PipeLink(sys.stdin.buffer, to_parent)
        if not (pid := os.fork()):
            obey(link, stops_engine=False)
            os._exit(0)
        if os.waitpid(pid, 0)[1]:
            os._exit(1)


def main() -> None:
    to_parent = os.fdopen(int(sys.argv[1]), "wb")
    os.set_inheritable(to_parent.fileno(), False)
    obey(link := PipeLink(sys.stdin.buffer, to_parent))
    if link.is_one_of_many:
        _obey_further_orders(to_parent)
    sys.stdout.flush()
    os._exit(0)  # an engine's threads can keep an interpreter from ending


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    from llm_bench.backends.vllm.importing import import_quickly_if_asked

    import_quickly_if_asked()
