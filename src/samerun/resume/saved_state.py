"""State that is saved but that no step uses, judged by how it behaves in the runs' checkpoints.

What differs between two straight runs is a clock. What is constant in a straight run, and changes only at the restart,
is bookkeeping. Anything else that differs is lost.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from samerun.core import words
from samerun.core.errors import SamerunError
from samerun.core.report import Finding, blocked
from samerun.launch.job import Job
from samerun.resume.contents import holds_tensors, is_text, is_within, open_unit
from samerun.resume.killing import first_save
from samerun.resume.outputs import (
    ABSENT,
    KeyDifference,
    beyond_clocks,
    by_kind,
    compare_outputs,
    describe,
    kind_of,
    plain_values,
    same,
)
from samerun.resume.report import Trial
from samerun.resume.straight import Straight
from samerun.runs.wording import proofs
from samerun.saves.families import family

_MOST_SAVES_READ = 6
_CLOCKS = "clocks, which differ between straight runs too"
_DRIFT = "the drift may explain it"
_IF_HARMLESS = "If it may differ, leave it out with --ignore."
_ALL_STATE = "Save and load all that a step depends on: the optimizer's state, the random state, the place in the data."


class SavedState:
    """The last checkpoints of the straight run and of a restart, which ran in `out` and read the files `reads`.

    `at_kill` holds what the kill left. `fresh` says that no earlier restart had a part in that.
    """

    def __init__(self, straight: Straight, out: str, at_kill: str, reads: list[str], *, fresh: bool) -> None:
        self._straight, self._out, self._at_kill, self._fresh = straight, out, at_kill, fresh
        self._read = set(map(family, reads))
        self._outputs = compare_outputs(straight.out, out, straight.request.ignored, straight.layout)
        self._values = functools.cache(_values_in)
        self._saves = functools.cache(lambda folder: by_kind(folder, straight.layout))
        self._holds_clocks = functools.cache(self._is_growing_list_with_a_clock)
        self._excused: dict[str, list[str]] = {}
        self.lost = self._outputs.different
        self.suspects: list[str] = []
        """Live variables that the restart lost, and that may be behind the error."""

    def judge(self, trial: Trial, *, drifted: bool) -> None:
        """Add to a trial whose steps were compared. Where they show a fault, all that differs may follow from it."""
        if not trial.errors or (trial.steps_follow and trial.errors[0].cause in ("weights", "state")):
            if trial.variables_follow:
                self._excuse("in a status file that no restart reads, and no variable is lost", self._is_status)
            self._sift(drifted=drifted, ranks=trial.fields.get("ranks"))
            trial.unseen += self._not_covered()
            if self.lost:
                self._blame(trial)
        if self._outputs.compared:
            state = f"differ in {words.count(len(self.lost), 'key')}" if self.lost else "hold the same state"
            explained = drifted and not self.lost and self._outputs.different
            trial.fields["last_checkpoint"] = "differ as the drift explains" if explained else state

    def confirm(self, trial: Trial, cured: Job) -> None:
        """`cured` is a restart with the suspects put back. They are the cause if it ends as the straight run does."""
        straight, error = self._straight, trial.errors[0]
        found = compare_outputs(straight.out, cured.out, straight.request.ignored, straight.layout)
        same_files = cured.status == 0 and found.compared == self._outputs.compared
        if same_files and {lost.name for lost in self.lost}.isdisjoint(other.name for other in found.different):
            message = f"{error.message} With {proofs.quoted(self.suspects)} put back, it ends with the right files."
            fix = "Save it in the checkpoint, and load it."
            proved = replace(error, cause="state", message=message, fix=fix, details={"confirmed": True})
        else:
            proved = proofs.unproved(error, tried=True)
        trial.findings[trial.findings.index(error)] = proved

    def judge_alone(self, trial: Trial) -> None:
        """Add to a trial that has nothing else to go by."""
        self._sift(drifted=False)
        clocks = [found for found in self._outputs.different if found.key in self._excused.get(_CLOCKS, ())]
        if unrepeatable := beyond_clocks(self._straight.out, self._outputs, clocks):
            message = (
                f"Two straight runs end differently too, in {describe(unrepeatable)}, so the restart cannot be judged."
            )
            fix = "Seed the job, or try --deterministic. Leave a clock out with --ignore."
            trial.findings.append(blocked(message, fix=fix))
        elif self.lost:
            trial.findings.append(self._finding_without_steps())
        elif (unread := self._unread_state()) or not self._outputs.compared:
            names = words.some(unread) or "the last checkpoints"
            message = f"Cannot compare {names}: empty, unreadable, or written by one run only."
            trial.findings.append(blocked(message, fix="Name the checkpoints with --checkpoint."))
        else:
            trial.unseen += self._not_covered()
            trial.fields["last_checkpoint"] = "hold the same state"
            trial.covered = f"the last checkpoints: {words.some(self._outputs.compared)}"

    def _sift(self, *, drifted: bool, ranks: int | None = None) -> None:
        self._excuse("random states whose draws changed nothing", lambda found: found.is_generator)
        for found in self.lost:
            if found.excuse:
                self._excused.setdefault(found.excuse, []).append(found.key)
        self.lost = [found for found in self.lost if not found.excuse]
        self._excuse("in a report that no restart loads", self._is_report)
        if ranks:
            self._excuse("it may follow from the world size", lambda found: self._follows_ranks(found, ranks))
        if drifted:
            self._excuse(_DRIFT, lambda found: not self._is_beyond_drift(found))
        self._excuse(_CLOCKS, self._differed_at_the_kill)
        self._excuse("bookkeeping, constant but for the restart", self._is_bookkeeping)
        self._excuse(_CLOCKS, self._straight.differs_without_a_kill)  # late, since it costs a second straight run
        self._excuse(_CLOCKS, self._is_in_a_series_of_clocks)

    def _excuse(self, reason: str, applies: Callable[[KeyDifference], bool]) -> None:
        remaining = []
        for found in self.lost:
            if applies(found):
                self._excused.setdefault(reason, []).append(found.key)
            else:
                remaining.append(found)
        self.lost = remaining

    def _is_report(self, found: KeyDifference) -> bool:
        return found.values is not None and not self._straight.writes_in_mid_run(found.file)

    def _is_status(self, found: KeyDifference) -> bool:
        """True in a file of plain values that the restart did not read. They tell of variables, and are no state."""
        if found.values is None or self._was_read(found.file):
            return False
        return not holds_tensors(os.path.join(self._straight.out, found.file))

    def _follows_ranks(self, found: KeyDifference, ranks: int) -> bool:
        """True for a key of a rank that only one run has, and for a count of one rank's share."""
        if found.how != "changed":
            return True
        straight, restart = found.values or (None, None)
        if not isinstance(straight, int) or not isinstance(restart, int):
            return False
        return straight * len(self._straight.trace.ranks) == restart * ranks

    def _is_beyond_drift(self, found: KeyDifference) -> bool:
        """True for a key that one run lacks, and for a count that began again, from 0 or 1, at the restart."""
        if found.values is None:
            return found.how == "alone"
        straight, restart = found.values
        saved = self._over_time(self._at_kill, found)[-1:]
        if restart is ABSENT:
            return not re.search(r"\.\d+(\.|$)", found.key)  # how long a list gets may depend on results
        if not saved or not all(isinstance(count, int) for count in (straight, restart, saved[0])):
            return False
        return bool(straight > saved[0] and restart - (straight - saved[0]) in (0, 1))

    def _differed_at_the_kill(self, found: KeyDifference) -> bool:
        """Up to the kill, the killed run is a second straight run that costs nothing."""
        names = self._saves(self._at_kill).get(kind_of(found.file), [])
        if found.values is None or not self._fresh or not names or not self._straight.still_has(names[-1]):
            return False
        ours, theirs = (self._values(folder, names[-1]) for folder in (self._straight.out, self._at_kill))
        return found.key in ours and found.key in theirs and not same(ours[found.key], theirs[found.key])

    def _is_in_a_series_of_clocks(self, found: KeyDifference) -> bool:
        """True for `history.3.seconds` if that list grows, and another entry's seconds differ between straight runs.

        A rounded time often comes out the same twice.
        """
        entry = re.fullmatch(r"(?P<list>.+?\.)\d+(?P<field>\..+|)", found.key)
        if not entry or found.how != "changed":
            return False
        return self._holds_clocks(found.file, entry["list"], entry["field"])

    def _is_growing_list_with_a_clock(self, file: str, prefix: str, field: str) -> bool:
        at_kill = self._saves(self._at_kill).get(kind_of(file))
        if not at_kill:
            return False
        earlier, last = self._values(self._at_kill, at_kill[-1]), self._values(self._straight.out, file)
        if not any(key.startswith(prefix) for key in last.keys() - earlier.keys()):
            return False
        any_entry = re.compile(rf"{re.escape(prefix)}\d+{re.escape(field)}")
        return any(kind == family(file) and any_entry.fullmatch(key) for kind, key in self._straight.clocks())

    def _is_bookkeeping(self, found: KeyDifference) -> bool:
        if found.values is None:
            return False
        straight, restart = found.values
        # A score that was best at the first evaluation is constant too, but was measured and not counted.
        if isinstance(straight, float) and math.isfinite(straight) and not straight.is_integer():
            return False
        earlier = self._over_time(self._straight.out, found)
        if self._fresh:
            earlier += self._over_time(self._at_kill, found)
        if not all(same(value, straight) for value in earlier):
            return False
        later = self._over_time(self._out, found, leave_out=self._at_kill)
        if self._fresh and not all(same(value, restart) for value in later):
            return False
        if not straight or straight is ABSENT:
            return True
        return all(same(value, straight) for value in self._over_time(first_save(self._straight), found))

    def _over_time(self, folder: str, found: KeyDifference, *, leave_out: str | None = None) -> list[Any]:
        """The key's value in the folder's first and last few saves, oldest first."""
        kind = kind_of(found.file)
        old = self._saves(leave_out).get(kind, []) if leave_out else []
        names = [name for name in self._saves(folder).get(kind, []) if name not in old]
        names = names[:1] + names[1:][1 - _MOST_SAVES_READ :]
        readable = filter(None, (self._values(folder, name) for name in names))
        return [values.get(found.key, ABSENT) for values in readable]

    def _was_read(self, unit: str) -> bool:
        """Also true if no read was seen at all."""
        return not self._read or any(is_within(kind, family(unit)) for kind in self._read)

    def _unread_state(self) -> list[str]:
        """What could not be compared, less logs: text that the restart did not read."""
        saved = filter(self._straight.writes_in_mid_run, self._outputs.skipped)
        return [unit for unit in saved if self._was_read(unit) or not is_text(os.path.join(self._straight.out, unit))]

    def _not_covered(self) -> list[str]:
        notes = []
        if self._outputs.skipped:
            notes.append(f"{words.some(self._outputs.skipped)}: unreadable, or written by one run only")
        logs_read = list(filter(self._straight.layout.is_log, self._straight.trace.reads))
        if logs_read:
            notes.append(f"{words.some(logs_read)}: logs are not compared, though the job reads these back")
        for reason, keys in self._excused.items():
            variables = {re.split(r"\.\d+(?:\.|$)", key)[0] for key in keys}
            names = words.count(len(keys), "key") if reason == _DRIFT else words.some(sorted(variables), 4)
            notes.append(f"{names}: different in the last checkpoints ({reason})")
        return notes

    def _blame(self, trial: Trial) -> None:
        """One finding for all that differs, which takes in the warnings of live variables that the restart lost."""
        if trial.errors:  # the steps have shown state to be lost, and this is more of the same
            first, also = trial.errors[0], self._finding("state", "")
            keys = list(dict.fromkeys([*first.keys, *also.keys]))
            merged = replace(first, message=f"{first.message} {also.message}", keys=keys)
            trial.findings[trial.findings.index(first)] = merged
            return
        warnings = [finding for finding in trial.findings if finding.cause == "state"]
        self.suspects = [key for warning in warnings for key in warning.keys]
        trial.findings = [finding for finding in trial.findings if finding.cause != "state"]
        loaded = [found for found in self.lost if self._was_read(found.file)]
        if loaded:
            like_weights = all(found.values is None and found.how != "reshaped" for found in loaded)
            cause = "weights" if like_weights else "state"
            finding = self._finding(cause, f"Load this from the checkpoint too. {_IF_HARMLESS}")
        else:
            fix = f"Save and load what this file is made from or chosen by, such as the best score. {_IF_HARMLESS}"
            finding = self._finding("state", fix)
        if self.suspects:
            message = f"The restart loses {proofs.quoted(self.suspects)}. {finding.message}"
            finding = replace(finding, message=message, keys=list(dict.fromkeys([*self.suspects, *finding.keys])))
        trial.findings.append(finding)

    def _finding_without_steps(self) -> Finding:
        """By the end, whatever was lost has changed all that is downstream of it."""
        if all(found.values for found in self.lost):
            return self._finding("state", f"Load this from the checkpoint too. {_IF_HARMLESS}")
        generators = [found for found in self._outputs.different if found.is_generator]
        is_rng = any(not self._straight.differs_without_a_kill(found) for found in generators)
        return self._finding("rng" if is_rng else "unknown", _ALL_STATE)

    def _finding(self, cause: str, fix: str) -> Finding:
        lost = sorted(self.lost, key=lambda found: (not self._was_read(found.file), found.values is None))
        message = f"The restart's last checkpoint differs from the straight run's: {describe(lost)}."
        keys = list(dict.fromkeys(found.key for found in lost))
        return Finding(cause=cause, message=message, keys=keys, file=lost[0].file, fix=fix)


def _values_in(folder: str, name: str) -> dict[str, Any]:
    """Empty if the file cannot be read, as one that a kill has torn."""
    with contextlib.suppress(SamerunError, OSError):
        return plain_values(open_unit(os.path.join(folder, name)), folder)
    return {}
