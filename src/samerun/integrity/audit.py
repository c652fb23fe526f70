"""Checks a checkpoint's bytes against its seals, then against its format's own checksums and headers."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from samerun.core import words
from samerun.core.errors import NotFoundError, UsageError
from samerun.core.report import Finding
from samerun.core.source import Range
from samerun.integrity.damage import Damage, LabelledFile, findings_of, wrong_size
from samerun.integrity.hidden import with_hidden_files
from samerun.integrity.scan_result import ScanResult
from samerun.integrity.sealed import check_blocks, check_names_and_sizes, gather_seals
from samerun.integrity.selection import Selection, ranges_of_keys, select_ranges
from samerun.seals import is_ours
from samerun.seals.find import find_seal
from samerun.storage import Location, Store, display, open_store
from samerun.storage.memory import MemoryStore

if TYPE_CHECKING:
    from samerun.integrity.structure import Structure


class Audit:
    """The constructor finds the seals. `run` checks the files, and leaves its results in the attributes."""

    def __init__(self, location: Location, *, seal: Location | None = None, whole: bool = True, inner: bool = True):
        """Without `whole`, a seal is read only as far as needed. Without `inner`, only the main seal counts."""
        self.store = _open(location, seal)
        self.scan_result = ScanResult(self.store)
        self.seals = gather_seals(location, self.scan_result, given=seal, whole=whole, inner=inner)
        self.store = self.scan_result.store = with_hidden_files(self.store, location, self.seals.files)
        self.names = [name for name in self.store.files() if not is_ours(name)]
        if self.store.single and not self.names and not self.seals.files:
            raise UsageError("is a seal, not a checkpoint", file=self.store.location, fix="Give what it seals.")
        self.structure: Structure | None = None
        self.ranges: Sequence[Range] = ()
        self.selection: Selection | None = None
        self.unvouched: list[str] = []
        """The keys of tensors with bytes that neither a seal nor a checksum covers."""
        self.elsewhere: list[Damage] = []
        """What the headers show of damage outside the selection."""
        self._location = location

    @property
    def unsealed(self) -> list[str]:
        """The selected files that no seal lists or forbids."""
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
        # `seal` checked the structure, so the headers of a sealed file need not be parsed again.
        all_sealed = "" in self.seals.closed or (self.store.single and self.seals.main is not None)
        if ranges and not only:
            all_sealed = all(span.file in self.seals.files or self.seals.forbids(span.file) for span in ranges)
        if (quick or not all_sealed) and self.names:
            from samerun.integrity.structure import read_structure

            self.structure = read_structure(self._location, self.store, () if only else ranges)
        key_ranges = self._ranges_of(only)
        if (ranges or only) and key_ranges is not None:
            for span in ranges:
                self._check_range(span)
            self.selection = select_ranges([*ranges, *key_ranges])
        self.check_seals(quick=quick, executor=executor)
        if self.structure is not None:
            self._check_by_format(self.structure, quick=quick, same_files_only=not only, executor=executor)
            if self.scan_result.damage and self.store.single and not self.structure.tensors and ranges:
                # The ranges of a .distcp file were checked without its metadata, which alone can name them.
                self.structure = read_structure(self._location, self.store)
        self.store.assert_unchanged()

    def check_seals(self, *, quick: bool = False, executor: Executor | None = None) -> None:
        check_names_and_sizes(self.seals, self.selection, self.scan_result)
        if not quick:
            check_blocks(self.seals.files, self.selection, self.scan_result, executor)

    def contents(self) -> Mapping[str, LabelledFile]:
        """What each file holds. A seal overrides the file's own header, which may be damaged."""
        return {**(self.structure.files if self.structure else {}), **self.seals.files}

    def findings(self, *, named: bool = True) -> list[Finding]:
        return list(findings_of(self.scan_result.damage, self.contents() if named else {}))

    def _check_by_format(
        self, structure: "Structure", *, quick: bool, same_files_only: bool, executor: Executor | None
    ) -> None:
        from samerun.integrity.checksums import Checksums

        explained = {one.file for one in self.scan_result.damage if one.file in self.seals.files}
        misnamed = [one for one in structure.misnamed if one.file not in self.seals.files]
        flaws: list[Damage] = []
        for flaw in structure.flaws + misnamed:
            if flaw.file in explained:
                continue
            if self.selection is None or structure.may_affect(flaw, self.selection, same_files_only):
                flaws.append(flaw)
            else:
                self.elsewhere.append(flaw)
        if not quick:
            checksums = Checksums(structure, self.unsealed, self.selection, self.scan_result, executor)
            checksums.check()
            self.unvouched = checksums.unvouched()
        self.scan_result.add_flaws(flaws)

    def _check_range(self, span: Range) -> None:
        """Raises UsageError for a range that the checkpoint never had. One that it has lost is noted as damage."""
        end = span.offset + span.length
        size = self.store.files().get(span.file)
        sealed = self.seals.files.get(span.file)
        structure = self.structure
        if sealed:
            if end > sealed.size:
                reason = f"the range ends at byte {end:,}, and the file was sealed with {sealed.size:,}"
                raise UsageError(reason, file=self.store.describe(span.file))
        elif size is None:
            if not (structure and span.file in structure.files):
                fix = f"Its files are {words.some(self.names, 8)}."
                raise UsageError(f"has no file {span.file}", file=self.store.location, fix=fix)
        elif self.seals.forbids(span.file):
            self.scan_result.damage.append(Damage("unexpected", span.file, "the seal does not list this file"))
        elif end > size:
            if structure and structure.tensors and not structure.flaws:
                reason = f"the range ends at byte {end:,}, and the whole file has {size:,}"
                raise UsageError(reason, file=self.store.describe(span.file))
            self.scan_result.damage.append(wrong_size(span.file, size, end))

    def _ranges_of(self, patterns: tuple[str, ...]) -> list[Range] | None:
        """The bytes of the matching tensors. None if damage may hide such a tensor, so that all must be checked."""
        if not patterns:
            return []
        if self.structure and self.structure.refusal and not self.structure.is_foreign and self.unsealed:
            raise self.structure.refusal
        # A seal of a part has that part's keys, and the headers have the whole's.
        contents: list[tuple[str, LabelledFile]] = [*self.seals.files.items()]
        contents += self.structure.files.items() if self.structure else ()
        try:
            return ranges_of_keys(patterns, contents)
        except UsageError:
            if self.scan_result.damage or (self.structure and self.structure.flaws + self.structure.misnamed):
                return None
            if self.structure and self.structure.refusal:
                raise self.structure.refusal from None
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
