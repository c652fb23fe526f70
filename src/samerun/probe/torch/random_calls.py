"""Notes when the job takes a global generator's state, and when it puts one back before its first update."""

import functools
import random
from collections.abc import Callable
from typing import Any

import torch

from ..patching import after_import, wrap
from ..sites import stack, user_site
from . import random_state
from .graphs import is_capturing
from .recorder import TorchRecorder

# These put back the random state that they found: no checkpoint is involved.
_BORROWERS = (
    "torch._",
    "torch.utils.checkpoint",
    "torch.random",
    "lightning.fabric.utilities.seed",
    "lightning_fabric.utilities.seed",
)
# These only pass a call on, as `get_rng_state_all` does for each GPU.
_RELAYS = (__name__, wrap.__module__, "torch.cuda.random")


def watch_random_state(recorder: TorchRecorder) -> None:
    def watch(owner: Any, library: str, getter: str, setter: str) -> None:
        wrap(owner, getter, functools.partial(_note, recorder, library, "capture"))
        wrap(owner, setter, functools.partial(_note, recorder, library, "restore"))

    for owner in (torch, torch.random):
        watch(owner, "torch", "get_rng_state", "set_rng_state")
    for owner in (torch.cuda, torch.cuda.random):
        watch(owner, "cuda", "get_rng_state", "set_rng_state")
    watch(random, "python", "getstate", "setstate")
    after_import("numpy.random", lambda module: watch(module, "numpy", "get_state", "set_state"))


def _note(
    recorder: TorchRecorder, library: str, event: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    result = original(*args, **kwargs)
    if torch.compiler.is_compiling() or (event == "restore" and recorder.updates):
        return result
    if _caller().startswith(_BORROWERS) or is_capturing():
        return result
    with recorder.looking():
        if library != "cuda":
            stream, state = library, random_state.snapshot({}).get(library)
        elif event == "capture":
            stream, state = _cuda_state(result, *args, **kwargs)
        else:
            stream, state = _cuda_state(*args, **kwargs)
        recorder.events.append({"event": event, "stream": stream, "state": state, "site": user_site()})
        if event == "restore":
            recorder.restored(stream, state)
    return result


def _cuda_state(new_state: torch.Tensor, device: Any = "cuda") -> tuple[str, str]:
    """From the arguments of `torch.cuda.set_rng_state`: until CUDA starts, there is no generator to ask."""
    return random_state.cuda_stream(device), random_state.digest(new_state)


def _caller() -> str:
    """The name of the module whose code asked for the state."""
    modules = (frame.f_globals.get("__name__", "") for frame in stack())
    return next((module for module in modules if module not in _RELAYS), "")
