"""Does this run learn and go as fast as the good ones?"""

import dataclasses
import functools
import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samerun.core import words
from samerun.core.errors import SamerunError, UsageError
from samerun.core.report import Finding, Report, blocked_by, check
from samerun.core.series import Run
from samerun.gating import file as baseline_file
from samerun.gating import foreign, select
from samerun.gating.baseline import Baseline, Kind
from samerun.gating.gate_results import FAULTS, GateResults, merged
from samerun.gating.inputs import Configurations, with_time
from samerun.gating.judge import judge
from samerun.gating.names import Names, named
from samerun.gating.rules import Rules
from samerun.logs import Reading, RunLike, read_run
from samerun.storage import Location, Store, display, open_store


@dataclasses.dataclass(frozen=True)
class _Request:
    named: dict[str, Kind]
    rules: Rules
    reading: Reading
    timed: bool


@check
def gate(
    baseline: Location | Mapping[str, Any],
    run: RunLike,
    *,
    loss: Names = (),
    step_time: Names = None,
    throughput: Names = None,
    e2e_time: float | Location | None = None,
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
    """Judge a run against a baseline, or a folder of runs against a folder of baselines.

    `baseline` may also be a baseline's JSON, already loaded, and `run` a dict of name to [[step, value], ...].
    A rule that is None takes the baseline's value, or else its default.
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
    request = _Request(named(loss, step_time, throughput), rules, reading, e2e_time is not None or bool(time_ratio))
    if isinstance(baseline, Mapping):
        document, file = baseline, "the baseline in memory"
    else:
        store = open_store(baseline)
        if not store.single:
            if isinstance(run, Mapping) or e2e_time is not None:
                reason = "a folder of baselines needs a folder of runs, each with its own time"
                raise UsageError(reason, file=store.location)
            return _gate_folders(store, run, request)
        document, file = baseline_file.load(store, next(iter(store.files()))), store.location
    results = GateResults()
    _gate_one(results, document, file, lambda reading: with_time(read_run(run, reading), e2e_time), request)
    report = _report([results], _summary(results))
    report.details["fields"] = results.fields
    return report


def _gate_one(
    results: GateResults, document: Any, file: str, read: Callable[[Reading], Run], request: _Request
) -> None:
    stored = select.understand(document, file)
    if isinstance(stored, Baseline):
        baseline = select.narrow(results, stored, request.named, request.rules, request.timed, file)
        run = read(request.reading.over(stored.reading))
    else:
        run = read(request.reading)
        baseline = foreign.adopt(results, stored, run, request.named, request.rules, request.timed)
    judge(results, baseline, run)
    # Naming series narrows the gate on purpose.
    if request.named:
        return
    for flag in request.rules.unused(gated.kind for gated in baseline.gated.values()):
        results.block(f"The baseline has no series that {flag} applies to.", f"Record one, or leave out {flag}.")


def _gate_folders(baselines: Store, runs: Location, request: _Request) -> Report:
    files, folder = _baseline_files(baselines), Configurations(runs)
    all_results = []
    for name, file in files.items():
        results = GateResults(name)
        all_results.append(results)
        try:
            _gate_configuration(results, name, baselines, file, folder, request)
        except SamerunError as error:
            results.findings.append(blocked_by(error))
    verdicts = [_report([results], "").verdict for results in all_results]
    failed = [name for name, verdict in zip(files, verdicts, strict=True) if verdict == "fail"]
    unjudged = [name for name, verdict in zip(files, verdicts, strict=True) if verdict == "inconclusive"]
    total = words.count(len(files), "configuration")
    if failed:
        summary = f"{len(failed)} of {total} failed: {words.some(failed)}"
    elif unjudged:
        summary = f"{len(unjudged)} of {total} could not be judged: {words.some(unjudged)}"
    else:
        summary = f"{total} within the limits"
    report = _report(all_results, summary)
    configurations = []
    for results, verdict in zip(all_results, verdicts, strict=True):
        outcome = {"verdict": verdict, "summary": _summary(results), "fields": results.fields}
        configurations.append({"name": results.configuration, **outcome})
    report.details["configurations"] = configurations
    known = {name.partition("/")[0] for name in files}
    extra = [name for name in folder.folders if name not in known]
    if extra:
        message = f"There is no baseline for {words.some(extra, 10)}."
        report.findings.append(Finding(severity="warning", cause="missing", message=message))
        report.not_covered.append(f"{words.count(len(extra), 'run')} with no baseline")
    return report


def _gate_configuration(
    results: GateResults, name: str, baselines: Store, file: str, folder: Configurations, request: _Request
) -> None:
    source = folder.locate(name)
    # A job that dies at once leaves an empty folder.
    if source is None or not open_store(source).files():
        results.measure("", "has a run", 0, 1, ("no", "yes"), False)
        results.fail("missing", None, f"{display(folder.location)} has no run of this configuration.")
    else:
        document = baseline_file.load(baselines, file)
        read = functools.partial(folder.read, name, source)
        _gate_one(results, document, baselines.describe(file), read, request)


def _baseline_files(store: Store) -> dict[str, str]:
    """By configuration: a file's path less .json, or the folder of a lone file of golden values."""
    names = [name for name in store.files() if name.endswith(".json") and not posixpath.basename(name).startswith(".")]
    if not names:
        raise UsageError("the folder holds no baseline (*.json)", file=store.location)
    folders = [posixpath.dirname(name) for name in names]
    files = {}
    for name, folder in zip(names, folders, strict=True):
        is_lone_golden = folders.count(folder) == 1 and posixpath.basename(name).startswith("golden_values")
        if folder and is_lone_golden and f"{folder}.json" not in names:
            files[folder] = name
        else:
            files[name.removesuffix(".json")] = name
    return dict(sorted(files.items(), key=lambda item: words.natural(item[0])))


def _summary(results: GateResults) -> str:
    errors = [finding for finding in results.findings if finding.severity == "error"]
    faults = []
    for cause, fault in FAULTS.items():
        found = [finding for finding in errors if finding.cause == cause]
        if found:
            steps = [finding.step for finding in found if finding.step is not None]
            faults.append(fault + (f" (step {min(steps):,})" if steps else ""))
    if faults:
        return "; ".join(faults)
    if _report([results], "").verdict != "pass":
        return "the run could not be judged"
    names = list(dict.fromkeys(measure["series"] for measure in results.measures))
    return f"{words.some(names, 5)} {'is' if len(names) == 1 else 'are'} within the baseline's limits"


def _report(all_results: list[GateResults], summary: str) -> Report:
    whole = merged(all_results)
    order: dict[str, int] = {cause: i for i, cause in enumerate(FAULTS)}
    return Report(
        check="gate",
        summary=summary,
        findings=sorted(whole.findings, key=lambda f: (f.severity != "error", order.get(f.cause, -1))),
        covered=whole.covered if whole.measures else [],
        not_covered=whole.not_covered,
        details={"measures": whole.measures, "curves": whole.curves},
    )
