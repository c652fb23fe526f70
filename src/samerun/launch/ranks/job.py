"""What the caller asks of the host, and what it hears back."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class RankJob:
    work: str
    """The "module:function" that each rank calls, with its `Rank` and the arguments."""
    arguments: bytes
    """Pickled, since the host must not import what they need."""
    world: int
    gpus_needed: int
    """With fewer GPUs than this, the ranks use the CPU."""
    timeout: float
    backend: str | None
    imports: list[str]
    environment: dict[str, str]
    folder: str
    path: list[str]


@dataclass(frozen=True, kw_only=True)
class Failure:
    """What went wrong first. `ranks` are all that it happened to; the rest is of the first of them."""

    kind: Literal["raised", "died", "hung"]
    ranks: list[int]
    stage: str
    reason: str
    """One line: the exception, the signal or the time waited."""
    traceback: list[str]
    expected: bool = False
    """True if the work itself foresaw it, as a test that calls `pytest.xfail` does."""


@dataclass(frozen=True, kw_only=True)
class JobOutcome:
    results: list[bytes]
    """What each rank returned, pickled. Empty after a failure."""
    failure: Failure | None
    output: list[str]
    """The end of what each rank printed."""
    device: str
