"""What differs in the stored files of earlier releases. docs/results.md lists the formats."""

# The workloads' classes, as the configs in raw files of version 1 name them.
_TARGETS = {
    "llm_bench.load.file.File": "llm_bench.workloads.file.File",
    "llm_bench.load.synthetic.Synthetic": "llm_bench.workloads.synthetic.Synthetic",
}


def current_target(target: str) -> str:
    return _TARGETS.get(target, target)
