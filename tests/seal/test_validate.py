import os
import shutil

import pytest
from torch.distributed.checkpoint._extension import ZStandard

import samerun
from tests.seal import samples
from tests.seal.samples import bytes_read, count_reads, find, flip, flipped, overwrite, state


def specs_of(path):
    return {key: (offset, length) for key, _, offset, length in samples.items_of(path)}


@pytest.fixture(params=["sealed", "unsealed", "without metadata"])
def data_file(request, tmp_path):
    path = samples.dcp_one(tmp_path, state())
    specs = specs_of(path)
    if request.param == "sealed":
        samerun.seal(path)
    elif request.param == "without metadata":
        (path / ".metadata").unlink()
    return path / "__0_0.distcp", specs


def test_just_the_ranges_are_checked(data_file, caplog):
    file, specs = data_file
    assert samerun.validate(file) is samerun.validate(str(file), list(specs.values())) is True
    assert not samples.logged(caplog)
    _, offset = find(file, state()["model.b"])
    flip(file, offset)
    assert samerun.validate(file, [specs["model.a"], specs["optim.m"], (0, 10)]) is True
    for asked in (None, [], [specs["model.b"]], [(offset, 1)], [(0, file.stat().st_size)]):
        assert samerun.validate(file, asked) is False
    assert not samerun.validate(file, [specs["model.b"]])
    message = caplog.records[-1].message
    assert file.name in message and "header" not in message
    assert ("model.b" in message) == file.with_name(".metadata").exists()


def test_a_wiped_item(data_file):
    file, specs = data_file
    offset, length = specs["model.b"]
    overwrite(file, offset, bytes(length))
    assert not samerun.validate(file, [specs["model.b"]]) and not samerun.validate(file)
    assert samerun.validate(file, [specs["model.a"], specs["optim.m"]])


def test_ranges_past_the_end(data_file):
    file, specs = data_file
    size = file.stat().st_size
    for spec in ((size, 1), (size - 1, 2), (size + 1, 0), (-1, 5), (5, -1)):
        assert samerun.validate(file, [specs["model.a"], spec]) is False
    os.truncate(file, size - 1)
    assert samerun.validate(file, [specs["model.a"]])
    assert not samerun.validate(file, [specs["optim.m"]]) and not samerun.validate(file)
    file.unlink()
    assert not samerun.validate(file, [specs["model.a"]])


@pytest.mark.parametrize("seal", [True, False])
def test_little_else_is_read(tmp_path, seal, monkeypatch):
    path = samples.dcp_one(tmp_path, state(300_000))
    spec = specs_of(path)["model.b"]
    assert not seal or samerun.seal(path)
    reads = count_reads(monkeypatch)
    assert samerun.validate(path / "__0_0.distcp", [spec])
    assert spec[1] * 0.99 < bytes_read(reads) <= spec[1] + (0 if seal else 8192)


def test_compressed_items(tmp_path):
    path = samples.dcp_one(tmp_path, state(300), _extensions=[ZStandard()])
    file, specs = path / "__0_0.distcp", specs_of(path)
    flip(file, specs["model.b"][0] + 2000)
    assert samerun.validate(file, [specs["model.a"]]) and not samerun.validate(file, [specs["model.b"]])


def test_metadata_downloaded_alone(tmp_path, caplog, monkeypatch):
    path = samples.dcp_one(tmp_path, state())
    samerun.seal(path)
    (download := tmp_path / "download").mkdir()
    file = download / ".metadata"
    shutil.copy(path / ".metadata", file)
    assert samerun.validate(file) and samples.logged(caplog) == ["WARNING"]
    with monkeypatch.context() as patch:
        patch.setenv("SAMERUN_REQUIRE_SEAL", "1")
        assert not samerun.validate(file)
        shutil.copy(path / ".samerun-seal", download)
        assert samerun.validate(file)
    (download / ".samerun-seal").unlink()
    for size in (file.stat().st_size - 1, 100, 0):
        os.truncate(file, size)
        assert not samerun.validate(file)


@pytest.mark.parametrize("write", [samples.torch_zip, samples.safetensors])
def test_whole_files(tmp_path, write):
    path = write(tmp_path, state())
    assert samerun.validate(path)
    with flipped(*find(path, state()["model.a"])):
        assert samerun.validate(path) == (write is samples.safetensors)
    with flipped(path, 1):
        assert not samerun.validate(path)
    os.truncate(path, path.stat().st_size - 1)
    assert not samerun.validate(path)


def test_an_empty_folder_is_not_valid(tmp_path):
    assert not samerun.validate(tmp_path)
