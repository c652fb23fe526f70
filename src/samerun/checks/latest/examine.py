"""Whether one save is whole: by its names, by `verify`, by the tracker and by the saves before it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from samerun.checks.verify import verify
from samerun.checks.verify.report import is_merely_unchecked
from samerun.core import words
from samerun.core.report import BLOCKING_CAUSES, Finding, Report, blocked
from samerun.saves import names
from samerun.saves.folder import RunFolder
from samerun.saves.markers import Tracker, why_unfinished, why_untracked
from samerun.saves.predecessors import find_missing_files, why_placeholders
from samerun.saves.series import Save, SaveSeries


class Rejected(NamedTuple):
    save: Save
    path: str
    cause: str
    reason: str
    foreign_bytes: int | None = None
    """The size of a save that holds no tensors of a known format."""


@dataclass
class Accepted:
    """A save in which no fault was found. A finding that blocks says that it could not be checked."""

    path: str
    reports: dict[str, Report]
    findings: list[Finding] = field(default_factory=list)


@dataclass
class Examiner:
    run: RunFolder
    trackers: list[Tracker]
    quick: bool
    require_seal: bool

    def looks_broken(self, save: Save, series: SaveSeries) -> bool:
        """True if names or headers, which are cheap to read, suggest that `examine` will reject the save."""
        if why_unfinished(self.run, save) or why_untracked(save, series, self.trackers):
            return True
        contents = self.run.contents(save.name)
        return contents.has_flaws or not contents.shapes

    def examine(self, save: Save, series: SaveSeries) -> Accepted | Rejected:
        reason = why_unfinished(self.run, save)
        if reason:
            return Rejected(save, self.run.display(save.name), "incomplete", reason)
        reports = {}
        for entry in save.entries:
            path = self.run.path(entry.name)
            reports[entry.name] = verify(path, quick=self.quick, require_seal=self.require_seal)
        rejected = self._first_fault(save, reports)
        if rejected:
            return rejected
        model = _model_of(save, reports)
        assert model is not None
        accepted = Accepted(self.run.display(model), reports)
        for name, report in reports.items():
            accepted.findings += _notes_on(self.run.display(name), report)
        if any(finding.cause not in ("unsealed", "unexpected") for finding in accepted.findings):
            return accepted
        reason = why_placeholders(self.run, model, series.before(save)) or self._why_mixed(save)
        reason = reason or self._compare(save, series, accepted)
        return Rejected(save, accepted.path, "incomplete", reason) if reason else accepted

    def _first_fault(self, save: Save, reports: dict[str, Report]) -> Rejected | None:
        for name, report in reports.items():
            errors = _errors(report)
            if errors:
                more = f" (and {words.count(len(errors) - 1, 'more finding')})" if errors[1:] else ""
                return Rejected(save, self.run.display(name), errors[0].cause, errors[0].message + more)
        if _model_of(save, reports) is None:
            nbytes = sum(file["size"] for file in reports[save.name].files)
            reason = "it holds no tensors of a format that samerun knows"
            return Rejected(save, self.run.display(save.name), "incomplete", reason, nbytes)
        return None

    def _why_mixed(self, save: Save) -> str | None:
        """Files with no step in their names are overwritten by each save, so a kill can leave those of two."""
        if save.step:
            return None
        steps = {self.run.contents(entry.name).step for entry in save.entries}
        known = sorted(step for step in steps if step is not None)
        return f"its files are of two saves, at steps {known[0]:,} and {known[-1]:,}" if len(known) > 1 else None

    def _compare(self, save: Save, series: SaveSeries, accepted: Accepted) -> str | None:
        """Why the tracker or the earlier saves show it to be unfinished. Of a sealed save that is only a warning."""
        is_sealed = all(map(_has_a_seal, accepted.reports.values()))
        reason = why_untracked(save, series, self.trackers)
        missing = None if reason else find_missing_files(self.run, save, series)
        if reason and not is_sealed:
            return reason
        is_tracked = any(tracker.names_save(save) for tracker in self.trackers)
        if missing and not (is_sealed or missing.is_explained or (is_tracked and missing.is_only_ranks)):
            if not missing.is_doubtful:
                return missing.reason
            fix = f"If it is whole, seal it, or leave the older saves out with --pattern: samerun seal {accepted.path}"
            accepted.findings.append(blocked(f"{accepted.path} may be unfinished: {missing.reason}", fix=fix))
        elif reason or missing:
            message = f"{accepted.path} may be unfinished: {missing.reason if missing else reason}"
            accepted.findings.append(Finding(severity="warning", cause="unsealed", message=message))
        return None


def _added_files(report: Report) -> list[str]:
    """The files in a sealed folder that its seal does not list. A sealed file that has grown is not one."""
    unexpected = {finding.file for finding in report.findings if finding.cause == "unexpected"}
    files = report.details.get("files", [])
    return [file["name"] for file in files if file["name"] in unexpected and file["size"] == file["actual_size"]]


def _errors(report: Report) -> list[Finding]:
    """To `verify`, a sealed file that is gone may be an old checkpoint, pruned. Within a save it is a loss."""
    added = set(_added_files(report))
    errors = [one for one in report.findings if one.severity == "error" or one.cause == "missing"]
    return [one for one in errors if one.file not in added]


def _notes_on(path: str, report: Report) -> list[Finding]:
    """What to say of an entry in which `verify` found no damage."""
    if is_merely_unchecked(report):
        message = f"{path}: {report.findings[0].message}"
        return [Finding(severity="warning", cause="unsealed", message=message, file=path)]
    blocking = [finding for finding in report.findings if finding.cause in BLOCKING_CAUSES]
    if blocking or report.verdict == "inconclusive":
        why = blocking[0] if blocking else blocked(report.summary)
        return [blocked(f"{path} could not be checked: {why.message}", cause=why.cause, file=path, fix=why.fix)]
    added = _added_files(report)
    if added:
        message = f"{path}: {words.some(added)} came after its seal, and was not checked"
        return [Finding(severity="warning", cause="unexpected", message=message, file=path)]
    return []


def _model_of(save: Save, reports: dict[str, Report]) -> str | None:
    """The entry whose path is printed. An optimizer's file does not stand in for a model that cannot be read."""
    models = [name for name in reports if not names.is_auxiliary(name)] or list(reports)
    return next((name for name in models if not _holds_nothing(reports[name])), None)


def _holds_nothing(report: Report) -> bool:
    return (bool(report) or is_merely_unchecked(report)) and not report.tensors and not _has_a_seal(report)


def _has_a_seal(report: Report) -> bool:
    return report.seal is not None or any(file["by"] == "seal" for file in report.files)
