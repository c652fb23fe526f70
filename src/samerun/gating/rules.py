"""The rules of a gate. A baseline stores them, and the command line overrides them."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import msgspec

from samerun.core.errors import UsageError

ALPHA = 0.01
LEAST_ALPHA = 1e-9
MIN_SLOWDOWN = 0.02

_RATIO = (1e-9, 1.0, "above 0 and at most 1, such as 0.95")
_NOT_NEGATIVE = (0.0, math.inf, "a number, 0 or more")
_RANGES = {
    "alpha": (LEAST_ALPHA, 0.5, "a fraction above 0 and at most 0.5, such as 0.01"),
    "min_slowdown": _NOT_NEGATIVE,
    "rtol": _NOT_NEGATIVE,
    "atol": _NOT_NEGATIVE,
    "max_final_loss": (-math.inf, math.inf, "a number"),
    "speed_ratio": _RATIO,
    "time_ratio": _RATIO,
}
_FOR_LOSS, _FOR_SPEED = ("rtol", "atol", "exact", "max_final_loss", "two_sided"), ("speed_ratio",)


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


class Rules(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A rule that is None is not set."""

    alpha: float | None = None
    min_slowdown: float | None = None
    rtol: float | None = None
    atol: float | None = None
    max_final_loss: float | None = None
    speed_ratio: float | None = None
    time_ratio: float | None = None
    exact: bool | None = None
    two_sided: bool | None = None

    def __post_init__(self) -> None:
        for name, (low, high, wanted) in _RANGES.items():
            value = getattr(self, name)
            if value is None:
                continue
            if not (isinstance(value, Real) and low <= float(value) <= high and math.isfinite(value)):
                raise UsageError(f"{option(name)} must be {wanted}, not {value!r}")
            setattr(self, name, float(value))
        if self.exact and self.has_tolerance:
            raise UsageError("--exact rules out --rtol and --atol")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def over(self, stored: "Rules") -> "Rules":
        """These rules, with `stored` for those not set. --exact and a tolerance displace each other."""
        kept = stored.given()
        if self.exact:
            kept.update(rtol=None, atol=None)
        elif self.has_tolerance:
            kept.update(exact=None)
        return Rules(**(kept | self.given()))

    def unused(self, kinds: Iterable[str]) -> list[str]:
        """The flags of the rules that are set, but apply to none of these kinds of series."""
        present = set(kinds)
        without_series: list[str] = []
        if "loss" not in present:
            without_series += _FOR_LOSS
        if present <= {"loss"}:
            without_series += _FOR_SPEED
        return [option(name) for name, value in self.given().items() if name in without_series and value is not False]

    @property
    def has_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def pointwise(self) -> bool:
        """Whether the loss is compared step by step, in place of the learnt limits."""
        return bool(self.exact) or self.has_tolerance

    @property
    def false_alarms(self) -> float:
        return ALPHA if self.alpha is None else self.alpha

    @property
    def least_slowdown(self) -> float:
        return MIN_SLOWDOWN if self.min_slowdown is None else self.min_slowdown
