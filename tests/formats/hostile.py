"""Small files that ask for a great deal, each with the words of its refusal. `python -m tests.formats.hostile NAME`
opens one under a cap of 1 GB and 10 s."""

import bz2
import gzip
import json
import struct
import sys
import zipfile
from io import BytesIO

import zstandard

from samerun import SamerunError, open_checkpoint
from samerun.storage.memory import MemoryStore
from tests.formats.support import description
from tests.support import limit_to_one_gigabyte_and_ten_seconds

DOUBLED = b"2\x86" * 60  # DUP, TUPLE2: a tree of 2^60 leaves.
STORAGE = b"(U\x07storagectorch\nByteStorage\nU\x010U\x03cpuK\x01tQ"


def pickled(body):
    return {"a.pkl": b"\x80\x04N0" + body + b"."}


def zipped(pickle, method=zipfile.ZIP_STORED):
    stream = BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + pickle + b".")
        archive.writestr("a/data/0", b"x")
    return {"a.pt": stream.getvalue()}


def beside_a_tensor(name, text):
    return {"a.pkl": b"\x80\x04N.", name: text.encode()}


def safetensors(text):
    return {"a.safetensors": struct.pack("<Q", len(text)) + text}


def laughs(merge):
    form = "{{<<: [*a{0}, *a{0}]}}" if merge else "[*a{0}, *a{0}]"
    return "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {form.format(i)}\n" for i in range(60))


def zarr(shape):
    leaf = {"key_metadata": [{"key": "w", "key_type": 2}], "value_metadata": {"value_type": "jax.Array"}}
    array = {"chunks": [1], "compressor": None, "dtype": "<f4", "order": "C", "shape": shape}
    return {"_METADATA": json.dumps({"tree_metadata": {"w": leaf}}).encode(), "w/.zarray": json.dumps(array).encode()}


def zeros_after_a_zip():
    block = zstandard.compress(bytes(64 << 20))
    return {"a.pt.zst": zstandard.compress(b"PK\x03\x04") + block * 200}


def field(number, data):
    length = bytes(len(data) >> shift & 127 | 128 for shift in (0, 7, 14)) + bytes([len(data) >> 21])
    return bytes([8 * number + 2]) + length + data


def onnx(graph):
    return {"a.onnx": b"\x08\x0a" + field(7, graph) + field(8, b"")}


def onnx_scalar(number):
    return field(5, b"\x10\x02" + field(8, b"%d" % number) + field(9, b"x"))


def nested_onnx(depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return onnx(graph)


def hdf5(fill):
    import h5py

    stream = BytesIO()
    with h5py.File(stream, "w") as file:
        fill(file)
    return {"a.h5": stream.getvalue()}


def doubling_groups(file):
    for level in range(60):
        file.require_group(f"{level}")["a"] = file[f"{level}/b"] = file.require_group(f"{level + 1}")


def unwritten(*datasets):
    """Each is a length and a type. They take no room in the file."""
    return lambda file: [file.create_dataset(f"w{i}", (size,), dtype) for i, (size, dtype) in enumerate(datasets)]


QUICK = {
    "deep lists": (lambda: pickled(b"]" * 5000 + b"a" * 4999), "nested"),
    "deep key": (lambda: pickled(b"}N" + b"\x85" * 100_000 + b"Ns"), "nested"),
    "long string": (lambda: pickled(b"\x8e" + struct.pack("<Q", 1 << 50)), "cut short"),
    "far memo entry": (lambda: pickled(b"Nr\xff\xff\xff\xffj\xfe\xff\xff\xff"), "malformed"),
    "stride 0": (
        lambda: zipped(
            b"ctorch._utils\n_rebuild_tensor_v2\n(" + STORAGE + b"K\0\x8a\x06\0\0\0\0\0\x01\x85K\0\x85\x89}tR"
        ),
        "its tensors claim 1.1 TB",
    ),
    "view past its storage": (
        lambda: zipped(b"ctorch._utils\n_rebuild_tensor_v2\n(" + STORAGE + b"K\0K\x09\x85K\x01\x85\x89}tR"),
        "reaches past",
    ),
    "many dimensions": (
        lambda: safetensors(json.dumps({"a": {"dtype": "U8", "shape": [1] * 99, "data_offsets": [0, 1]}}).encode()),
        "99 dimensions",
    ),
    "deep header": (lambda: safetensors(b'{"a":' + b"[" * 100_000), "nested"),
    "deep JSON": (lambda: beside_a_tensor("a.json", "[" * 100_000 + "]" * 100_000), "nested"),
    "deep YAML": (lambda: beside_a_tensor("a.yaml", "- " * 2000), "nested"),
    "deep msgpack": (lambda: {"a.msgpack": b"\x81\xa1a" * 100_000}, "nested"),
    "long npy header": (lambda: {"a.npy": b"\x93NUMPY\2\0\xff\xff\xff\xff"}, "limit"),
    "deep npy header": (lambda: {"a.npy": b"\x93NUMPY\1\0\xff\xff" + b"(" * 0xFFFF}, "not a Python literal"),
    "deep ONNX": (lambda: nested_onnx(1000), "nested"),
    "GGUF count": (lambda: {"a.gguf": b"GGUF\3\0\0\0" + b"\xff" * 16}, "cut short"),
}
SLOW = {
    "shared tuples": (lambda: pickled(b"N" + DOUBLED), "limit"),
    "shared key": (lambda: pickled(b"}N" + DOUBLED + b"Ns"), "limit"),
    "shared long string": (lambda: pickled(b"B" + struct.pack("<I", 1 << 20) + bytes(1 << 20) + DOUBLED), "limit"),
    "endless dicts": (lambda: zipped(b"]" + (b"(" + b"}" * 1000 + b"e") * 20_000, zipfile.ZIP_DEFLATED), "limit"),
    "endless sets": (lambda: pickled(b"]" + (b"(" + b"\x8f" * 1000 + b"e") * 20_000), "limit"),
    "endless memo": (lambda: pickled(b"N" + b"\x94" * 20_000_000), "limit"),
    "endless marks": (lambda: pickled(b"(" * 20_000_000), "limit"),
    "copied sets": (
        lambda: pickled(b"cbuiltins\nset\n\x94(" + b"N" * 10**6 + b"t\x85\x94" + b"h\0h\1R" * 9999),
        "limit",
    ),
    "large header": (lambda: safetensors(b"{" + b" " * 101_000_000), "limit of 100 MB"),
    "header of lists": (lambda: safetensors(b'{"a":[' + b"[]," * 30_000_000), "limit"),
    "YAML aliases": (lambda: beside_a_tensor("a.yaml", laughs(merge=False)), "limit"),
    "long msgpack": (lambda: {"a.msgpack": b"\x81\xa1a\xdd\xff\xff\xff\xff" + b"\x80" * 20_000_000}, "limit"),
    "long GGUF": (lambda: {"a.gguf": b"GGUF\3\0\0\0" + bytes(8) + b"\xff" * 8 + bytes(50_000_000)}, "limit"),
    "long ONNX": (lambda: onnx(field(1, b"") * 10_000_000), "limit"),
    "ONNX of many tensors": (lambda: onnx(b"".join(map(onnx_scalar, range(300_000)))), "limit"),
    "HDF5 groups that double": (lambda: hdf5(doubling_groups), "past the limit"),
    "HDF5 of unwritten data": (lambda: hdf5(unwritten((99_000_000, "u1"), (1 << 40, "u1"))), "limit of 100 MB"),
    "Zarr grid": (lambda: zarr([1 << 50]), "chunks are absent"),
    "bzip2 bomb": (
        lambda: {"a.pt.bz2": bz2.compress(b"PK\x03\x04") + bz2.compress(bytes(16 << 20)) * 400},
        "expands past",
    ),
    "zstd bomb": (zeros_after_a_zip, "expands past the limit"),
    "gzip bomb": (
        lambda: {"a.pt.gz": gzip.compress(b"PK\x03\x04") + gzip.compress(bytes(64 << 20)) * 100},
        "expands past",
    ),
}


def store_for(files):
    store = MemoryStore("hostile", files)
    store.single = len(files) == 1
    return store


def main(name):
    store = store_for((QUICK | SLOW)[name][0]())
    limit_to_one_gigabyte_and_ten_seconds()
    try:
        description(open_checkpoint(store))
    except SamerunError as error:
        print(error)


if __name__ == "__main__":
    main(sys.argv[1])
