"""A's side: store every value that crosses a module's boundary, and each step's weights and gradients."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..plan import ModulePlan
from .interface import BoundarySlot, Generators, LiveShard, PendingUpdate, WatchedModel
from .recording import CallKey, Record, Writer
from .running import RunningCall
from .values import Array, HostTensor
from .watcher import ModuleWatcher


@dataclass(eq=False)
class _Call(RunningCall):
    id: int = 0
    stored: Record = field(default_factory=lambda: {"inputs": {}, "outputs": {}, "choices": {}, "random": []})


@dataclass
class _Slot:
    writer: Writer
    call: int
    side: str
    role: str

    def replacement(self, own: Callable[[], Array]) -> None:
        return None

    def expect_gradient(self) -> None:
        return None

    def gradient(self, value: HostTensor) -> None:
        self.writer.write("gradient", call=self.call, side=self.side, role=self.role, tensor=self.writer.store(value))


class ModuleRecorder(ModuleWatcher):
    def __init__(self, plan: ModulePlan, process: Record, generators: Generators) -> None:
        super().__init__(plan, process, generators)
        self._ids = itertools.count()

    def choose(self, indices: HostTensor) -> None:
        call: Any = self.stack[-1]
        choices = call.stored["choices"]
        choices[str(len(choices))] = self.writer.store(indices)

    def _new_call(self, key: CallKey, parent: RunningCall | None, site: str, epsilon: float) -> RunningCall:
        return _Call(key, parent, site, epsilon, id=next(self._ids))

    def _cross(self, call: _Call, side: str, values: Mapping[str, HostTensor]) -> dict[str, BoundarySlot]:
        call.stored[side] = {role: self.writer.store(value) for role, value in values.items()}
        call.stored["random"].append(self.writer.store(HostTensor(self._random, "uint8")))
        if side == "outputs":
            module, ordinal = call.key
            place = {"id": call.id, "pass": self.passes, "module": module, "ordinal": ordinal}
            self.writer.write(
                "call", **place, epsilon=call.epsilon, draws=call.draws or call.draws_below, **call.stored
            )
        return {role: _Slot(self.writer, call.id, side, role) for role in values}

    def _meet(self, model: WatchedModel, index: int, weights: Mapping[str, LiveShard]) -> None:
        store_shards(self.writer, "weights", self.step, weights)

    def _take_weights(self, model: WatchedModel) -> None:
        store_shards(self.writer, "weights", self.step, model.weights())

    def _before_update(self, updates: Mapping[str, PendingUpdate]) -> None:
        gradients = {name: update.gradient for name, update in updates.items() if update.gradient}
        store_shards(self.writer, "gradients", self.step, gradients)
        # From the first step on, B's own state follows from equal gradients. Before a later one it has drifted.
        if self.step == self.plan.first > 1:
            state = {}
            for name, update in updates.items():
                state.update({f"{name}/{key}": shard for key, shard in update.state.items()})
            store_shards(self.writer, "state", self.step, state)


def store_shards(writer: Writer, what: str, step: int, shards: Mapping[str, LiveShard]) -> None:
    tensors = {name: writer.store(shard.read(), shard.start, shard.whole) for name, shard in shards.items()}
    writer.write("tensors", what=what, step=step, tensors=tensors)
