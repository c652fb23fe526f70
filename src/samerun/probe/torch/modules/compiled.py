"""`torch.compile`. Modules are watched uncompiled, so the compiled model is run once more, and held against that."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...modules.session import Session
from ...patching import wrap
from .models import KnownModels
from .process import read_random_state, write_random_state
from .tensors import tensors_in, value_of

_checked: set[int] = set()


def watch_compiler(session: Session) -> None:
    def compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if session.is_on and not session.compiles:
            session.compiles = True
            torch.compiler.set_stance("force_eager")
            session.on_end.append(lambda: torch.compiler.set_stance("default"))
        return original(*args, **kwargs)

    wrap(torch, "compile", compile)


@contextlib.contextmanager
def checking_compiled(
    session: Session, models: KnownModels, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[Callable[[Any], Any]]:
    """Gives a function to pass the module's result through. That does nothing but in a compiled model's first call."""
    inner = dict(module._modules.items()).get("_orig_mod")
    if inner is None or id(module) in _checked or not session.watcher.stack:
        yield lambda result: result
        return
    _checked.add(id(module))
    compiled = _compiled_outputs(session, module, args, kwargs)

    def check(result: Any) -> Any:
        outputs = tensors_in({"output": result}, "output", containers=True)
        for role, tensor in compiled.items():
            if session.is_on and role in outputs and outputs[role].shape == tensor.shape:
                session.watcher.compiled(models.path(inner) or "", value_of(tensor), value_of(outputs[role]))
        return result

    yield check


def _compiled_outputs(
    session: Session, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """Empty if the call might leave a trace, or if it draws random numbers, which compiled code does otherwise."""
    plain = (torch.Tensor, bool, int, float, str, type(None))
    if session.plan.noise or not all(isinstance(each, plain) for each in (*args, *kwargs.values())):
        return {}
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    before = read_random_state()
    with session.paused(), torch.no_grad():
        with _compiling():
            result = module(*args, **kwargs)
        for buffer, saved in buffers:
            buffer.copy_(saved)
    draws = (read_random_state() != before).any()
    write_random_state(before)
    return {} if draws else tensors_in({"output": result}, "output", containers=True)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    torch.compiler.set_stance("default")
    try:
        yield
    finally:
        torch.compiler.set_stance("force_eager")
