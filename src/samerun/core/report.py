"""What every check returns. The verdict follows from the findings, here and nowhere else."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, ParamSpec

from samerun.core.errors import SamerunError

REPORT_VERSION = 1
Verdict = Literal["pass", "fail", "inconclusive"]
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 2}

# A warning with one of these causes means that part of the check could not be made.
BLOCKING_CAUSES = frozenset({"unreadable", "usage", "unchecked", "internal"})

P = ParamSpec("P")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that a check found. `details` holds the further JSON fields of one kind of check."""

    cause: str
    message: str
    severity: Literal["error", "warning"] = "error"
    keys: Sequence[str] = ()
    step: int | None = None
    rank: int | None = None
    file: str | None = None
    offset: int | None = None
    length: int | None = None
    fix: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "details"}
        return {name: strict_json(value) for name, value in {**own, **self.details}.items() if value is not None}


@dataclass(kw_only=True, repr=False)
class Report:
    """The answer of one check. It is true only when it passed.

    `details` holds the check's further JSON fields, which also read as attributes: `report.tensors`.
    """

    check: str
    summary: str
    findings: list[Finding] = field(default_factory=list)
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        if any(finding.severity == "error" for finding in self.findings):
            return "fail"
        if not self.covered or any(finding.cause in BLOCKING_CAUSES for finding in self.findings):
            return "inconclusive"
        return "pass"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return {
            "version": REPORT_VERSION,
            "check": self.check,
            "verdict": self.verdict,
            "summary": self.summary,
            "findings": [finding.to_dict() for finding in self.findings],
            "covered": list(self.covered),
            "not_covered": list(self.not_covered),
            **strict_json(self.details),
        }

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["details"][name]
        except KeyError:
            raise AttributeError(f"this report has no field {name!r}") from None

    def __repr__(self) -> str:
        return f"<Report {self.check} {self.verdict}: {self.summary}>"

    def __str__(self) -> str:
        lines = [f"  {finding.cause}: {finding.message}" for finding in self.findings]
        return "\n".join([f"{self.verdict.upper()}  {self.summary}", *lines])


def blocked(message: str, *, cause: str = "unchecked", file: str | None = None, fix: str | None = None) -> Finding:
    """A finding that rules out a pass without claiming a failure."""
    assert cause in BLOCKING_CAUSES
    return Finding(severity="warning", cause=cause, message=message, file=file, fix=fix)


def blocked_by(error: SamerunError) -> Finding:
    return blocked(str(error), cause=error.cause, file=error.file, fix=error.fix)


def inconclusive(check: str, error: SamerunError) -> Report:
    return Report(check=check, summary=str(error), findings=[blocked_by(error)])


def check(function: Callable[P, Report]) -> Callable[P, Report]:
    """Make a check answer bad input with an inconclusive report, named after the function."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Report:
        try:
            return function(*args, **kwargs)
        except SamerunError as error:
            return inconclusive(function.__name__, error)
        except OSError as error:
            file = None if error.filename is None else str(error.filename)
            return inconclusive(function.__name__, SamerunError(error.strerror or str(error), file=file))

    return guarded


def strict_json(value: Any) -> Any:
    """`value` in JSON's own types, with NaN and the infinities as strings."""
    if isinstance(value, list):
        # A log's millions of numbers are spared a call each.
        return [x if type(x) is int or (type(x) is float and math.isfinite(x)) else strict_json(x) for x in value]
    if isinstance(value, str):
        return str.__str__(value)  # A subclass may not equal its own text.
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return strict_json(list(value))
    if hasattr(value, "tolist"):
        return strict_json(value.tolist())
    return str(value)
