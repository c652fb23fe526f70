"""The versions and settings in force, whatever the framework."""

import os
import sys
from collections.abc import Iterable
from typing import Any

# Only variables about arithmetic are kept: others may hold secrets.
_SETTINGS = ("CUBLAS", "CUDA_", "CUDNN", "NCCL_", "NVTE_", "XLA_", "OMP_", "MKL_", "OPENBLAS_", "PYTHONHASHSEED")


def common_environment(libraries: Iterable[str]) -> dict[str, Any]:
    """With the version of each of these `libraries` that the job has imported."""
    found = {name: str(getattr(sys.modules[name], "__version__", "")) for name in libraries if name in sys.modules}
    found |= {"python": sys.version.split()[0], "machine": os.uname().machine}
    return found | {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
