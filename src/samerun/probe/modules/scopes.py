"""A running call in B: what is known of its place in A, and whom to blame for a difference within it."""

from dataclasses import dataclass, field

from .alignment import RowMap
from .recording import CallKey, Record, RecordedCall
from .running import RunningCall
from .values import Array, rounding_limit


@dataclass(eq=False)
class Scope(RunningCall):
    parent: "Scope | None"
    row_maps: list[RowMap] = field(default_factory=list)
    """Where its rows lie in A. Empty until the batch has been found."""
    is_by_content: bool = False
    """True if its rows were found one by one, where two equal ones may have been taken for each other."""
    padding: Array | None = None
    has_batch: bool = False
    """True if it is the call by whose input the batch was found."""
    partner: CallKey | None = None
    trust: str = ""
    input_agrees: bool = False
    is_fed: bool = False
    is_exact: bool = True
    """True while every value that its own code took or gave was A's bit for bit."""
    choices: int = 0
    draws_otherwise: bool = False
    """True if it began from A's random state, and has reached another."""
    suspects: list[Record] = field(default_factory=list)
    """Differences within it that prove nothing alone, since the two tensors may not be meant to agree."""
    differing_inputs: list[str] = field(default_factory=list)

    @property
    def recorded(self) -> RecordedCall | None:
        if self.partner is None:
            return None
        for row_map in self.row_maps:
            for source in row_map.passes:
                if self.partner in source.calls:
                    return source.calls[self.partner]
        return None

    @property
    def limit(self) -> float:
        return rounding_limit(self.epsilon, self.terms)

    @property
    def both_draw(self) -> bool:
        """True if it drew random numbers, and so did its nearest counterpart in A."""
        counterpart = next((scope.recorded for scope in self.upwards() if scope.recorded), None)
        return self.draws and counterpart is not None and counterpart.draws

    @property
    def is_random(self) -> bool:
        """True if both programs drew random numbers here, and B could not be given A's."""
        return self.both_draw and (not self.random or self.random[0] is None)

    def upwards(self) -> list["Scope"]:
        """Itself, its caller, and so on up to the script."""
        return [self, *self.parent.upwards()] if self.parent else [self]

    def take_suspect(self) -> Record | None:
        """The first unexplained difference since values last agreed. They all count as explained afterwards."""
        first = None
        for scope in self.upwards():
            first = scope.suspects[0] if scope.suspects else first
            scope.suspects = []
            if scope.input_agrees:
                break
        return first
