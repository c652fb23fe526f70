"""Reading the tensors of one checkpoint whole: their ranges, and their SHA-256."""

import functools
import hashlib
from collections.abc import Iterator, Sequence

from samerun.checkpoints.slabs import Part, each_part
from samerun.core.checkpoint import Tensor
from samerun.core.pieces import Window
from samerun.core.progress import progress
from samerun.core.reader import UNIT_BYTES, Reader, units
from samerun.core.source import Source
from samerun.core.work import run_units
from samerun.kernels.survey import Survey, survey


def survey_tensors(source: Source, tensors: Sequence[Tensor]) -> list[Survey]:
    totals = [Survey()] * len(tensors)
    for index, found in each_part("scanning", source, tensors, _survey_part):
        totals[index] = totals[index].merged(found)
    return totals


def _survey_part(part: Part, readers: Sequence[Reader]) -> list[Survey]:
    chunks = []
    for [rows] in part.chunks(readers):
        chunks.append([survey(part.dtypes[0], row) for row in rows.array()])
    return [functools.reduce(Survey.merged, surveys) for surveys in zip(*chunks, strict=True)]


def sha256_tensors(source: Source, tensors: Sequence[Tensor]) -> list[str]:
    """The SHA-256 of each tensor. A hash cannot be split, so each tensor is read by one thread."""

    def work(unit: list[Tensor]) -> list[str]:
        small = Reader(source, (tensor.window() for tensor in unit if tensor.nbytes <= UNIT_BYTES))
        digests = []
        for tensor in unit:
            digest = hashlib.sha256()
            for window in _slabs(tensor):
                reader = small if tensor.nbytes <= UNIT_BYTES else Reader(source, [window])
                for chunk in reader.chunks(window):
                    digest.update(chunk)
            digests.append(digest.hexdigest())
        return digests

    found = []
    with progress("hashing", sum(tensor.nbytes for tensor in tensors)) as advance:
        for unit, digests in run_units(work, units(tensors, lambda tensor: [tensor]), threads=source.readers):
            found += digests
            advance(sum(tensor.nbytes for tensor in unit))
    return found


def _slabs(tensor: Tensor) -> Iterator[Window]:
    return tensor.window().slabs(UNIT_BYTES // tensor.dtype.itemsize) if tensor.nbytes else iter(())
