"""Record good runs, to gate later ones against."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from samerun.core import words
from samerun.core.errors import UsageError
from samerun.core.report import Report, check
from samerun.core.series import Run, match_name
from samerun.gating import file as baseline_file
from samerun.gating import record
from samerun.gating.baseline import Baseline, Kind
from samerun.gating.gate_results import MOST_NAMES, TIME, GateResults, merged
from samerun.gating.names import Names, named, speed_candidates, why_not_a_speed
from samerun.gating.plans import plan, write_with_folders
from samerun.gating.review import review
from samerun.gating.rules import Rules, option
from samerun.logs import Reading, RunLike
from samerun.storage import Location, display

Seconds = float | Location


@check
def baseline(
    *runs: RunLike | Sequence[RunLike],
    output: Location | None = None,
    add: bool = False,
    loss: Names = (),
    step_time: Names = None,
    throughput: Names = None,
    e2e_time: Seconds | Sequence[Seconds] | None = (),
    alpha: float | None = None,
    min_slowdown: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_final_loss: float | None = None,
    speed_ratio: float | None = None,
    time_ratio: float | None = None,
    exact: bool | None = None,
    two_sided: bool | None = None,
    pattern: str | Sequence[str] = (),
    step: str | None = None,
    decimal: str | None = None,
    run_id: str | None = None,
) -> Report:
    """Record runs, given one by one or as a list. Each is a path, a URL or a dict of name to [[step, value], ...].

    `report.baseline` is the baseline's JSON, which `gate` takes in place of a file. Only `output` is written.
    """
    rules = Rules(
        alpha=alpha,
        min_slowdown=min_slowdown,
        rtol=rtol,
        atol=atol,
        max_final_loss=max_final_loss,
        speed_ratio=speed_ratio,
        time_ratio=time_ratio,
        exact=exact,
        two_sided=two_sided,
    )
    reading = Reading(pattern=pattern, step=step, decimal=decimal, run_id=run_id)
    kinds = named(loss, step_time, throughput)
    sources = list(chain.from_iterable(map(_listed, runs)))
    times = _listed(e2e_time)
    if not sources:
        raise UsageError("a baseline needs at least one run")
    all_results, rows, documents = [], [], {}
    plans = plan(sources, output)
    for each in plans:
        earlier = each.earlier()
        if add and earlier is None and each.configuration is None:
            raise UsageError("--add needs a baseline to add to, as -o", file=display(output) if output else None)
        if add and earlier:
            good = each.read(reading.over(earlier.reading), times)
            made = _extend(earlier, kinds, rules)
        else:
            good = each.read(reading, times)
            made = record.start(good, kinds, rules, reading)
        made.time |= bool(times or time_ratio)
        record.add(made, good)
        results = GateResults(each.configuration)
        all_results.append(results)
        rows += review(results, made)
        _note_what_is_left(results, made, good, earlier)
        documents[each.configuration] = baseline_file.to_document(made)
    files = []
    for each in plans:
        if each.target is not None:
            files.append((each.target, baseline_file.encode(documents[each.configuration], display(each.target))))
    # Only now, so that one bad run leaves every baseline as it was.
    for target, data in files:
        write_with_folders(target, data)
    whole = merged(all_results)
    return Report(
        check="baseline",
        summary=_summary(documents, output, whole, chosen=not (kinds or add)),
        findings=whole.findings,
        covered=whole.covered,
        not_covered=whole.not_covered,
        details={
            "files": [display(target) for target, _ in files],
            "sensitivity": rows,
            "baseline": documents.get(None, documents),
        },
    )


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | Iterator) else [given]


def _extend(earlier: Baseline, kinds: dict[str, Kind], rules: Rules) -> Baseline:
    recorded = {name: gated.kind for name, gated in earlier.gated.items()}
    if kinds and {match_name(name, recorded): kind for name, kind in kinds.items()} != recorded:
        raise UsageError(f"--add cannot change the series, which are {words.some(list(recorded), 10)}")
    earlier.rules = rules.over(earlier.rules)
    return earlier


def _note_what_is_left(results: GateResults, made: Baseline, runs: list[Run], earlier: Baseline | None) -> None:
    first = runs[0]
    others = [name for name in first.series if match_name(name, made.gated) is None]
    if others:
        results.not_covered.append(f"other series, but for NaN ({words.some(others, MOST_NAMES)})")
    results.not_covered += made.ungated_kinds()
    for name in speed_candidates(first):
        reason = why_not_a_speed(first, name)
        if reason and name in others:
            results.not_covered.append(f"{name} as a speed ({reason})")
    if not made.time:
        results.not_covered.append(TIME)
    for run in runs:
        results.not_covered += [f"{run.location}: {note}" for note in run.notes]
    stored = earlier.rules.given() if earlier else {}
    dropped = [option(name) for name in stored if name not in made.rules.given()]
    if dropped:
        flags = ", ".join(dropped)
        results.warn("baseline", flags, f"The baseline that this one replaces stored {flags}, and this one does not.")


def _summary(
    documents: dict[str | None, dict[str, Any]], output: Location | None, whole: GateResults, chosen: bool
) -> str:
    runs = words.count(sum(len(document["runs"]) for document in documents.values()), "run")
    where = "" if output is None else f" in {display(output)}"
    if None not in documents:
        return f"recorded {runs} of {words.count(len(documents), 'configuration')}{where}"
    return f"recorded {runs}{where}, gating {words.some(whole.covered, 6)}" + (" (picked by name)" if chosen else "")
