"""Stands around each call of a module: shows its tensors to the watcher, and goes on with what that gives back."""

import contextlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...modules.interface import BoundarySlot
from ...modules.recording import Unwatched
from ...modules.running import RunningCall
from ...modules.session import Session
from ...modules.values import Array, epsilon_of, rounding_limit
from ...modules.watcher import ModuleWatcher
from ...patching import wrap_until
from .arguments import hand_back, in_order
from .choices import watching_choices
from .compiled import checking_compiled
from .models import KnownModels, TorchModel
from .process import uses_tf32, write_random_state
from .tensors import copy_with, is_readable, local, replaced, tensors_in, value_of

_MODULE_FILE = torch.nn.modules.module.__file__
_SIGNATURE_ITEMS = 16
_TIE = 2


def watch_calls(session: Session, models: KnownModels, undo: contextlib.ExitStack) -> None:
    wrap_until(undo, torch.nn.Module, "_call_impl", _Calls(session, models).call)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _Tap(torch.autograd.Function):
    """Replaces a tensor and its gradient as the slot says. It copies, so that only this boundary's gradient comes."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, session: Session, slot: BoundarySlot) -> torch.Tensor:
        ctx.session, ctx.slot = session, slot
        ctx.set_materialize_grads(False)
        return copy_with(tensor, _replacement(slot, tensor))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        # A gradient that is itself differentiated, as for a gradient penalty, must keep its graph.
        if gradient is not None and is_readable(gradient) and not torch.is_grad_enabled() and ctx.session.is_on:
            with ctx.session.guard():
                theirs = ctx.slot.gradient(value_of(gradient))
                gradient = gradient if theirs is None else copy_with(gradient, theirs)
        return gradient, None, None


@dataclass
class _Visit:
    """What was done in one call, to be done again if activation checkpointing recomputes it."""

    signature: object
    call: RunningCall
    inputs: Mapping[str, BoundarySlot]
    outputs: Mapping[str, BoundarySlot] = field(default_factory=dict)
    choices: list[Array | None] = field(default_factory=list)
    chosen: int = 0


class _Calls:
    def __init__(self, session: Session, models: KnownModels) -> None:
        self._session = session
        self._models = models
        self._depth = 0
        self._thread: int | None = None
        self._visits: dict[int, list[_Visit]] = defaultdict(list)
        self._visits_step = 0
        self._running: list[_Visit] = []

    def call(self, original: Callable[..., Any], module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._session.is_on:
            return original(module, *args, **kwargs)
        if reason := self._why_unwatchable():
            if self._models.path(module) is not None:
                self._session.note_unwatched(reason)
            return original(module, *args, **kwargs)
        with contextlib.ExitStack() as afterwards:
            if not self._depth:
                if not self._begin(module):
                    return original(module, *args, **kwargs)
                afterwards.enter_context(watching_choices(self._choose))
            self._depth += 1
            afterwards.callback(self._ascend)
            with checking_compiled(self._session, self._models, module, args, kwargs) as check:
                return check(self._watched(original, module, args, kwargs))

    def _why_unwatchable(self) -> Unwatched | None:
        if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
            return "traced"
        if self._thread not in (None, threading.get_ident()) and not in_backward():
            return "thread"
        return None

    def _ascend(self) -> None:
        self._depth -= 1

    def _begin(self, module: torch.nn.Module) -> bool:
        """For an outermost call. False if the module belongs to no model."""
        if in_backward():
            return True
        tree = self._models.tree_of(module)
        root = None if tree else self._models.root_of(module)
        if tree is None and root is None:
            return False
        self._thread = threading.get_ident()
        with self._session.guard():
            watcher = self._session.watcher
            watcher.has_optimizer = self._models.has_optimizer
            watcher.begin(module, tree, trains=_trains(), is_frozen=self._models.is_frozen(module))
            if root is not None and not watcher.has_ended:
                index = watcher.index_for(TorchModel(root, "").weights())
                watcher.add_model(self._models.add(root, index), index)
            if watcher.step != self._visits_step:
                self._visits.clear()
                self._visits_step = watcher.step
        return self._session.is_on

    def _watched(self, original: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = self._models.path(module)
        is_recomputed = in_backward()
        watcher = self._session.watcher
        if path is None or not (self._visits.get(id(module)) if is_recomputed else watcher.stack):
            return original(module, *args, **kwargs)
        is_outermost = not is_recomputed and len(watcher.stack) == 1
        inputs = tensors_in(in_order(module, args, kwargs), "input", containers=is_outermost)
        visit = None
        with self._session.guard():
            visit = self._earlier(module, inputs) if is_recomputed else self._enter(watcher, module, path, inputs)
        if visit is None:
            return original(module, *args, **kwargs)
        tapped = self._tapped(inputs, visit.inputs)
        versions = {key: tensor._version for key, tensor in tapped.items() if not tensor.is_inference()}
        given = (*args, *kwargs.values())
        args = tuple(replaced(each, tapped, containers=is_outermost) for each in args)
        kwargs = {name: replaced(each, tapped, containers=is_outermost) for name, each in kwargs.items()}
        outputs: dict[str, torch.Tensor] = {}
        self._running.append(visit)
        try:
            result = original(module, *args, **kwargs)
            outputs = tensors_in({"output": result}, "output", containers=True)
        finally:
            self._running.pop()
            if not is_recomputed and self._session.is_on:
                with self._session.guard():
                    visit.outputs = watcher.leave({role: value_of(tensor) for role, tensor in outputs.items()})
        if is_recomputed:
            _set_random_state(visit, 1)
        new = self._tapped(outputs, visit.outputs)
        # The caller may count on a change in place.
        hand_back(given, (*args, *kwargs.values()), tapped.values())
        for tensor in inputs.values():
            if id(tensor) in versions and tapped[id(tensor)]._version != versions[id(tensor)]:
                tensor.copy_(new.get(id(tapped[id(tensor)]), tapped[id(tensor)]))
        return replaced(result, new, containers=True)

    def _enter(
        self, watcher: ModuleWatcher, module: torch.nn.Module, path: str, inputs: dict[str, torch.Tensor]
    ) -> _Visit:
        values = {role: value_of(tensor) for role, tensor in inputs.items()}
        slots = watcher.enter(path, _caller(), _epsilon(module), values)
        visit = _Visit(_signature(inputs), watcher.stack[-1], slots)
        if _trains():
            self._visits[id(module)].append(visit)
        return visit

    def _earlier(self, module: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> _Visit:
        visits = self._visits[id(module)]
        signature = _signature(inputs)
        visit = next((each for each in reversed(visits) if each.signature == signature), visits[-1])
        visit.chosen = 0
        _set_random_state(visit, 0)
        return visit

    def _tapped(self, tensors: dict[str, torch.Tensor], slots: Mapping[str, BoundarySlot]) -> dict[int, torch.Tensor]:
        """What takes the place of each tensor, by its id."""
        new = {}
        for role, tensor in tensors.items():
            if role not in slots or not self._session.is_on:
                continue
            with self._session.guard():
                if tensor.requires_grad and torch.is_grad_enabled():
                    slots[role].expect_gradient()
                    new[id(tensor)] = _Tap.apply(tensor, self._session, slots[role])  # type: ignore[no-untyped-call]
                elif (theirs := _replacement(slots[role], tensor)) is not None:
                    new[id(tensor)] = copy_with(tensor, theirs)
        return new

    def _choose(self, indices: torch.Tensor) -> tuple[Array | None, float]:
        if not self._running or not self._session.is_on:
            return None, 0
        visit = self._running[-1]
        if not in_backward():
            with self._session.guard():
                visit.choices.append(self._session.watcher.choose(value_of(indices)))
        visit.chosen += 1
        theirs = visit.choices[visit.chosen - 1] if visit.chosen <= len(visit.choices) else None
        return theirs, _TIE * rounding_limit(visit.call.epsilon, 1) + 20 * self._session.plan.noise


def _replacement(slot: BoundarySlot, tensor: torch.Tensor) -> Array | None:
    return slot.replacement(lambda: value_of(tensor).array)


def _trains() -> bool:
    """True if gradients are on, or within reentrant checkpointing, which alone switches off both kinds of them."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _set_random_state(visit: _Visit, event: int) -> None:
    """As it was set when the call began, which is event 0, or when it ended."""
    state = visit.call.random[event] if event < len(visit.call.random) else None
    if state is not None:
        write_random_state(state)


def _signature(inputs: dict[str, torch.Tensor]) -> object:
    """A few elements, which tell one call of a module from another."""
    flat = [local(tensor).reshape(-1) for tensor in list(inputs.values())[:1]]
    return [items[:: len(items) // _SIGNATURE_ITEMS + 1].tolist() for items in flat]


def _epsilon(module: torch.nn.Module) -> float:
    dtypes = [weight.dtype for weight in module._parameters.values() if weight is not None]
    dtypes += [torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    is_convolution = isinstance(module, torch.nn.modules.conv._ConvNd | torch.nn.RNNBase)
    if uses_tf32() or (is_convolution and torch.cuda.is_initialized()):
        dtypes.append(torch.float16)  # which has as many bits
    return max((epsilon_of(str(dtype).removeprefix("torch.")) for dtype in dtypes), default=0.0)


def _caller() -> str:
    frame = sys._getframe(1)
    ours = __file__.rpartition("torch")[0]
    while frame.f_back and frame.f_code.co_filename.startswith((_MODULE_FILE, ours)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
