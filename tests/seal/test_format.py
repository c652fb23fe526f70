"""The seal file itself: old versions, damage, and seals that are well formed and wrong."""

import hashlib
import io
import json
import os
import random
import shutil
import zlib
from pathlib import Path

import blake3
import pytest
import torch
import xxhash
from safetensors.torch import save_file

import samerun
from samerun.seals.labels import Label
from samerun.seals.manifest import FileRecord, encode, pack_labels, table_row
from tests.seal import samples
from tests.seal.forged import parts, signed
from tests.seal.samples import MIB, bytes_read, count_reads, flip, flipped, seal_of, state
from tests.support import causes

VERSION_1 = Path(__file__).parent / "version1"
ROOTS = dict(line.split() for line in (VERSION_1 / "roots.txt").read_text().splitlines())


def stored_case(name, folder):
    """What the stored seal of this name was made of, a file of that, and the key at that file's last byte."""
    if name.startswith("dcp"):
        path = shutil.copytree(VERSION_1 / "dcp", folder / "dcp")
        return path / "__0_0.distcp" if "file" in name else path, path / "__0_0.distcp", "w"
    if name.startswith("odd"):
        (path := folder / "odd").mkdir()
        (path / "empty").touch()
        (path / os.fsdecode(b"caf\xe9 caf\xc3\xa9")).write_bytes(b"long" * (MIB // 2 + 1))
        header = {f"t{i}": {"dtype": "U8", "shape": [], "data_offsets": [i, i + 1]} for i in range(1700)}
        text = json.dumps(header).encode()
        (path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(1700))
        return path, path / "model.safetensors", "t1699"
    path = shutil.copytree(VERSION_1 / "checkpoint", folder / "checkpoint")
    return path / "model.safetensors" if "file" in name else path, path / "model.safetensors", "optim.m"


@pytest.mark.parametrize("name", ROOTS)
def test_seals_of_version_1_still_verify(tmp_path, name):
    path, file, key = stored_case(name, tmp_path)
    assert samerun.verify(path, seal=VERSION_1 / name, expect=ROOTS[name])
    assert root_by_the_documentation((VERSION_1 / name).read_bytes(), path) == ROOTS[name]
    if path.is_dir():
        (path / "stray").touch()
        assert causes(samerun.verify(path, seal=VERSION_1 / name)) == ([] if "dcp" in name else ["unexpected"])
        (path / "stray").unlink()
    flip(file, file.stat().st_size - 1)
    assert samerun.verify(path, seal=VERSION_1 / name).findings[0].keys == [key]


def root_by_the_documentation(seal, path):
    """A reader that shares no code with ours."""
    line, rest = seal.split(b"\n", 1)
    magic, version, root, length = line.decode("ascii").split(" ")
    algorithm, head, body = root.split(":")[0], json.loads(rest[: int(length)]), rest[int(length) :]
    new = {"xxh3": xxhash.xxh3_128, "blake3": blake3.blake3, "sha256": hashlib.sha256}[algorithm]
    assert (magic, version, root) == ("samerun-seal", "1", f"{algorithm}:{new(rest[: int(length)]).hexdigest()}")
    assert head["pages"] == [new(body[at : at + 65536]).hexdigest() for at in range(0, len(body), 65536)]
    body = io.BytesIO(body)
    for entry in head["files"]:
        data, start = (path / entry["name"]).read_bytes(), 0
        for _ in range(entry["blocks"]):
            end = int.from_bytes(body.read(8), "little")
            digest = new(data[start:end]).digest()
            assert 0 < end - start <= MIB and body.read(len(digest)) == digest
            start = end
        assert start == entry["size"] == len(data)
        labels = json.loads(zlib.decompress(body.read(entry["labels"]))) if entry["labels"] else []
        assert all(len(label) == 6 and label[0] + label[1] <= len(data) for label in labels)
    assert not body.read()
    return root


@pytest.mark.parametrize("write", samples.WRITERS)
def test_what_we_write_is_as_documented(tmp_path, write):
    root = samerun.seal(path := write(tmp_path, state())).root
    assert root_by_the_documentation(seal_of(path).read_bytes(), path) == root


def test_a_seal_written_from_the_documentation_verifies(tmp_path):
    (tmp_path / "blob").write_bytes(b"0123")
    seal_of(tmp_path).write_bytes(signed(*parts(b"0123", labels=zlib.compress(b'[[0,4,"w",[2,0],[2,2],true]]'))))
    assert samerun.verify(tmp_path)
    (tmp_path / "blob").write_bytes(b"01")
    assert "w[3:4, 0:2]" in samerun.verify(tmp_path).findings[0].message


def test_a_damaged_seal_is_never_a_pass(tmp_path):
    path = samples.torch_zip(tmp_path, state())
    samerun.seal(path)
    data = seal_of(path).read_bytes()
    for offset in range(len(data)):
        with flipped(seal_of(path), offset, 1 << offset % 8):
            assert not samerun.verify(path, quick=offset % 2 == 0)
    for damaged in (b"", data[:50], data[:-1], data + b"\0", bytes(len(data))):
        seal_of(path).write_bytes(damaged)
        report = samerun.verify(path)
        assert report.verdict == "fail" and "the seal is damaged" in report.findings[0].message
        assert not samerun.validate(path, [(0, 1)])


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    path = samples.torch_zip(tmp_path, state())
    seal_of(path).write_bytes(b"samerun-seal 2 anything")
    for report in (samerun.verify(path), samerun.seal(path), samerun.verify(tmp_path), samerun.seal(tmp_path)):
        assert (report.verdict, report.findings[0].fix) == ("inconclusive", "Upgrade samerun.")
    assert not samerun.validate(path)
    with pytest.raises(samerun.SamerunError, match="version 2"):
        samerun.torch.load(path)


@pytest.mark.parametrize("name", ["../blob", "/etc/passwd", "a/../../blob", "a//b", "./blob", ".."])
def test_a_path_outside_is_refused(tmp_path, name, monkeypatch):
    (folder := tmp_path / "checkpoint").mkdir()
    (tmp_path / "blob").write_bytes(b"data")
    seal_of(folder).write_bytes(signed(*parts(b"data", name)))
    reads = count_reads(monkeypatch)
    report = samerun.verify(folder)
    assert report.verdict == "inconclusive" and "outside the checkpoint" in report.summary
    assert bytes_read(reads) == 0


def test_a_range_check_reads_little_of_a_terabyte_s_seal(tmp_path, monkeypatch):
    blocks, digest = 1 << 20, hashlib.sha256(bytes(MIB)).digest()
    with open(tmp_path / "blob", "wb") as file:
        file.truncate(blocks * MIB)
    table = b"".join(table_row(end, digest) for end in range(MIB, (blocks + 1) * MIB, MIB))
    data, _ = encode({"blob": FileRecord(blocks * MIB, "other", table, b"")}, "sha256", exhaustive=True)
    seal_of(tmp_path).write_bytes(data)
    assert len(data) < 0.0002 * blocks * MIB
    reads = count_reads(monkeypatch)
    assert samerun.validate(tmp_path / "blob", [(777_777 * MIB + 5, MIB)])
    assert bytes_read(reads) == 2 * MIB and bytes_read(reads, of_seals=True) < len(data) / 40
    flip(seal_of(tmp_path), len(data) - len(table) + 777_777 * 40 + 20)
    report = samerun.verify(tmp_path, range=("blob", 777_777 * MIB, 1))
    assert report.verdict == "fail" and "the seal is damaged" in report.findings[0].message
    assert causes(samerun.verify(tmp_path, quick=True))[0] == "corrupt"


def test_labels_past_the_limit_are_left_out_and_refused(tmp_path, monkeypatch):
    labels = [Label(0, 4, f"w{i}") for i in range(100)]
    (tmp_path / "blob").write_bytes(b"0123")
    seal_of(tmp_path).write_bytes(signed(*parts(b"0123", labels=pack_labels(labels))))
    monkeypatch.setattr("samerun.seals.manifest._MOST_JSON_COMMAS", 100)
    assert pack_labels(labels) == b""
    assert causes(samerun.verify(tmp_path, only="w1")) == ["unreadable"]


def test_only_reads_all_of_a_file_whose_labels_were_left_out(tmp_path, monkeypatch):
    save_file({"w": torch.ones(4)}, tmp_path / "a.safetensors")
    save_file({f"w{i}": torch.ones(4) for i in range(100)}, many := tmp_path / "b.safetensors")
    monkeypatch.setattr("samerun.seals.manifest._MOST_JSON_COMMAS", 100)
    assert samerun.seal(tmp_path) and samerun.verify(tmp_path, only="*")
    flip(many, many.stat().st_size - 1)
    assert causes(samerun.verify(tmp_path, only="*")) == ["corrupt"]


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 5])):
        at = generator.randrange(len(data) or 1)
        new = [b"", b"0", b"-1", b"9" * 25, b"null", b"[]", b"1e9", b'""', b"[" * 3000, generator.randbytes(1)]
        data[at : at + generator.choice([0, 1, 1, 4])] = generator.choice(new)
    return bytes(data)


def test_mutated_seals_with_right_digests_give_a_report_and_no_false_pass(tmp_path):
    """The file differs from what was sealed, in its last byte."""
    generator, labels = random.Random(4), b'[[0,4,"w",[0,0],[2,2],true],[4,4,"v",null,null,false]]'
    (tmp_path / "blob").write_bytes(b"01234567")
    for _ in range(1500):
        part = generator.randrange(4)
        head, body = parts(b"0123456!", labels=zlib.compress(mutated(labels, generator) if part == 0 else labels))
        seal = signed(head, mutated(body, generator) if part == 1 else body)
        if part == 2:
            seal = signed(mutated(seal.partition(b"\n")[2][: -len(body)], generator), body)
        seal_of(tmp_path).write_bytes(mutated(seal, generator) if part == 3 else seal)
        options = generator.choice([{}, {}, {"only": "*"}, {"range": "blob:7:1"}])
        report = samerun.verify(tmp_path, **options)
        assert not report and json.dumps(report.to_dict())
