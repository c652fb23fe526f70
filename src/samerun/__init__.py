"""Is it the same run? The names in `__all__`, `samerun.torch` and `samerun.testing` are the public interface."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from samerun.core.version import VERSION

if TYPE_CHECKING:
    from samerun.checks.baseline import baseline
    from samerun.checks.diff import diff
    from samerun.checks.gate import gate
    from samerun.checks.latest import latest
    from samerun.checks.locate import locate
    from samerun.checks.match import match
    from samerun.checks.metrics import metrics
    from samerun.checks.repeat import repeat
    from samerun.checks.resume import resume
    from samerun.checks.roundtrip import roundtrip
    from samerun.checks.seal import seal
    from samerun.checks.show import show
    from samerun.checks.validate import validate
    from samerun.checks.verify import verify
    from samerun.core.errors import SamerunError
    from samerun.core.report import Finding, Report
    from samerun.formats import open_checkpoint
    from samerun.probe.determinism import deterministic

__version__ = VERSION
__all__ = [
    "Finding",
    "Report",
    "SamerunError",
    "baseline",
    "deterministic",
    "diff",
    "gate",
    "latest",
    "locate",
    "match",
    "metrics",
    "open_checkpoint",
    "repeat",
    "resume",
    "roundtrip",
    "seal",
    "show",
    "validate",
    "verify",
]

# Names load on first use, so that `samerun --help` and pytest's start-up import no NumPy.
_HOMES = {
    "Finding": "core.report",
    "Report": "core.report",
    "SamerunError": "core.errors",
    "deterministic": "probe.determinism",
    "open_checkpoint": "formats",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("torch", "testing"):
            return import_module(f"samerun.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'samerun' has no attribute {name!r}")
        return getattr(import_module("samerun." + _HOMES.get(name, f"checks.{name}")), name)

    def __dir__():
        return [*__all__, "testing", "torch"]

    class _Package(ModuleType):
        def __setattr__(self, name, value):
            # Importing the package `samerun.resume` would otherwise put it in place of the function of that name.
            if not (name in __all__ and isinstance(value, ModuleType)):
                super().__setattr__(name, value)

    sys.modules[__name__].__class__ = _Package
