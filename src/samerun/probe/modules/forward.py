"""The forward pass in B: measure each value against A's, say whose code made it, and go on with A's."""

import functools
import itertools
from collections.abc import Callable, Mapping

from .backward import BackwardFollower
from .feeding import Counterpart, FedSlot, TensorAddress, closest
from .interface import BoundarySlot
from .partners import COPY, PART, SAME
from .recording import CallKey, Record
from .samples import PassTensor, row_map_by_content
from .scopes import Scope
from .values import Array, HostTensor, distance, whereabouts

_MOST_PICTURES = 8
_MOST_OTHER_ROLES = 8


class ForwardFollower:
    def __init__(self, emit: Callable[..., None], world: int, noise: float) -> None:
        self.backward = BackwardFollower(emit, noise)
        self.slots: list[tuple[FedSlot, Record]] = []
        """This step's, each with where its gradient comes from."""
        self._emit = emit
        self._world = world
        self._noise = noise
        self._seeds = itertools.count()
        self._pictures = 0

    def tolerance(self, scope: Scope) -> float:
        """How near two values must be to count as the same tensor."""
        return scope.limit + 10 * self._noise

    def match(self, scope: Scope, partner: CallKey, side: str, role: str, value: HostTensor) -> Counterpart | None:
        """Among the partner's tensors on this side: the one in the same role if it fits, or else any other."""
        calls = (source.calls.get(partner) for source in scope.row_maps[0].passes)
        roles = list(next((call.values[side] for call in calls if call), ()))
        search = functools.partial(
            closest,
            value,
            row_maps=scope.row_maps,
            padding=scope.padding,
            world=self._world,
            limit=self.tolerance(scope),
        )
        others = [TensorAddress(partner, side, other) for other in roles[:_MOST_OTHER_ROLES] if other != role]
        return search([TensorAddress(partner, side, role)]) or search(others)

    def agrees(self, scope: Scope, match: Counterpart | None) -> bool:
        return match is not None and match.distance.relative <= self.tolerance(scope)

    def cross(self, scope: Scope, side: str, values: Mapping[str, HostTensor], number: int) -> dict[str, BoundarySlot]:
        """Measure one side's tensors of a call that has a partner, and give their slots. `number` is the pass's."""
        slots: dict[str, BoundarySlot] = {}
        for position, (role, value) in enumerate(values.items()):
            place = {"number": number, "at": scope.key, "side": side, "role": role}
            slot = self._follow(scope, place, value, is_main=position == 0)
            if slot:
                slots[role] = slot
        main = next(iter(values), None)
        if side == "inputs":
            scope.input_agrees = main in slots
        else:
            scope.is_fed = main in slots and (scope.input_agrees or main is None)
        return slots

    def choice(self, scope: Scope, indices: HostTensor) -> Array | None:
        scope.choices += 1
        if scope.partner is None:
            return None
        place = TensorAddress(scope.partner, "choices", str(scope.choices - 1))
        match = closest(indices, [place], scope.row_maps, None, self._world, 0)
        return match.expected(indices.array) if match and match.distance.dd else None

    def _follow(self, scope: Scope, place: Record, value: HostTensor, *, is_main: bool) -> FedSlot | None:
        assert scope.parent and scope.partner
        side, role = place["side"], place["role"]
        owner = scope.parent if side == "inputs" else scope
        match = self.match(scope, scope.partner, side, role, value)
        if not self.agrees(scope, match) and value.is_float and self._is_in_another_order(scope, side, role, value):
            if side == "outputs" or not is_main:
                return None
            match = self.match(scope, scope.partner, side, role, value)
        place = place | {"site": scope.site if side == "inputs" else "", "shape": value.array.shape}
        blame = {"module": owner.module, "partner": owner.partner, **place}
        if match is None:
            self._suspect_shape(scope, owner, blame, is_main=is_main)
            return None
        is_decisive = match.is_sure and self._is_decisive(scope, match.place, value, role, is_main=is_main)
        if self.agrees(scope, match) or is_decisive:
            self._measure(scope, owner, blame, value, match)
            return self._fed(scope, place, match)
        if side == "inputs" and not is_main:
            if match.is_sure and match.place.role == role:
                scope.differing_inputs.append(role)
        elif match.is_sure:
            owner.suspects.append(blame)
        return None

    def _suspect_shape(self, scope: Scope, owner: Scope, blame: Record, *, is_main: bool) -> None:
        """Note that A's tensor in this place has another shape, if it has one there."""
        assert scope.parent
        sources = self._sources(scope, blame["side"], blame["role"])
        if scope.trust != SAME or not blame["shape"] or not sources:
            return
        suspect = blame | {"shape_a": sources[0][1].shape}
        if is_main:
            owner.suspects.append(suspect)
        elif blame["side"] == "outputs" and scope.parent.parent is None:
            scope.parent.suspects.append(suspect)

    def _is_decisive(self, scope: Scope, place: TensorAddress, value: HostTensor, role: str, *, is_main: bool) -> bool:
        """True if a difference here is a fault, and not just another way to say the same."""
        assert scope.parent
        is_outermost = scope.parent.parent is None
        if scope.trust == COPY:
            return is_main and place.side == "outputs" and not scope.input_agrees
        if scope.trust != SAME:
            return False
        if place.side == "outputs":
            return place.role == role or (is_outermost and value.is_float)
        # A mask or a table may take many forms. If it is wrong, that shows in what the module makes of it.
        is_data = is_outermost and not value.is_float
        return place.role == role and (is_main or value.differentiable or is_data)

    def _is_in_another_order(self, scope: Scope, side: str, role: str, value: HostTensor) -> bool:
        """True if each of its vectors is one of A's. For a module's first input, those are its rows from now on."""
        assert scope.parent
        is_result = scope.parent.parent is None and role == "output"
        if side == "outputs" and (scope.row_maps[0].is_whole or is_result):
            return False
        row_map = row_map_by_content(value.array, self._sources(scope, side, role), self.tolerance(scope))
        if row_map and side == "inputs" and role == "input":
            scope.row_maps = [row_map]
            scope.is_by_content = True
            scope.padding = None
        return row_map is not None

    def _sources(self, scope: Scope, side: str, role: str) -> list[PassTensor]:
        assert scope.partner
        place = TensorAddress(scope.partner, side, role)
        found = [(source, place.value(source)) for source in scope.row_maps[0].passes]
        return [(source, stored) for source, stored in found if stored]

    def _measure(self, scope: Scope, owner: Scope, blame: Record, value: HostTensor, match: Counterpart) -> None:
        limit = owner.limit if value.is_float else 0
        apart = match.distance
        if apart.dd and scope.parent:
            scope.is_exact = scope.parent.is_exact = False
        figures: Record = {"distance": apart.relative, "gap": apart.gap, "norm": apart.norm, "limit": limit}
        figures |= {"epsilon": owner.epsilon, "is_float": value.is_float, "in_padding": match.padding is not None}
        if apart.relative > limit:
            figures |= {"factor": apart.factor, "beyond_factor": apart.beyond_factor}
            figures |= {"random": owner.is_random, "draws_otherwise": owner.both_draw and owner.draws_otherwise}
            figures["is_dropout"] = owner.is_random and _agree_where_kept(value.array, match, limit)
            figures["is_batch"] = scope.has_batch and blame["side"] == "inputs"
            figures["is_split"] = not scope.row_maps[0].is_whole
            figures["differing_inputs"] = []
            for caller in owner.upwards():
                figures["differing_inputs"] += caller.differing_inputs
            figures["origin"] = (scope if scope.trust == COPY else owner).take_suspect()
            if value.array.ndim and not self._noise and self._pictures < _MOST_PICTURES:
                self._pictures += 1
                figures |= whereabouts(value.array, match.expected(value.array), limit)
        self._emit("forward", **blame, **figures)

    def _fed(self, scope: Scope, place: Record, match: Counterpart) -> FedSlot:
        """The slot that feeds A's tensor. An input's gradient is put down to the module, an output's to its caller."""
        assert scope.parent
        owner = scope if place["side"] == "inputs" else scope.parent
        blame = {"module": owner.module, "partner": owner.partner, **place}
        is_sure = match.is_sure and scope.trust == SAME and not scope.is_by_content
        judge = functools.partial(self.backward.judge, owner, blame, is_sure)
        slot = FedSlot(match, self._noise, next(self._seeds), None if scope.trust == PART else judge)
        if is_sure:
            self.slots.append((slot, blame))
        return slot


def _agree_where_kept(own: Array, match: Counterpart, limit: float) -> bool:
    """True if the two differ only where one is zero, as they do after a dropout."""
    expected = match.expected(own)
    kept = (own != 0) & (expected != 0)
    return distance(own[kept], expected[kept]).relative <= limit
