"""Tells the watcher of each backward pass, of clipping, and of each update."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...modules.interface import LiveShard, PendingUpdate
from ...modules.session import Session
from ...modules.values import Array, HostTensor, epsilon_of
from ...patching import wrap_until
from ..closures import when_gradients_are_ready
from ..optimizers import plain
from .calls import in_backward
from .models import KnownModels
from .tensors import copy_with, is_dtensor, is_readable, shard_of, value_of

Function = Callable[..., Any]


class StepHooks:
    def __init__(self, session: Session, models: KnownModels, undo: contextlib.ExitStack) -> None:
        self._session = session
        self._models = models
        self._loss_scale = 1.0
        self._updates = 0
        wrap_until(undo, torch.autograd, "backward", self._backward)
        wrap_until(undo, torch.autograd, "grad", self._grad)
        wrap_until(undo, torch.nn.utils, "clip_grad_norm_", self._clip)
        if hasattr(torch.nn.utils, "clip_grads_with_norm_"):
            wrap_until(undo, torch.nn.utils, "clip_grads_with_norm_", self._clip_with_norm)
        wrap_until(undo, torch.amp.GradScaler, "scale", self._scale)
        wrap_until(undo, torch.amp.GradScaler, "step", self._scaled_step)
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)

    def gradients(self) -> dict[str, PendingUpdate]:
        """Of all weights, for a program that has no optimizer."""
        return {name: PendingUpdate({}, _gradient(weight, 1.0), {}) for name, weight in self._models.tensors()}

    @property
    def _is_watching(self) -> bool:
        return self._session.is_on and bool(self._models.trees)

    def _backward(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_backward(tensors)
        return original(tensors, *args, **kwargs)

    def _grad(self, original: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """It is a backward pass if it gives weights' gradients, and those are not differentiated in turn."""
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        wanted = inputs if isinstance(inputs, Iterable) and not isinstance(inputs, torch.Tensor) else [inputs]
        if not kwargs.get("create_graph") and any(isinstance(each, torch.nn.Parameter) for each in wanted):
            self._note_backward(outputs)
        return original(outputs, inputs, *args, **kwargs)

    def _note_backward(self, tensors: Any) -> None:
        if self._is_watching and not in_backward():
            with self._session.guard():
                is_scalar = is_readable(tensors) and tensors.numel() == 1
                loss = float(shard_of(tensors).read().array.item()) / self._loss_scale if is_scalar else None
                epsilon = epsilon_of(str(tensors.dtype).removeprefix("torch.")) if is_scalar else 0.0
                self._session.watcher.backward(loss, epsilon, is_scaled=self._loss_scale != 1)

    def _clip(self, original: Function, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        norm = original(parameters, max_norm, *args, **kwargs)
        self._note_clip(norm, max_norm)
        return norm

    def _clip_with_norm(
        self, original: Function, parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(parameters, max_norm, total_norm, *args, **kwargs)
        self._note_clip(total_norm, max_norm)

    def _note_clip(self, norm: Any, max_norm: float) -> None:
        if self._is_watching:
            whole = norm.full_tensor() if is_dtensor(norm) else norm
            with self._session.guard():
                self._session.watcher.clipped(float(whole), float(max_norm))

    def _scale(self, original: Function, scaler: Any, outputs: Any) -> Any:
        if self._is_watching:
            self._loss_scale = float(scaler.get_scale())
        return original(scaler, outputs)

    def _scaled_step(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        before = self._updates
        result = original(scaler, optimizer, *args, **kwargs)
        if self._is_watching and self._updates == before:
            with self._session.guard():
                self._session.watcher.skipped()
        return result

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._session.is_on:
            return None
        return when_gradients_are_ready(lambda: self._update(optimizer), args, kwargs)

    def _update(self, optimizer: Any) -> None:
        self._updates += 1
        if not self._is_watching:
            return
        with self._session.guard():
            # A fused optimizer divides by the loss scale itself.
            scale = getattr(optimizer, "grad_scale", None)
            settings: dict[int, dict[str, Any]] = {}
            for group in optimizer.param_groups:
                own = {name: plain(value) for name, value in group.items() if name not in ("params", "param_names")}
                settings |= {id(weight): own for weight in group["params"]}
            updates = {}
            for name, weight in self._models.tensors():
                if id(weight) in settings:
                    gradient = _gradient(weight, 1.0 if scale is None else float(scale))
                    updates[name] = PendingUpdate(settings[id(weight)], gradient, _state(optimizer, weight))
            self._models.updated.update(name for name, update in updates.items() if update.gradient)
            if self._session.watcher.is_following:
                self._session.watcher.never_called(self._models.never_called())
            self._session.watcher.update(type(optimizer).__name__, updates)


def _gradient(weight: torch.Tensor, scale: float) -> LiveShard | None:
    gradient = weight.grad if weight.is_leaf else None
    if gradient is None or not (gradient.is_sparse or is_readable(gradient)):
        return None
    shard = _sparse_shard(weight, gradient) if gradient.is_sparse else shard_of(gradient)
    if scale == 1:
        return shard

    def read() -> HostTensor:
        value = shard.read()
        return value._replace(array=value.array / scale)

    return shard._replace(read=read, write=lambda array: shard.write(array * scale))


def _sparse_shard(weight: torch.Tensor, gradient: torch.Tensor) -> LiveShard:
    """An embedding's gradient, as if it were dense."""
    # Applied one by one, repeated rows would round the weight many times over.
    weight.grad = gradient.coalesce()

    def write(array: Array) -> None:
        weight.grad = copy_with(gradient.to_dense(), array).to_sparse(gradient.sparse_dim())

    return LiveShard((0,) * weight.dim(), tuple(weight.shape), lambda: value_of(gradient.to_dense()), write)


def _state(optimizer: Any, weight: torch.Tensor) -> dict[str, LiveShard]:
    entry = optimizer.state.get(weight)
    tensors = entry.items() if isinstance(entry, dict) else ()
    return {str(key): shard_of(tensor) for key, tensor in tensors if is_readable(tensor) and tensor.dim()}
