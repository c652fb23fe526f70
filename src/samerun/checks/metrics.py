"""Which series does this log hold?"""

from collections.abc import Sequence

from samerun.core import words
from samerun.core.globs import as_tuple
from samerun.core.report import Finding, Report, check
from samerun.core.series import require_name
from samerun.logs import Reading, RunLike, read_run


@check
def metrics(
    run: RunLike,
    *,
    series: str | Sequence[str] = (),
    pattern: str | Sequence[str] = (),
    step: str | None = None,
    decimal: str | None = None,
    run_id: str | None = None,
) -> Report:
    """Read a log file or a run's folder. `report.series` maps each name to [[step, value], ...]."""
    found = read_run(run, Reading(pattern=pattern, step=step, decimal=decimal, run_id=run_id))
    names = [require_name(name, found.series, found.location) for name in as_tuple(series)]
    shown = {name: found.series[name] for name in names or sorted(found.series, key=words.natural)}
    count = words.count(len(shown), "series", "series")
    time = f", {found.seconds:,.1f} s end to end" if found.seconds else ""
    points = sum(len(each.steps) for each in shown.values())
    counts = found.field_counts()
    return Report(
        check="metrics",
        summary=f"{found.location}: {found.format}, {count}{time}",
        findings=[Finding(severity="warning", cause="log", message=note, file=found.location) for note in found.notes],
        covered=[f"{words.count(points, 'value')} in {count}", str(counts)],
        details={
            "format": found.format,
            "e2e_seconds": found.seconds,
            "fields": counts._asdict(),
            "units": {name: found.units[name] for name in shown if name in found.units},
            "series": {name: each.points() for name, each in shown.items()},
        },
    )
