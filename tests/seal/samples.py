"""Small checkpoints from the real writers, and ways to damage them."""

import json
import os
import warnings
from contextlib import contextmanager

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from samerun.storage.local import LocalStore
from tests.sharding import evenly, save_sharded

MIB = 1 << 20


def state(rows=4, columns=3):
    """No two tensors share a run of bytes, so a search of the files finds where each lies."""
    generator = torch.Generator().manual_seed(0)
    keys = ("model.a", "model.b", "optim.m")
    return {key: torch.randn(rows, columns, generator=generator) for key in keys}


def torch_zip(folder, tensors):
    torch.save(tensors, folder / "model.pt")
    return folder / "model.pt"


def torch_no_crc(folder, tensors):
    torch.serialization.set_crc32_options(False)
    try:
        return torch_zip(folder, tensors)
    finally:
        torch.serialization.set_crc32_options(True)


def torch_legacy(folder, tensors):
    torch.save(tensors, folder / "model.pt", _use_new_zipfile_serialization=False)
    return folder / "model.pt"


def safetensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    return folder / "model.safetensors"


def hf_shards(folder, tensors):
    (path := folder / "hf").mkdir()
    names = {key: f"model-{i:05}-of-{len(tensors):05}.safetensors" for i, key in enumerate(tensors, 1)}
    for key, name in names.items():
        save_file({key: tensors[key]}, path / name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))
    return path


def dcp_one(folder, tensors, **options):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder / "dcp", sync_files=False, **options))
    return folder / "dcp"


def dcp_two(folder, tensors):
    return save_sharded(tensors, folder / "dcp", evenly(0, 2))


WITH_CRCS = [torch_zip, dcp_one, dcp_two]
WITHOUT_CRCS = [torch_no_crc, torch_legacy, safetensors, hf_shards]
WRITERS = WITH_CRCS + WITHOUT_CRCS


def files_of(path):
    files = [path] if path.is_file() else sorted(filter(lambda file: file.is_file(), path.rglob("*")))
    return [file for file in files if not file.name.endswith(".samerun-seal")]


def seal_of(path):
    return path / ".samerun-seal" if path.is_dir() else path.with_name(f".{path.name}.samerun-seal")


def find(path, tensor):
    """The file and offset of a tensor's bytes, found without samerun."""
    needle = tensor.contiguous().numpy().tobytes()
    [place] = [(file, at) for file in files_of(path) if (at := file.read_bytes().find(needle)) >= 0]
    return place


def overwrite(file, offset, data):
    with open(file, "r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def flip(file, offset, mask=1):
    with open(file, "rb") as opened:
        byte = os.pread(opened.fileno(), 1, offset)[0]
    overwrite(file, offset, bytes([byte ^ mask]))


@contextmanager
def flipped(file, offset, mask=1):
    flip(file, offset, mask)
    try:
        yield
    finally:
        flip(file, offset, mask)


def items_of(path):
    """For each DCP item, by PyTorch's own reader: its key, file, offset and length."""
    places = dcp.FileSystemReader(path).read_metadata().storage_data
    return [(index.fqn, path / at.relative_path, at.offset, at.length) for index, at in places.items()]


def logged(caplog):
    return [record.levelname for record in caplog.records if record.name == "samerun"]


def count_reads(monkeypatch):
    """A list that gains (name, offset, length) for each read of a local file."""
    reads, real = [], LocalStore.read_into

    def read_into(self, name, offset, buffer):
        reads.append((name, offset, len(buffer)))
        real(self, name, offset, buffer)

    monkeypatch.setattr(LocalStore, "read_into", read_into)
    return reads


def bytes_read(reads, *, of_seals=False):
    return sum(length for name, _, length in reads if name.endswith(".samerun-seal") == of_seals)
