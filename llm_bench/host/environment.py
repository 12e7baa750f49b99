"""The environment variables that change how fast an engine runs."""

from __future__ import annotations

import os
import re

_PREFIXES = (
    "VLLM_", "TORCH", "PYTORCH_", "ATEN_", "TRITON_", "FLASHINFER_", "FLASH_ATTENTION_",
    "CUDA_", "CUBLAS", "CUDNN_", "NCCL_", "NVIDIA_TF32_", "HIP_", "HSA_",
    "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "RAYON_", "TOKENIZERS_",
    "LD_PRELOAD", "MALLOC_", "TCMALLOC_", "GLIBC_TUNABLES", "PYTHONMALLOC", "PYTHONOPTIMIZE",
)  # fmt: skip
# These say where things are. A cluster's scheduler sets them anew for each job.
_PLACE = re.compile(r"_(VISIBLE_DEVICES|DIR|ROOT|CACHE_PATH|HOME|IP|PORT|NO_USAGE_STATS|DO_NOT_TRACK)$")


def engine_variables() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(_PREFIXES)}


def names_a_place(variable: str) -> bool:
    return bool(_PLACE.search(variable))
