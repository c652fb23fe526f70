"""Every format, as its own framework wrote it."""

import json
import os
import random
import shutil

import pytest

import samerun
from tests.seal.samples import files_of, flipped, seal_of
from tests.support import CORPUS, causes, needs_corpus

pytestmark = needs_corpus
TRUTHS = sorted((CORPUS / "checkpoints").glob("*.truth.json"))


@pytest.fixture(params=TRUTHS, ids=lambda truth: truth.name.partition(".")[0])
def source(request):
    return CORPUS / "checkpoints" / json.loads(request.param.read_text())["path"]


def copy(source, target):
    if source.is_file():
        return shutil.copyfile(source, target)
    for file in files_of(source):
        (inside := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, inside)
    return target


def flips_are_named(path, offsets_in):
    """A piece's bytes go by its tensor's key."""
    checkpoint, places = samerun.open_checkpoint(path), {}
    values = {".".join(map(str, guard.key)) for guard in checkpoint.guards if guard.key}
    for tensor in checkpoint.tensors:
        for piece in tensor.pieces:
            places.setdefault(piece.file, []).append((range(piece.offset, piece.offset + piece.length), tensor.key))
    for file, offset in offsets_in([file for file in files_of(path) if file.stat().st_size]):
        name = str(file.relative_to(path)) if path.is_dir() else file.name
        with flipped(file, offset, 1 << offset % 8):
            [finding] = samerun.verify(path).findings
        assert (finding.cause, finding.file) == ("corrupt", name)
        keys = {key for span, key in places.get(name, ()) if offset in span}
        assert keys <= set(finding.keys) <= keys | values


def test_healthy_then_sealed_then_damaged(source, tmp_path):
    path, generator = copy(source, tmp_path / source.name), random.Random(0)
    assert causes(samerun.verify(path)) in ([], ["unchecked"])
    assert samerun.seal(path) and samerun.verify(path)
    flips_are_named(
        path, lambda files: [(f, generator.randrange(f.stat().st_size)) for f in generator.choices(files, k=3)]
    )


def test_latest_passes_over_one_that_is_cut(source, tmp_path):
    suffix = "".join(source.suffixes) if source.is_file() else ""
    older, newer = (copy(source, tmp_path / f"step-{step}{suffix}") for step in (9, 10))
    pieces = [piece for tensor in samerun.open_checkpoint(newer).tensors for piece in tensor.pieces]
    largest = max(pieces, key=lambda piece: piece.length)
    os.truncate(newer / largest.file if newer.is_dir() else newer, largest.offset + largest.length // 2)
    assert samerun.latest(tmp_path).path == str(older)
    assert samerun.seal(newer).verdict == "fail" and not seal_of(newer).exists()


@pytest.mark.slow
def test_many_flips(source, tmp_path):
    path = copy(source, tmp_path / source.name)
    samerun.seal(path)
    step = sum(file.stat().st_size for file in files_of(path)) // 200 + 1
    flips_are_named(path, lambda files: [(f, at) for f in files for at in range(0, f.stat().st_size, step)])
