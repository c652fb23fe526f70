"""Connects the recorder to torch. No hook may change the run, and none may raise."""

import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..patching import after_import, wrap
from ..sites import stack
from . import keras
from .closures import when_gradients_are_ready
from .graphs import UNSEEN_UPDATES, is_capturing
from .loaders import watch_loaders
from .models import track_modules
from .optimizers import track_optimizers
from .random_calls import watch_random_state
from .recorder import TorchRecorder

Function = Callable[..., Any]


def connect(recorder: TorchRecorder) -> None:
    track_modules()
    track_optimizers()
    watch_loaders(recorder)
    watch_random_state(recorder)
    forward, update = _ForwardHooks(recorder), _UpdateHooks(recorder)
    warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)` when there are global hooks")
    modules.register_module_forward_pre_hook(forward.enter)
    modules.register_module_forward_hook(forward.leave, with_kwargs=True, always_call=True)
    # Unlike the forward hooks, these must run outside a compiled graph, or a compiled optimizer would hide its steps.
    register_optimizer_step_pre_hook(_eager(update.enter))
    register_optimizer_step_post_hook(_eager(update.leave))
    wrap(torch.autograd, "backward", forward.backward)
    wrap(torch.amp.GradScaler, "step", update.scaled)
    wrap(torch.nn.Module, "compile", forward.compile)
    after_import(
        "keras.src.optimizers.base_optimizer", lambda module: wrap(module.BaseOptimizer, "apply", update.keras)
    )


def _eager(method: Function) -> Function:
    """torch's decorator imports the compiler only on first use, and needs a plain function."""
    return _disable_dynamo(lambda *args: method(*args))


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_step(frame: FrameType) -> bool:
    code = frame.f_code
    return code is _UpdateHooks.scaled.__code__ or (code.co_name == "wrapper" and "pre_hook" in code.co_varnames)


class _ForwardHooks:
    """There is no one root module, so every outermost call is recorded."""

    def __init__(self, recorder: TorchRecorder) -> None:
        self._recorder = recorder
        self._outermost: torch.nn.Module | None = None
        self._call: dict[str, Any] | None = None
        self._before_backward, self._after_backward = _eager(self._record_backward), _eager(self._record_gradients)

    def enter(self, module: torch.nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or is_capturing():
            return
        if keras.is_symbolic(args):
            return
        self._recorder.half |= torch._C._is_any_autocast_enabled()
        if self._outermost is None and not _in_backward() and not torch._C._are_functorch_transforms_active():
            self._outermost = module
            self._recorder.notice_update_by_hand()
            with self._recorder.looking():
                self._call = self._recorder.begin_call(module, args)

    def leave(self, module: torch.nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if torch.compiler.is_compiling() or module is not self._outermost:
            return
        call, self._call, self._outermost = self._call, None, None
        if call and not is_capturing():
            with self._recorder.looking():
                self._recorder.end_call(call, args, kwargs, output)

    def compile(self, original: Function, module: Any, *args: Any, **kwargs: Any) -> None:
        """`module.compile()` takes the hooks into the graph, where they do nothing, so they are called around it."""
        original(module, *args, **kwargs)
        compiled = module._compiled_call_impl

        def call(*args: Any, **kwargs: Any) -> Any:
            output = None
            self.enter(module, args)
            try:
                return (output := compiled(*args, **kwargs))
            finally:
                self.leave(module, args, kwargs, output)

        module._compiled_call_impl = call

    def backward(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_backward(tensors)
        result = original(tensors, *args, **kwargs)
        self._after_backward()
        return result

    def _record_backward(self, tensors: Any) -> None:
        if not _in_backward() and not is_capturing():
            self._recorder.notice_update_by_hand()
            with self._recorder.looking():
                self._recorder.backward(tensors)

    def _record_gradients(self) -> None:
        if not _in_backward() and not is_capturing():
            with self._recorder.looking():
                self._recorder.after_backward()


class _UpdateHooks:
    """Steps nest: a scaler calls the optimizer, which may call its base class, or another. The outermost counts."""

    def __init__(self, recorder: TorchRecorder) -> None:
        self._recorder = recorder
        self._stack: list[torch.optim.Optimizer] = []
        self._observed = self._in_keras = False

    def enter(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_capturing():
            self._recorder.journal.once("error", text=UNSEEN_UPDATES)
            return None
        if self._stack and sum(map(_is_step, stack())) < 2:
            self._stack, self._observed = [], False  # the last step raised, and the job went on
        nested, known = bool(self._stack), optimizer in self._stack
        self._stack.append(optimizer)
        if not nested:
            return when_gradients_are_ready(lambda: self._observe(optimizer), args, kwargs)
        if not known:
            with self._recorder.looking():
                self._recorder.inner_update(optimizer)
        return None

    def leave(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if is_capturing():
            return
        self._stack.pop()
        if not self._stack and self._observed:
            self._observed = False
            with self._recorder.looking():
                self._recorder.after_update(optimizer)
            self._recorder.move_on()

    def scaled(self, step: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips counts too, or two runs with different scales would shift against each other."""
        if not scaler.is_enabled() or is_capturing():
            return step(scaler, optimizer, *args, **kwargs)
        with self._recorder.looking():
            self._recorder.scaled_by(scaler)
        self.enter(optimizer, (), {})
        try:
            return step(scaler, optimizer, *args, **kwargs)
        finally:
            self.leave(optimizer)

    def keras(self, apply: Function, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        """An optimizer that is not yet built, or that another one calls, is left to the search for updates by hand."""
        if torch.compiler.is_compiling() or self._in_keras or not optimizer.built or not keras.running_model():
            return apply(optimizer, grads, trainable_variables)
        stand_in = keras.Optimizer(optimizer, trainable_variables or optimizer._trainable_variables)
        with self._recorder.looking():
            self._recorder.before_keras_update(stand_in)
        self._in_keras = True
        try:
            result = apply(optimizer, grads, trainable_variables)
        finally:
            self._in_keras = False
        with self._recorder.looking():
            self._recorder.after_update(stand_in)
        self._recorder.move_on()
        return result

    def _observe(self, optimizer: torch.optim.Optimizer) -> None:
        with self._recorder.looking():
            if not self._observed and not self._recorder.is_dummy(optimizer):
                self._observed = True
                self._recorder.before_update(optimizer)
