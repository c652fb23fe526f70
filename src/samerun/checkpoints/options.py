"""What to compare, and how closely."""

import math

import msgspec

from samerun.core.errors import UsageError


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """`samerun diff --help` describes each. `names` are what messages call the two sides."""

    names: tuple[str, str] = ("A", "B")
    rtol: float = 0.0
    atol: float = 0.0
    only: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    tensors_only: bool = False
    rename: tuple[str, ...] = ()
    a_root: str | None = None
    b_root: str | None = None
    norm: float | None = None
    maps: bool = False

    def __post_init__(self) -> None:
        for name, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            if not 0 <= tolerance < math.inf:
                raise UsageError(f"--{name} must be a finite number of 0 or more, not {tolerance}")
        if self.norm is not None and not self.norm >= 0:
            raise UsageError(f"--norm must be 0 or more, or inf, not {self.norm}")

    @property
    def tolerant(self) -> bool:
        return bool(self.rtol or self.atol)
