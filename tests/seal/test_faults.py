"""Storage that fails at each call in turn: the answer is right or inconclusive, and the user's files stay."""

import functools
import itertools
import os
import shutil
import subprocess
import sys

import pytest

import samerun
from tests.faults import FULL_DISK, IO_ERROR, NO_PERMISSION, each_failure, interrupt, snapshot
from tests.seal import samples
from tests.seal.samples import find, flip, seal_of, state

WRITERS = [samples.torch_zip, samples.hf_shards, samples.dcp_two]
FAULTS = [(IO_ERROR, False), (NO_PERMISSION, True)]


def verdicts(action, folder, **options):
    before = snapshot(folder)
    found = {report.verdict for report in each_failure(action, folder, **options)}
    assert snapshot(folder) == before
    return found


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("seal", [True, False])
@pytest.mark.parametrize(("fault", "for_good"), FAULTS)
def test_verify(tmp_path, write, seal, fault, for_good):
    path = write(tmp_path, state())
    assert not seal or samerun.seal(path)
    found = verdicts(lambda: samerun.verify(path), tmp_path, fault=fault, for_good=for_good)
    assert "inconclusive" in found and "fail" not in found
    flip(*find(path, state()["optim.m"][0]))
    assert "pass" not in verdicts(lambda: samerun.verify(path), tmp_path, fault=fault, for_good=for_good)


@pytest.mark.parametrize("damaged", [True, False])
def test_entries_that_are_checked_in_parts(tmp_path, damaged):
    path = samples.dcp_one(tmp_path, tensors := {"w": state(200_000)["model.a"]})
    if damaged:
        flip(*find(path, tensors["w"][-1]))
    assert ("pass" if damaged else "fail") not in verdicts(lambda: samerun.verify(path), tmp_path)
    reports = each_failure(lambda: samerun.seal(path), tmp_path, before=lambda: seal_of(path).unlink(missing_ok=True))
    assert ("pass" if damaged else "fail") not in {report.verdict for report in reports}


@pytest.mark.parametrize("seal", [True, False])
def test_validate(tmp_path, seal):
    path = samples.dcp_one(tmp_path, state())
    assert not seal or samerun.seal(path)
    _, file, *spec = samples.items_of(path)[0]
    flip(*find(path, state()["model.a"]))
    assert not any(each_failure(lambda: samerun.validate(file, [spec]), tmp_path))


@pytest.mark.parametrize(("fault", "for_good"), FAULTS)
def test_latest(tmp_path, fault, for_good):
    (run := tmp_path / "run").mkdir()
    for step in (1, 2, 3):
        samples.dcp_one(tmp_path, state()).rename(run / f"step-{step}")
    samerun.seal(run / "step-2")
    flip(*find(run / "step-3", state()["model.a"]))
    for report in each_failure(lambda: samerun.latest(run), tmp_path, fault=fault, for_good=for_good):
        assert report.verdict == "inconclusive" or report.step == 2


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(("fault", "for_good"), [*FAULTS, (FULL_DISK, True), (interrupt, False)])
def test_seal(tmp_path, write, fault, for_good):
    path = write(tmp_path, state())
    samerun.seal(path, algorithm="sha256")
    old = seal_of(path).read_bytes()
    samerun.seal(path)
    new, files = seal_of(path).read_bytes(), snapshot(tmp_path)
    restore = lambda: seal_of(path).write_bytes(old)  # noqa: E731
    for result in each_failure(lambda: samerun.seal(path), tmp_path, fault=fault, for_good=for_good, before=restore):
        now = seal_of(path).read_bytes()
        if isinstance(result, KeyboardInterrupt):
            assert now in (old, new)
        else:
            assert (result.verdict, now) in (("pass", new), ("inconclusive", old))
    left = snapshot(tmp_path)
    assert files.items() <= left.items() and (for_good or left == files)
    assert samerun.verify(path)


def test_a_failed_read_does_not_let_a_stale_seal_stand_or_go(tmp_path):
    path = samples.safetensors(tmp_path, state())
    samerun.seal(path)
    flip(*find(path, state()["model.b"]))
    for algorithm in ("xxh3", "blake3"):
        assert "pass" not in verdicts(functools.partial(samerun.seal, path, algorithm=algorithm), tmp_path)


def shrink(file):
    os.truncate(file, file.stat().st_size // 2)


def replace(file):
    shutil.copy(file, copy := file.with_name("copy"))
    flip(copy, file.stat().st_size - 1)
    os.utime(copy, (1, 1))
    os.replace(copy, file)


@pytest.mark.parametrize("change", [shrink, replace, os.unlink])
def test_a_file_that_changes_under_us(tmp_path, change):
    """A pass is right only if the change came after our last look at the file."""
    path = samples.hf_shards(tmp_path, state())
    file = samples.files_of(path)[0]
    data, root = file.read_bytes(), samerun.seal(path).root

    def outcomes(action, unseal):
        def restore():
            file.write_bytes(data)
            if unseal:
                seal_of(path).unlink(missing_ok=True)

        return list(each_failure(action, tmp_path, fault=lambda: change(file), before=restore))

    passed = [bool(report) for report in outcomes(lambda: samerun.verify(path), False)]
    assert passed == sorted(passed) and sum(passed) < len(samples.files_of(path))
    for report in outcomes(lambda: (samerun.seal(path), samerun.verify(path)), True):
        sealing, verifying = report
        # Either the old bytes were sealed, or the new: never a mixture.
        assert not sealing or sealing.root == root or verifying


_KILLED_AT_EACH_CALL = """
import itertools, os, shutil, signal, sys
import samerun, samerun.checks.seal
from tests.faults import failing_io
path, seal, kept = sys.argv[1:]
samerun.checks.seal.QUIET_SECONDS = 0
samerun.seal(path, algorithm="sha256")
for nth in itertools.count(1):
    shutil.copy(seal, f"{kept}/{nth - 1}")
    shutil.copy(f"{kept}/0", seal)
    if (child := os.fork()) == 0:
        with failing_io(path, nth, fault=lambda: os.kill(os.getpid(), signal.SIGKILL)):
            samerun.seal(path, force=True)
        os._exit(0)
    if os.waitpid(child, 0)[1] == 0:
        break
"""


def test_a_kill_at_each_call_leaves_the_old_seal_or_the_new(tmp_path, pytestconfig):
    path = samples.hf_shards(tmp_path, state())
    (kept := tmp_path / "kept").mkdir()
    command = [sys.executable, "-c", _KILLED_AT_EACH_CALL, path, seal_of(path), kept]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    seals = [file.read_bytes() for file in sorted(kept.iterdir(), key=lambda file: int(file.name))]
    assert len(seals) > 20 and [seal for seal, _ in itertools.groupby(seals)] == [seals[0], seal_of(path).read_bytes()]
    assert list(path.glob("*.samerun-tmp")) and samerun.verify(path)


def test_a_bad_sector_hides_no_damage_elsewhere(tmp_path, monkeypatch):
    for name in "ab":
        samples.safetensors(tmp_path, state()).rename(tmp_path / f"{name}.safetensors")
    assert samerun.seal(tmp_path)
    flip(*find(tmp_path / "b.safetensors", state()["model.a"][0]))
    bad, offset = find(tmp_path / "a.safetensors", state()["model.a"][0])
    read = os.preadv

    def failing(descriptor, buffers, start):
        if os.path.samestat(os.fstat(descriptor), bad.stat()) and start <= offset < start + len(buffers[0]):
            IO_ERROR()
        return read(descriptor, buffers, start)

    monkeypatch.setattr(os, "preadv", failing)
    assert [finding.cause for finding in samerun.verify(tmp_path).findings] == ["corrupt", "unreadable"]
