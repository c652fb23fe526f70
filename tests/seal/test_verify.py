import os
import pickle
import subprocess
import sys

import pytest
import torch

import samerun
from samerun.core.checkpoint import Guard
from samerun.formats.base import zip_frames
from samerun.formats.guards import check_guard
from samerun.storage.local import LocalStore
from samerun.storage.memory import MemoryStore
from tests.seal import samples
from tests.seal.samples import MIB, bytes_read, count_reads, files_of, find, flip, flipped, overwrite, seal_of, state
from tests.support import causes


def sealed(write, folder, tensors=None):
    path = write(folder, tensors or state())
    assert samerun.seal(path)
    return path


def owners(path, tensors):
    """For each byte of a tensor, its key. In DCP, a tensor's bytes are its whole items."""
    if (path / ".metadata").exists():
        places = samples.items_of(path)
    else:
        places = [(key, *find(path, tensor), tensor.nbytes) for key, tensor in tensors.items()]
    return {(file, at): key for key, file, offset, length in places for at in range(offset, offset + length)}


@pytest.mark.parametrize("write", samples.WRITERS)
@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_a_flip_of_any_byte_is_caught_and_named(tmp_path, write, stride):
    path = sealed(write, tmp_path)
    keys = owners(path, state())
    for file in files_of(path):
        for offset in range(0, file.stat().st_size, stride if file.stat().st_size > 400 else 1):
            with flipped(file, offset, 1 << offset % 8):
                report = samerun.verify(path)
            [finding] = report.findings
            assert (report.verdict, finding.cause, finding.file) == ("fail", "corrupt", file.name)
            assert finding.offset <= offset < finding.offset + finding.length
            key = keys.get((file, offset))
            assert (finding.keys, finding.details["header"]) == (([key], False) if key else ([], True))
            assert (key or "the header") in finding.message
    assert samerun.verify(path)


def test_all_damage_is_reported_with_its_kind(tmp_path):
    tensors = {f"w{i}": tensor for i, tensor in enumerate(torch.randn(5, 100, 8).clone().unbind())}
    path = sealed(samples.hf_shards, tmp_path, {key: tensor.clone() for key, tensor in tensors.items()})
    places = {key: find(path, tensor) for key, tensor in tensors.items()}
    overwrite(places["w0"][0], places["w0"][1] + 640, bytes(512))
    os.truncate(places["w1"][0], places["w1"][1] + 50 * 32)
    places["w2"][0].unlink()
    overwrite(places["w3"][0], places["w3"][0].stat().st_size, b"more")
    (path / "stray.txt").write_text("hello")
    report = samerun.verify(path)
    found = {finding.file: finding for finding in report.findings}
    zeroed, cut, gone, grown = (found[places[f"w{i}"][0].name] for i in range(4))
    assert (zeroed.cause, zeroed.keys, "zeros" in zeroed.message) == ("corrupt", ["w0"], True)
    assert 512 <= zeroed.details["zeros"] <= 514
    assert (cut.cause, cut.details["slices"]) == ("truncated", [{"key": "w1", "start": [50, 0], "shape": [50, 8]}])
    assert (gone.cause, gone.keys) == ("missing", ["w2"])
    assert (grown.cause, grown.length, found["stray.txt"].cause) == ("unexpected", 4, "unexpected")
    assert len(report.findings) == 5
    assert [file["name"] for file in report.files if file["status"] == "damaged"] == sorted(found)


def test_damage_in_a_large_tensor_is_narrowed_to_rows(tmp_path):
    tensors = {"w": torch.randn(4096, 256), "zeros": torch.zeros(1000)}
    path = sealed(samples.torch_zip, tmp_path, tensors)
    file, offset = find(path, tensors["w"][:2])
    overwrite(file, offset + 2 * MIB - 4096, bytes(8192))
    flip(file, file.read_bytes().rfind(bytes(3900)) + 100)
    rows, zeros = samerun.verify(path).findings
    assert (rows.offset, rows.length) == (offset + MIB, 2 * MIB) and "w[1024:3072, 0:256]" in rows.message
    assert 8192 <= rows.details["zeros"] < 8200
    assert (zeros.keys, zeros.details["zeros"]) == (["zeros"], 0)


def test_tied_tensors_are_both_named(tmp_path):
    weight = state()["model.a"]
    path = sealed(samples.torch_zip, tmp_path, {"embed": weight, "head": weight, "last_row": weight[3]})
    flip(*find(path, weight))
    assert sorted(samerun.verify(path).findings[0].keys) == ["embed", "head"]


@pytest.mark.parametrize("seal", [True, False])
def test_a_plain_value_in_dcp_is_named(tmp_path, seal):
    path = samples.dcp_one(tmp_path, state() | {"optim": {"name": "a rather good optimizer"}})
    assert not seal or samerun.seal(path)
    file = path / "__0_0.distcp"
    flip(file, file.read_bytes().find(b"rather"))
    assert [finding.keys for finding in samerun.verify(path).findings] == [["optim.name"]]
    assert samerun.verify(path, only="model.*")


def test_a_sealed_file_that_is_gone_is_missing(tmp_path):
    path = sealed(samples.safetensors, tmp_path)
    path.unlink()
    [finding] = samerun.verify(path).findings
    assert (finding.cause, finding.keys) == ("missing", list(state()))
    assert causes(samerun.verify(tmp_path / "never")) == ["unreadable"]
    assert causes(samerun.verify(seal_of(path))) == ["usage"]


def test_a_folder_misses_a_file_that_left_its_seal_unless_it_was_pruned(tmp_path):
    for name in ("step-9.pt", "step-10.pt", "vocabulary.pt"):
        assert samerun.seal(samples.torch_zip(tmp_path, state()).rename(tmp_path / name))
    (tmp_path / "step-9.pt").unlink()
    assert (report := samerun.verify(tmp_path)) and causes(report) == ["missing"]
    (tmp_path / "vocabulary.pt").unlink()
    report = samerun.verify(tmp_path)
    assert (report.verdict, report.findings[0].file) == ("fail", "vocabulary.pt")
    seal_of(tmp_path / "vocabulary.pt").unlink()
    assert samerun.verify(tmp_path)


@pytest.mark.parametrize(
    ("gone", "left", "verdict"),
    [
        ("rank0.pt", "rank1.pt", "fail"),
        ("consolidated.00.pth", "consolidated.01.pth", "fail"),
        ("rng_state_0.pth", "rng_state_1.pth", "fail"),
        ("ep1-ba9-rank0.pt", "ep1-ba9-rank1.pt", "fail"),
        ("ep1-ba9-rank0.pt", "ep2-ba18-rank0.pt", "pass"),
        ("loss=0.50-epoch=1.ckpt", "loss=0.30-epoch=2.ckpt", "pass"),
        ("loss=0.30-epoch=2.ckpt", "loss=0.50-epoch=1.ckpt", "fail"),
    ],
)
def test_only_a_later_save_explains_a_file_that_is_gone(tmp_path, gone, left, verdict):
    for name in (gone, left):
        assert samerun.seal(samples.torch_zip(tmp_path, state()).rename(tmp_path / name))
    (tmp_path / gone).unlink()
    assert samerun.verify(tmp_path).verdict == verdict


def test_a_part_answers_to_its_folder_s_seal_and_a_folder_to_its_parts(tmp_path):
    paths = [samples.hf_shards(tmp_path, state()), samples.safetensors(tmp_path, state(5))]
    samerun.seal(tmp_path)
    assert all(samerun.verify(path, require_seal=True) for path in [*paths, *files_of(paths[0])])
    seal_of(tmp_path).unlink()
    samerun.seal(paths[0])
    assert samerun.verify(tmp_path).verdict == "inconclusive"
    assert causes(samerun.verify(tmp_path, require_seal=True)) == ["missing"]
    samerun.seal(paths[1])
    assert samerun.verify(tmp_path, require_seal=True)
    flip(*find(paths[0], state()["model.b"]))
    (paths[0] / "stray").write_text("hello")
    assert sorted(causes(samerun.verify(tmp_path))) == ["corrupt", "unexpected"]


def test_the_damaged_seal_of_a_part_is_never_a_pass(tmp_path):
    flip(seal_of(sealed(samples.torch_zip, tmp_path)), 100)
    [finding] = samerun.verify(tmp_path).findings
    assert (finding.cause, finding.file) == ("corrupt", ".model.pt.samerun-seal")


def test_a_read_that_goes_wrong_once_is_not_damage(tmp_path, monkeypatch):
    path, real, lies = sealed(samples.safetensors, tmp_path), LocalStore.read_into, [1]

    def read_into(self, name, offset, buffer):
        real(self, name, offset, buffer)
        if name == path.name and lies:
            buffer[0] ^= lies.pop()

    monkeypatch.setattr(LocalStore, "read_into", read_into)
    assert causes(samerun.verify(path)) == ["unreadable"]


def test_a_sealed_checkpoint_needs_neither_numpy_nor_torch(tmp_path):
    code = "import samerun, sys; assert samerun.verify(sys.argv[1]); assert not {'numpy', 'torch'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, sealed(samples.dcp_two, tmp_path)]).returncode == 0


class TestPartly:
    @pytest.mark.parametrize("write", [samples.safetensors, samples.torch_zip])
    def test_a_range_reads_its_blocks_alone(self, tmp_path, write, monkeypatch):
        path = sealed(write, tmp_path, tensors := state(MIB, 1))
        file, start = find(path, tensors["model.b"][:8])
        flip(file, start + 3 * MIB)
        reads = count_reads(monkeypatch)
        assert samerun.verify(path, range=[f"{file.name}:{start + MIB - 1}:2", (file.name, start + MIB, 100)])
        assert bytes_read(reads) == 2 * MIB
        assert samerun.verify(path, range=(file.name, start, 3 * MIB))
        assert causes(samerun.verify(path, range=f"{file}:{start}:{3 * MIB + 1}")) == ["corrupt"]

    @pytest.mark.parametrize("write", samples.WRITERS)
    @pytest.mark.parametrize("seal", [True, False])
    def test_only_sees_its_tensors_alone(self, tmp_path, write, seal):
        path = sealed(write, tmp_path) if seal else write(tmp_path, state())
        good, bad = ("pass", "fail") if seal or write in samples.WITH_CRCS else ("inconclusive", "inconclusive")
        flip(*find(path, state()["optim.m"][0]))
        assert samerun.verify(path, only="model.*").verdict == good
        assert samerun.verify(path, only=["model.a", "optim"]).verdict == bad
        assert causes(samerun.verify(path, only=["model.*", "nothing"])) == ["usage"]

    @pytest.mark.parametrize("write", [samples.safetensors, samples.dcp_one])
    def test_only_checks_the_header_and_minds_what_is_cut_off(self, tmp_path, write):
        path = sealed(write, tmp_path)
        with flipped(files_of(path)[0], 20):
            assert causes(samerun.verify(path, only="model.a")) == ["corrupt"]
        file, offset = find(path, state()["optim.m"])
        os.truncate(file, offset + 4)
        assert samerun.verify(path, only="model.*")
        assert causes(samerun.verify(path, only="optim.*")) == ["truncated"]

    def test_without_a_seal_a_cut_elsewhere_is_a_warning(self, tmp_path):
        path = samples.dcp_one(tmp_path, state())
        os.truncate(*find(path, state()["optim.m"]))
        report = samerun.verify(path, only="model.*")
        assert report and causes(report) == ["truncated"]
        assert samerun.verify(path, only="optim.*").verdict == samerun.verify(path, only="nothing").verdict == "fail"

    @pytest.mark.parametrize("bad", ["nonsense", "f:1", "f:-1:5", "absent:0:1", "../x:0:1", "{}:0:0", "{}:0:99999", 7])
    def test_bad_ranges(self, tmp_path, bad):
        path = sealed(samples.dcp_one, tmp_path)
        option = bad.format("__0_0.distcp") if isinstance(bad, str) else bad
        assert causes(samerun.verify(path, range=[option])) == ["usage"]

    def test_a_range_of_a_missing_or_unlisted_file(self, tmp_path):
        path = sealed(samples.dcp_one, tmp_path)
        (path / "__0_0.distcp").rename(path / "other")
        assert causes(samerun.verify(path, range="__0_0.distcp:0:1")) == ["missing"]
        assert causes(samerun.verify(path, range="other:0:1")) == ["unexpected"]

    @pytest.mark.parametrize("write", samples.WRITERS)
    @pytest.mark.parametrize("seal", [True, False])
    def test_quick_checks_structure_alone(self, tmp_path, write, seal):
        path = sealed(write, tmp_path) if seal else write(tmp_path, state())
        file, offset = find(path, state()["optim.m"][3])
        flip(file, offset)
        report = samerun.verify(path, quick=True)
        assert report and report.bytes == 0 and "--quick" in report.not_covered[0]
        os.truncate(file, offset)
        assert causes(samerun.verify(path, quick=True)) == ["truncated"]


class TestUnsealed:
    @pytest.mark.parametrize("write", samples.WITH_CRCS)
    @pytest.mark.parametrize("rows", [4, 400_000])
    def test_crcs_name_the_tensor(self, tmp_path, write, rows):
        path = write(tmp_path, tensors := state(rows))
        assert samerun.verify(path)
        assert causes(samerun.verify(path, require_seal=True)) == ["missing"]
        for key, tensor in tensors.items():
            with flipped(*find(path, tensor[-1])):
                [finding] = samerun.verify(path).findings
            assert (finding.cause, finding.keys) == ("corrupt", [key])

    @pytest.mark.parametrize("write", samples.WITHOUT_CRCS)
    def test_without_checksums_it_is_inconclusive(self, tmp_path, write):
        report = samerun.verify(write(tmp_path, state()))
        assert (report.verdict, causes(report)) == ("inconclusive", ["unchecked"])
        assert sorted(report.findings[0].keys) == list(state())

    @pytest.mark.parametrize("rows", [4, 400_000])
    def test_dcp_items_with_zero_crcs_are_healthy_and_unchecked(self, tmp_path, rows):
        torch.serialization.set_crc32_options(False)
        try:
            path = samples.dcp_one(tmp_path, state(rows))
        finally:
            torch.serialization.set_crc32_options(True)
        torch.save(state(), path / "with_crcs.pt")
        assert causes(samerun.verify(path)) == ["unchecked"]

    def test_one_unvouched_or_unknown_part_spoils_the_pass(self, tmp_path):
        samples.torch_zip(tmp_path, state())
        (tmp_path / "README").write_text("hello")
        report = samerun.verify(tmp_path)
        assert report and "README" in report.not_covered[0]
        (tmp_path / "weights.xyz").write_bytes(b"?" * 2 * MIB)
        assert causes(samerun.verify(tmp_path)) == ["unchecked"]
        samples.safetensors(tmp_path, state()).rename(tmp_path / "weights.xyz")
        assert causes(samerun.verify(tmp_path)) == ["unchecked"]

    def test_what_passes_loads_as_it_was_saved(self, tmp_path):
        """No CRC covers a zip's directory, and one bit there makes torch.load return uninitialised memory."""
        path = samples.torch_zip(tmp_path, weight := state()["model.a"])
        data = path.read_bytes()
        for offset in range(data.find(b"PK\x01\x02"), len(data)):
            with flipped(path, offset, 0xFF):
                assert not samerun.verify(path) or torch.equal(torch.load(path), weight)

    def test_a_run_of_zeros(self, tmp_path):
        path = samples.torch_zip(tmp_path, tensors := state(1000))
        overwrite(*find(path, tensors["model.b"][100]), bytes(4096))
        [finding] = samerun.verify(path).findings
        assert finding.details["zeros"] >= 4096
        overwrite(path, 0, bytes(path.stat().st_size))
        assert causes(samerun.verify(path)) == ["corrupt"]

    def test_missing_parts(self, tmp_path):
        shards, folder = samples.hf_shards(tmp_path, state()), samples.dcp_two(tmp_path, state())
        files_of(shards)[0].unlink()
        assert causes(samerun.verify(shards)) == ["missing"]
        (folder / "__1_0.distcp").unlink()
        [finding] = samerun.verify(folder).findings
        assert (finding.cause, finding.file, finding.keys) == ("missing", "__1_0.distcp", list(state()))
        (folder / ".metadata").unlink()
        assert causes(samerun.verify(folder)) == ["incomplete"]

    def test_pieces_must_cover_each_tensor_and_be_what_the_metadata_says(self, tmp_path):
        path = samples.dcp_two(tmp_path, state())
        metadata = pickle.loads((path / ".metadata").read_bytes())
        metadata.state_dict_metadata["model.a"].properties.dtype = torch.int32
        metadata.state_dict_metadata["model.b"].chunks.pop()
        (path / ".metadata").write_bytes(pickle.dumps(metadata))
        found = {(finding.cause, *finding.keys) for finding in samerun.verify(path).findings}
        assert found >= {("incomplete", "model.b"), ("corrupt", "model.a")}

    @pytest.mark.parametrize("quick", [True, False])
    def test_nothing_to_check_is_no_pass(self, tmp_path, quick):
        assert samerun.verify(tmp_path, quick=quick).verdict == "inconclusive"
        (tmp_path / "config.json").write_text("{}")
        for path in (tmp_path, tmp_path / "config.json"):
            assert samerun.verify(path, quick=quick).verdict == "inconclusive"


@pytest.mark.parametrize("text", ['{"args":{"model":"x"}}', '{"a":1}\n{"step":2}\n'])
@pytest.mark.parametrize("name", ["notes.json", "notes.jsonl"])
def test_json_with_a_brace_at_byte_8_is_no_damaged_safetensors_file(tmp_path, name, text):
    samples.torch_zip(tmp_path, state())
    (tmp_path / name).write_text(text)
    assert samerun.verify(tmp_path) and samerun.seal(tmp_path)


def test_old_metadata_beside_a_larger_new_save_shows_in_the_structure(tmp_path):
    path = samples.dcp_one(tmp_path, state(64))
    metadata = (path / ".metadata").read_bytes()
    assert samerun.verify(samples.dcp_one(tmp_path, state(80)), quick=True)
    (path / ".metadata").write_bytes(metadata)
    assert causes(samerun.verify(path, quick=True)) == ["incomplete"]


def test_a_range_past_the_end_of_a_whole_file_is_not_damage(tmp_path):
    path = samples.dcp_one(tmp_path, state())
    size = (path / "__0_0.distcp").stat().st_size
    assert samerun.verify(path, range=("__0_0.distcp", 0, size + 1)).verdict == "inconclusive"
    os.truncate(path / "__0_0.distcp", size - 1)
    assert samerun.verify(path, range=("__0_0.distcp", 0, size)).verdict == "fail"


def test_a_name_too_long_to_have_a_seal_beside_it(tmp_path):
    assert samerun.verify(samples.torch_zip(tmp_path, state()).rename(tmp_path / f"{'x' * 250}.pt"))


def test_an_item_like_one_seen_before_is_checked_as_strictly(tmp_path, monkeypatch):
    path = samples.dcp_one(tmp_path, state())
    _, file, offset, length = samples.items_of(path)[-1]
    guard, data = Guard("zip", "", 0, length), file.read_bytes()[offset : offset + length]

    def damage(data):
        return [str(error) for error in check_guard(MemoryStore("item", {"": data}), guard).damage]

    assert not damage(data) and zip_frames.is_sound(data)
    flips = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(length)]
    accepted = list(filter(zip_frames.is_sound, flips))  # padding and data descriptors, which no reader looks at
    monkeypatch.setattr(zip_frames, "is_sound", lambda data: False)
    assert 0 < len(accepted) < length // 10 and not any(map(damage, accepted))
