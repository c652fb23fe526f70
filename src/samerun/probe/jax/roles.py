"""Sorting a call's arguments into weights, optimizer state, keys and data, by what they are and how they flow."""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from .flow import Flow, best_pairs, is_float, pair
from .trees import Path, is_key

_MOST_OUTPUTS = 32


class Role(enum.Enum):
    WEIGHT = enum.auto()
    """Trained here, or frozen."""
    BUFFER = enum.auto()
    """The forward pass changes it, as it does running statistics."""
    STATE = enum.auto()
    """It is carried from step to step, and the update depends on it."""
    COPY = enum.auto()
    """Shaped like a weight and following it, with no effect on the update: an average."""
    KEY = enum.auto()
    SETTING = enum.auto()
    """A single number that each call is given anew."""
    INPUT = enum.auto()
    OTHER = enum.auto()
    """It has no effect on the update, like a metric."""
    NONE = enum.auto()
    """It is not recorded."""


@dataclass
class Roles:
    """What one function does with arguments of one structure. Lists of numbers are places among the outputs."""

    names: list[str]
    roles: list[Role]
    trained: dict[int, int]
    """For each trained weight, the output that is its next value or else its gradient."""
    updates: bool
    """True if those are the next values."""
    carried: dict[int, int]
    losses: list[int]
    outputs: list[int]
    half: bool = False
    inner_steps: bool = False

    def places(self, role: Role) -> dict[str, int]:
        """By name."""
        return {self.names[place]: place for place, own in enumerate(self.roles) if own is role}


def of_gradient_call(flow: Flow, paths: Sequence[Path], output_paths: Sequence[Path], function: str) -> Roles | None:
    """None if the function neither updates weights from their gradients nor returns those."""
    learnt = {place: output for place, output in flow.carried.items() if flow.results[output].learnt}
    updated = {place: output for place, output in learnt.items() if place in flow.read and is_float(flow.inputs[place])}
    trained = updated or _gradients(flow, paths, output_paths)
    if not trained:
        return None
    effective = flow.sources(list(trained.values()))
    sorter = _Sorter(flow, paths, trained, effective, updates=bool(updated))
    roles = [sorter.role(place) for place in range(len(paths))]
    idle = sum(1 << place for place, role in enumerate(roles) if role is Role.OTHER)
    results = [
        output
        for output, result in enumerate(flow.results)
        if result.forward and not result.learnt and not result.depends & idle and output not in flow.carried.values()
    ]
    # A key that is used up here was made from one of the job's variables, which may have the same name.
    is_own = [role is Role.SETTING or (role is Role.KEY and at not in flow.carried) for at, role in enumerate(roles)]
    return Roles(
        names=[".".join((function, *path) if own else path) for path, own in zip(paths, is_own, strict=True)],
        roles=roles,
        trained=dict(sorted(trained.items())),
        updates=bool(updated),
        carried=flow.carried,
        losses=[output for output in results if flow.outputs[output].size == 1][:_MOST_OUTPUTS],
        outputs=[output for output in results if flow.outputs[output].size > 1][:_MOST_OUTPUTS],
        half=flow.half,
        inner_steps=not flow.looped.isdisjoint(updated),
    )


def of_applying_call(
    flow: Flow, paths: Sequence[Path], weights: Collection[int], gradients: Collection[int], function: str
) -> Roles | None:
    """For a call that is given the `weights` after their `gradients` were taken. None if it does not change them."""
    # Gradients that the job has clipped or summed meanwhile are known only by name.
    gradients = {*gradients, *(place for place, path in enumerate(paths) if path[0].startswith("grad"))}
    carried = pair(flow, without=gradients)
    updated = {place: carried[place] for place in weights if place in carried and not flow.is_passed_on(place)}
    if not updated:
        return None
    effective = flow.sources(list(updated.values()))
    roles, names = [], []
    for place, path in enumerate(paths):
        role = Role.OTHER
        if place in effective and place not in weights and place not in gradients:
            is_scalar = not flow.inputs[place].shape
            role = Role.STATE if place in carried else Role.SETTING if is_scalar else Role.OTHER
        roles.append(role)
        names.append(".".join((function, *path) if role is Role.SETTING else path))
    return Roles(names, roles, updated, updates=True, carried=carried, losses=[], outputs=[])


class _Sorter:
    def __init__(
        self, flow: Flow, paths: Sequence[Path], trained: Collection[int], effective: set[int], *, updates: bool
    ) -> None:
        self._flow, self._paths, self._trained, self._effective, self._updates = (
            flow,
            paths,
            trained,
            effective,
            updates,
        )
        self._shapes = {flow.inputs[place].shape for place in trained}
        self._endings = {(paths[place][-1], flow.inputs[place].shape) for place in trained}
        changed = [place for place in flow.carried if not flow.is_passed_on(place)]
        self._stateful = {paths[place][0] for place in (*changed, *trained)}

    def role(self, place: int) -> Role:
        flow, aval = self._flow, self._flow.inputs[place]
        # A function may also hand its batch back, for metrics.
        is_carried = place in flow.carried and self._paths[place][0] in self._stateful
        if place in self._trained:
            return Role.WEIGHT
        if place in self._effective and (place in flow.seeds or is_key(aval)):
            return Role.KEY
        if is_carried and place in flow.read and place not in flow.seeds and not flow.is_passed_on(place):
            is_counter = not aval.shape and not flow.results[flow.carried[place]].forward
            return Role.STATE if is_counter and place in self._effective else Role.BUFFER
        if place not in self._effective:
            is_average = is_carried and bool(aval.shape) and aval.shape in self._shapes
            return Role.COPY if is_average and flow.results[flow.carried[place]].learnt else Role.OTHER
        if place in flow.read and aval.shape and self._is_untrained_weight(place):
            return Role.WEIGHT
        if is_carried:
            return Role.BUFFER if place in flow.read and aval.shape else Role.STATE
        return Role.INPUT if aval.shape else Role.SETTING

    def _is_untrained_weight(self, place: int) -> bool:
        """As a frozen layer or a target network is. The name only chooses between the causes `weights` and `data`."""
        path, aval = self._paths[place], self._flow.inputs[place]
        is_twin = len(path) > 1 and (path[-1], aval.shape) in self._endings
        return is_float(aval) and (is_twin or any("param" in part for part in path))


def _gradients(flow: Flow, paths: Sequence[Path], output_paths: Sequence[Path]) -> dict[int, int]:
    """Gradients come in a tree like that of their weights, so the two paths end alike."""
    by_shape: dict[Any, list[int]] = {}
    for place in sorted(flow.read):
        if is_float(flow.inputs[place]):
            by_shape.setdefault(flow.inputs[place].shape, []).append(place)
    candidates = []
    for output, result in enumerate(flow.results):
        for place in by_shape.get(flow.outputs[output].shape, []) if result.learnt else ():
            if shared := _common_ending(paths[place], output_paths[output]):
                candidates.append((-shared, place, output))
    return best_pairs(candidates)


def _common_ending(a: Path, b: Path) -> int:
    count = 0
    while count < min(len(a), len(b)) and a[-1 - count] == b[-1 - count]:
        count += 1
    return count
