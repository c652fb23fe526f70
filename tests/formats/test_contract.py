"""What every format must do."""

import pickle
import subprocess
import sys

import pytest

from samerun import SamerunError, open_checkpoint
from samerun.formats.guards import check_guard
from tests.formats.support import DATA, TRUTHS, contents_of, copy_of, description, path_of, raw, store_of


def outcome(path, contents):
    """The description, or None if it shows that something is wrong."""
    try:
        checkpoint = open_checkpoint(store_of(path, contents))
        return None if checkpoint.flaws else description(checkpoint)
    except SamerunError:
        return None


def data_files(checkpoint):
    """A few of the files that hold tensors."""
    names = sorted({piece.file for tensor in checkpoint.tensors for piece in tensor.pieces})
    return {*names[:2], *names[-2:]}


def test_a_healthy_checkpoint_shows_no_damage(each_format):
    checkpoint = open_checkpoint(each_format)
    assert checkpoint.tensors
    assert not checkpoint.flaws
    assert not checkpoint.unread
    assert not any(tensor.gaps() for tensor in checkpoint.tensors)
    assert all(check_guard(checkpoint.source, guard) == (True, []) for guard in checkpoint.guards)


def test_pieces_guards_and_values_lie_in_real_files(each_format):
    checkpoint = open_checkpoint(each_format)
    sizes = checkpoint.source.files()
    for span in [*checkpoint.guards, *(piece for tensor in checkpoint.tensors for piece in tensor.pieces)]:
        assert 0 <= span.offset <= span.offset + span.length <= sizes[span.file]
    assert {value.file for value in checkpoint.values} <= sizes.keys()


def test_a_description_travels_to_another_process(each_format):
    checkpoint = open_checkpoint(each_format)
    assert description(pickle.loads(pickle.dumps(checkpoint))) == description(checkpoint)


def test_a_copy_with_our_own_files_in_it_is_the_same(each_format, tmp_path):
    copy = copy_of(each_format, tmp_path)
    if copy.is_dir():
        (copy / "x.samerun-seal").write_bytes(b"PK\x03\x04")
        (copy / "model.pt.samerun-tmp").write_bytes(b"")
    checkpoint = open_checkpoint(copy)
    assert (description(checkpoint), checkpoint.flaws, checkpoint.unread) == (description(each_format), [], {})


@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_cut_file_is_noticed(each_format, kept):
    contents, checkpoint = contents_of(each_format), open_checkpoint(each_format)
    pieces = [piece for tensor in checkpoint.tensors for piece in tensor.pieces]
    for name in data_files(checkpoint):
        needed = max(piece.offset + piece.length for piece in pieces if piece.file == name)
        assert outcome(each_format, contents | {name: contents[name][: int(needed * kept)]}) is None, name


def test_a_missing_file_is_noticed_or_changes_the_description(each_format):
    if each_format.is_dir():
        contents, healthy = contents_of(each_format), description(each_format)
        for name in data_files(open_checkpoint(each_format)):
            assert outcome(each_format, {key: data for key, data in contents.items() if key != name}) != healthy, name


def test_a_flipped_bit_in_a_piece_changes_its_tensor_or_fails_a_guard(each_format):
    checkpoint, contents = open_checkpoint(each_format), contents_of(each_format)
    tensor = max(checkpoint.tensors, key=lambda tensor: (tensor.pieces[-1].length > 0, tensor.nbytes))
    piece = tensor.pieces[-1]
    data = bytearray(contents[piece.file])
    data[piece.offset + piece.length * 2 // 5] ^= 1
    try:
        flipped = open_checkpoint(store_of(each_format, contents | {piece.file: bytes(data)}))
        [twin] = [other for other in flipped.tensors if other.path == tensor.path] or [None]
        noticed = flipped.flaws or any(check_guard(flipped.source, guard).damage for guard in flipped.guards)
        assert noticed or raw(flipped, twin) != raw(checkpoint, tensor)
    except SamerunError as error:
        assert error.kind in ("corrupt", "truncated")


def test_no_framework_is_imported(samples):
    paths = [*samples.values(), *(path_of(case) for case, path in TRUTHS.items() if path.parent == DATA)]
    script = (
        "import samerun, sys\n"
        "for path in sys.argv[1:]: samerun.open_checkpoint(path)\n"
        "samerun.open_checkpoint({'in': ['memory']})\n"
        "print({'torch', 'jax', 'safetensors', 'importlib.metadata'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *paths], text=True).strip() == "set()"


def test_a_safetensors_file_imports_no_other_format(samples):
    script = "import samerun, sys; samerun.open_checkpoint(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, samples["one.safetensors"]], text=True)
    others = ("pickles", "layouts", "orbax", "formats.text", "tarfile")
    assert not [name for name in modules.split() if name.endswith(others)]
