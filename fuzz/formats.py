"""Coverage-guided fuzzing of the parsers in formats/ and storage/: `python -m fuzz.formats [libFuzzer's options]`.

An input is two bytes that choose one file of one test checkpoint, or a text from remote storage, then its contents. A
failing input is written to `crash-*`; give its path to run it again. `SAMERUN_FUZZ_ONLY=onnx` keeps to the checkpoints
whose paths match that regular expression.
"""

import argparse
import collections
import functools
import os
import pkgutil
import re
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import ANY, patch

import atheris

with atheris.instrument_imports(include=["samerun"]):
    import samerun.formats
    import samerun.storage

    for package in (samerun.formats, samerun.storage):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from samerun.formats.orbax import zarr
from samerun.storage import display, join, name_of, parent
from samerun.storage.backends.web import linked_names
from tests.formats import test_dcp, test_files, test_layouts, test_orbax
from tests.formats.samples import write_samples
from tests.formats.support import DATA, TRUTHS, contents_of, exercise, path_of, store_of, without_crcs

_INDEX_PAGE = b'<a href="../">..</a><a href="a%20b.pt">a</a><A HREF=/run/train/><a href=\'?C=N&amp;O=D\'>'


def variants(folder, samples):
    """What the samples and the test checkpoints lack, or hide behind a checksum."""
    compressors = dict(test_files.COMPRESSORS)
    if find_spec("lz4"):
        compressors["lz4"] = import_module("lz4.frame").compress
    files = {codec: compress(samples["one.npy"].read_bytes()) for codec, compress in compressors.items()}
    files["tar"] = test_files.tar_of({"a.npy": samples["one.npy"].read_bytes(), "b.npy": "a.npy"})
    for name, data in files.items():
        (folder / name).write_bytes(data)
        yield folder / name
    rare = [torch.ones(3, dtype=torch.uint16), collections.Counter("ab"), argparse.Namespace(lr=0.1), b"\xff" * 3000]
    for protocol in (1, 2):
        torch.save(rare, folder / f"rare{protocol}.pt", pickle_protocol=protocol)
        yield folder / f"rare{protocol}.pt"
    with patch("zipfile.ZIP64_LIMIT", 1):
        np.savez(folder / "zip64.npz", a=np.ones(2), b=np.ones(3))
    yield folder / "zip64.npz"
    yield test_layouts.save_zero(folder / "zero", 3, 2)
    with_absent_chunks = test_orbax.ARRAY * (np.arange(50) >= 30)
    for layout in test_orbax.LAYOUTS:
        yield test_orbax.save_tree(folder / layout.replace(" ", "_"), {"w": with_absent_chunks}, layout)
    yield test_dcp.save_chunks(folder / "per_rank", test_dcp.GRID, collectives=False)
    rows = [[((0, 0), (2, 10))], [((2, 0), (4, 10))]]
    yield test_dcp.save_chunks(folder / "pieces", rows, writer=dcp.HuggingFaceStorageWriter, save_distributed=True)


def try_file(path, contents, name, data):
    exercise(store_of(path, contents | {name: data}), name)


def try_location(data):
    location = data.decode(errors="surrogateescape").replace("\0", "")
    display(join(parent(location), name_of(location)))


def try_index_page(data):
    folders, files = linked_names("http://127.0.0.1/run/", data.decode(errors="replace"))
    assert all("/" not in name and name.strip(".") for name in folders + files)


def targets(folder):
    """Each is a function to try, and a first input for it."""
    only = os.environ.get("SAMERUN_FUZZ_ONLY", "")
    if not only:
        yield try_location, b"https://me:secret@127.0.0.1/run/a%20b.pt?token=x#y"
        yield try_index_page, _INDEX_PAGE
    samples = write_samples(folder)
    ours = [path_of(case) for case, truth in TRUTHS.items() if truth.parent == DATA]
    quantized = sorted((DATA.parent / "quantized").glob("*.safetensors"))
    for path in [*samples.values(), *variants(folder, samples), *ours, *quantized]:
        if not re.search(only, str(path)):
            continue
        contents = {name: without_crcs(data) for name, data in contents_of(path).items()}
        kinds = {kind_of(name): name for name in contents}
        yield from ((functools.partial(try_file, path, contents, name), contents[name]) for name in kinds.values())


def kind_of(name):
    """Files that differ only in a rank, a position or a random name need just one turn."""
    folder, base = Path(name).parent.name, Path(name).name
    return folder * (folder in ("model", "optim", "train")), "".join(c for c in base if c not in "0123456789abcdef.")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        seeds = Path(scratch, "seeds")
        seeds.mkdir()
        choices = list(targets(Path(scratch)))
        for number, (_, first) in enumerate(choices):
            (seeds / str(number)).write_bytes(number.to_bytes(2, "little") + first)
        zarr._crc32c = lambda data: ANY  # Or no change to a shard's index would reach its parser.

        def one_input(data):
            choices[int.from_bytes(data[:2], "little") % len(choices)][0](data[2:])

        replaying = any(not argument.startswith("-") for argument in sys.argv[1:])
        options = ["-timeout=30", "-keep_seed=1", "-entropic_scale_per_exec_time=1"]
        atheris.Setup([sys.argv[0], *options, *sys.argv[1:], *([] if replaying else [str(seeds)])], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
