"""Checks files against their seals."""

import re
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import chain

from samerun.core.errors import DamageError, SamerunError
from samerun.core.words import masked, natural
from samerun.integrity.damage import Damage, wrong_size
from samerun.integrity.scan import BlockJob, scan
from samerun.integrity.scan_result import ScanResult
from samerun.integrity.selection import Selection
from samerun.integrity.zeros import longer
from samerun.seals import is_ours
from samerun.seals.find import SealScope, find_seal, inner_seals, open_inner
from samerun.seals.labels import Spans, byte_range
from samerun.seals.manifest import ONLY_FILE, Seal, SealedFile
from samerun.storage import Location

_RANK_OR_SHARD = re.compile(
    r"(?<![a-z])(rank|shard|part|layer|expert|[tpd]p|consolidated|(rng|random)_states?)[-_.]?[0-9]+"
    r"|[0-9]+-of-[0-9]+|[0-9_]+\.distcp",
    re.IGNORECASE,
)
_METRIC = re.compile(r"[0-9]+\.[0-9]+")


@dataclass
class Seals:
    """All the seals that cover a store's files."""

    main: Seal | None = None
    """The seal of the whole store."""
    files: dict[str, SealedFile] = field(default_factory=dict)
    closed: set[str] = field(default_factory=set)
    """Folder prefixes that a seal lists in full. Any other file under one is unexpected."""
    pruned: list[str] = field(default_factory=list)
    """Missing files whose own seals are left, and whose series has a later file: probably deleted on purpose."""

    def add(self, scope: SealScope, *, whole: bool) -> None:
        if whole:
            scope.seal.check_whole()
        for name, file in scope.files.items():
            self.files.setdefault(name, file)
        if scope.closed is not None:
            self.closed.add(scope.closed)

    def forbids(self, name: str) -> bool:
        folders = ["", *(name[: i + 1] for i, char in enumerate(name) if char == "/")]
        return name not in self.files and not self.closed.isdisjoint(folders)


def gather_seals(
    location: Location, scan_result: ScanResult, *, given: Location | None, whole: bool, inner: bool
) -> Seals:
    """A seal that is damaged is noted and not used. With `whole`, every page of each is checked now."""
    store, seals = scan_result.store, Seals()
    try:
        scope = find_seal(location, single=store.single, given=given)
        if scope:
            seals.add(scope, whole=whole)
            seals.main = scope.seal
    except DamageError as error:
        scan_result.note(error)
    if store.single or "" in seals.closed or not inner:
        return seals
    parts = inner_seals(store)
    if not parts:
        return seals
    last = dict(sorted(map(_place_in_series, store.files())))
    for path, target in parts.items():
        series, place = _place_in_series(target)
        if not target.endswith("/") and target not in store.files() and last.get(series, []) > place:
            seals.pruned.append(target)
        elif target not in seals.files and not seals.forbids(target):
            try:
                seals.add(open_inner(location, path, target), whole=whole)
            except DamageError as error:
                scan_result.note(error)
    return seals


def _place_in_series(name: str) -> tuple[str, list[str | int]]:
    """A file's series and its sort key there. Each rank or shard is a series of its own; metrics are ignored."""
    shards = [match[0] for match in _RANK_OR_SHARD.finditer(name)]
    return "/".join([masked(name), *shards]), natural(_METRIC.sub("", name))


def check_names_and_sizes(seals: Seals, selection: Selection | None, scan_result: ScanResult) -> None:
    """Notes missing, resized and unlisted files. With a selection, only the loss of a selected block counts."""
    sizes = scan_result.store.files()
    for name, file in seals.files.items():
        size = sizes.get(name)
        if size != file.size and (selection is None or _loses_blocks(file, size, selection.get(name))):
            alone = size is None and ONLY_FILE in file.seal.files
            fix = f"If it was removed on purpose, delete its seal: {file.seal.location}" if alone else None
            scan_result.damage.append(wrong_size(name, size, file.size)._replace(fix=fix))
    if selection is None:
        for name, size in sizes.items():
            if seals.forbids(name) and not is_ours(name):
                scan_result.damage.append(Damage("unexpected", name, "the seal does not list this file", (0, size)))


def check_blocks(
    sealed: Mapping[str, SealedFile], selection: Selection | None, scan_result: ScanResult, executor: Executor | None
) -> None:
    """Damaged blocks that touch each other count as one."""
    sizes = scan_result.store.files()
    wanted = {}
    for name, file in sealed.items():
        if name not in sizes:
            continue
        if selection is None:
            wanted[name] = Spans([(0, file.size)])
        elif name in selection:
            wanted[name] = selection[name]
    blocks = chain.from_iterable(_blocks(name, sealed[name], spans, sizes[name]) for name, spans in wanted.items())
    total = sum(spans.nbytes for spans in wanted.values())
    runs: list[Damage] = []
    for block, result in scan(scan_result.store, blocks, total=total, executor=executor):
        assert isinstance(block, BlockJob)
        if isinstance(result, SamerunError):
            scan_result.note(result, block.file)
            continue
        scan_result.by_seal[block.file] += block.end - block.start
        if result.digest != block.expected:
            span, zeros = (block.start, block.end), result.zeros
            last = runs[-1] if runs else None
            if last and last.span and (last.file, last.span[1]) == (block.file, block.start):
                runs.pop()
                span = (last.span[0], block.end)
                zeros = longer(last.zeros, zeros)
            runs.append(Damage("corrupt", block.file, f"{byte_range(span)} do not match the seal", span, zeros))
    scan_result.damage += runs


def _blocks(name: str, file: SealedFile, wanted: Spans, size: int) -> Iterator[BlockJob]:
    done = 0
    for start, end in wanted:
        span = (max(start, done), min(end, file.size))
        if span[0] < span[1]:
            for (first, last), digest in file.blocks(span):
                if last > size:
                    return
                yield BlockJob(name, first, last, file.seal.algorithm, digest)
                done = last


def _loses_blocks(file: SealedFile, size: int | None, wanted: Spans | None) -> bool:
    if wanted is None or size is None:
        return wanted is not None
    if size >= file.size:
        return False
    (first_lost, _), _ = next(file.blocks((size, size + 1)))
    return wanted.touches((first_lost, file.size))
