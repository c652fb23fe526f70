"""B's side: find each call's counterpart in A's recording, and have its values measured and replaced."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..plan import ModulePlan
from .alignment import RowMap
from .forward import ForwardFollower
from .interface import BoundarySlot, Generators, LiveShard, PendingUpdate, WatchedModel
from .partners import GUESS, PART, SAME, ModulePair, answer_path, calls_of, unpaired_after
from .recorder import store_shards
from .recording import CallKey, Record, RecordedCall, RecordedPass, Recording
from .samples import PassTensor, Samples, padding_of
from .scopes import Scope
from .state import WeightFollower
from .values import Array, HostTensor, rounding_limit
from .watcher import ModuleWatcher

_MOST_TRIED = 4


class ModuleFollower(ModuleWatcher):
    def __init__(self, plan: ModulePlan, process: Record, generators: Generators, ask: Callable[[int], None]) -> None:
        """`ask` returns once the launcher has paired the model of that number through its weights."""
        super().__init__(plan, process, generators)
        assert plan.reference
        self._ask = ask
        self._reference = Recording(plan.reference)
        self._has_same_ranks = len(self._reference.ranks) == self.world
        self._batches = [each.siblings[self.rank % len(each.siblings)] for each in self._reference.batches]
        self._batches.sort(key=lambda each: each.rank != self.rank)
        if not self._reference.trains:
            self._batches = [each for each in self._batches if plan.first <= each.number <= plan.last]
        self._samples_found = Samples(self.rank, self.world)
        self._indices: set[int] = set()
        self._pairs: dict[str, ModulePair] = {}
        self._called_in_a = self._reference.called_modules()
        self._forward = ForwardFollower(self._measure, self.world, plan.noise)
        self._state = WeightFollower(self._reference, self.rank if self._has_same_ranks else 0, self._measure_weight)
        self._visits: set[object] = set()
        self._batches_not_found = 0
        self._in_pass = _PassSoFar()
        self._in_step = _StepSoFar()
        self._last_step = _StepSoFar()

    def backward(self, loss: float | None, epsilon: float, *, is_scaled: bool = False) -> None:
        super().backward(loss, epsilon)
        self._forward.backward.begin(is_scaled=is_scaled)

    def choose(self, indices: HostTensor) -> Array | None:
        scope: Any = self.stack[-1]
        return self._forward.choice(scope, indices)

    def index_for(self, weights: Mapping[str, LiveShard]) -> int:
        """The number of A's model with these weights, if it has one. Programs may call their models in any order."""
        free = [each for each in self._reference.ranks[0].records["model"] if each["index"] not in self._indices]
        for model in free:
            if len(free) > 1 and self._state.holds(self.step, next(iter(model["modules"])), weights):
                return int(model["index"])
        return min(set(range(len(self._indices) + 1)) - self._indices)

    def never_called(self, classes: list[str]) -> None:
        self.writer.write("never_called", classes=classes)

    def _measure(self, what: str, **fields: Any) -> None:
        self.writer.write("measure", what=what, **{"step": self.step, **fields})

    def _measure_weight(self, what: str, name: str, **fields: Any) -> None:
        self._measure(what, name=name, **fields)

    def _meet(self, model: WatchedModel, index: int, weights: Mapping[str, LiveShard]) -> None:
        self._indices.add(index)
        theirs = next((each for each in self._reference.records("model") if each["index"] == index), None)
        if theirs is None:
            return
        ours = {name: list(shard.whole) for name, shard in weights.items() if name not in model.buffers}
        if ours == {name: shape for name, shape in theirs["shapes"].items() if name not in theirs["buffers"]}:
            self._pairs |= {path: ModulePair([path], SAME) for path in model.modules if path in theirs["modules"]}
            self._state.pair({name: name for name in weights}, None)
        else:
            self._pair_through_weights(index, weights)
        self._state.start("weights", self.step, weights)

    def _pair_through_weights(self, index: int, weights: Mapping[str, LiveShard]) -> None:
        assert self.plan.answers
        path = answer_path(self.plan.answers, index)
        if not os.path.exists(path):
            store_shards(self.writer, "weights", self.step, weights)
            self._ask(index)
        with open(path) as file:
            answer = json.load(file)
        self._pairs |= {module: ModulePair(*pair) for module, pair in answer["modules"].items()}
        self._state.pair(answer["copies"], Recording(answer["translation"]) if answer["translation"] else None)

    def _take_weights(self, model: WatchedModel) -> None:
        if self.step == self.plan.first:
            self._state.start("drift", self.step, model.weights())
        else:
            self._state.updated(self.step - 1, model.weights(), model.buffers, self._last_step.limit)

    def _before_update(self, updates: Mapping[str, PendingUpdate]) -> None:
        if self._reference.trains:
            self._state.gradients(self.step, updates, self._in_step.limit, self._in_step.fed - self._in_step.unfed)

    def _follows_pass(self, *, trains: bool, is_wanted: bool) -> bool:
        if self._reference.trains:
            return super()._follows_pass(trains=trains, is_wanted=is_wanted or self.passes <= self.plan.last)
        # B's batches may be of another size, so it is followed until it has had A's samples, or too many others.
        has_had_all = all(map(self._samples_found.is_spent, self._batches))
        if has_had_all or self._batches_not_found > self.plan.last * self.world:
            self.end("done")
        return not self.has_ended

    def _begin_pass(self) -> None:
        self._in_pass = _PassSoFar()
        self._in_step.passes += 1

    def _close_pass(self, script: Scope) -> None:
        self._in_step.epsilon = max(self._in_step.epsilon, script.epsilon)
        self._in_step.terms = max(self._in_step.terms, script.terms)
        for suspect in script.suspects[:1]:
            self.writer.write("unsettled", step=self.step, **suspect)

    def _end_step(self) -> None:
        for slot, blame in reversed(self._forward.slots):
            if slot.lacks_gradient:
                self.writer.write("no_gradient", step=self.step, **blame)
                break
        self._forward.slots = []
        self._last_step, self._in_step = self._in_step, _StepSoFar()

    def _new_call(self, key: CallKey, parent: Scope | None, site: str, epsilon: float) -> Scope:
        if parent is None:
            return Scope(key, None, site, epsilon)
        return Scope(
            key,
            parent,
            site,
            epsilon,
            row_maps=parent.row_maps,
            is_by_content=parent.is_by_content,
            padding=parent.padding,
        )

    def _cross(self, scope: Scope, side: str, values: Mapping[str, HostTensor]) -> dict[str, BoundarySlot]:
        assert scope.parent
        if side == "inputs":
            self._place(scope, values)
        self._keep_random_state(scope, side)
        slots = {}
        if scope.partner and (side == "inputs" or scope.trust != PART):
            slots = self._forward.cross(scope, side, values, self.passes)
        if side == "outputs":
            has_sure_gradient = scope.is_fed and scope.trust == SAME and not scope.is_by_content
            (self._in_step.fed if has_sure_gradient else self._in_step.unfed).add(scope.key[0])
            if not scope.is_fed:
                scope.parent.suspects += scope.suspects
                scope.parent.draws |= scope.draws
            self._note_visit(scope)
        return slots

    def _note_visit(self, scope: Scope) -> None:
        visit = scope.key[0], scope.partner and scope.partner[0]
        if visit not in self._visits:
            self._visits.add(visit)
            self.writer.write("visit", module=scope.key[0], partner=scope.partner, is_part=scope.trust == PART)

    def _place(self, scope: Scope, inputs: Mapping[str, HostTensor]) -> None:
        """Give the call its partner; and the pass its row maps, if this is the first call that can tell."""
        assert scope.parent
        main = next(iter(inputs.values()), None)
        pair = self._pairs.get(scope.key[0])
        if scope.parent.parent is None and not self._in_pass.has_sought_batch:
            scope.padding = scope.parent.padding = padding_of(list(inputs.values()))
        if pair and main and not self._in_pass.has_sought_batch and not self._called_in_a.isdisjoint(pair.partners):
            self._in_pass.has_sought_batch = scope.has_batch = True
            row_maps = self._find_batch(scope, pair, main)
            for each in scope.upwards():
                each.row_maps = row_maps
        if not scope.row_maps:
            return
        scope.trust = pair.trust if pair else GUESS
        scope.partner = self._partner(scope, pair, main) if pair else self._guess(scope, main)
        recorded = scope.recorded
        if recorded:
            scope.absorb(recorded.epsilon, 1)
            scope.parent.absorb(recorded.epsilon, 1)
            self._in_pass.latest_partner = recorded.key

    def _find_batch(self, scope: Scope, pair: ModulePair, main: HostTensor) -> list[RowMap]:
        calls = self._first_calls(pair)
        sources = [(source, call.main_input) for source, call in calls.items() if call.main_input]
        limit = rounding_limit(max([scope.epsilon, *(call.epsilon for call in calls.values())]), 1)
        used_before = self._samples_found.count_used()
        row_maps = self._samples_found.find(main, sources, limit)
        rows = row_maps[0].rows if row_maps else None
        lacking = 0 if rows is None else int((rows < 0).sum())
        self._batches_not_found += not row_maps
        record = {"step": self.step, "number": self.passes, "trains": self.trains, "module": scope.key[0]}
        record |= {"is_found": bool(row_maps), "is_whole": bool(row_maps) and rows is None, "lacking": lacking}
        record |= {"seen": self._samples_found.take_seen(), "shape": main.array.shape, "site": scope.site}
        record["used"] = self._samples_found.count_used() - used_before
        if not row_maps:
            others = [(each, each.batch) for each in self._batches if each.step != self.step and each.batch]
            elsewhere = Samples(0, 1).find(main, others, limit)
            record["step_a"] = elsewhere[0].first_source().step if elsewhere else None
            row_maps = self._borrowed(sources, main)
        self.writer.write("batch", **record)
        return row_maps

    def _first_calls(self, pair: ModulePair) -> dict[RecordedPass, RecordedCall]:
        """The partner's first call in each pass of A that B's may stand for. An evaluation is no training pass."""
        calls = {}
        for source in self._batches:
            keys = calls_of(pair.partners, [source]) if source.step == self.step else []
            if keys and source.calls[keys[0]].values["inputs"]:
                calls[source] = source.calls[keys[0]]
        alike = {source: call for source, call in calls.items() if source.trains == self.trains}
        if alike:
            return alike
        if self.has_optimizer and not self.trains:
            return {source: call for source, call in calls.items() if not call.gradients}
        return calls

    def _borrowed(self, sources: list[PassTensor], main: HostTensor) -> list[RowMap]:
        """With other data, B trains on a batch of A's in its place, so that other faults can still be seen."""
        if not self.trains or not self._reference.trains:
            return []
        for source, stored in sources:
            is_free = self._samples_found.is_untouched(source) and source not in self._in_step.borrowed
            if source.trains and is_free and stored.shape == main.array.shape:
                self._in_step.borrowed.add(source)
                return [RowMap([source])]
        return []

    def _partner(self, scope: Scope, pair: ModulePair, main: HostTensor | None) -> CallKey | None:
        taken = self._in_pass.taken.setdefault(scope.key[0], set())
        free = [key for key in calls_of(pair.partners, scope.row_maps[0].passes) if key not in taken]
        if len(pair.partners) > 1 and main:
            # Tied weights give a module several partners, and its input tells which is meant.
            fitting = [key for key in free[:_MOST_TRIED] if self._has_input(scope, key, main, agreeing=False)]
            free = [key for key in fitting if self._has_input(scope, key, main, agreeing=True)] or fitting
        taken.update(free[:1])
        return free[0] if free else None

    def _guess(self, scope: Scope, main: HostTensor | None) -> CallKey | None:
        if main is None or any(path.startswith(f"{scope.key[0]}.") for path in self._pairs):
            return None
        paired = set().union(*(pair.partners for pair in self._pairs.values()))
        candidates = list(unpaired_after(self._in_pass.latest_partner, scope.row_maps[0].passes[0], paired))[
            :_MOST_TRIED
        ]
        return next((key for key in candidates if self._has_input(scope, key, main, agreeing=True)), None)

    def _has_input(self, scope: Scope, key: CallKey, main: HostTensor, *, agreeing: bool) -> bool:
        match = self._forward.match(scope, key, "inputs", "input", main)
        return self._forward.agrees(scope, match) if agreeing else match is not None

    def _keep_random_state(self, scope: Scope, side: str) -> None:
        """Where B has just A's batch on the same rank, it is given A's random state, and so the same dropout."""
        assert scope.parent
        wanted = self._random_state_of_a(scope, side)
        scope.random.append(wanted)
        if wanted is None or np.array_equal(wanted, self._random):
            return
        owner = scope.parent if side == "inputs" else scope
        if owner.parent is None:
            self.writer.write("other_random_state", step=self.step, site=scope.site)
        owner.draws_otherwise = True
        self.set_random(wanted)

    def _random_state_of_a(self, scope: Scope, side: str) -> Array | None:
        """The state that A had at this boundary. None if that would not give B the same draws."""
        recorded = scope.recorded
        if recorded is None or scope.trust != SAME or not scope.row_maps[0].is_whole:
            return None
        source = scope.row_maps[0].passes[0]
        if not (source.draws and self._has_same_ranks and source.rank == self.rank):
            return None
        state = recorded.random[side == "outputs"].read()
        return state if state.shape == self._random.shape else None


@dataclass
class _PassSoFar:
    has_sought_batch: bool = False
    latest_partner: CallKey | None = None
    taken: dict[str, set[CallKey]] = field(default_factory=dict)
    """For each module of B, the calls of A that its calls stood for."""


@dataclass
class _StepSoFar:
    epsilon: float = 0.0
    terms: int = 1
    passes: int = 0
    fed: set[str] = field(default_factory=set)
    """The modules that got A's values at both boundaries in some call. `unfed` are those that did not in some."""
    unfed: set[str] = field(default_factory=set)
    borrowed: set[RecordedPass] = field(default_factory=set)
    """The passes whose batch B was given in place of its own."""

    @property
    def limit(self) -> float:
        """For the gradient of a weight, which sums over all of the step's passes."""
        return 2 * rounding_limit(self.epsilon, self.terms * self.passes)
