"""A job in which the probe sees no step, such as JAX's: it is killed by its files, and judged by its checkpoints."""

import re
from dataclasses import dataclass

from samerun.checks.resume import kills
from samerun.checks.resume.outputs import Outputs, compare_outputs
from samerun.checks.resume.report import ATOMIC, IGNORED, Trial, crashed_restart
from samerun.checks.resume.request import AFTER_SAVE, DURING_SAVE, SIGTERM
from samerun.checks.resume.saves import Save, family
from samerun.checks.resume.straight import Straight
from samerun.checks.resume.watching import Watcher
from samerun.compare.traces.records import Write
from samerun.compare.traces.trace import Trace, read_trace
from samerun.core import words
from samerun.core.errors import UsageError
from samerun.core.report import Finding, blocked
from samerun.launch.job import Job, JobError
from samerun.probe.folder import is_temporary, listing
from samerun.probe.plan import PARKED, Plan, Tear

UNSEEN = "each step: the probe saw no torch optimizer, so the job is judged by its checkpoints alone"


@dataclass
class Blind:
    straight: Straight

    def run(self) -> list[Trial]:
        straight, request = self.straight, self.straight.request
        if request.after or request.steps or request.kills > 1:
            raise UsageError("no optimizer step was seen, so --after, --steps and --kills cannot be used")
        self._writes = max(straight.trace.writes, key=len, default=[])
        self._sizes = {name: stamp[0] for name, stamp in straight.versions}
        written = [name for name in _final_names(self._writes) if name] or [name for name, _ in straight.versions]
        largest = {family(name): size for name, size in sorted(self._sizes.items(), key=lambda item: item[1])}
        straight.layout.learn((name, largest.get(family(name), 0), True) for name in written)
        self._starts = self._save_starts(self._writes)
        self._total = len(self._starts) or self._count(straight.versions)
        if self._total < 2:
            fix = "Let it save at least twice into {out}, which is also in $SAMERUN_OUT."
            message = (
                "No optimizer step was seen, and the job does not save checkpoints that it could be killed between."
            )
            return [Trial("there is nothing to compare", [blocked(message, fix=fix)])]
        trials = []
        for place, (count, tear, where) in enumerate(self._places(), 1):
            trials.append(self._trial(f"kill-{place}", count, tear, where))
            if trials[-1].verdict != "pass":
                break
        return trials

    def _places(self) -> list[tuple[int, Tear | None, str]]:
        """How many saves are finished, where the probe is to stop the job if it can, and that place in words."""
        middle = self._total // 2
        if self.straight.request.kill == DURING_SAVE:
            if not self._starts:
                raise UsageError("--kill during-save needs a job that writes its checkpoints from Python")
            start, end = [*self._starts, len(self._writes)][middle : middle + 2]
            own = self._writes[start:end]
            sizes = {name: self._sizes.get(name, 2) for name in _final_names(own) if name}
            return [(middle, tear, f" ({where})") for tear, where in kills.tears([own], sizes, 0, start)]
        if not self._starts or self.straight.request.kill == SIGTERM:
            return [(max(self._total // 3, 1), None, "")]
        counts = dict.fromkeys([middle, min(middle + 1, self._total - 1)])
        return [(count, Tear(0, self._writes[0].rank, self._starts[count] + 1), "") for count in counts]

    def _trial(self, name: str, count: int, tear: Tear | None, where: str) -> Trial:
        straight, request = self.straight, self.straight.request
        with straight.space.start(f"{name}-killed", "the run to be killed", request.command, Plan(tear=tear)) as killed:
            watcher = Watcher(killed.out)
            if not killed.wait(lambda: self._is_due(killed, watcher, count, tear), poll=0.002):
                fix = "A job that the probe cannot stop must take longer between its checkpoints."
                raise JobError(f"{killed.title} {killed.ending()} before it could be killed", killed.tail(), fix=fix)
            if tear:
                killed.settle(quiet=0.2)
            elif request.kill == SIGTERM:
                killed.terminate(request.grace)
        watcher.look(now=True)
        verb = {AFTER_SAVE: "killed after", DURING_SAVE: "killed in the save after", SIGTERM: "sent SIGTERM after"}
        before = listing(killed.out)
        mains = sorted(
            (n for n in before if family(n) == straight.layout.main), key=lambda n: (before[n][1], words.natural(n))
        )
        torn = request.kill == DURING_SAVE
        main = mains[-2] if torn and len(mains) > count else mains[-1] if mains else None
        path = main and straight.layout.path(Save(0, main, {n: 0 for n in before if _same_save(n, main)}))
        trial = Trial(
            f"{verb[request.kill]} checkpoint {count} of {self._total}{where}",
            [],
            {"kill": request.kill, "checkpoint": path},
        )
        trial.unseen.append(UNSEEN)
        command = request.restart_command(killed.out, path)
        with straight.space.start(f"{name}-restart-1", "the restart", command, Plan(), out=killed.out) as job:
            watcher = Watcher(job.out)
            job.wait(lambda: watcher.look() and False, poll=0.002)
        watcher.look(now=True)
        trace = read_trace(job.trace)
        if job.status:
            trial.findings = [crashed_restart(job, trace, request, ATOMIC if torn else None)]
        else:
            earlier = list(before)
            trial.findings = self._provenance(trial, trace, watcher, count, earlier) or self._last_checkpoint(
                trial, job.out
            )
        straight.space.discard(job.out)
        return trial

    def _is_due(self, job: Job, watcher: Watcher, count: int, tear: Tear | None) -> bool:
        changed = watcher.look()
        if tear:
            return bool(job.marked(PARKED))
        if self._count(watcher.versions) < count or changed:
            return False
        # Held still, the job cannot begin another save between our look and the kill.
        busy = any(map(self.straight.layout.admits, job.writing(job.tree.freeze())))
        busy = busy or watcher.look(now=True) or any(map(is_temporary, listing(job.out))) or not self._is_whole(watcher)
        if busy or self.straight.request.kill == SIGTERM:
            job.tree.thaw()
        return not busy

    def _is_whole(self, watcher: Watcher) -> bool:
        """Whether the last file written is of the kind with which the straight run's saves end."""
        layout = self.straight.layout
        theirs, ours = (
            [family(n) for n, _ in versions if layout.admits(n)]
            for versions in (self.straight.versions, watcher.versions)
        )
        recurring = [kind for kind in theirs if theirs.count(kind) > 1]
        return bool(ours) and ours[-1] == (recurring or theirs)[-1]

    def _provenance(
        self, trial: Trial, trace: Trace, watcher: Watcher, count: int, earlier: list[str]
    ) -> list[Finding]:
        """A restart from scratch ends in the same state, so there must be evidence that it was not one."""
        layout = self.straight.layout
        saved = len(self._save_starts(max(trace.writes, key=len, default=[]), least=1)) if self._starts else None
        rewritten = {name for name, _ in watcher.versions}
        numbered = len({name for name, _ in self.straight.versions if family(name) == layout.main}) > 1
        first = next(name for name, _ in self.straight.versions if family(name) == layout.main)
        if (saved or 0) >= self._total or (numbered and first in rewritten and saved is None):
            message = f"The restart trains from scratch: it writes all {self._total} checkpoints again."
            return [
                Finding(
                    cause="checkpoint",
                    message=message,
                    fix=ATOMIC if self.straight.request.kill == DURING_SAVE else IGNORED,
                )
            ]
        if saved is not None and saved > self._total - count and self.straight.request.kill == AFTER_SAVE:
            message = "The restart goes on from an older checkpoint than the newest: it writes that one again."
            return [Finding(cause="checkpoint", message=message, fix="Pick the newest checkpoint by its number.")]
        if read := [name for name in trace.reads if name in earlier and family(name) == layout.main]:
            trial.fields["evidence"] = f"it read {read[0]}"
        elif saved is not None or (numbered and first in earlier):
            trial.fields["evidence"] = "it did not write the earlier checkpoints again"
        else:
            fix = "Give each checkpoint a name of its own."
            return [
                blocked("Nothing shows that the restart went on from the checkpoint, and not from scratch.", fix=fix)
            ]
        return []

    def _last_checkpoint(self, trial: Trial, out: str) -> list[Finding]:
        straight = self.straight
        found = compare_outputs(straight.out, out, straight.request.ignored, straight.layout)
        lost = [entry for entry in found.different if entry.name not in straight.unrepeatable]
        if noisy := [entry for entry in found.different if entry not in lost and entry.cause != "rng" and entry.tensor]:
            message = (
                f"Two straight runs end differently too, in {Outputs.describe(noisy)}, so the restart cannot be judged."
            )
            return [blocked(message, fix="Seed the job, or try --deterministic.")]
        if lost:
            causes = {entry.cause for entry in lost}
            # By the end, whatever was lost has changed everything downstream of it.
            cause = "rng" if "rng" in causes else "unknown" if "weights" in causes or len(causes) > 1 else lost[0].cause
            message = f"The restart's last checkpoint differs from the straight run's: {Outputs.describe(lost)}."
            fix = "Save and load all that a step depends on: the optimizer's state, the random state and the place in the data."
            return [
                Finding(cause=cause, message=message, keys=[entry.key for entry in lost], file=lost[0].file, fix=fix)
            ]
        if not found.numbers or found.unreadable or found.missing:
            names = words.some(found.unreadable + found.missing) or "the last checkpoints"
            return [
                blocked(
                    f"Cannot compare {names}: unreadable, or written by one run only.",
                    fix="Name the checkpoints with --checkpoint.",
                )
            ]
        trial.fields["last_checkpoint"] = "hold the same state"
        trial.covered = f"the last checkpoints: {words.some(found.compared)}"
        return []

    def _count(self, versions: list[tuple[str, tuple[int, int, int]]]) -> int:
        """Saves, as the folder showed them."""
        mains = [(name, stamp) for name, stamp in versions if family(name) == self.straight.layout.main]
        names = {name for name, _ in mains}
        largest = max((stamp[0] for _, stamp in mains), default=0)
        return len(names) if len(names) > 1 else sum(2 * stamp[0] > largest for _, stamp in mains)

    def _save_starts(self, writes: list[Write], least: int = 2) -> list[int]:
        """The index of each save's first write: that of the first file which is written as often as the main one."""
        names = _final_names(writes)
        kinds = _without_counters([name if name and self.straight.layout.admits(name) else "" for name in names])
        mains = [
            kind for name, kind in zip(names, kinds, strict=True) if name and family(name) == self.straight.layout.main
        ]
        if not mains or (total := mains.count(mains[0])) < least:
            return []
        first = next(kind for kind in kinds if kind and kinds.count(kind) == total)
        return [index for index, kind in enumerate(kinds) if kind == first]


def _final_names(writes: list[Write]) -> list[str | None]:
    """Where each write ends up. None for a removal, for a second opening, and for a rename of what was seen written."""
    names: list[str | None] = []
    open_names: set[str] = set()
    for place, write in enumerate(writes):
        name = None
        if write.op == "write" and write.file and (not place or writes[place - 1] != write):
            name = kills.final_name(write.file, writes[place : place + 1000])
        elif write.op == "write" and write.file and not is_temporary(write.file):
            name = write.file
        elif write.op == "rename" and not any(f"{other}/".startswith(f"{write.file}/") for other in open_names):
            name = write.to
        if write.op == "write" and write.file:
            open_names.add(write.file)
        names.append(name)
    return names


def _without_counters(names: list[str]) -> list[str]:
    """Mask the numbers that only grow, as a step does. A shard's number comes round again, and stays."""
    numbers: dict[str, list[list[int]]] = {}
    for name in names:
        numbers.setdefault(family(name), []).append([int(n) for n in re.findall(r"\d+", name)])
    growing = {
        kind: [list(column) == sorted(column) for column in zip(*rows, strict=False)] for kind, rows in numbers.items()
    }
    return [
        name
        and f"{family(name)} {[n for n, grows in zip(re.findall(r'[0-9]+', name), growing[family(name)], strict=False) if not grows]}"
        for name in names
    ]


def _same_save(name: str, main: str) -> bool:
    return (
        name.rpartition("/")[0] == main.rpartition("/")[0]
        and re.findall(r"\d+", name)[:1] == re.findall(r"\d+", main)[:1]
    )
