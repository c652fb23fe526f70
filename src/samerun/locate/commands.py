"""Running a command under `locate`'s probe, until it has taken its steps."""

import contextlib
import re
import time
from pathlib import Path

from samerun.launch.workspace import Command, Workspace, arguments
from samerun.locate.comparison import PairModel
from samerun.locate.recordings import prepare
from samerun.probe.plan import ASKING, BOOT, ENDED, ENOUGH, ModulePlan, Plan

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PYTHONPATH = re.compile(r"(?<![\w$])PYTHONPATH=")
_SHELL_WORDS = {"&&", "||", ";", "|", ">", "<", ">>", "2>&1", "cd", "source"}


def command_line(command: Command) -> list[str]:
    """A command may name its own environment, as in `PYTHONPATH=old python train.py` or `cd old && python train.py`."""
    split = arguments(command)
    if isinstance(command, str) and not _SHELL_WORDS.isdisjoint(split):
        split = ["bash", "-c", command]
    elif _ASSIGNMENT.match(split[0]):
        split = ["env", *split]
    # The probe is found through PYTHONPATH, so it must stay in one that the command sets.
    return [_PYTHONPATH.sub(lambda match: f"{match[0]}{BOOT}:", argument) for argument in split]


def watch(
    space: Workspace,
    name: str,
    title: str,
    command: list[str],
    modules: ModulePlan,
    *,
    exact: bool,
    pair: PairModel | None = None,
) -> str:
    """Gives the folder of the records. Raises JobError if the command fails or hangs."""
    folder = prepare(space.root / name / "trace")
    plan = Plan(warn_only=True, seeds_only=not exact, modules=modules._replace(folder=folder, is_launched=True))
    with space.start(name, title, command, plan) as job:
        progress = _Progress(Path(folder), pair)
        job.wait(progress.is_over)
    if not progress.has_marked(ENDED):
        job.require_success()
    return folder


class _Progress:
    def __init__(self, folder: Path, pair: PairModel | None) -> None:
        self._folder = folder
        self._pair = pair
        self._paired: set[int] = set()
        self._started = time.monotonic()
        self._deadline: float | None = None

    def is_over(self) -> bool:
        self._answer()
        if self.has_marked(ENDED):
            return True
        # A program that has only inferred so far gets as long again to begin training.
        if not self.has_marked(ENOUGH):
            self._deadline = None
        elif self._deadline is None:
            self._deadline = 2 * time.monotonic() - self._started
        return self._deadline is not None and time.monotonic() > self._deadline

    def has_marked(self, kind: str) -> bool:
        """Each marker says how many of its kind make it count."""
        needed = []
        for marker in self._folder.glob(f"{kind}*"):
            with contextlib.suppress(OSError, ValueError):
                needed.append(int(marker.read_text()))
        return bool(needed) and len(needed) >= min(needed)

    def _answer(self) -> None:
        for marker in self._folder.glob(f"{ASKING}*"):
            index = int(marker.name.removeprefix(ASKING).partition("-")[0])
            if self._pair and index not in self._paired and self.has_marked(f"{ASKING}{index}-"):
                self._paired.add(index)
                self._pair(index, str(self._folder))
