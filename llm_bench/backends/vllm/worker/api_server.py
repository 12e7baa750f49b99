"""One `vllm serve`. Its arguments arrive as JSON on standard input, so none is lost to a flag or shown by `ps`."""

from __future__ import annotations

import json
import os
import sys

from llm_bench.backends.vllm import arguments
from llm_bench.backends.vllm.importing import import_quickly_if_asked
from llm_bench.backends.vllm.spec import IMPORTED_ENV
from llm_bench.errors import UsageError
from llm_bench.records import now
from llm_bench.records.phases import announce_phase


def main() -> None:
    order = json.load(sys.stdin)
    if order["cores"] and sys.platform == "linux":
        os.sched_setaffinity(0, order["cores"])
    import_quickly_if_asked("vllm.entrypoints.cli.serve")
    from vllm.entrypoints.cli.serve import ServeSubcommand

    os.environ[IMPORTED_ENV] = repr(now())
    announce_phase("starting the engine's processes")
    try:
        args = arguments.for_server(order["args"])
    except UsageError as error:
        sys.exit(f"UsageError: {error}")
    ServeSubcommand.cmd(args)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    import_quickly_if_asked()
