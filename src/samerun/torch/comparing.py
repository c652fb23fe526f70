"""`locate` for two modules in this process."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from samerun.core.errors import SamerunError
from samerun.core.report import Report, inconclusive
from samerun.locate.comparison import PairModel, compare
from samerun.locate.recordings import open_recording, prepare
from samerun.probe.modules.session import Session
from samerun.probe.plan import ModulePlan
from samerun.probe.torch.modules import attach
from samerun.probe.torch.modules.arguments import in_order
from samerun.probe.torch.modules.tensors import replaced, tensors_in


def compare_modules(
    a: torch.nn.Module, b: torch.nn.Module, /, *inputs: Any, exact: bool = False, **keywords: Any
) -> Report:
    """Call both modules with these arguments, feed each submodule of `b` what `a` had, and report where they part.

    Unless gradients are switched off, the backward pass is compared too. The modules' weights, buffers and gradients
    and the random state are as before afterwards. With `exact`, rounding fails too.
    """
    shapes_a, shapes_b = (_output_shapes(module, inputs, keywords) for module in (a, b))
    shared = {role for role, shape in shapes_a.items() if shapes_b.get(role) == shape}
    with tempfile.TemporaryDirectory(prefix="samerun-") as root:

        def run(module: torch.nn.Module, name: str, plan: ModulePlan, pair: PairModel | None = None) -> str:
            with _restoring(module):
                return watch(lambda: _step(module, inputs, keywords, shared), Path(root, name), plan, pair, module)

        try:
            reference = open_recording(run(a, "a", ModulePlan("", 1, 1, math.inf)))
            follow = functools.partial(run, b)
            return compare(reference, follow, Path(root), range(1, 2), budget=math.inf, exact=exact, is_swapped=False)
        except SamerunError as error:
            return inconclusive("locate", error)


def watch(
    program: Callable[[], object],
    folder: Path,
    plan: ModulePlan,
    pair: PairModel | None = None,
    model: torch.nn.Module | None = None,
) -> str:
    """Run a function as `locate` runs a command, and give the folder of its records.

    `model` is watched even if it has no weights.
    """
    records = prepare(folder)
    session = Session(plan._replace(folder=records), pair and (lambda index: pair(index, records)))
    with contextlib.ExitStack() as undo:
        steps = attach(session, undo, model)
        program()
        session.finish(steps.gradients)
    return records


def _step(module: torch.nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], shared: set[str]) -> None:
    """The backward pass begins with a seeded random gradient for each output that both modules have."""
    outputs = _call(module, inputs, keywords)
    tensors, gradients = [], []
    for seed, role in enumerate(sorted(shared)):
        output = outputs[role]
        if output.requires_grad:
            gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
            tensors.append(output)
            gradients.append(gradient.to(output))
    if tensors:
        torch.autograd.backward(tensors, gradients)


def _output_shapes(module: torch.nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, torch.Size]:
    with _restoring(module):
        return {role: output.shape for role, output in _call(module, inputs, keywords).items()}


def _call(module: torch.nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, torch.Tensor]:
    """With copies of the arguments. The main one gets a gradient, as it would within a larger model."""
    given = tensors_in(in_order(module, inputs, keywords), "input", containers=True)
    copies = {}
    for role, tensor in given.items():
        needs_gradient = tensor.requires_grad or (role == "input" and tensor.is_floating_point())
        copies[id(tensor)] = _copy_for(module, tensor).requires_grad_(needs_gradient).clone()
    arguments = [replaced(each, copies, containers=True) for each in inputs]
    result = module(*arguments, **{name: replaced(each, copies, containers=True) for name, each in keywords.items()})
    return tensors_in({"output": result}, "output", containers=True)


def _copy_for(module: torch.nn.Module, tensor: torch.Tensor) -> torch.Tensor:
    """On the module's device and, if it has just one float type, in that."""
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    copy = tensor.detach().to(weights[0].device if weights else tensor.device, copy=True)
    if copy.is_floating_point() and len({weight.dtype for weight in weights}) == 1:
        copy = copy.to(weights[0].dtype)
    return copy


@contextlib.contextmanager
def _restoring(module: torch.nn.Module) -> Iterator[None]:
    tensors = [(tensor, tensor.detach().clone()) for tensor in (*module.parameters(), *module.buffers())]
    gradients = [(weight, weight.grad) for weight in module.parameters()]
    module.zero_grad(set_to_none=True)
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        for tensor, saved in tensors:
            tensor.data.copy_(saved)
        for weight, gradient in gradients:
            weight.grad = gradient
