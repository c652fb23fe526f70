"""Gathers what happens between two optimizer updates, and writes it as one record."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from .. import stopping
from ..files import Files
from ..journal import Journal, rank
from ..plan import Plan
from . import optimizers, random_state
from .environment import environment
from .models import Models, buffers_of, minds_mode
from .op_trace import OpTrace
from .tensor_summary import leaves, settle, summaries_of, unobserved
from .variables import Survey, user_variables

_MOST_CALLS = 256
_FIRST_UPDATES = 4
_MANY_SAMPLES = 32


class Recorder:
    def __init__(self, plan: Plan, journal: Journal, files: Files | None) -> None:
        self.journal = journal
        self.updates = 0
        self.batch: dict[str, Any] | None = None
        self.fetches: deque[dict[str, Any]] = deque(maxlen=_MOST_CALLS)
        self.events: deque[dict[str, Any]] = deque(maxlen=_MOST_CALLS)
        self.half = False
        self.plateaus: dict[int, Any] = {}
        self._plan, self._files = plan, files
        self._calls: deque[dict[str, Any]] = deque(maxlen=_MOST_CALLS)
        self._losses: deque[Any] = deque(maxlen=_MOST_CALLS)
        self._backwards = 0
        self._learning = self._evaluated = False
        self._record: dict[str, Any] = {}
        self._held: dict[str, torch.Tensor] = {}
        self._roots: list[int] = []
        self._survey: Survey | None = None
        self._pid = -1
        self._op_trace = OpTrace(journal) if plan.op_trace else None
        self._start_op_trace_if_due()

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        with self.journal.guard(), unobserved():
            yield

    @property
    def _closely(self) -> bool:
        """Whether this update may be one of the two on either side of a restart."""
        opening = self._plan.restart and self.updates < _FIRST_UPDATES
        return opening or self.updates + 1 >= (self._plan.closely or sys.maxsize)

    def begin_call(self, module: torch.nn.Module) -> dict[str, Any]:
        buffers = summaries_of(dict(buffers_of(module)))
        evaluating = [part for part in module.modules() if not part.training and minds_mode(part)]
        return {"module": module, "rng": self._rng(), "buffers": buffers, "evaluating": evaluating}

    def end_call(self, call: dict[str, Any], args: Any, kwargs: Any, output: Any) -> None:
        # A call that nothing is learnt through is a metric or a transform.
        if outputs := {name: tensor for name, tensor in leaves(output).items() if tensor.requires_grad}:
            given = leaves(args) | leaves(kwargs)
            inputs = {name: tensor for name, tensor in given.items() if not _is_learnt(tensor)}
            for field, tensors in (("inputs", inputs), ("outputs", outputs)):
                call[field] = summaries_of(tensors, norm=True, samples=_MANY_SAMPLES)
            self._calls.append(call)
            self._evaluated |= not call["module"].training

    def backward(self, tensors: Any) -> None:
        if not self._backwards and self._closely:
            weights = Models(rank(), self._roots).weights
            self._record["carried"] = summaries_of(_gradients(weights), norm=True, whole=False)
        self._list_files()
        self._backwards += 1
        self._learning = True
        self._losses += summaries_of(leaves(tensors), norm=True).values()
        self._record["batch"] = self.batch

    def restored(self, stream: str, state: str | None) -> None:
        """Calls made before the random state is put back belong to loading, as a validation of the checkpoint does."""
        replays = any(call["rng"].get(stream) == state for call in self._calls)
        if not self._backwards and not replays:
            self._calls.clear()

    def scaled_by(self, scaler: Any) -> None:
        self._record["scaler"] = optimizers.loss_scale(scaler)

    def is_dummy(self, optimizer: torch.optim.Optimizer) -> bool:
        """Loading code steps an optimizer to create its state, as DCP's does, or to wind a scheduler on."""
        if self._backwards or (self._learning and any(group.get("lr", 1) != 0 for group in optimizer.param_groups)):
            return False
        gradients = (weight.grad for group in optimizer.param_groups for weight in group["params"])
        return not any(given is not None and given.any() for given in gradients)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Weights are read here, where FSDP has sharded them again and compiled code hides nothing."""
        if self._plan.mid_save and self.updates == self._plan.mid_save.update:
            stopping.park(self.journal.folder, saving=True)
        models = Models(rank(), self._roots)
        self._roots = [id(root) for root in models.roots]
        self._held = held = optimizers.held_weights(optimizer, models)
        weights, gradients = models.weights | held, _gradients(held)
        buffers = dict(entry for root in models.roots for entry in buffers_of(root))
        state = optimizers.state(optimizer, held)
        if self._evaluated:  # since then, variables such as the best weights may have been bound anew
            self._survey, self._evaluated = None, False
        survey = self._surveyed()
        self.half |= any(weight.element_size() < 4 for weight in held.values())
        live = (*weights.values(), *gradients.values(), *buffers.values(), *state.values())
        self._record |= {
            "optimizer": optimizers.label(optimizer, held, models),
            "weights": summaries_of(weights),
            "copies": summaries_of(survey.copies(held.values(), live), whole=self._closely),
            "ties": models.ties,
            "buffers": summaries_of(models.named_buffers(buffers)),
            "evaluating": models.evaluating,
            # Elsewhere a few samples do: the weights show what the state did to them.
            "state": summaries_of(state, whole=self._closely),
            "settings": optimizers.settings(optimizer, self.plateaus.get(id(optimizer))),
            "gradients": summaries_of(gradients, norm=True),
            "calls": [_named(call, models) for call in self._calls],
            "losses": list(self._losses),
            "backwards": self._backwards,
            "epoch": survey.epoch,
            "numbers": optimizers.plain(survey.numbers) if self._closely else {},
        }

    def inner_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer inside a wrapper, such as ZeRO's or Lookahead's, has state of its own."""
        state = optimizers.state(optimizer, optimizers.held_weights(optimizer, Models(rank(), self._roots)))
        self._record["state"] = summaries_of(state, whole=self._closely) | self._record.get("state", {})

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        # A process that stops in or after a save makes no further update, which would show what it saved.
        record, leaving = self._record, self._closely and bool(self._plan.mid_save or self._plan.terminate)
        # Another rank may already be saving by now; during a backward none can be.
        if not self._learning or not _is_distributed():
            self._list_files()
        self.updates += 1
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self.journal.write("process", rank=rank(), environment=environment())
        if leaving:
            record["state_after"] = summaries_of(optimizers.state(optimizer, self._held))
        record |= {
            "number": self.updates,
            "after": summaries_of(self._held, whole=leaving),
            "rng": self._rng(),
            "precision": "half" if self.half else "tf32" if torch.cuda.is_initialized() else "full",
            "fetches": list(self.fetches),
            "events": list(self.events),
        }
        settle()
        self.journal.write("update", **record)

    def move_on(self) -> None:
        """Forget this update. A signal handler may raise from here, as it could anywhere in the user's loop."""
        self._record, self._held, self._survey, self._backwards, self.batch = {}, {}, None, 0, None
        for gathered in (self._calls, self._losses, self.fetches, self.events):
            gathered.clear()
        if self.updates == self._plan.park:
            stopping.park(self.journal.folder, saving=True)
        self._start_op_trace_if_due()
        if self._files:
            self._files.after_update(self.updates)
        if self.updates == self._plan.terminate:
            stopping.terminate(self.journal.folder)

    def _list_files(self) -> None:
        if self._files and (changed := self._files.changed()):
            self.journal.write("files", update=self.updates, backwards=self._backwards, changed=changed)

    def _surveyed(self) -> Survey:
        if self._survey is None:
            self._survey = Survey(user_variables())
        return self._survey

    def _rng(self) -> dict[str, str]:
        return random_state.snapshot(self._surveyed().generators)

    def _start_op_trace_if_due(self) -> None:
        if self._op_trace and self.updates + 1 == self._plan.op_trace:
            self._op_trace.switch_on()


def _is_learnt(tensor: torch.Tensor) -> bool:
    return tensor.grad_fn is not None or isinstance(tensor, torch.nn.Parameter)


def _gradients(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: weight.grad for name, weight in weights.items() if weight.is_leaf and weight.grad is not None}


def _named(call: dict[str, Any], models: Models) -> dict[str, Any]:
    evaluating = [name for part in call["evaluating"] if (name := models.name(part))]
    buffers = models.named_buffers(call["buffers"])
    return call | {"module": models.label(call["module"]), "buffers": buffers, "evaluating": evaluating}


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
