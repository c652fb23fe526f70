"""`samerun latest`: the newest checkpoint in a folder that verifies."""

import itertools
import os
from contextlib import suppress
from typing import Literal, NamedTuple

from samerun import storage
from samerun.checks.latest.names import Candidate, may_be_checkpoint, newest_first
from samerun.checks.verify import verify
from samerun.checks.verify.report import LARGEST_NOTES_BYTES, is_merely_unchecked
from samerun.core import words
from samerun.core.errors import ReadError
from samerun.core.report import Finding, Report, blocked, check
from samerun.seals import is_ours
from samerun.storage import Location


class _Passed(NamedTuple):
    candidate: Candidate
    path: str
    cause: str
    reason: str
    foreign_bytes: int | None = None
    """The size of one that shows no sign of being a checkpoint, but for its name."""


@check
def latest(dir: Location, *, quick: bool = False, require_seal: bool = False) -> Report:
    """Find the checkpoint with the highest step number in its name that verifies. It is the report's `path`."""
    folders, files = storage.subfolders_and_files(dir)
    candidates = newest_first([*folders, *files])
    passed: list[_Passed] = []
    for candidate in candidates:
        paths = [storage.join(dir, name) for name in candidate.names]
        if reason := candidate.why_unfinished:
            passed.append(_Passed(candidate, storage.display(paths[0]), "incomplete", reason))
            continue
        reports = {storage.display(path): verify(path, quick=quick, require_seal=require_seal) for path in paths}
        if objection := _objection(candidate, reports):
            passed.append(objection)
            continue
        for one in passed:
            # Named like its neighbours, and large: a checkpoint in a format that we cannot read, rather than a stub.
            if (one.foreign_bytes or 0) > LARGEST_NOTES_BYTES and one.candidate.family == candidate.family:
                return _undecided(dir, one.path, blocked(one.reason), passed[: passed.index(one)])
        for path, report in reports.items():
            if not report and not is_merely_unchecked(report):
                return _undecided(dir, path, report.findings[0] if report.findings else blocked(report.summary), passed)
        older = candidates[candidates.index(candidate) + 1 :]
        doubts = _doubts_of_order(dir, candidate, older)
        if any(doubt.cause == "unchecked" for doubt in doubts):
            return _report(f"{storage.display(dir)}: the names do not tell which is newest", passed, doubts)
        found = _found(candidate, reports, passed)
        look_inside = candidate.names[0] in folders and not _has_a_seal(reports[found.path])
        found.findings += [*_lacking(dir, candidate, older, look_inside), *doubts]
        found.not_covered += _left_out([*folders, *files], candidates, candidate)
        return found
    if all(one.foreign_bytes is not None for one in passed):
        summary = f"{storage.display(dir)}: it holds no checkpoint with a step number in its name"
        return _report(summary, passed, [blocked(summary)])
    return _report(f"{storage.display(dir)}: no checkpoint verifies", passed, [], severity="error")


def _objection(candidate: Candidate, reports: dict[str, Report]) -> _Passed | None:
    if _model_among(candidate, reports) is None:
        nbytes = sum(file["size"] for report in reports.values() for file in report.files)
        reason = "it holds no tensors of a format that samerun knows"
        return _Passed(candidate, next(iter(reports)), "incomplete", reason, nbytes)
    for path, report in reports.items():
        # To `verify` a sealed file that is gone may be an old checkpoint, pruned. Within one, it is a loss.
        if errors := [one for one in report.findings if one.severity == "error" or one.cause == "missing"]:
            more = f" (and {words.count(len(errors) - 1, 'more finding')})" if errors[1:] else ""
            return _Passed(candidate, path, errors[0].cause, errors[0].message + more)
    return None


def _model_among(candidate: Candidate, reports: dict[str, Report]) -> str | None:
    """The path to print."""
    models = itertools.islice(reports.items(), len(candidate.models))
    return next((path for path, report in models if not _holds_nothing(report)), None)


def _holds_nothing(report: Report) -> bool:
    return (bool(report) or is_merely_unchecked(report)) and not report.tensors and not _has_a_seal(report)


def _has_a_seal(report: Report) -> bool:
    return report.seal is not None or any(file["by"] == "seal" for file in report.files)


def _found(candidate: Candidate, reports: dict[str, Report], passed: list[_Passed]) -> Report:
    path = _model_among(candidate, reports)
    warnings = [
        Finding(severity="warning", cause="unsealed", message=f"{where}: {report.findings[0].message}", file=where)
        for where, report in reports.items()
        if not report
    ]
    report = _report(f"{path} is the newest checkpoint that is whole", passed, warnings)
    report.details.update(path=path, step=candidate.number)
    report.covered = [note for one in reports.values() for note in one.covered]
    report.not_covered = [*dict.fromkeys(note for one in reports.values() for note in one.not_covered), "older ones"]
    return report


def _lacking(dir: Location, newest: Candidate, older: list[Candidate], look_inside: bool) -> list[Finding]:
    """A save of several files that has no marker can stop between two of them, and show no sign but this."""
    before = next((one for one in older if one.family == newest.family), None)
    if before is None:
        return []
    lack = None
    if len(newest.names) < len(before.names):
        lack = f"is a save of {words.count(len(newest.names), 'file')}, and {before.names[0]} of {len(before.names)}"
    elif look_inside:
        with suppress(ReadError):
            has, had = (_names_in(storage.join(dir, one.names[0])) for one in (newest, before))
            lack = f"lacks {words.some(sorted(had - has))}, which {before.names[0]} has" if has < had else None
    message = f"{newest.names[0]} {lack}: its save may not have finished"
    return [Finding(severity="warning", cause="unsealed", message=message)] if lack else []


def _doubts_of_order(dir: Location, newest: Candidate, older: list[Candidate]) -> list[Finding]:
    """The numbers of two series may not compare, so the newest of each other series must not be written later."""
    step, ours, settled = newest.step, _written(dir, newest), {newest.step.series}
    doubts: list[Finding] = []
    for other in older:
        if other.step.series in settled or other.why_unfinished:
            continue
        # A copy's times are in any order, so they alone must not stop a job. Nor must a spare copy of the best.
        comparable = step.surely_follows(other.step)
        may_stop = ours is not None and not comparable and "best" not in other.names[0].lower()
        if doubts and not may_stop:
            continue
        theirs = _written(dir, other)
        if other.step.number != step.number and (theirs > ours if ours and theirs else not comparable):
            report = verify(storage.join(dir, other.names[0]), quick=True)
            if report.verdict == "fail" or _holds_nothing(report):
                continue
            relation = "was written after" if ours and theirs else "may be newer than"
            message = f"{other.names[0]} {relation} {newest.names[0]}, and is named in another way"
            if may_stop and theirs:
                return [blocked(message, fix="Give each series a folder of its own. Copy with cp -a, to keep times.")]
            doubts.append(Finding(severity="warning", cause="unexpected", message=message))
        settled.add(other.step.series)
    return doubts[:1]


def _written(dir: Location, candidate: Candidate) -> float | None:
    """A folder's own time changes when it is sealed, so it goes by one of its files."""
    path = storage.join(dir, candidate.names[0])
    if storage.is_url(path):
        return None
    with suppress(OSError):
        inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names if not is_ours(name))
        return os.stat(next(inside, path)).st_mtime
    return None


def _left_out(names: list[str], candidates: list[Candidate], newest: Candidate) -> list[str]:
    numbered = {name for one in candidates for name in one.names}
    older = candidates[candidates.index(newest) + 1 :]
    left_out = {
        "others of the same step": [one.names[0] for one in older if one.step.number == newest.step.number],
        "names with no step": [name for name in names if may_be_checkpoint(name) and name not in numbered],
    }
    return [f"{kind}: {words.some(its)}" for kind, its in left_out.items() if its]


def _names_in(folder: str) -> set[str]:
    return {name for names in storage.subfolders_and_files(folder) for name in names if not is_ours(name)}


def _undecided(dir: Location, path: str, why: Finding, passed: list[_Passed]) -> Report:
    finding = blocked(f"{path} could not be checked: {why.message}", cause=why.cause, file=path, fix=why.fix)
    return _report(f"{storage.display(dir)}: no older checkpoint is offered in place of {path}", passed, [finding])


def _report(
    summary: str, passed: list[_Passed], findings: list[Finding], *, severity: Literal["error", "warning"] = "warning"
) -> Report:
    reasons = [
        Finding(
            severity=severity,
            cause=one.cause,
            message=f"passed over {one.path}: {one.reason}",
            step=one.candidate.number,
            file=one.path,
        )
        for one in passed
    ]
    over = [{"path": one.path, "step": one.candidate.number} for one in passed]
    details = {"path": None, "step": None, "passed_over": over}
    return Report(check="latest", summary=summary, findings=[*reasons, *findings], details=details)
