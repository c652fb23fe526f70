"""Gathers what happens between two optimizer updates, and writes it as one record."""

import atexit
import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from .. import values
from ..journal import rank
from ..snapshots import Part
from ..updates import Updates
from ..walker import user_variables
from . import keras, optimizers, parts, random_state
from .environment import environment
from .models import Models, buffers_of, minds_mode, replicated
from .op_trace import OpTrace
from .tensor_summary import leaves, settle, summaries_of, unobserved
from .variables import TorchSurvey

_MOST_CALLS = 256
_MANY_SAMPLES = 32


class _OpenUpdate:
    """What is known so far of the update being made."""

    def __init__(self) -> None:
        self.record: dict[str, Any] = {}
        self.calls: deque[dict[str, Any]] = deque(maxlen=_MOST_CALLS)
        self.losses: deque[Any] = deque(maxlen=_MOST_CALLS)
        self.backwards = 0
        self.entered = 0
        """Outermost calls, whether or not they were kept."""
        self.held: dict[str, torch.Tensor] = {}
        self.generators: dict[str, Any] = {}
        """The private ones."""
        self.begun = self.in_call = False
        self.writes = 0
        """How many writes the process had made when the step began."""
        self.by_hand: optimizers.ByHand | None = None
        self.evaluator: torch.nn.Module | None = None
        """The module of the last call, if that was in eval mode."""


class TorchRecorder:
    def __init__(self, updates: Updates) -> None:
        self.journal = updates.journal
        self.batch: dict[str, Any] | None = None
        self.fetches: deque[dict[str, Any]] = deque(maxlen=_MOST_CALLS)
        self.events: deque[dict[str, Any]] = deque(maxlen=_MOST_CALLS)
        self.half = False
        self._updates, self._plan, self._now = updates, updates.plan, _OpenUpdate()
        self._learning = False
        self._roots: list[int] = []
        self._batches = parts.BatchFinder()
        self._op_trace = OpTrace(self.journal) if self._plan.op_trace else None
        self._start_op_trace_if_due()
        atexit.register(self.notice_update_by_hand)
        if updates.files:
            updates.files.before_write.append(self.notice_update_by_hand)

    @property
    def updates(self) -> int:
        return self._updates.count

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        with self.journal.guard(), unobserved():
            yield

    def begin_call(self, module: torch.nn.Module, args: Any) -> dict[str, Any]:
        now = self._now
        self._begin_step()
        evaluating = [part for part in module.modules() if not part.training and minds_mode(part)]
        if self._updates.is_experiment or self.updates + 2 == self._plan.snapshot:
            inputs = {"batch": self._batches.look(leaves(args).values()), "draws": parts.streams_part(now.generators)}
            self._updates.exchange(f"call{now.entered}{'eval' if evaluating else ''}", inputs)
        now.entered, now.in_call = now.entered + 1, True
        now.evaluator = None if module.training else module
        buffers = summaries_of(dict(buffers_of(module)))
        return {"module": module, "rng": self._rng(), "buffers": buffers, "evaluating": evaluating}

    def end_call(self, call: dict[str, Any], args: Any, kwargs: Any, output: Any) -> None:
        self._now.in_call = False
        # A call that nothing is learnt through is a metric or a transform.
        if outputs := {name: tensor for name, tensor in leaves(output).items() if tensor.requires_grad}:
            given = leaves(args) | leaves(kwargs)
            inputs = {name: tensor for name, tensor in given.items() if not _is_learnt(tensor)}
            for field, tensors in (("inputs", inputs), ("outputs", outputs)):
                call[field] = summaries_of(tensors, norm=True, samples=_MANY_SAMPLES)
            self._now.calls.append(call)

    def backward(self, tensors: Any) -> None:
        now = self._now
        if not now.entered:
            self._begin_step()
        if not now.backwards and self._updates.in_full:
            now.record["carried"] = summaries_of(_gradients(self._models().weights), norm=True, whole=False)
        self._updates.list_files(now.backwards)
        self._learning = True
        now.backwards, now.evaluator = now.backwards + 1, None
        now.losses += summaries_of(leaves(tensors), norm=True).values()
        replaced = any(order.part == "batch" and self.updates < order.updates for order in self._plan.put_back)
        now.record["batch"] = None if replaced else self.batch

    def after_backward(self) -> None:
        """In a job with no optimizer, any backward pass may be the last before an update."""
        if not optimizers.OPTIMIZERS and (trained := [w for w in self._models().weights.values() if w.requires_grad]):
            self._now.by_hand = optimizers.ByHand(trained)
            self.before_update(self._now.by_hand)
            self._now.record["rng"] = self._rng()

    def notice_update_by_hand(self) -> None:
        """If the weights have changed since such a backward pass, that was an update."""
        now, moved = self._now, False
        if not now.by_hand:
            return
        with self.looking():
            optimizer, now.by_hand = now.by_hand, None
            weights = summaries_of(now.held)
            settle()
            moved = any(str(summary) != str(now.record["weights"].get(name)) for name, summary in weights.items())
            if moved:
                self.after_update(optimizer)
            else:
                now.by_hand = optimizer
        if moved:
            self.move_on()

    def restored(self, stream: str, state: str | None) -> None:
        """Calls made before the random state is put back belong to loading, as a validation of the checkpoint does."""
        now = self._now
        replays = any(call["rng"].get(stream) == state for call in now.calls)
        if not replays and not now.in_call:  # a compiler borrows the generators inside a call
            now.begun = False
            if not now.backwards:
                now.calls.clear()

    def loader_opens(self, moment: str) -> None:
        """An epoch's order is drawn before its first step begins, so a stream has to be put back here too."""
        if self._updates.is_resume_point and torch.is_grad_enabled():
            with self.looking():
                self._updates.exchange(
                    moment, {"streams": parts.streams_part(TorchSurvey(user_variables()).generators)}
                )

    def scaled_by(self, scaler: Any) -> None:
        self._now.record["scaler"] = optimizers.loss_scale(scaler)

    def is_dummy(self, optimizer: torch.optim.Optimizer) -> bool:
        """True for a step that loading code makes to create the state, as DCP's does, or to wind a scheduler on."""
        has_rate = any(group.get("lr", 1) != 0 for group in optimizer.param_groups)
        if self._now.backwards or (self._learning and has_rate):
            return False
        gradients = (weight.grad for group in optimizer.param_groups for weight in group["params"])
        return not any(given is not None and given.any() for given in gradients)

    def before_update(self, optimizer: Any) -> None:
        """Weights are read here, where FSDP has sharded them again and compiled code hides nothing."""
        now = self._now
        self._updates.about_to_update()
        if not now.entered and not now.backwards:
            self._begin_step()
        if self._plan.put_back:
            schedule = Part(dict, lambda stored: optimizers.put_settings(optimizer, stored))
            self._updates.exchange("update", {"schedule": schedule})
        models = self._models()
        now.held = held = optimizers.held_weights(optimizer, models)
        buffers = dict(entry for root in models.roots for entry in buffers_of(root))
        self.half |= any(weight.element_size() < 4 for weight in held.values())
        weights = models.weights | held
        # The update before has digested those that it left, so a few samples do to show a change since.
        sampled = {} if self._updates.in_full or now.by_hand or not self.updates else held
        found = summaries_of({name: weight for name, weight in weights.items() if name not in sampled})
        found |= summaries_of(sampled, whole=False)
        now.record |= {
            "optimizer": optimizers.label(optimizer, held, models),
            "weights": {name: found[name] for name in weights if name in found},
            "ties": models.ties,
            "replicated": _is_distributed() and replicated().issuperset(map(id, held.values())),
            "buffers": summaries_of(models.named_buffers(buffers)),
            "evaluating": models.evaluating,
            # Elsewhere a few samples do: the weights show what the state did to them.
            "state": summaries_of(optimizers.state(optimizer, held), whole=self._updates.in_full),
            "settings": optimizers.settings(optimizer),
            "gradients": summaries_of(_gradients(held), norm=True),
            "calls": [_named(call, models) for call in now.calls],
            "losses": list(now.losses),
            "backwards": now.backwards,
        }

    def before_keras_update(self, optimizer: keras.Optimizer) -> None:
        self._now.by_hand = None
        if self._updates.is_resume_point:
            self._updates.exchange("keras", {"optimizer": Part(optimizer.take, optimizer.put)})
        self.before_update(optimizer)
        self._now.record["framework"] = "keras"
        self._now.record.pop("rng", None)

    def inner_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer inside a wrapper, such as ZeRO's or Lookahead's, has state of its own."""
        state = optimizers.state(optimizer, optimizers.held_weights(optimizer, self._models()))
        record = self._now.record
        record["state"] = summaries_of(state, whole=self._updates.in_full) | record.get("state", {})

    def after_update(self, optimizer: Any) -> None:
        now = self._now
        # Another rank may already be saving by now; during a backward none can be.
        if not self._learning or not _is_distributed():
            self._updates.list_files(now.backwards)
        # A process that stops in or after a save makes no further update, which would show what it saved.
        if self._updates.in_full and (self._plan.mid_save or self._plan.terminate):
            now.record["state_after"] = summaries_of(optimizers.state(optimizer, now.held))
        ending = {
            "after": summaries_of(now.held),
            "rng": self._rng(),
            "precision": "half" if self.half else "tf32" if torch.cuda.is_initialized() else "full",
            "fetches": list(self.fetches),
            "events": list(self.events),
        }
        settle()
        self._updates.write(ending | now.record, environment)

    def move_on(self) -> None:
        """Forget this update. A signal handler may raise from here, as it could anywhere in the user's loop."""
        self._now, self.batch = _OpenUpdate(), None
        self.fetches.clear()
        self.events.clear()
        self._start_op_trace_if_due()
        self._updates.move_on()

    def _begin_step(self) -> None:
        """Look at the job's variables, at the moment that a restart has in common with a run that goes on.

        That is the first call after an update. A save or an evaluation may yet come, and the step then begins anew.
        """
        now, files = self._now, self._updates.files
        writes = files.own_writes if files else 0
        evaluated = now.evaluator is not None and now.evaluator.training
        if now.begun and writes == now.writes and not evaluated:
            return
        survey, models = TorchSurvey(user_variables()), self._models()
        copies, arrays = _variable_tensors(survey, models)
        if self._updates.is_resume_point:
            now.entered = 0
            self._updates.exchange("begin", parts.state_parts(models, survey, copies, dict(self._plan.renamed)))
            survey = TorchSurvey(user_variables())
            copies, arrays = _variable_tensors(survey, models)
        now.begun, now.generators, now.writes = True, survey.generators, writes
        in_full = self._updates.in_full
        roots = {id(root): models.name(root) for root in models.roots}
        now.record |= {
            "copies": summaries_of(copies, whole=in_full),
            "arrays": summaries_of(arrays, whole=in_full),
            "numbers": {path: values.shown(place.value) for path, place in survey.values.items()},
            "models": {path: name for path, place in survey.values.items() if (name := roots.get(id(place.value)))},
            "epoch": survey.epoch,
        }
        if in_full:
            places = survey.values | survey.arrays
            now.record["foreign"] = [path for path in (*survey.values, *arrays) if not places[path].own]
            now.record["partly_seen"] = survey.partly_seen()

    def _models(self) -> Models:
        models = Models(rank(), self._roots)
        self._roots = [id(root) for root in models.roots]
        return models

    def _rng(self) -> dict[str, str]:
        return random_state.snapshot(self._now.generators)

    def _start_op_trace_if_due(self) -> None:
        if self._op_trace and self.updates + 1 == self._plan.op_trace:
            self._op_trace.switch_on()


def _variable_tensors(survey: TorchSurvey, models: Models) -> tuple[dict[str, Any], dict[str, Any]]:
    """The copies of the weights, and the other arrays, less all that is recorded as a model's or an optimizer's."""
    if not survey.arrays:
        return {}, {}
    weights = [weight for weight in models.weights.values() if not torch.nn.parameter.is_lazy(weight)]
    groups = []
    live = [*weights, *_gradients(models.weights).values()]
    live += [buffer for root in models.roots for _, buffer in buffers_of(root)]
    for optimizer in list(optimizers.OPTIMIZERS.values()):
        held = optimizers.held_weights(optimizer, models)
        groups.append([weight for weight in held.values() if not torch.nn.parameter.is_lazy(weight)])
        live += [*held.values(), *optimizers.state(optimizer, held).values()]
    return survey.tensors(groups or [weights], live)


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
