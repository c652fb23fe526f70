"""What training code calls. Names load on first use, so that none pays for the imports of another."""

from importlib import import_module
from typing import TYPE_CHECKING

from samerun.core.errors import UsageError
from samerun.probe.torch_version import refusal

if TYPE_CHECKING:
    from samerun.torch.comparing import compare_modules
    from samerun.torch.fingerprints import fingerprint
    from samerun.torch.loads import load, load_safetensors
    from samerun.torch.reader import VerifyingReader
    from samerun.torch.replicas import check_replicas
    from samerun.torch.rng import get_rng_state, set_rng_state
    from samerun.torch.writer import SealingWriter

__all__ = [
    "SealingWriter",
    "VerifyingReader",
    "check_replicas",
    "compare_modules",
    "fingerprint",
    "get_rng_state",
    "load",
    "load_safetensors",
    "set_rng_state",
]

_HOMES = {
    "SealingWriter": "writer",
    "VerifyingReader": "reader",
    "check_replicas": "replicas",
    "compare_modules": "comparing",
    "fingerprint": "fingerprints",
    "get_rng_state": "rng",
    "load": "loads",
    "load_safetensors": "loads",
    "set_rng_state": "rng",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'samerun.torch' has no attribute {name!r}")
        reason = refusal(import_module("torch").__version__)
        if reason:
            raise UsageError(reason)
        return getattr(import_module(f"samerun.torch.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
