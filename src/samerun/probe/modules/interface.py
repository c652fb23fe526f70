"""The types in which a framework's adapter shows its models, tensors and updates to a `ModuleWatcher`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from .recording import Record
from .values import Array, HostTensor, Shape

MOST_TENSORS = 32
"""How many of a call's inputs are shown at most, and how many of its outputs."""


class LiveShard(NamedTuple):
    """This rank's part of a weight, a gradient or a tensor of optimizer state."""

    start: Shape
    whole: Shape
    read: Callable[[], HostTensor]
    write: Callable[[Array], None]


class WatchedModel(Protocol):
    """A tree of modules. Paths leave out wrappers, and those of the second model on start with `model2.` and so on."""

    modules: dict[str, Record]
    """By path: each one's `class`, its plain `attributes`, and the `site` of its code."""
    buffers: set[str]
    """The weights that no gradient trains."""
    tied: dict[str, str]
    """For each further name of a weight, its first."""

    def weights(self) -> dict[str, LiveShard]: ...

    def sample(self) -> object:
        """Something cheap that changes when the weights do. It is false if none of them is trained."""


class Generators(NamedTuple):
    """The state of the generators that dropout draws from, as bytes."""

    read: Callable[[], Array]
    write: Callable[[Array], None]


class PendingUpdate(NamedTuple):
    """One weight as an optimizer is about to change it."""

    settings: Record
    gradient: LiveShard | None
    state: dict[str, LiveShard]


class BoundarySlot(Protocol):
    """One tensor at one module's boundary."""

    def replacement(self, own: Callable[[], Array]) -> Array | None:
        """What the program is to go on with, or None for its own. It is asked again when the code is recomputed."""

    def expect_gradient(self) -> None: ...

    def gradient(self, value: HostTensor) -> Array | None:
        """Take the gradient with respect to this tensor, and give what the program is to go on with."""
