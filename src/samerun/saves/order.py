"""Which save is the newest, among the newest of each series.

The numbers in two series' names may count different things. So the saves' contents decide where they can, and
otherwise the numbers must agree with the files' times.
"""

from decimal import Decimal
from typing import NamedTuple

from samerun.core.words import natural
from samerun.saves.folder import RunFolder
from samerun.saves.markers import Tracker
from samerun.saves.series import Save


class Doubt(NamedTuple):
    message: str
    is_blocking: bool
    """True if two readings remain. Otherwise the other save is only worth a warning."""


class Order:
    """Compares saves of different series. A "regular" save is one of a series whose names count progress."""

    def __init__(self, run: RunFolder, trackers: list[Tracker]) -> None:
        self._run = run
        self._trackers = trackers

    def newest(self, regular: list[Save], others: list[Save]) -> Save | None:
        """One of `others` wins only if it is shown to be further on. None if no save has a known step."""
        regular = regular or self._with_known_steps(others)
        if not regular:
            return None
        newest = regular[0] if len(regular) == 1 else self._furthest(regular)
        for other in sorted(others, key=lambda save: save.label != "last"):
            if other is not newest and self._overtakes(other, newest):
                newest = other
        return newest

    def step_of(self, save: Save) -> int | None:
        """The number in its name, else the step that it holds, else the epoch."""
        return int(save.step.number) if save.step else self._stored(save)

    def doubt(self, newest: Save, other: Save, *, is_regular: bool) -> Doubt | None:
        """Why `other`, the newest of another series, may be the one that is wanted."""
        if self._is_tracked(newest):
            return None
        is_later = self._is_written_later(other, newest)
        stored_lead = self._stored_lead(newest, other)
        are_plain = stored_lead is not None and not any(save.step or save.label for save in (newest, other))
        if not (is_regular or are_plain) or self._lacks_optimizer(other, newest):
            is_unknown = stored_lead is None and bool(other.step or other.label in ("last", "final"))
            is_ahead = stored_lead is not None and stored_lead < 0
            if is_ahead or (is_unknown and is_later):
                return Doubt(f"{other.name} may be newer than {newest.name}, but is not of its series", False)
            return None
        if other.run != newest.run or self._are_different_models(newest, other):
            return Doubt(f"{newest.name} and {other.name} are of different runs", True)
        is_same_step = self.step_of(newest) == self.step_of(other) if stored_lead is None else stored_lead == 0
        if is_same_step or is_later is False:
            return None
        if is_later:
            return Doubt(f"{other.name} was written after {newest.name}, and is named in another way", True)
        is_comparable = bool(newest.step and other.step and newest.step.surely_follows(other.step))
        if stored_lead is not None or is_comparable:
            return None
        return Doubt(f"{other.name} may be newer than {newest.name}, and is named in another way", True)

    def doubt_within_series(self, newest: Save, before: Save) -> Doubt | None:
        """A name with several bare numbers may have been read by the wrong one: `model_top95_90.pt`."""
        if not (newest.step and before.step and newest.step.other_numbers) or newest.step.surely_follows(before.step):
            return None
        if newest.step.number == before.step.number or self._is_written_later(before, newest) is False:
            return None
        lead = self._stored_lead(newest, before)
        if lead is not None and lead >= 0:
            return None
        return Doubt(f"{before.name} may be newer than {newest.name}: it is unclear which number is the step", True)

    def _with_known_steps(self, saves: list[Save]) -> list[Save]:
        """Where there is no regular series: those with a stored step, or else those with a number in their names."""
        stored = [save for save in saves if self._stored(save) is not None or self._is_tracked(save)]
        numbered = [save for save in saves if save.step]
        if numbered:
            return [save for save in stored if save.label or save.step] or numbered
        return [save for save in stored if save.label == "last"] or stored

    def _stored(self, save: Save) -> int | None:
        contents = self._run.contents(save.name)
        return contents.epoch if contents.step is None else contents.step

    def _furthest(self, saves: list[Save]) -> Save:
        if any(map(self._is_tracked, saves)):
            saves = list(filter(self._is_tracked, saves))
        with_optimizer = list(filter(self._has_optimizer, saves))
        saves = with_optimizer or list(saves)
        saves.sort(key=_by_name, reverse=True)
        furthest = saves[0]
        for save in saves[1:]:
            if (self._stored_lead(save, furthest) or 0) > 0:
                furthest = save
        return furthest

    def _overtakes(self, save: Save, newest: Save) -> bool:
        """True if a save outside any regular series continues `newest`."""
        lead = self._stored_lead(save, newest)
        if lead is None:
            lead = self._named_lead(save, newest)
        if lead is None:
            return self._is_tracked(save) and not self._is_tracked(newest)
        if lead <= 0 or self._are_different_models(save, newest):
            return False
        if self._is_tracked(save):
            return True
        if self._lacks_optimizer(save, newest):
            return False
        if save.label == "last":
            return True
        # The weights that a fine-tuning started from have a higher step too, but are older, or far ahead.
        is_near = lead <= (self._stored(newest) or self.step_of(newest) or 0)
        return (is_near or bool(save.label)) and not self._is_written_later(newest, save)

    def _stored_lead(self, save: Save, other: Save) -> int | None:
        """Above 0 if `save` is ahead by a counter that both hold, below 0 if behind. None if there is no such one."""
        ours, theirs = self._run.contents(save.name), self._run.contents(other.name)
        if ours.step is not None and theirs.step is not None:
            return ours.step - theirs.step
        if ours.epoch is None or theirs.epoch is None:
            return None
        # A save within an epoch, such as timm's `recovery-3-50`, comes before that at its end.
        return ours.epoch - theirs.epoch or _is_within_epoch(other) - _is_within_epoch(save)

    def _named_lead(self, save: Save, other: Save) -> int | None:
        """How far `save` is ahead of the number in the other's name, by its own name or a counter of that unit."""
        if other.step is None:
            return None
        unit, contents = other.step.unit, self._run.contents(save.name)
        by_epoch = unit == "epoch" or (unit != "step" and contents.step is None)
        stored = contents.epoch if by_epoch else contents.step
        if save.step and save.step.unit and save.step.unit == unit:
            return int(save.step.number - other.step.number)
        return None if stored is None else stored - int(other.step.number)

    def _lacks_optimizer(self, save: Save, other: Save) -> bool:
        """True if `save` has only weights, and the other has an optimizer's state too."""
        return self._has_optimizer(other) and not self._has_optimizer(save)

    def _has_optimizer(self, save: Save) -> bool:
        return any(self._run.contents(entry.name).has_optimizer or "optim" in entry.name for entry in save.entries[:4])

    def _are_different_models(self, save: Save, other: Save) -> bool:
        """True if no matrix of one has the shape of a matrix of the other. Keys differ between formats."""
        ours, theirs = self._matrices(save), self._matrices(other)
        return bool(ours and theirs) and ours.isdisjoint(theirs)

    def _matrices(self, save: Save) -> set[tuple[int, ...]]:
        return {shape for shape in self._run.contents(save.name).shapes.values() if len(shape) > 1}

    def _is_tracked(self, save: Save) -> bool:
        return any(tracker.names_save(save) for tracker in self._trackers)

    def _is_written_later(self, save: Save, other: Save) -> bool | None:
        """None if the times are unknown or equal."""
        ours, theirs = self._run.written(save), self._run.written(other)
        if ours is None or theirs is None or ours == theirs:
            return None
        return ours > theirs


def _is_within_epoch(save: Save) -> bool:
    return bool(save.step and (save.step.minor or save.step.other_numbers))


def _by_name(save: Save) -> tuple[Decimal, bool, bool, list[str | int]]:
    number = save.step.number if save.step else Decimal()
    return number, save.label == "last", not _is_within_epoch(save), natural(save.name)
