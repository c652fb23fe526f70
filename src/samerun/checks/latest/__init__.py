"""`samerun latest`: the newest checkpoint in a folder that verifies."""

from contextlib import suppress
from typing import Literal, NamedTuple

from samerun import storage
from samerun.checks.latest.names import Candidate, newest_first
from samerun.checks.verify import verify
from samerun.checks.verify.report import is_merely_unchecked
from samerun.core import words
from samerun.core.errors import ReadError
from samerun.core.report import Finding, Report, blocked, check
from samerun.seals import is_ours
from samerun.storage import Location

_LARGEST_NOTES_BYTES = 1 << 20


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
            if (one.foreign_bytes or 0) > _LARGEST_NOTES_BYTES and one.candidate.family == candidate.family:
                return _undecided(dir, one.path, blocked(one.reason), passed[: passed.index(one)])
        for path, report in reports.items():
            if not report and not is_merely_unchecked(report):
                return _undecided(dir, path, report.findings[0] if report.findings else blocked(report.summary), passed)
        found = _found(candidate, reports, passed)
        look_inside = candidate.names[0] in folders and not _has_a_seal(reports[found.path])
        found.findings += _lacking(dir, candidate, candidates[candidates.index(candidate) + 1 :], look_inside)
        return found
    if all(one.foreign_bytes is not None for one in passed):
        summary = f"{storage.display(dir)}: it holds no checkpoint with a step number in its name"
        return _report(summary, passed, [blocked(summary)])
    return _report(f"{storage.display(dir)}: no checkpoint verifies", passed, [], severity="error")


def _objection(candidate: Candidate, reports: dict[str, Report]) -> _Passed | None:
    for path, report in reports.items():
        if (report or is_merely_unchecked(report)) and not report.tensors and not _has_a_seal(report):
            nbytes = sum(file["size"] for file in report.files)
            return _Passed(candidate, path, "incomplete", "it holds no tensors of a format that samerun knows", nbytes)
        if errors := [finding for finding in report.findings if finding.severity == "error"]:
            more = f" (and {words.count(len(errors) - 1, 'more finding')})" if errors[1:] else ""
            return _Passed(candidate, path, errors[0].cause, errors[0].message + more)
    return None


def _has_a_seal(report: Report) -> bool:
    return report.seal is not None or any(file["by"] == "seal" for file in report.files)


def _found(candidate: Candidate, reports: dict[str, Report], passed: list[_Passed]) -> Report:
    path = next(iter(reports))
    warnings = [
        Finding(severity="warning", cause="unsealed", message=f"{where}: {report.findings[0].message}", file=where)
        for where, report in reports.items()
        if not report
    ]
    report = _report(f"{path} is the newest checkpoint that is whole", passed, warnings)
    report.details.update(path=path, step=candidate.step)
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
        lack = (
            f"has the files of {words.count(len(newest.names), 'rank')}, and {before.names[0]} of {len(before.names)}"
        )
    elif look_inside:
        with suppress(ReadError):
            has, had = (_names_in(storage.join(dir, one.names[0])) for one in (newest, before))
            lack = f"lacks {words.some(sorted(had - has))}, which {before.names[0]} has" if has < had else None
    message = f"{newest.names[0]} {lack}: its save may not have finished"
    return [Finding(severity="warning", cause="unsealed", message=message)] if lack else []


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
            step=one.candidate.step,
            file=one.path,
        )
        for one in passed
    ]
    over = [{"path": one.path, "step": one.candidate.step} for one in passed]
    details = {"path": None, "step": None, "passed_over": over}
    return Report(check="latest", summary=summary, findings=[*reasons, *findings], details=details)
