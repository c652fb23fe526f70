"""`samerun latest`: the newest checkpoint in a folder that is whole."""

from typing import Literal

from samerun.checks.latest.examine import Accepted, Examiner, Rejected
from samerun.checks.verify.report import LARGEST_NOTES_BYTES
from samerun.core import words
from samerun.core.errors import SamerunError
from samerun.core.report import Finding, Report, blocked, check, inconclusive
from samerun.saves.folder import RunFolder
from samerun.saves.markers import read_trackers
from samerun.saves.order import Order
from samerun.saves.series import Save, SaveSeries
from samerun.storage import Location

_PATTERN_FIX = "Say which names are the run's saves, as in --pattern 'ckpt_{step}.pt'."


@check
def latest(dir: Location, *, quick: bool = False, require_seal: bool = False, pattern: str | None = None) -> Report:
    """Find the newest checkpoint in a folder that is whole. It is the report's `path`.

    `pattern` is a glob for the names of the run's saves, in which `{step}` may stand for the step.
    """
    try:
        return _Search(RunFolder(dir, pattern), quick=quick, require_seal=require_seal).report()
    except SamerunError as error:
        report = inconclusive("latest", error)
        report.details.update(path=None, step=None, passed_over=[])
        return report


class _Search:
    """Takes the newest of all series' remaining saves, until one is whole."""

    def __init__(self, run: RunFolder, *, quick: bool, require_seal: bool) -> None:
        self._run = run
        trackers = read_trackers(run)
        self._examiner = Examiner(run, trackers, quick, require_seal)
        self._order = Order(run, trackers)
        self._remaining = {series: list(series.saves) for series in run.series}
        self._rejected: list[Rejected] = []
        self._accepted: dict[Save, Accepted] = {}

    def report(self) -> Report:
        while True:
            if len(self._remaining) > 1:
                self._reject_plainly_broken()
            newest = self._newest()
            if newest is None:
                return self._none_found()
            if self._accept(*newest):
                return self._found(*newest)

    def _heads(self) -> dict[Save, SaveSeries]:
        """The newest remaining save of each series."""
        return {saves[0]: series for series, saves in self._remaining.items() if saves}

    def _newest(self) -> tuple[Save, SaveSeries] | None:
        heads = self._heads()
        regular = [save for save, series in heads.items() if series.is_regular]
        others = [save for save, series in heads.items() if not series.is_regular]
        regular_series = [series for series in self._remaining if series.is_regular]
        if not regular and any(_holds_saves(series, self._rejected) for series in regular_series):
            # An unrelated file does not stand in for a run whose saves are all damaged.
            others = [save for save in others if save.label]
        save = self._order.newest(regular, others)
        return (save, heads[save]) if save else None

    def _reject_plainly_broken(self) -> None:
        """Series are compared by their contents, so each must first be brought to a save that can be read."""
        for series, saves in self._remaining.items():
            is_wanted = series.is_regular or (bool(saves) and saves[0].label == "last")
            while is_wanted and saves and self._examiner.looks_broken(saves[0], series):
                if self._accept(saves[0], series):
                    break

    def _accept(self, save: Save, series: SaveSeries) -> bool:
        """Checks a save, once. One that is not whole is removed from those that remain."""
        outcome = self._accepted.get(save) or self._examiner.examine(save, series)
        if isinstance(outcome, Rejected):
            self._rejected.append(outcome)
            self._remaining[series].remove(save)
            return False
        self._accepted[save] = outcome
        return True

    def _found(self, save: Save, series: SaveSeries) -> Report:
        accepted = self._accepted[save]
        findings = [*self._unknown_formats(series), *accepted.findings, *self._doubts(save, series)]
        # A folder such as `version_1`, which holds no tensors and is of another series, was never a save.
        self._rejected = [one for one in self._rejected if one.foreign_bytes is None or one.save in series.saves]
        report = self._report(f"{accepted.path} is the newest checkpoint that is whole", findings)
        for one in accepted.reports.values():
            report.covered += one.covered
        if report.verdict != "pass":
            return self._report(f"{self._run.display()}: it is not clear which checkpoint to resume from", findings)
        report.details.update(path=accepted.path, step=self._order.step_of(save))
        for one in accepted.reports.values():
            report.not_covered += [note for note in one.not_covered if note not in report.not_covered]
        report.not_covered += ["older ones", *self._left_out(save, series)]
        return report

    def _unknown_formats(self, series: SaveSeries) -> list[Finding]:
        """A large newer save in a format that we cannot read may be whole, so no older one is offered."""
        findings = []
        for one in self._rejected:
            is_large = (one.foreign_bytes or 0) > LARGEST_NOTES_BYTES
            if is_large and (one.save in series.saves or not series.is_regular):
                self._rejected = [other for other in self._rejected if other is not one]
                findings.append(blocked(f"{one.path} could not be checked: {one.reason}", file=one.path))
        return findings[:1]

    def _doubts(self, newest: Save, series: SaveSeries) -> list[Finding]:
        doubts = [self._order.doubt_within_series(newest, before) for before in series.before(newest)[:1]]
        for other, its_series in self._heads().items():
            if other is not newest and self._run.contents(other.name).shapes:
                doubts.append(self._order.doubt(newest, other, is_regular=its_series.is_regular and series.is_regular))
        findings = []
        for doubt in filter(None, doubts):
            if doubt.is_blocking:
                return [blocked(doubt.message, fix=_PATTERN_FIX)]
            findings.append(Finding(severity="warning", cause="unexpected", message=doubt.message))
        return findings[:1]

    def _left_out(self, newest: Save, series: SaveSeries) -> list[str]:
        same_step, unnumbered = [], []
        for one in self._run.series:
            for save in self._remaining.get(one, []):
                if save is newest:
                    continue
                if save.step and newest.step and save.step.number == newest.step.number:
                    same_step.append(save.name)
                elif not one.is_regular:
                    unnumbered.append(save.name)
        left_out = {"others of the same step": same_step, "names with no step": unnumbered}
        return [f"{kind}: {words.some(its)}" for kind, its in left_out.items() if its]

    def _none_found(self) -> Report:
        if any(one.foreign_bytes is None for one in self._rejected):
            return self._report(f"{self._run.display()}: no checkpoint verifies", [], severity="error")
        summary = f"{self._run.display()}: it holds no checkpoint with a step in its name or its contents"
        return self._report(summary, [blocked(summary, fix=f"Give the folder that holds the saves. {_PATTERN_FIX}")])

    def _report(
        self, summary: str, findings: list[Finding], *, severity: Literal["error", "warning"] = "warning"
    ) -> Report:
        reasons, passed_over = [], []
        for one in sorted(self._rejected, key=lambda one: self._order.step_of(one.save) or 0, reverse=True):
            step = self._order.step_of(one.save)
            message = f"passed over {one.path}: {one.reason}"
            reasons.append(Finding(severity=severity, cause=one.cause, message=message, step=step, file=one.path))
            passed_over.append({"path": one.path, "step": step or 0})
        details = {"path": None, "step": None, "passed_over": passed_over}
        return Report(check="latest", summary=summary, findings=[*reasons, *findings], details=details)


def _holds_saves(series: SaveSeries, rejected: list[Rejected]) -> bool:
    return any(one.foreign_bytes is None and one.save in series.saves for one in rejected)
