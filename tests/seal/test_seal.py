import importlib
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import samerun
from tests.faults import snapshot
from tests.seal import samples
from tests.seal.samples import MIB, find, flip, seal_of, state
from tests.support import causes, cli, cli_json


@pytest.mark.parametrize("write", samples.WRITERS)
def test_a_seal_is_the_only_new_file_and_survives_a_move(tmp_path, write):
    (here := tmp_path / "here").mkdir()
    path = write(here, state())
    before = snapshot(here)
    report = samerun.seal(path)
    assert report.seal == str(seal_of(path))
    assert snapshot(here) == before | {str(seal_of(path).relative_to(here)): seal_of(path).read_bytes()}
    moved = shutil.copytree(here, tmp_path / "there", copy_function=shutil.copyfile) / path.name
    assert samerun.verify(moved, expect=report.root)
    assert samerun.seal(moved, force=True).root == report.root
    assert samerun.diff(moved, state(), tensors_only=True)


def test_loaders_are_not_disturbed(tmp_path):
    paths = [write(tmp_path, state()) for write in (samples.dcp_two, samples.torch_zip, samples.safetensors)]
    assert all(map(samerun.seal, paths))
    loaded = {key: torch.zeros(4, 3) for key in state()}
    dcp.load(loaded, checkpoint_id=paths[0], no_dist=True)
    for other in (loaded, torch.load(paths[1]), load_file(paths[2])):
        torch.testing.assert_close(other, state(), rtol=0, atol=0)


def test_any_bytes_can_be_sealed(tmp_path):
    (tmp_path / "deep" / "er").mkdir(parents=True)
    contents = {"empty": b"", "deep/er/blob": os.urandom(MIB + 1), ".hidden": b"x", os.fsdecode(b"caf\xe9 \n"): b"y"}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    report = samerun.seal(tmp_path)
    assert report and report.files == 4 and "whether the save finished" in report.not_covered[0]
    assert samerun.verify(tmp_path)
    flip(tmp_path / "deep/er/blob", MIB)
    [finding] = samerun.verify(tmp_path).findings
    assert (finding.file, finding.offset, finding.length, finding.keys) == ("deep/er/blob", MIB, 1, [])


@pytest.mark.parametrize("write", samples.WRITERS)
def test_a_cut_checkpoint_is_refused_even_by_force(tmp_path, write):
    path = write(tmp_path, state())
    file, offset = find(path, state()["optim.m"][3])
    os.truncate(file, offset)
    report = samerun.seal(path, force=True)
    assert (report.verdict, causes(report)) == ("fail", ["truncated"])
    assert not seal_of(path).exists()


@pytest.mark.parametrize("write", samples.WITH_CRCS)
@pytest.mark.parametrize("rows", [4, 400_000])
def test_a_failed_crc_is_refused(tmp_path, write, rows):
    tensors = state(rows)
    path = write(tmp_path, tensors)
    flip(*find(path, tensors["model.b"][-1]))
    [finding] = samerun.seal(path).findings
    assert (finding.cause, finding.keys) == ("corrupt", ["model.b"])
    assert not seal_of(path).exists()


@pytest.mark.parametrize("alone", [True, False])
def test_a_file_that_is_not_what_its_suffix_says_needs_force(tmp_path, alone):
    samples.torch_zip(tmp_path, state())
    (tmp_path / "optimizer.pt").write_bytes(b"bytes of some other kind")
    path = tmp_path / "optimizer.pt" if alone else tmp_path
    assert causes(samerun.verify(path)) == causes(samerun.seal(path)) == ["corrupt"]
    assert samerun.seal(path, force=True) and samerun.verify(path) and samerun.verify(path, quick=True)
    (tmp_path / "optimizer.pt").write_bytes(bytes(1000))
    assert samerun.seal(path, force=True).verdict == "fail"


def test_a_file_that_is_still_growing_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module("samerun.checks.seal"), "QUIET_SECONDS", 60)
    (tmp_path / "blob").write_bytes(b"first")
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds > 30 and (tmp_path / "blob").write_bytes(b"first, more"))
    assert samerun.seal(tmp_path).verdict == "inconclusive"
    os.utime(tmp_path / "blob", (time.time() - 1,) * 2)
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds > 30 and samples.overwrite(tmp_path / "blob", 0, b"F"))
    assert "changed" in samerun.seal(tmp_path).summary
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds > 30 and (tmp_path / "late").write_bytes(b"new"))
    assert "still being written" in samerun.seal(tmp_path).summary
    assert not seal_of(tmp_path).exists()


def test_a_seal_that_no_longer_matches_needs_force(tmp_path):
    path = samples.safetensors(tmp_path, state())
    first = samerun.seal(path)
    assert "already sealed" in samerun.seal(path).summary
    old = seal_of(path).read_bytes()
    flip(*find(path, state()["model.a"]))
    for algorithm in ("xxh3", "sha256"):
        refusal = samerun.seal(path, algorithm=algorithm)
        assert refusal.verdict == "fail" and "--force" in refusal.findings[0].fix
    assert seal_of(path).read_bytes() == old
    assert samerun.seal(path, force=True).root != first.root
    assert samerun.verify(path)


def test_a_damaged_seal_or_a_part_s_seal_also_needs_force(tmp_path):
    path = samples.safetensors(tmp_path, state())
    samerun.seal(path)
    flip(seal_of(path), 100)
    assert samerun.seal(path).verdict == "fail"
    assert samerun.seal(path, force=True)
    flip(*find(path, state()["model.a"]))
    assert samerun.seal(tmp_path).verdict == "fail"


@pytest.mark.parametrize("algorithm", ["blake3", "sha256"])
def test_the_root_digest_pins_the_contents(tmp_path, algorithm):
    path = samples.hf_shards(tmp_path, state())
    samerun.seal(path)
    root = samerun.seal(path, algorithm=algorithm).root
    assert root.startswith(algorithm)
    assert samerun.verify(path, expect=root) and samerun.verify(path, expect=root.partition(":")[2].upper())
    flip(*find(path, state()["model.a"]))
    samerun.seal(path, algorithm=algorithm, force=True)
    assert samerun.verify(path)
    assert causes(samerun.verify(path, expect=root)) == ["corrupt"]
    seal_of(path).unlink()
    assert causes(samerun.verify(path, expect=root, quick=True)) == ["missing"]
    assert causes(samerun.verify(path, expect="")) == ["usage"]


def test_a_seal_can_be_kept_elsewhere(tmp_path):
    path, kept = samples.hf_shards(tmp_path, state()), tmp_path / "kept"
    before = snapshot(path)
    assert samerun.seal(path, output=kept) and snapshot(path) == before
    assert samerun.verify(path, seal=kept)
    assert samerun.verify(path, seal=tmp_path / "nothing").verdict == "inconclusive"
    file, offset = find(path, state()["model.b"])
    assert samerun.verify(file, seal=kept)
    flip(file, offset)
    assert causes(samerun.verify(path, seal=kept)) == causes(samerun.verify(file, seal=kept)) == ["corrupt"]
    assert samerun.seal(path, output=kept).verdict == "fail"


def test_output_never_replaces_a_file_of_the_user_s(tmp_path):
    path = samples.hf_shards(tmp_path, state())
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for output in (tmp_path / "notes.txt", path, path / "inside", samples.files_of(path)[0]):
        assert causes(samerun.seal(path, output=output, force=True)) == ["usage"]
    assert snapshot(tmp_path) == before


def test_nothing_to_seal(tmp_path):
    assert samerun.seal(tmp_path).verdict == samerun.seal(tmp_path / "absent").verdict == "inconclusive"
    (tmp_path / "link").symlink_to("nowhere")
    assert samerun.seal(tmp_path).verdict == "inconclusive"
    assert causes(samerun.seal(tmp_path, algorithm="md5")) == ["usage"]


def test_an_index_that_leads_outside_is_refused(tmp_path):
    path = samples.hf_shards(tmp_path, state())
    samples.safetensors(tmp_path, state())
    (path / "model.safetensors.index.json").write_text('{"weight_map": {"model.a": "../model.safetensors"}}')
    for report in (samerun.seal(path), samerun.verify(path, quick=True)):
        assert report.verdict == "inconclusive" and "outside the checkpoint" in str(report)


def test_links_as_in_a_hugging_face_cache(tmp_path):
    blobs = samples.hf_shards(tmp_path, state())
    (snapshot_folder := tmp_path / "snapshot").mkdir()
    for file in blobs.iterdir():
        (snapshot_folder / file.name).symlink_to(file)
    assert samerun.seal(snapshot_folder) and samerun.verify(snapshot_folder)
    flip(*find(blobs, state()["model.a"]))
    assert causes(samerun.verify(snapshot_folder)) == ["corrupt"]


def test_two_seals_at_once(tmp_path):
    path, together = samples.dcp_two(tmp_path, state()), threading.Barrier(2)

    def seal(algorithm):
        together.wait()
        return samerun.seal(path, algorithm=algorithm)

    for _ in range(10):
        seal_of(path).unlink(missing_ok=True)
        with ThreadPoolExecutor(2) as pool:
            reports = list(pool.map(seal, ["xxh3", "blake3"]))
        assert "fail" not in [report.verdict for report in reports]
        assert samerun.verify(path).root in [report.root for report in reports if report]


def test_the_commands(tmp_path):
    path = samples.safetensors(tmp_path, state())
    sealed = cli("seal", path, "--algorithm", "blake3")
    root = next(word for word in sealed.stdout.split() if word.startswith("blake3:"))
    assert sealed.returncode == 0 and cli("verify", path, "--expect", root, "-v").returncode == 0
    file, offset = find(path, state()["model.b"])
    flip(file, offset)
    status, report = cli_json("verify", path, "--range", f"{file.name}:{offset}:1", "--only", "optim.*")
    [finding] = report["findings"]
    assert (status, finding["cause"], finding["keys"], finding["offset"]) == (1, "corrupt", ["model.b"], offset)


@pytest.mark.parametrize("rows", [4, 400_000])
def test_sealing_does_not_hide_items_that_differ_from_the_metadata(tmp_path, rows):
    """The items have the same length and right CRCs."""
    path = samples.dcp_one(tmp_path, state(rows, 3))
    metadata = (path / ".metadata").read_bytes()
    samples.dcp_one(tmp_path, state(3, rows))
    (path / ".metadata").write_bytes(metadata)
    for report in (samerun.verify(path), samerun.seal(path)):
        assert report.verdict == "fail" and "the metadata says" in report.findings[0].message


def test_sealing_again_keeps_the_algorithm_and_so_the_pinned_root(tmp_path):
    path = samples.torch_zip(tmp_path, state())
    root = samerun.seal(path, algorithm="sha256").root
    assert samerun.seal(path).root == root
    assert samerun.seal(path, algorithm="xxh3").algorithm == "xxh3"
