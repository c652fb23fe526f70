"""Everything that can be held against a checkpoint's bytes: its seals, then its format's own checksums and headers."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from samerun.core import words
from samerun.core.errors import NotFoundError, UsageError
from samerun.core.report import Finding
from samerun.core.source import Range
from samerun.integrity.damage import Contents, Damage, findings_of, wrong_size
from samerun.integrity.hidden import with_hidden_files
from samerun.integrity.sealed import check_blocks, check_names_and_sizes, gather_seals
from samerun.integrity.selection import Selection, ranges_of_keys, select_ranges
from samerun.integrity.tally import Tally
from samerun.seals import is_ours
from samerun.seals.find import find_seal
from samerun.storage import Location, Store, display, open_store
from samerun.storage.memory import MemoryStore

if TYPE_CHECKING:
    from samerun.integrity.layout import Layout


class Audit:
    """Opening one finds the seals. `run` does the checking, and leaves what it found in the attributes."""

    def __init__(self, location: Location, *, seal: Location | None = None, whole: bool = True, inner: bool = True):
        """Without `whole`, a seal is read only as far as needed. Without `inner`, only the main seal counts."""
        self.store = _open(location, seal)
        self.tally = Tally(self.store)
        self.seals = gather_seals(location, self.tally, given=seal, whole=whole, inner=inner)
        self.store = self.tally.store = with_hidden_files(self.store, location, self.seals.files)
        self.names = [name for name in self.store.files() if not is_ours(name)]
        if self.store.single and not self.names and not self.seals.files:
            raise UsageError("is a seal, not a checkpoint", file=self.store.location, fix="Give what it seals.")
        self.layout: Layout | None = None
        self.ranges: Sequence[Range] = ()
        self.selection: Selection | None = None
        self.unvouched: list[str] = []
        """The keys of tensors with bytes that neither a seal nor a checksum covers."""
        self.elsewhere: list[Damage] = []
        """What the headers show of damage outside the selection."""
        self._location = location

    @property
    def unsealed(self) -> list[str]:
        """The files in question that no seal speaks for."""
        names = self.names if self.selection is None else self.selection
        return [name for name in names if name not in self.seals.files and not self.seals.forbids(name)]

    def run(
        self,
        *,
        ranges: Sequence[Range] = (),
        only: tuple[str, ...] = (),
        quick: bool = False,
        executor: Executor | None = None,
    ) -> None:
        self.ranges = ranges
        # What `seal` wrote was sound then, so while its bytes hold, its headers have nothing to add.
        settled = "" in self.seals.closed or (self.store.single and self.seals.main is not None)
        if ranges and not only:
            settled = all(span.file in self.seals.files or self.seals.forbids(span.file) for span in ranges)
        if (quick or not settled) and self.names:
            from samerun.integrity.layout import read_layout

            self.layout = read_layout(self._location, self.store, () if only else ranges)
        if (ranges or only) and (of_keys := self._ranges_of(only)) is not None:
            self.selection = select_ranges([*self._possible(ranges), *of_keys])
        self.check_seals(quick=quick, executor=executor)
        if self.layout is not None:
            self._check_by_format(self.layout, quick=quick, same_files_only=not only, executor=executor)
            if self.tally.damage and self.store.single and not self.layout.tensors and ranges:
                # The ranges of a .distcp file were checked without its metadata, which alone can name them.
                self.layout = read_layout(self._location, self.store)
        self.store.assert_unchanged()

    def check_seals(self, *, quick: bool = False, executor: Executor | None = None) -> None:
        check_names_and_sizes(self.seals, self.selection, self.tally)
        if not quick:
            check_blocks(self.seals.files, self.selection, self.tally, executor)

    def contents(self) -> Mapping[str, Contents]:
        """A seal's word comes first: the file's own header may be what is damaged."""
        return {**(self.layout.files if self.layout else {}), **self.seals.files}

    def findings(self, *, named: bool = True) -> list[Finding]:
        return list(findings_of(self.tally.damage, self.contents() if named else {}))

    def _check_by_format(
        self, layout: "Layout", *, quick: bool, same_files_only: bool, executor: Executor | None
    ) -> None:
        from samerun.integrity.checksums import Checksums

        explained = {one.file for one in self.tally.damage if one.file in self.seals.files}
        flaws: list[Damage] = []
        for flaw in [*layout.flaws, *(one for one in layout.misnamed if one.file not in self.seals.files)]:
            if flaw.file not in explained:
                matters = self.selection is None or layout.bears_on(flaw, self.selection, same_files_only)
                (flaws if matters else self.elsewhere).append(flaw)
        if not quick:
            checksums = Checksums(layout, self.unsealed, self.selection, self.tally, executor)
            checksums.check()
            self.unvouched = checksums.unvouched()
        self.tally.add_flaws(flaws)

    def _possible(self, ranges: Iterable[Range]) -> Iterable[Range]:
        sizes = self.store.files()
        for span in ranges:
            end, sealed = span.offset + span.length, self.seals.files.get(span.file)
            if sealed and end > sealed.size:
                reason = f"the range ends at byte {end:,}, and the file was sealed with {sealed.size:,}"
                raise UsageError(reason, file=self.store.describe(span.file))
            if not sealed and self.seals.forbids(span.file) and span.file in sizes:
                self.tally.damage.append(Damage("unexpected", span.file, "the seal does not list this file"))
            elif not sealed and span.file not in sizes and not (self.layout and span.file in self.layout.files):
                fix = f"Its files are {words.some(self.names, 8)}."
                raise UsageError(f"has no file {span.file}", file=self.store.location, fix=fix)
            elif not sealed and end > sizes.get(span.file, end):
                if self.layout and self.layout.tensors and not self.layout.flaws:
                    reason = f"the range ends at byte {end:,}, and the whole file has {sizes[span.file]:,}"
                    raise UsageError(reason, file=self.store.describe(span.file))
                self.tally.damage.append(wrong_size(span.file, sizes[span.file], end))
            yield span

    def _ranges_of(self, patterns: tuple[str, ...]) -> list[Range] | None:
        """None if the tensors may be among what damage has hidden: then everything is checked."""
        if not patterns:
            return []
        if self.layout and self.layout.refusal and not self.layout.is_foreign and self.unsealed:
            raise self.layout.refusal
        # A seal of a part has that part's keys, and the headers have the whole's.
        contents: list[tuple[str, Contents]] = [*self.seals.files.items()]
        contents += self.layout.files.items() if self.layout else ()
        try:
            return ranges_of_keys(patterns, contents)
        except UsageError:
            if self.tally.damage or (self.layout and self.layout.flaws + self.layout.misnamed):
                return None
            if self.layout and self.layout.refusal:
                raise self.layout.refusal from None
            raise


def _open(location: Location, seal: Location | None) -> Store:
    """A sealed file that is gone opens as a store with no files, so that it is reported as missing."""
    try:
        return open_store(location)
    except NotFoundError:
        if seal is not None or not find_seal(location, single=True):
            raise
    gone = MemoryStore(display(location), {})
    gone.single = True
    return gone
