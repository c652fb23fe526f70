"""Groups the entries of a run's folder into saves, and the saves into series, by their names."""

import itertools
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import NamedTuple

from samerun.core.words import masked, natural
from samerun.formats.registry import is_part_name
from samerun.saves import names
from samerun.saves.families import counters
from samerun.saves.steps import Step, step_by_pattern, steps_of

_RUN = re.compile(r"(?<![a-z])(?:seed|fold)[-_=]?\d+")
_HIDDEN_OR_RANDOM = re.compile(r"\..*|tmp[a-z0-9_]{8}(\.[a-z]+)*")  # The digits in a name from `tempfile` are no step.
_VERSION = re.compile(r"-v\d+(?![a-z0-9])")
_SUFFIXES = re.compile(r"(\.[a-z][a-z0-9]{0,11})+$")
_WIDEST_GAP_BETWEEN_PARTS = 8


class FolderEntry(NamedTuple):
    """A file or folder right in the run's folder."""

    name: str
    is_folder: bool
    step: Step | None
    kind: str
    """The same for the matching entry of every save in a series, whatever its step, rank or label."""
    is_temporary: bool

    @property
    def is_notes(self) -> bool:
        return not self.is_folder and names.is_notes(self.name)


@dataclass(eq=False)
class Save:
    """The entries of one step. The first is the one that a trainer is most likely to be given."""

    entries: list[FolderEntry]
    notes: list[FolderEntry] = field(default_factory=list)
    """Files of the same step that hold no tensors, such as `meta_100.json` or `step_100.done`."""

    @property
    def name(self) -> str:
        return self.entries[0].name

    @property
    def step(self) -> Step | None:
        return self.entries[0].step

    @property
    def label(self) -> str:
        return names.label_of(self.name)

    @property
    def run(self) -> list[str]:
        """The seed or fold in its name. Saves that differ in it are of different runs."""
        return _RUN.findall(self.name.lower())


@dataclass(eq=False)
class SaveSeries:
    """Saves that are named alike, newest first."""

    saves: list[Save]
    is_regular: bool = True
    """False where the names do not show a run's progress: `last.ckpt`, `best_3.pt`, a stray `vit_224.pth`."""

    def before(self, save: Save) -> list[Save]:
        return self.saves[self.saves.index(save) + 1 :]


def find_series(folders: list[str], files: list[str], pattern: str | None = None) -> list[SaveSeries]:
    """The series among a folder's entries. Side products count only where there is nothing else."""
    entries = _entries(folders, files, pattern)
    saves = _saves([entry for entry in entries if not entry.is_notes])
    _attach_notes(saves, [entry for entry in entries if entry.is_notes])
    found = [series for series in _series(saves) if _may_be_checkpoint(series.saves[0])]
    if all(map(_is_side, found)):
        found = [series for series in found if series.saves[0].step]
    else:
        found = [series for series in found if not _is_side(series)]
    numbered = [series for series in found if series.saves[0].step]
    unlabelled = [series for series in numbered if not _is_best(series)]
    regular = [series for series in numbered if _counts_progress(series)]
    if not regular and not any(series.saves[0].label == "last" for series in found):
        regular = [series for series in unlabelled if not _is_doubtful(series)]
    for series in found:
        series.is_regular = series in regular
    return found


def _may_be_checkpoint(save: Save) -> bool:
    """With no step, it takes a checkpoint's suffix or label: a folder of logs or data is too large to open."""
    lead = save.entries[0]
    if save.step:
        return True
    if lead.is_temporary:
        return False
    return bool(save.label) if lead.is_folder else is_part_name(lead.name)


def _entries(folders: list[str], files: list[str], pattern: str | None) -> list[FolderEntry]:
    files = [name for name in files if not names.is_report(name) and names.marked_unfinished(name) is None]
    wanted = [name for name in [*folders, *files] if not _HIDDEN_OR_RANDOM.fullmatch(name)]
    if pattern:
        wanted = [name for name in wanted if fnmatchcase(name, pattern.replace("{step}", "[0-9]*"))]
    plain = {name: names.without_temporary_mark(name) for name in wanted}
    steps = steps_of(set(plain.values()))
    temporary = _temporary(wanted, pattern)
    folder_names = set(folders)
    entries = []
    for name in wanted:
        step = steps.get(plain[name])
        if pattern and "{step}" in pattern:
            step = step_by_pattern(name, pattern)
        entries.append(FolderEntry(name, name in folder_names, step, _kind(plain[name], step), name in temporary))
    return entries


def _kind(name: str, step: Step | None) -> str:
    kind = step.series if step else names.without_rank(_VERSION.sub("", name.lower()))
    # The number in `best_model_95.pt` may be a score, so that is not of one series with `model_10.pt`.
    may_be_score = step is not None and not step.unit and "best" in kind.partition("#")[0]
    if not may_be_score:
        kind = names.without_label(kind)
    return "_".join(re.findall(r"[^-_.=]+", kind))


def _temporary(entries: list[str], pattern: str | None) -> set[str]:
    """A word such as `partial` is part of the run's name if the pattern has it, or all saves start with it."""
    if pattern and names.is_temporary(pattern):
        return set()
    starts = [masked(name).partition("#")[0] for name in entries if masked(name) != name]
    shared = starts[0] if len(starts) > 1 and len(set(starts)) == 1 else ""
    return {name for name in entries if names.is_temporary(name.removeprefix(shared))}


def _saves(entries: list[FolderEntry]) -> list[Save]:
    sharded = _kinds_with_bare_ranks(entries)
    groups: dict[Hashable, list[FolderEntry]] = {}
    for entry in sorted(entries, key=_precedence):
        groups.setdefault(_save_key(entry, entry.kind in sharded), []).append(entry)
    saves = []
    for group in groups.values():
        saves += [Save(_without_rewrites(one_save)) for one_save in _by_inner_count(group)]
    return saves


def _by_inner_count(entries: list[FolderEntry]) -> list[list[FolderEntry]]:
    """`e1_b100.pt` and `e1_b900.pt` are two saves. The parts of one save have numbers that lie close together."""
    first = entries[0]
    alike = sorted(counters(entry.name) for entry in entries if entry.kind == first.kind)
    lasts = [numbers[-1] for numbers in alike if numbers]
    gaps = [later - earlier for earlier, later in itertools.pairwise(lasts)]
    if names.is_shard(first.name) or min(gaps, default=0) <= _WIDEST_GAP_BETWEEN_PARTS:
        return [entries]
    saves: dict[tuple[int, ...], list[FolderEntry]] = {}
    for entry in entries:
        saves.setdefault(tuple(counters(entry.name)[-1:]), []).append(entry)
    return list(saves.values())


def _without_rewrites(entries: list[FolderEntry]) -> list[FolderEntry]:
    """`model_5.pt.tmp` beside `model_5.pt` is a second write, which leaves the first whole."""
    finished = {_stem(entry.name) for entry in entries if not entry.is_temporary}
    return [entry for entry in entries if not (entry.is_temporary and _stem(entry.name) in finished)]


def _stem(name: str) -> str:
    return _SUFFIXES.sub("", names.without_temporary_mark(name).lower()).strip("-_.")


def _save_key(entry: FolderEntry, has_bare_rank: bool) -> Hashable:
    """The same for all entries of one save: the files of one step. A folder is a save by itself."""
    name, step = entry.name.lower(), entry.step
    label = names.label_of(name)
    is_whole = entry.is_folder or (step is None and not label)
    if (is_whole and not names.names_a_part(name)) or names.is_side_product(name):
        return entry.name
    copy = (label, tuple(_VERSION.findall(name)), tuple(_RUN.findall(name)))
    if step is None:
        return copy
    return step.number, step.epoch, None if has_bare_rank else step.minor, copy


def _kinds_with_bare_ranks(entries: list[FolderEntry]) -> set[str]:
    """The kinds whose names have a second number that only runs from 0 up, as in `ckpt_100_0.pt`, `ckpt_100_1.pt`."""
    seconds: dict[str, set[int]] = {}
    for entry in entries:
        if entry.step and entry.step.minor is not None:
            seconds.setdefault(entry.kind, set()).add(entry.step.minor)
    return {kind for kind, numbers in seconds.items() if numbers == set(range(len(numbers)))}


def _precedence(entry: FolderEntry) -> tuple[bool, bool, bool, list[str | int]]:
    is_model = re.search(r"model|weights|params|ckpt|checkpoint", entry.name.lower()) is not None
    return names.is_auxiliary(entry.name), entry.is_temporary, not is_model, natural(entry.name)


def _attach_notes(saves: list[Save], notes: list[FolderEntry]) -> None:
    by_number: dict[Decimal, list[FolderEntry]] = {}
    for entry in notes:
        if entry.step and not entry.is_temporary:
            by_number.setdefault(entry.step.number, []).append(entry)
    for save in saves:
        if save.step:
            save.notes = by_number.get(save.step.number, [])


def _series(saves: list[Save]) -> list[SaveSeries]:
    """Two saves are of one series if they have an entry of the same kind."""
    groups: list[tuple[set[Hashable], list[Save]]] = []
    for save in saves:
        kinds: set[Hashable] = {(entry.kind, *save.run) if entry.step else save.name for entry in save.entries}
        members = [save]
        for its_kinds, its_saves in [group for group in groups if not kinds.isdisjoint(group[0])]:
            groups.remove((its_kinds, its_saves))
            kinds |= its_kinds
            members += its_saves
        groups.append((kinds, members))
    return [SaveSeries(_newest_first(members)) for _, members in groups]


def _newest_first(saves: list[Save]) -> list[Save]:
    by_epoch = _steps_restart_each_epoch([save.step for save in saves if save.step])

    def age(save: Save) -> tuple[Decimal, Decimal, bool, list[str | int]]:
        step = save.step
        stem = natural(_stem(save.name))
        if step is None:
            return Decimal(), Decimal(), False, stem
        epoch = step.epoch if by_epoch and step.epoch else Decimal()
        return epoch, step.number, not save.label, stem

    return sorted(saves, key=age, reverse=True)


def _steps_restart_each_epoch(steps: Iterable[Step]) -> bool:
    pairs = sorted((step.epoch, step.number) for step in steps if step.epoch is not None)
    return any(earlier[1] >= later[1] for earlier, later in itertools.pairwise(pairs))


def _is_side(series: SaveSeries) -> bool:
    """True for evaluations, bare arrays, and optimizers or averages that lie beside no model."""
    leads = [save.name for save in series.saves]
    return all(names.is_side_product(name) or names.is_auxiliary(name) or name.endswith(".npy") for name in leads)


def _is_best(series: SaveSeries) -> bool:
    return all(save.label == "best" for save in series.saves)


def _counts_progress(series: SaveSeries) -> bool:
    """True if the numbers surely count progress: a word says so, or they differ from save to save."""
    steps = [save.step for save in series.saves if save.step]
    if not steps or _is_best(series):
        return False
    return bool(steps[0].unit) or len({step.number for step in steps}) > 1


def _is_doubtful(series: SaveSeries) -> bool:
    return all(save.step and save.step.is_doubtful for save in series.saves)
