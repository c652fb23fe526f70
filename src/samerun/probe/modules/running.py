"""The step, the pass and the calls that a program is in the middle of.

A *pass* is the calls for one batch: it ends with a backward pass, when its first module is called again, or when
gradients are switched on or off. A *step* is the passes up to an update of the weights.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from .interface import WatchedModel
from .recording import CallKey
from .values import Array


@dataclass(eq=False)
class RunningCall:
    """One call of a module. A pass is a call too, of the script's own code, and has no parent."""

    key: CallKey
    parent: "RunningCall | None"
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


@dataclass
class RunningPass:
    first_module: object
    trains: bool
    """True if gradients are on."""
    ordinals: Counter[str] = field(default_factory=Counter)
    """How often each module was called so far."""

    def goes_on_with(self, module: object, *, trains: bool) -> bool:
        """True if this outermost call is for the same batch."""
        return module is not self.first_module and trains == self.trains


@dataclass
class RunningStep:
    number: int
    weight_samples: list[object] | None = None
    """Of each model, at the latest backward pass. None before the first."""
    optimizer_has_stepped: bool = False
    updated_weights: set[str] = field(default_factory=set)
    passes_without_gradients: int = 0
    """How many of those were watched."""
    unwatched: set[str] = field(default_factory=set)
    """The reasons for which calls went unwatched."""

    @property
    def has_gradients(self) -> bool:
        return self.weight_samples is not None

    def is_over(self, models: Sequence[WatchedModel]) -> bool:
        """True once the weights have been updated: by an optimizer, or by hand."""
        if self.optimizer_has_stepped or self.weight_samples is None:
            return self.optimizer_has_stepped
        return any(model.sample() != sample for model, sample in zip(models, self.weight_samples, strict=False))
