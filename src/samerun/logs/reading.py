"""The choices that a log cannot always settle by itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from samerun.core.errors import UsageError
from samerun.core.globs import as_tuple


@dataclass(frozen=True, kw_only=True)
class Reading:
    pattern: Sequence[str] = ()
    """Regular expressions for a console log. Each named group is a series, except `step`."""
    step: str | None = None
    """The column or key that holds the step."""
    decimal: str | None = None
    """The decimal mark."""
    run_id: str | None = None
    """Which run of an MLflow store or a W&B export, by id or name."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "pattern", as_tuple(self.pattern))
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"--decimal takes '.' or ',', not {self.decimal!r}")
        for pattern in self.pattern:
            try:
                groups = re.compile(pattern).groupindex
            except (re.error, OverflowError, RecursionError) as error:
                raise UsageError(f"--pattern {pattern!r} is not a regular expression: {error}") from None
            if not groups:
                raise UsageError(
                    f"--pattern {pattern!r} has no named group",
                    fix=r"Name each value, as in 'it (?P<step>\d+) L (?P<loss>\S+)'.",
                )

    def over(self, stored: "Reading") -> "Reading":
        """These choices, with `stored` filling in those that were not made."""
        return Reading(
            pattern=self.pattern or stored.pattern,
            step=self.step or stored.step,
            decimal=self.decimal or stored.decimal,
            run_id=self.run_id,
        )
