"""safetensors, NumPy, Flax, GGUF, and archives around them."""

import bz2
import gc
import gzip
import io
import json
import lzma
import struct
import sys
import tarfile

import msgpack
import numpy as np
import psutil
import pytest
import torch
import zstandard

from samerun import open_checkpoint, show, verify
from samerun.core.errors import DamageError
from samerun.core.source import Range
from samerun.formats.guards import check_guard
from samerun.storage import expanded
from samerun.storage.codecs import expand
from samerun.storage.memory import MemoryStore
from tests.formats.support import description, only_fault, path_of, refusal, values_of

COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE, preset=0),
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
}


@pytest.fixture
def written(tmp_path):
    def write(data, name="file"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


def safetensors_of(header, data=8):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data)


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("data", "kind", "words"),
    [
        (safetensors_of({"a": ENTRY}, 7), "truncated", "cut short"),
        (safetensors_of({"a": ENTRY}, 9), "corrupt", "follow the last tensor"),
        (safetensors_of({"a": ENTRY, "b": ENTRY}), "corrupt", "overlap"),
        (safetensors_of({"a": ENTRY | {"data_offsets": [4, 12]}}, 12), "corrupt", "hole"),
        (safetensors_of({"a": ENTRY | {"shape": [3]}}), "corrupt", "do not fit its shape"),
        (safetensors_of({"a": ENTRY | {"shape": [-2, -1]}}), "corrupt", "whole number"),
        (safetensors_of({"a": ENTRY | {"shape": [2.0]}}), "corrupt", "whole number"),
        (safetensors_of({"a": ENTRY | {"shape": [1 << 40, 1 << 40]}}), "unreadable", "impossible shape"),
        (safetensors_of({"a": ENTRY | {"dtype": "F24"}}), "unreadable", "unknown dtype F24"),
        (safetensors_of({"a": {"dtype": "F32"}}), "corrupt", "it lacks 'shape'"),
        (safetensors_of(f'{{"a": {json.dumps(ENTRY)}, "a": {json.dumps(ENTRY)}}}'), "corrupt", "a name twice"),
        (b"\xff" * 8 + b'{"weight": {}}', "truncated", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_way_that_a_safetensors_header_is_wrong(written, data, kind, words):
    only_fault(written(data), kind, words)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_holds_what_numpy_saved(tmp_path, save):
    big = np.arange(300 * 400, dtype=">f4").reshape(300, 400).T
    arrays = {"big": big, "text": np.array(["ab", "c"]), "zero": np.array(3), "empty": np.ones((0, 2))}
    save(tmp_path / "a.npz", **arrays, config={"lr": 0.1, "w": np.arange(999.0)})
    assert description(tmp_path / "a.npz") == description(arrays | {"config": {"lr": 0.1, "w": np.arange(999.0)}})


def test_records_differ_by_their_fields(tmp_path):
    for name in "ab":
        np.save(tmp_path / name, np.zeros(2, [(name, "f4")]))
    assert description(tmp_path / "a.npy") != description(tmp_path / "b.npy")


def test_several_arrays_in_one_npy(tmp_path):
    with open(tmp_path / "a", "wb") as file:
        np.save(file, np.ones(2))
        np.save(file, np.arange(3))
    assert description(tmp_path / "a") == description([np.ones(2), np.arange(3)])


def test_a_second_torch_save_into_one_file_is_not_overlooked(samples, written):
    refusal(written(samples["legacy.pt"].read_bytes() * 2), "saved one after another")


def test_every_msgpack_type(written):
    plain = {
        "numbers": [0, 127, 128, -1, -33, 70_000, -70_000, 1 << 63, -(1 << 40), 0.1],
        "text": ["", "é" * 40, "x" * 70_000],
    }
    plain |= {"other": [None, True, b"\xff", {}, list(range(20))], "wide": dict.fromkeys("abcdefghijklmnopq", 1)}
    scalar = msgpack.ExtType(3, msgpack.packb(((), "float32", np.float32(0.5).tobytes())))
    packed = msgpack.packb(plain | {"scalar": scalar, "complex": msgpack.ExtType(2, msgpack.packb((1.0, 2.0)))})
    assert description(written(packed)) == description(plain | {"scalar": 0.5, "complex": 1 + 2j})
    only_fault(written(packed + b"\0", "a.msgpack"), "corrupt", "follow its end")


def test_gguf_versions_and_types_that_are_not_known(written):
    data = path_of("gguf").read_bytes()
    refusal(written(data[:4] + b"\0\0\0\3" + data[8:]), "big-endian")
    at = data.index(b"output_norm.weight") + len("output_norm.weight") + 12
    refusal(written(data[:at] + b"\x63" + data[at + 1 :]), "unknown GGML type 99")


def test_a_split_gguf_needs_each_file(written, tmp_path):
    written(path_of("gguf").read_bytes(), "model-00001-of-00002.gguf")
    only_fault(tmp_path, "missing", "model-00002-of-00002.gguf")


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_a_compressed_file(samples, written, codec):
    packed = COMPRESSORS[codec](samples["zip.pt"].read_bytes())
    checkpoint = open_checkpoint(written(packed))
    assert description(checkpoint) == description(samples["zip.pt"])
    assert [check_guard(checkpoint.source, guard) for guard in checkpoint.guards] == [(True, [])]
    only_fault(written(packed[:-9], "cut.pt.gz"), "truncated", "cut short")


def test_damage_from_before_compression_is_found(samples, written):
    data = bytearray(samples["zip.pt"].read_bytes())
    data[open_checkpoint(samples["zip.pt"]).tensors[0].pieces[0].offset] ^= 1
    checkpoint = open_checkpoint(written(gzip.compress(data)))
    assert "CRC-32" in str(check_guard(checkpoint.source, checkpoint.guards[0]).damage[0])


def test_a_stream_without_a_checksum_vouches_for_nothing(samples, written):
    checkpoint = open_checkpoint(written(zstandard.compress(samples["one.safetensors"].read_bytes())))
    assert check_guard(checkpoint.source, checkpoint.guards[0]) == (False, [])


def test_lz4_without_its_extra(written, monkeypatch):
    monkeypatch.setitem(sys.modules, "lz4", None)
    assert ".[lz4]" in refusal(written(b"\x04\x22\x4d\x18" + bytes(20)), "needs the 'lz4' extra").fix


@pytest.mark.parametrize("codec", ["gzip", "bzip2", "xz", "zstd"])
def test_streams_come_in_bounded_chunks_and_are_checked(codec):
    parts = [bytes(3 << 20), np.random.default_rng(0).bytes(5000)]
    packed = b"".join(map(COMPRESSORS[codec], parts))

    def chunks(data):
        return list(expand(MemoryStore("a", {"": data}), Range("", 0, len(data)), codec))

    assert b"".join(chunks(packed)) == b"".join(parts)
    assert max(map(len, chunks(packed))) <= 1 << 20
    for damaged in (packed[:-1], packed[:-2000] + bytes([packed[-2000] ^ 1]) + packed[-1999:]):
        with pytest.raises(DamageError):
            chunks(damaged)


def test_spooled_items_outlive_the_spool_that_is_dropped(monkeypatch):
    monkeypatch.setattr(expanded, "_SPOOL_BYTES", 1)
    items = {str(n): bytes(n) + b"x" * 200_000 + bytes(300_000 * n) for n in range(5)}
    source = MemoryStore("a", {name: zstandard.compress(data) for name, data in items.items()})
    stores = [expanded.expanded(source, Range(name, 0, source.size(name)), "zstd", 2 << 20) for name in [*items] * 2]
    assert [store.read("") for store in stores] == [*items.values()] * 2


def test_a_temporary_file_goes_with_its_checkpoint():
    gc.collect()
    before = psutil.Process().num_fds()
    assert description(path_of("composer_tar"))
    gc.collect()
    assert psutil.Process().num_fds() <= before


def tar_of(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


@pytest.mark.parametrize("sample", ["dcp_zstd", "indexed"])
def test_a_folder_in_a_tar(samples, written, sample):
    packed = tar_of({f"./run/{file.name}": file.read_bytes() for file in samples[sample].iterdir()})
    assert (
        description(written(packed)) == description(written(gzip.compress(packed), "b")) == description(samples[sample])
    )


def test_a_tar_that_ends_early_or_leads_outside(samples, written):
    model = samples["one.npy"].read_bytes()
    packed = tar_of({"a.npy": model, "b.json": b'{"x": 1}', "c.json": "b.json"})
    assert values_of(written(packed)) == {"b.x": 1, "c.x": 1}
    second = packed.index(b"b.json")
    only_fault(written(packed[:second]), "truncated", "cut short")
    only_fault(written(packed[:second] + b"X" + packed[second + 1 :]), "corrupt", "tar header")
    for members in ({"../a.npy": model}, {"/a.npy": model}, {"a.npy": model, "b.npy": "/etc/passwd"}):
        refusal(written(tar_of(members)), "outside the checkpoint")


def test_no_link_in_a_tar_is_dropped(samples, written):
    members = {"a.npy": samples["one.npy"].read_bytes(), "c.npy": "b.npy", "b.npy": "a.npy", "latest": "elsewhere"}
    checkpoint = open_checkpoint(written(tar_of(members)))
    assert sorted(tensor.key for tensor in checkpoint.tensors) == ["a", "b", "c"]
    assert (list(checkpoint.unread), checkpoint.flaws) == (["file/latest"], [])
    for target in ("../blobs/1", "optimizer.pt"):
        only_fault(written(tar_of(members | {"x/optimizer.pt": target})), "missing", "x/optimizer.pt is a link")


def test_pzstd_starts_with_a_skippable_frame(samples, written):
    data = samples["one.npy"].read_bytes()
    frames = map(COMPRESSORS["zstd"], (data[:70], data[70:]))
    path = written(b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in frames))
    assert description(path) == description(samples["one.npy"])
    assert verify(path)


@pytest.mark.parametrize("root", [lambda x: x, lambda x: [x], lambda x: {1: x}, lambda x: {"ü": x}])
def test_flax_with_any_root(written, root):
    array = np.arange(3.0)
    packed = msgpack.ExtType(1, msgpack.packb((array.shape, "float64", array.tobytes())))
    assert description(written(msgpack.packb(root(packed)))) == description(root(array))


def test_one_gguf_split_says_that_there_are_others(written):
    data = path_of("gguf").read_bytes()
    assert list(open_checkpoint(written(data, "m-00001-of-00002.gguf")).unread) == ["m-*-of-00002.gguf"]
    assert not open_checkpoint(written(data, "m-00001-of-00001.gguf")).unread


def test_a_spelled_value_is_plain_text_in_a_reports_dict(tmp_path):
    torch.save({"weight": torch.ones(2), "dtype": torch.bfloat16, "root": 1j}, tmp_path / "a.pt")
    report = show(tmp_path / "a.pt").to_dict()
    assert [type(value["value"]) for value in report["values"]] == [str, str]
    assert report == json.loads(json.dumps(report))
