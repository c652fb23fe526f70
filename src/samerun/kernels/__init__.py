"""The hot loops. Each C file has a Python file of its name, with the NumPy twin that the tests hold it against.

The twin of pickle_steps.c is the pickle machine in `formats`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from types import ModuleType

    native: ModuleType | None

try:
    from samerun.kernels import _native as native
except ImportError:
    native = None


def describe() -> str:
    return "C kernel" if native else "NumPy kernel: install again with a C compiler for full speed"
