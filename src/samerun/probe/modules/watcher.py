"""Cuts what a framework reports into steps and passes, and decides which of them are watched."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..plan import ENDED, ENOUGH, ModulePlan
from .interface import MOST_TENSORS, BoundarySlot, Generators, LiveShard, PendingUpdate, WatchedModel
from .markers import mark, unmark
from .recording import CallKey, Record, Unwatched, Writer
from .running import RunningCall, RunningPass, RunningStep
from .values import Array, HostTensor, distance, epsilon_of, rounding_limit, terms_of

_MOST_PASSES_WITHOUT_GRADIENTS = 16


class ModuleWatcher(ABC):
    def __init__(self, plan: ModulePlan, process: Record, generators: Generators) -> None:
        """`process` has the `rank`, the `world` size and the `environment`."""
        self.plan = plan
        self.rank: int = process["rank"]
        self.world: int = process["world"]
        self.passes = 0
        self.stack: list[RunningCall] = []
        self.models: list[WatchedModel] = []
        self.has_optimizer = False
        """True once the program has made one. It means to train then, however long it evaluates first."""
        self.ending = ""
        """Once the watch is over: `done`, `exit`, `budget` or `error`."""
        self.writer = Writer(plan.folder, plan.budget / self.world)
        self.writer.write("process", **process, first=plan.first, last=plan.last)
        self._generators = generators
        self._random = generators.read()
        self._step = RunningStep(1)
        self._pass: RunningPass | None = None
        self._called_with_gradients: set[WatchedModel] = set()
        self._trained: list[WatchedModel] | None = None
        """The models that backward passes have reached. None before the first."""

    @property
    def step(self) -> int:
        return self._step.number

    @property
    def trains(self) -> bool:
        """True within a pass that has gradients on."""
        return self._pass is not None and self._pass.trains

    @property
    def has_ended(self) -> bool:
        return bool(self.ending)

    @property
    def is_following(self) -> bool:
        """Whether this step is one of those that were asked for."""
        return self.plan.first <= self.step <= self.plan.last

    def index_for(self, weights: Mapping[str, LiveShard]) -> int:
        """The number for a new model, given its weights by their paths within it."""
        return len(self.models)

    def add_model(self, model: WatchedModel, index: int | None = None) -> None:
        """Call it after `begin`, when a model is first used. By default models are numbered in that order."""
        index = len(self.models) if index is None else index
        weights = model.weights()
        shapes = {name: shard.whole for name, shard in weights.items()}
        record = {"modules": model.modules, "shapes": shapes, "buffers": sorted(model.buffers), "tied": model.tied}
        self.writer.write("model", index=index, **record)
        self.models.append(model)
        if self.trains:
            self._called_with_gradients.add(model)
        self._meet(model, index, weights)

    def begin(self, module: object, model: WatchedModel | None, *, trains: bool, is_frozen: bool = False) -> None:
        """Call it before each outermost call. It may begin a step or a pass, or end the watch.

        `model` is None if it is new. Evaluations between steps are left alone, since only one side may have them.
        A frozen part of a model needs no gradients to take part in a step.
        """
        if self._step.is_over(self.models):
            if not trains and not is_frozen and model in (self._trained or ()):
                self._end_pass()
                self.note_unwatched("evaluation")
                return
            self._next_step()
            if self.step > self.plan.last:
                self.end("done")
                return
        if trains and model:
            self._called_with_gradients.add(model)
        if self._pass is None or not self._pass.goes_on_with(module, trains=trains):
            self._next_pass(RunningPass(module, trains))

    def note_unwatched(self, reason: Unwatched, **fields: Any) -> None:
        """Record that a call goes unwatched, once for each reason in each of the steps that were asked for."""
        if self.is_following and reason not in self._step.unwatched:
            self._step.unwatched.add(reason)
            self.writer.write("unwatched", step=self.step, reason=reason, **fields)

    def enter(
        self, module: str, site: str, epsilon: float, inputs: Mapping[str, HostTensor]
    ) -> dict[str, BoundarySlot]:
        """A module is called, while a pass is on the `stack`. `epsilon` is that of its weights and of autocast."""
        assert self._pass
        self._note_draws()
        parent = self.stack[-1]
        call = self._new_call((module, self._pass.ordinals[module]), parent, site, epsilon)
        self._pass.ordinals[module] += 1
        self.stack.append(call)
        self._absorb(call, inputs)
        parent.absorb(call.epsilon, call.terms)
        return self._cross(call, "inputs", inputs)

    def leave(self, outputs: Mapping[str, HostTensor]) -> dict[str, BoundarySlot]:
        self._note_draws()
        call = self.stack[-1]
        self._absorb(call, outputs)
        slots = self._cross(call, "outputs", outputs)
        self.stack.pop()
        self.stack[-1].absorb(call.epsilon, call.terms)
        self.stack[-1].draws_below |= call.draws or call.draws_below
        return slots

    def backward(self, loss: float | None, epsilon: float, *, is_scaled: bool = False) -> None:
        """A backward pass begins. `loss` is without a loss scaler's factor, and None if it is no scalar."""
        epsilon = max([epsilon, *(call.epsilon for call in self.stack)])
        if self.is_following:
            self.writer.write("loss", step=self.step, value=loss, epsilon=epsilon)
        self._end_pass()
        unmark(self.plan, ENOUGH)
        samples = {model: model.sample() for model in self.models}
        self._step.weight_samples = list(samples.values())
        self._trained = [model for model in self._called_with_gradients if samples[model]]

    def clipped(self, norm: float, max_norm: float) -> None:
        if self.is_following:
            self.writer.write("clip", step=self.step, norm=norm, max_norm=max_norm)

    def update(self, optimizer: str, updates: Mapping[str, PendingUpdate]) -> None:
        """An optimizer is about to step. It may hold none of the models' weights, but copies in a wider type."""
        if not self._step.has_gradients:
            return
        self._step.optimizer_has_stepped = True
        fresh = {name: update for name, update in updates.items() if name not in self._step.updated_weights}
        self._step.updated_weights.update(fresh)
        if self.is_following and fresh:
            settings = {name: update.settings for name, update in fresh.items() if update.gradient}
            self.writer.write("update", step=self.step, optimizer=optimizer, settings=settings)
            self._before_update(fresh)

    def never_called(self, classes: list[str]) -> None:  # noqa: B027
        """The program has further models, of these classes, and has not called them so far."""

    def skipped(self) -> None:
        """A loss scaler has left out an update, after an overflow."""
        self._step.optimizer_has_stepped = True
        self.writer.write("skipped", step=self.step)

    def compiled(self, module: str, compiled: HostTensor, eager: HostTensor) -> None:
        """What a compiled model gives, beside what it gave module by module."""
        assert self._pass
        scope = self.stack[-1]
        limit = rounding_limit(scope.epsilon, scope.terms) * math.sqrt(self._pass.ordinals.total())
        apart = distance(compiled.array, eager.array).relative
        self.writer.write("compiled", step=self.step, module=module, distance=apart, limit=limit)

    def finish(self, gradients: Callable[[], Mapping[str, PendingUpdate]]) -> None:
        """The program is ending. It may have left gradients that no optimizer took."""
        if self._step.is_over(self.models):
            self._next_step()
        elif self._step.has_gradients:
            self.update("", gradients())
            self._end_step()
            self.writer.write("step_end", step=self.step)
        self.end("exit")

    def end(self, reason: str, detail: str = "") -> None:
        if not self.has_ended:
            self.ending = reason
            if reason != "error":
                self._end_pass()
            self.writer.write("end", step=self.step, reason=reason, detail=detail)
            self.writer.close()
            if reason != "exit":
                mark(self.plan, ENDED, self.world if reason == "done" else 1)

    def set_random(self, state: Array) -> None:
        self._generators.write(state)
        self._random = state

    def _next_pass(self, running: RunningPass) -> None:
        self._end_pass()
        self.passes += 1
        self._pass = running
        if self.has_optimizer:
            unmark(self.plan, ENOUGH)
        elif self._trained is None and self.passes > self.plan.last and not self.plan.reference:
            mark(self.plan, ENOUGH, self.world)
        is_wanted = self.plan.first <= self.passes <= self.plan.last
        if self._follows_pass(trains=running.trains, is_wanted=is_wanted):
            self._step.passes_without_gradients += not running.trains
            self.writer.write("pass", number=self.passes, step=self.step, trains=running.trains)
            self.stack = [self._new_call(("", 0), None, "", 0.0)]
            self._begin_pass()
        elif not self.has_ended:
            self.note_unwatched("later_pass", watched=self._step.passes_without_gradients)

    def _follows_pass(self, *, trains: bool, is_wanted: bool) -> bool:
        """Until a program has trained, it may be one that only infers. `is_wanted` is true for such a one's steps."""
        if self._trained is None:
            return is_wanted or (trains and self.is_following)
        return self.is_following and (trains or self._step.passes_without_gradients < _MOST_PASSES_WITHOUT_GRADIENTS)

    def _next_step(self) -> None:
        self._end_pass()
        self._end_step()
        self._step = RunningStep(self.step + 1)
        if self.plan.first <= self.step <= self.plan.last + 1:
            for model in self.models:
                self._take_weights(model)
            self.writer.write("step_end", step=self.step - 1)

    def _end_pass(self) -> None:
        if self.stack:
            self._close_pass(self.stack[0])
        self.stack = []
        self._pass = None

    def _note_draws(self) -> None:
        state = self._generators.read()
        if not np.array_equal(state, self._random):
            self.stack[-1].draws = True
        self._random = state

    def _absorb(self, call: RunningCall, values: Mapping[str, HostTensor]) -> None:
        if len(values) >= MOST_TENSORS:
            self.note_unwatched("many_tensors")
        for value in values.values():
            call.absorb(epsilon_of(value.dtype), terms_of(value.array.shape))

    @abstractmethod
    def choose(self, indices: HostTensor) -> Array | None:
        """The running module chose these by `topk` or the like. Gives what A chose, for use where the two are tied."""

    @abstractmethod
    def _new_call(self, key: CallKey, parent: Any, site: str, epsilon: float) -> RunningCall: ...

    @abstractmethod
    def _cross(self, call: Any, side: str, values: Mapping[str, HostTensor]) -> dict[str, BoundarySlot]: ...

    @abstractmethod
    def _meet(self, model: WatchedModel, index: int, weights: Mapping[str, LiveShard]) -> None:
        """A model is used for the first time."""

    @abstractmethod
    def _take_weights(self, model: WatchedModel) -> None:
        """A later step begins."""

    @abstractmethod
    def _before_update(self, updates: Mapping[str, PendingUpdate]) -> None: ...

    def _begin_pass(self) -> None:  # noqa: B027
        pass

    def _close_pass(self, script: Any) -> None:  # noqa: B027
        pass

    def _end_step(self) -> None:  # noqa: B027
        pass
