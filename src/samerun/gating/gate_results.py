"""What the rules measured and found, for one configuration."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from samerun.core.report import Finding, blocked
from samerun.core.series import Floats
from samerun.gating.align import Paired

TIME = "end-to-end time"
# In a list of the series that are not gated.
MOST_NAMES = 12

Cause = Literal["nonfinite", "missing", "loss", "speed", "time"]
FAULTS: dict[Cause, str] = {
    "nonfinite": "a value is not finite",
    "missing": "values are missing",
    "loss": "the loss departs",
    "speed": "steps are slower",
    "time": "the run takes longer",
}
"""How a summary words each cause of a failure, the most upstream first."""

_CURVE_POINTS = 400


@dataclass
class GateResults:
    configuration: str | None = None
    measures: list[dict[str, Any]] = field(default_factory=list)
    curves: list[dict[str, Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    fields: dict[str, int] | None = None
    """What became of the numeric fields of the run's log, once it has been read."""
    low_losses: list[str] = field(default_factory=list)
    """The series that were found suspiciously low."""

    def measure(self, series: str, rule: str, measured: Any, limit: Any, text: tuple[str, str], ok: bool) -> bool:
        self.measures.append(
            {
                "configuration": self.configuration,
                "series": series,
                "rule": rule,
                "measured": measured,
                "limit": limit,
                "verdict": "pass" if ok else "fail",
                "text": {"measured": text[0], "limit": text[1]},
            }
        )
        return ok

    def fail(
        self, cause: Cause, series: str | None, message: str, step: int | None = None, fix: str | None = None
    ) -> None:
        keys = [series] if series else []
        self.findings.append(Finding(cause=cause, message=message, keys=keys, step=step, fix=fix))

    def warn(self, cause: str, series: str, message: str, step: int | None = None) -> None:
        self.findings.append(Finding(severity="warning", cause=cause, message=message, keys=[series], step=step))

    def block(self, message: str, fix: str | None = None) -> None:
        self.findings.append(blocked(message, fix=fix))

    def errors(self, series: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error" and series in finding.keys]

    def add_curve(self, name: str, paired: Paired, tolerance: Floats | None = None) -> None:
        """Record the curves, thinned to each stretch's farthest point from the baseline."""
        band, center = paired.band, paired.band.center
        low, high = band.values.min(axis=0), band.values.max(axis=0)
        if tolerance is not None:
            low, high = center - tolerance, center + tolerance
        stride = math.ceil(len(center) / _CURVE_POINTS)
        distance = np.nan_to_num(np.abs(paired.moved - center), nan=np.inf)
        # The last stretch is filled up with a distance that never wins.
        stretches = np.append(distance, np.full(-len(distance) % stride, -1)).reshape(-1, stride)
        kept = stretches.argmax(axis=1) + stride * np.arange(len(stretches))
        errors = self.errors(name)
        lines = {"steps": band.steps, "run": paired.moved, "center": center, "low": low, "high": high}
        self.curves.append(
            {
                "configuration": self.configuration,
                "series": name,
                "verdict": "fail" if errors else "pass",
                "departs": min((f.step for f in errors if f.step is not None), default=None),
                **{key: line[kept].tolist() for key, line in lines.items()},
            }
        )


def percent(fraction: float, sign: str = "+") -> str:
    size = abs(fraction) * 100
    if not size < 1e6:
        return f"{fraction * 100:{sign}.2g}%"
    decimals = sum(size < threshold for threshold in (100, 10, 0.1))
    return f"{fraction * 100:{sign},.{decimals}f}%"


def merged(all_results: list[GateResults]) -> GateResults:
    """All configurations' results in one, with each message naming its configuration."""
    whole = GateResults()
    for results in all_results:
        name = results.configuration
        prefix, details = ("", {}) if name is None else (f"{name}: ", {"configuration": name})
        whole.measures += results.measures
        whole.curves += results.curves
        whole.findings += [replace(f, message=prefix + f.message, details=details) for f in results.findings]
        if name is None:
            whole.covered += results.covered
        elif results.covered:
            whole.covered.append(prefix + ", ".join(results.covered))
        whole.not_covered += [prefix + item for item in results.not_covered]
    return whole
