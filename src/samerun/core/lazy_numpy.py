"""NumPy, imported on first use. Importing it takes a fifth of a 2 GB diff, which usually needs none of it."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["np"]

if TYPE_CHECKING:
    import numpy as np
else:
    # Not importlib's LazyLoader, which before Python 3.12.3 is not safe between threads.
    class _LazyNumPy:
        def __getattr__(self, name):
            value = getattr(import_module("numpy"), name)
            setattr(self, name, value)
            return value

    np = _LazyNumPy()
