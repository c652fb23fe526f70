"""What a framework tells the recorder or the follower, and how that is cut into steps and passes.

A *pass* is the calls for one batch: it ends with a backward pass, when its first module is called again, or when
gradients are switched on or off.
A *step* is the passes up to an update of the weights.
"""

import contextlib
import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..plan import ENDED, ENOUGH, ModulePlan
from .recording import Key, Record, Writer
from .values import Array, Shape, Value, distance, epsilon_of, rounding_limit, terms_of

_MOST_PASSES_WITHOUT_GRADIENTS = 16


class Shard(NamedTuple):
    """This rank's part of a weight, a gradient or a tensor of optimizer state."""

    start: Shape
    whole: Shape
    read: Callable[[], Value]
    write: Callable[[Array], None]


class Model(Protocol):
    """A tree of modules. Paths leave out wrappers, and those of the second model on start with `model2.` and so on."""

    modules: dict[str, Record]
    """By path: each one's `class`, its plain `attributes`, and the `site` of its code."""
    buffers: set[str]
    """The weights that no gradient trains."""
    tied: dict[str, str]
    """For each further name of a weight, its first."""

    def weights(self) -> dict[str, Shard]: ...

    def sample(self) -> object:
        """Something cheap that changes when the weights do. It is false if none of them is trained."""


class Generators(NamedTuple):
    """The state of the generators that dropout draws from, as bytes."""

    read: Callable[[], Array]
    write: Callable[[Array], None]


class Update(NamedTuple):
    """One weight as an optimizer is about to change it."""

    settings: Record
    gradient: Shard | None
    state: dict[str, Shard]


class Slot(Protocol):
    """One tensor at one module's boundary."""

    def replacement(self, own: Callable[[], Array]) -> Array | None:
        """What the program is to go on with, or None for its own. It is asked again when the code is recomputed."""

    def expect_gradient(self) -> None: ...

    def gradient(self, value: Value) -> Array | None:
        """Take the gradient with respect to this tensor, and give what the program is to go on with."""


@dataclass(eq=False)
class Call:
    """One call of a module. A pass is a call too, of the script's own code, and has no parent."""

    key: Key
    parent: "Call | None"
    site: str
    """The line that made the call."""
    epsilon: float
    """Of the narrowest float type that was seen in it so far."""
    terms: int = 1
    draws: bool = False
    """Whether its own code drew random numbers so far."""
    draws_below: bool = False
    random: list[Array | None] = field(default_factory=list)
    """What the generators were set to as it began and as it ended, so that a recomputation can do likewise."""

    @property
    def module(self) -> str | None:
        return self.key[0] if self.parent else None

    def absorb(self, epsilon: float, terms: int) -> None:
        self.epsilon = max(self.epsilon, epsilon)
        self.terms = max(self.terms, terms)


class Watcher(ABC):
    def __init__(self, plan: ModulePlan, process: Record, generators: Generators) -> None:
        """`process` has the `rank`, the `world` size and the `environment`."""
        self.plan = plan
        self.rank: int = process["rank"]
        self.world: int = process["world"]
        self.step = 1
        self.passes = 0
        self.stack: list[Call] = []
        self.models: list[Model] = []
        self.has_optimizer = False
        """True once the program has made one. It means to train then, however long it evaluates first."""
        self.ending = ""
        """Once the watch is over: `done`, `exit`, `budget` or `error`."""
        self.writer = Writer(plan.folder, plan.budget / self.world)
        self.writer.write("process", **process, first=plan.first, last=plan.last)
        self._generators = generators
        self._random = generators.read()
        self._first_module: object = None
        self._ordinals: Counter[str] = Counter()
        self._trains = False
        self._has_trained = False
        self._called_with_gradients: set[Model] = set()
        self._learners: list[Model] = []
        self._passes_without_gradients = 0
        self._updated: set[str] = set()
        self._step_is_over = False
        self._samples: list[object] | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.ending)

    @property
    def is_following(self) -> bool:
        """Whether this step is one of those that were asked for."""
        return self.plan.first <= self.step <= self.plan.last

    def index_for(self, weights: Mapping[str, Shard]) -> int:
        """The number for a new model, given its weights by their paths within it."""
        return len(self.models)

    def add_model(self, model: Model, index: int | None = None) -> None:
        """Call it after `begin`, when a model is first used. By default models are numbered in that order."""
        index = len(self.models) if index is None else index
        weights = model.weights()
        shapes = {name: shard.whole for name, shard in weights.items()}
        record = {"modules": model.modules, "shapes": shapes, "buffers": sorted(model.buffers), "tied": model.tied}
        self.writer.write("model", index=index, **record)
        self.models.append(model)
        if self._trains:
            self._called_with_gradients.add(model)
        self._meet(model, index, weights)

    def begin(self, module: object, model: Model | None, *, trains: bool, is_frozen: bool = False) -> None:
        """Call it before each outermost call. It may begin a step or a pass, or end the watch.

        `model` is None if it is new. Evaluations between steps are left alone, since only one side may have them.
        A frozen part of a model needs no gradients to take part in a step.
        """
        is_evaluation = not trains and not is_frozen and model in self._learners and self._has_stepped()
        if is_evaluation:
            self._end_pass()
            return
        if self._has_stepped():
            self._next_step()
            if self.step > self.plan.last:
                self.end("done")
                return
        if trains and model:
            self._called_with_gradients.add(model)
        if self._first_module is not None and module is not self._first_module and trains == self._trains:
            return
        self._end_pass()
        self.passes += 1
        self._first_module = module
        self._trains = trains
        is_wanted = self.plan.first <= self.passes <= self.plan.last
        if self.has_optimizer:
            self._unmark(ENOUGH)
        elif not self._has_trained and self.passes > self.plan.last and not self.plan.reference:
            self.mark(ENOUGH)
        if self._follows_pass(trains=trains, is_wanted=is_wanted):
            self._ordinals.clear()
            self.writer.write("pass", number=self.passes, step=self.step, trains=trains)
            self.stack = [self._new_call(("", 0), None, "", 0.0)]
            self._begin_pass()

    def enter(self, module: str, site: str, epsilon: float, inputs: Mapping[str, Value]) -> dict[str, Slot]:
        """A module is called, while a pass is on the `stack`. `epsilon` is that of its weights and of autocast."""
        self._note_draws()
        parent = self.stack[-1]
        call = self._new_call((module, self._ordinals[module]), parent, site, epsilon)
        self._ordinals[module] += 1
        self.stack.append(call)
        self._absorb(call, inputs)
        parent.absorb(call.epsilon, call.terms)
        return self._cross(call, "inputs", inputs)

    def leave(self, outputs: Mapping[str, Value]) -> dict[str, Slot]:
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
        self._unmark(ENOUGH)
        self._has_trained = True
        self._samples = [model.sample() for model in self.models]
        self._learners = [model for model in self._called_with_gradients if model.sample()]

    def clipped(self, norm: float, max_norm: float) -> None:
        if self.is_following:
            self.writer.write("clip", step=self.step, norm=norm, max_norm=max_norm)

    def update(self, optimizer: str, updates: Mapping[str, Update]) -> None:
        """An optimizer is about to step. It may hold none of the models' weights, but copies in a wider type."""
        if self._samples is None:
            return
        self._step_is_over = True
        fresh = {name: update for name, update in updates.items() if name not in self._updated}
        self._updated.update(fresh)
        if self.is_following and fresh:
            settings = {name: update.settings for name, update in fresh.items() if update.gradient}
            self.writer.write("update", step=self.step, optimizer=optimizer, settings=settings)
            self._before_update(fresh)

    def never_called(self, classes: list[str]) -> None:  # noqa: B027
        """The program has further models, of these classes, and has not called them so far."""

    def skipped(self) -> None:
        """A loss scaler has left out an update, after an overflow."""
        self._step_is_over = True
        self.writer.write("skipped", step=self.step)

    def compiled(self, module: str, compiled: Value, eager: Value) -> None:
        """What a compiled model gives, beside what it gave module by module."""
        scope = self.stack[-1]
        limit = rounding_limit(scope.epsilon, scope.terms) * math.sqrt(sum(self._ordinals.values()))
        apart = distance(compiled.array, eager.array).relative
        self.writer.write("compiled", step=self.step, module=module, distance=apart, limit=limit)

    def finish(self, gradients: Callable[[], Mapping[str, Update]]) -> None:
        """The program is ending. It may have left gradients that no optimizer took."""
        if self._has_stepped():
            self._next_step()
        elif self._samples is not None:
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
                self.mark(ENDED, self.world if reason == "done" else 1)

    def mark(self, kind: str, ranks: int | None = None) -> None:
        """Leave a marker for the launcher. It counts once `ranks` of its kind are there; by default, every rank's."""
        path = self._marker(kind)
        if self.plan.is_launched and not os.path.exists(path):
            with open(path, "w") as marker:
                marker.write(str(ranks or self.world))

    def set_random(self, state: Array) -> None:
        self._generators.write(state)
        self._random = state

    def _unmark(self, kind: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._marker(kind))

    def _marker(self, kind: str) -> str:
        return os.path.join(self.plan.folder, f"{kind}{os.getpid()}")

    def _follows_pass(self, *, trains: bool, is_wanted: bool) -> bool:
        if not self._has_trained:
            return is_wanted or (trains and self.is_following)
        self._passes_without_gradients += not trains
        return self.is_following and (trains or self._passes_without_gradients <= _MOST_PASSES_WITHOUT_GRADIENTS)

    def _has_stepped(self) -> bool:
        """A program with no optimizer changes its weights by hand."""
        if self._step_is_over or self._samples is None:
            return self._step_is_over
        return self._samples != [model.sample() for model in self.models[: len(self._samples)]]

    def _next_step(self) -> None:
        self._end_pass()
        self._end_step()
        self.step += 1
        self._step_is_over = False
        self._samples = None
        self._updated.clear()
        self._passes_without_gradients = 0
        if self.plan.first <= self.step <= self.plan.last + 1:
            for model in self.models:
                self._take_weights(model)
            self.writer.write("step_end", step=self.step - 1)

    def _end_pass(self) -> None:
        if self.stack:
            self._close_pass(self.stack[0])
        self.stack = []
        self._first_module = None

    def _note_draws(self) -> None:
        state = self._generators.read()
        if not np.array_equal(state, self._random):
            self.stack[-1].draws = True
        self._random = state

    def _absorb(self, call: Call, values: Mapping[str, Value]) -> None:
        for value in values.values():
            call.absorb(epsilon_of(value.dtype), terms_of(value.array.shape))

    @abstractmethod
    def choose(self, indices: Value) -> Array | None:
        """The running module chose these by `topk` or the like. Gives what A chose, for use where the two are tied."""

    @abstractmethod
    def _new_call(self, key: Key, parent: Any, site: str, epsilon: float) -> Call: ...

    @abstractmethod
    def _cross(self, call: Any, side: str, values: Mapping[str, Value]) -> dict[str, Slot]: ...

    @abstractmethod
    def _meet(self, model: Model, index: int, weights: Mapping[str, Shard]) -> None:
        """A model is used for the first time."""

    @abstractmethod
    def _take_weights(self, model: Model) -> None:
        """A later step begins."""

    @abstractmethod
    def _before_update(self, updates: Mapping[str, Update]) -> None: ...

    def _begin_pass(self) -> None:  # noqa: B027
        pass

    def _close_pass(self, script: Any) -> None:  # noqa: B027
        pass

    def _end_step(self) -> None:  # noqa: B027
        pass
