"""Makes the next start of the engine a cold one."""

from __future__ import annotations

import contextlib
import os
import sys

from llm_bench.bench import Bench

_CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def empty_caches(bench: Bench) -> None:
    """The launch gets new compile caches, and its weights leave the page cache."""
    os.environ.update({name: str(bench.scratch / name.lower()) for name in _CACHES})
    folder = bench.model.folder
    in_folder = [*folder.glob("*.safetensors"), *folder.glob("*.bin")] if folder else []
    if sys.platform == "linux":
        for path in (*in_folder, *bench.backend.other_weight_files()):
            with path.open("rb") as file:
                with contextlib.suppress(OSError):  # a read-only file system may refuse
                    os.fsync(file.fileno())  # a file that has just been downloaded stays cached until it is written
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
