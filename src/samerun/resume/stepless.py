"""The saves of a job in which the probe sees no step, counted by their files."""

import re
from collections import Counter

from samerun.core import words
from samerun.core.report import Finding, blocked
from samerun.probe.folder import Stamp, Version
from samerun.resume import writes
from samerun.resume.report import ATOMIC, IGNORED, Trial
from samerun.resume.saves import CheckpointFiles, Save, Written
from samerun.saves.families import family
from samerun.traces.reader import Trace
from samerun.traces.records import Write


class Stepless:
    """`trace` is the straight run's, and `versions` are the files that were seen in its folder from outside."""

    def __init__(self, trace: Trace, versions: list[Version], layout: CheckpointFiles, out: str) -> None:
        self._versions, self.layout = versions, layout
        layout.learn_logs(trace, versions, out)
        self.writes = _busiest(trace, layout)
        self.sizes = {name: stamp[0] for name, stamp in versions}
        from_python = list(filter(None, writes.final_names(self.writes)))
        known = set(map(family, from_python))
        self.files = from_python + [name for name, _ in versions if family(name) not in known]
        largest = {family(name): size for name, size in sorted(self.sizes.items(), key=lambda item: item[1])}
        layout.learn([Written(name, largest.get(family(name), 0)) for name in self.files], trace, out)
        self.starts = writes.save_starts(self.writes, layout)
        """The index of each save's first write. Empty if the saves are not written from Python."""
        self.total = len(self.starts) or self.count(versions)

    def mid_run_families(self) -> set[str]:
        times = Counter(map(family, self.files))
        return {kind for kind in times if times[kind] > 1}

    def count(self, versions: list[Version]) -> int:
        """How many saves a folder has shown."""
        mains = [(name, stamp[0]) for name, stamp in versions if self.layout.is_main(name)]
        names, largest = {name for name, _ in mains}, max((size for _, size in mains), default=0)
        return len(names) if len(names) > 1 else sum(2 * size > largest for _, size in mains)

    def ends_a_save(self, versions: list[Version]) -> bool:
        """True if the last of these is of the kind with which the straight run's saves end."""
        theirs = [family(name) for name, _ in self._versions if self.layout.admits(name)]
        ours = [family(name) for name, _ in versions if self.layout.admits(name)]
        recurring = [kind for kind in theirs if theirs.count(kind) > 1]
        return bool(ours) and ours[-1] == (recurring or theirs)[-1]

    def newest(self, files: dict[str, Stamp], *, torn: int | None) -> str | None:
        """The path of the newest finished save among `files`. `torn` is the number of the save that a kill cut."""
        mains = [name for name in files if self.layout.is_main(name)]
        mains.sort(key=lambda name: (files[name][1], words.natural(name)))
        if torn and len(mains) >= torn:
            mains.pop()
        if not mains:
            return None
        number = re.findall(r"\d+", mains[-1])[:1]
        company = [name for name in files if re.findall(r"\d+", name)[:1] == number]
        return self.layout.path(Save(0, mains[-1], dict.fromkeys(company, 0)))

    def judge_resume_point(
        self, trial: Trial, restart: Trace, versions: list[Version], before: dict[str, Stamp], finished: int | None
    ) -> None:
        """A restart from scratch ends in the same state, so a pass needs evidence that this was not one.

        `before` are the files that it found. `finished` counts the saves among them, or is None if one may be torn.
        """
        layout = self.layout
        mains = list(dict.fromkeys(name for name, _ in self._versions if layout.is_main(name)))
        if self.starts:
            share = writes.main_writes(_busiest(restart, layout), layout) / writes.main_writes(self.writes, layout)
            saved, from_scratch, countable = round(self.total * share), share >= 1, True
        else:
            saved, countable = 0, len(mains) > 1 and any(name in before for name in mains)
            from_scratch = len(mains) > 1 and mains[0] in dict(versions)
        read = [name for name in restart.reads if name in before and layout.is_main(name)]
        if from_scratch:
            message = "The restart trains from scratch: it writes the first checkpoint again."
            trial.findings.append(Finding(cause="checkpoint", message=message, fix=IGNORED if finished else ATOMIC))
        elif finished and saved > self.total - finished:
            message = "The restart does not go on from the newest checkpoint: it writes that one again."
            fix = "Pick the newest checkpoint by its number."
            trial.findings.append(Finding(cause="checkpoint", message=message, fix=fix))
        elif read:
            trial.fields["evidence"] = f"it read {read[0]}"
        elif countable:
            trial.fields["evidence"] = "it did not write the earlier checkpoints again"
        else:
            message = "Nothing shows that the restart went on from the checkpoint, and not from scratch."
            trial.findings.append(blocked(message, fix="Give each checkpoint a name of its own."))


def _busiest(trace: Trace, layout: CheckpointFiles) -> list[Write]:
    """The writes of the process that saves the most."""
    return max(trace.writes, key=lambda own: sum(map(layout.admits, filter(None, writes.final_names(own)))), default=[])
