"""One vLLM API server. Its arguments arrive as JSON on standard input, so none is lost to a flag or shown by `ps`."""

from __future__ import annotations

import json
import os
import sys

from llm_bench.backends.vllm.compat import server_arguments
from llm_bench.backends.vllm.spec import IMPORTED_ENV
from llm_bench.config.options import refuse_unknown
from llm_bench.errors import UsageError
from llm_bench.records import now


def main() -> None:
    order = json.load(sys.stdin)
    if order["cores"] and sys.platform == "linux":
        os.sched_setaffinity(0, order["cores"])
    import uvloop
    from vllm.entrypoints.launchers.api_server.entry import run_server
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    arguments = server_arguments()
    os.environ[IMPORTED_ENV] = repr(now())
    args = arguments.make_arg_parser(FlexibleArgumentParser()).parse_args([])
    try:
        refuse_unknown(order["args"], vars(args), "backend.engine_args.")
    except UsageError as error:
        sys.exit(f"UsageError: {error}")
    vars(args).update(order["args"])
    arguments.validate_parsed_serve_args(args)
    uvloop.run(run_server(args))


if __name__ == "__main__":
    main()
