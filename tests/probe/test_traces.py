import json
import os
import random
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import msgspec
import pytest
import torch

import samerun
from samerun.probe.torch.tensor_summary import summarise
from samerun.traces import records
from samerun.traces.reader import read_trace
from tests.resume.cases import JOBS
from tests.support import causes, cli

HERE = Path(__file__).parent
VERSION_1, EVERY_KIND = HERE / "trace-v1", HERE / "trace-v1-every-kind"


def edited(tmp_path, edit):
    """A copy of the stored trace. `edit` changes each record, and drops it by returning False."""
    copy = shutil.copytree(VERSION_1, tmp_path / "copy")
    for file in copy.glob("*.jsonl"):
        lines = [json.loads(line) for line in file.read_text().splitlines()]
        file.write_text("".join(json.dumps(record) + "\n" for record in lines if edit(record) is not False))
    return copy


def test_the_probe_changes_nothing_and_its_two_digests_agree(tmp_path):
    job = [sys.executable, HERE / "awkward.py"]
    plain = subprocess.run(job, capture_output=True, text=True, check=True).stdout
    for name, env in (("compiled", {}), ("pure", {"SAMERUN_PROBE_PURE": "1"})):
        done = cli("run", "--no-deterministic", "--record", tmp_path / name, "--", *job, env=os.environ | env)
        assert (done.stdout, done.stderr) == (plain, "")
    report = samerun.diff(tmp_path / "compiled", tmp_path / "pure")
    assert report.summary == "the runs agree bit for bit over 4 steps", str(report)
    assert report


@pytest.mark.slow
@pytest.mark.parametrize("job", ["loader workers compile", "manual scaler autocast", "ranks fsdp"])
def test_final_weights_are_the_same_with_and_without_the_probe(job, tmp_path):
    name, *switches = job.split()
    for side, prefix in (
        ("a", []),
        ("b", [sys.executable, "-m", "samerun", "run", "--no-deterministic", "--record", tmp_path / "t"]),
    ):
        (tmp_path / side).mkdir()
        subprocess.run([*prefix, sys.executable, JOBS / f"{name}.py", tmp_path / side, *switches], check=True)
    assert read_trace(tmp_path / "t").updates
    assert samerun.diff(tmp_path / "a", tmp_path / "b", tensors_only=True)


def test_a_trace_of_version_1_opens_whole():
    trace = read_trace(VERSION_1)
    assert [update.number for update in trace.ranks[0]] == [1, 2, 3]
    assert trace.updates[2].settings["group0.lr"] == 0.1
    assert samerun.diff(VERSION_1, VERSION_1).summary == "the runs agree bit for bit over 3 steps"


def holds(read, stored):
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], item) for key, item in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def test_every_kind_and_field_of_version_1_is_still_read():
    lines = [line for file in EVERY_KIND.glob("*.jsonl") for line in file.read_bytes().splitlines()]
    read = [msgspec.json.decode(line, type=records.AnyRecord) for line in lines]
    assert set(map(type, read)) == set(typing.get_args(records.AnyRecord))
    for record, line in zip(read, lines, strict=True):
        assert holds(msgspec.to_builtins(record), json.loads(line)), line
    assert read_trace(EVERY_KIND).reads == ["old.pt"]


def test_a_tensor_has_the_summary_that_version_1_gave_it():
    assert str(summarise(torch.arange(5001.0))) == read_trace(EVERY_KIND).updates[0].buffers["Linear.ramp"]


def test_two_traces_part_where_a_setting_changes(tmp_path):
    def edit(record):
        if record["kind"] == "process":
            record["environment"]["torch"] = "9.0"
        elif record.get("number") == 3:
            record["settings"]["group0.lr"] = 0.2

    done = cli("diff", VERSION_1, edited(tmp_path, edit))
    assert done.returncode == 1
    assert "the runs part at step 3" in done.stdout
    assert "the learning rate is 0.2 in B, but 0.1 in A" in done.stdout
    assert "9.0" in done.stdout
    assert samerun.diff(VERSION_1, tmp_path / "copy", ignore="*.lr")


@pytest.mark.parametrize(
    ("edit", "verdict"),
    [
        (lambda record: record.get("number") != 3, "fail"),
        (lambda record: record.get("number") != 2, "inconclusive"),
        (lambda record: record["kind"] != "update", "inconclusive"),
        (lambda record: record["kind"] != "process", "inconclusive"),
        (lambda record: record.update(rank=1), "inconclusive"),
    ],
)
def test_a_trace_with_records_missing_never_passes(edit, verdict, tmp_path):
    assert samerun.diff(VERSION_1, edited(tmp_path, edit)).verdict == verdict


def test_an_error_in_the_probe_rules_out_a_pass(tmp_path):
    copy = edited(tmp_path, lambda record: None)
    (copy / "9.jsonl").write_text('{"kind":"error","text":"TypeError: odd tensor"}\n')
    assert causes(samerun.diff(VERSION_1, copy)) == ["unchecked"]


def test_a_newer_version_and_a_checkpoint_are_refused(tmp_path):
    (tmp_path / "samerun-trace.json").write_text('{"version": 2}')
    [refusal] = samerun.diff(VERSION_1, tmp_path).findings
    assert refusal.message.endswith("is a trace of version 2, but this samerun reads up to version 1")
    assert (refusal.cause, refusal.fix) == ("unreadable", "Upgrade samerun.")
    assert "is not a trace" in samerun.diff(VERSION_1, __file__).summary


def test_a_damaged_trace_gives_a_report(tmp_path):
    copy, chance = shutil.copytree(VERSION_1, tmp_path / "copy"), random.Random(0)
    [file] = copy.glob("*.jsonl")
    whole, verdicts = file.read_bytes(), set()
    for _ in range(400):
        at = chance.randrange(len(whole))
        file.write_bytes(whole[:at] + bytes([chance.choice(b'09aZ"-:,{\xff')]) + whole[at + chance.choice([1, 1, 4]) :])
        verdicts |= {samerun.diff(*sides).verdict for sides in ((VERSION_1, copy), (copy, VERSION_1))}
    assert {"fail", "inconclusive"} <= verdicts


SPLIT = """
import sys, torch
torch.manual_seed(0)
model, parts, divisor = torch.nn.Linear(16, 4), int(sys.argv[1]), int(sys.argv[2])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.randn(3, 12, 16):
    for part in batch.chunk(parts):
        (model(part).square().mean() / divisor).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_batch_that_is_cut_up_differently_is_judged_by_its_gradients(tmp_path):
    whole, split, summed = (tmp_path / name for name in ("1 1", "3 3", "3 1"))
    for trace in (whole, split, summed):
        assert cli("run", "--record", trace, "--", sys.executable, "-c", SPLIT, *trace.name.split()).returncode == 0
    assert [(samerun.diff(whole, split, rtol=rtol).verdict) for rtol in (0, 1e-12, 1e-4)] == ["fail", "fail", "pass"]
    assert causes(samerun.diff(whole, split)) == ["rounding"]
    [finding] = samerun.diff(whole, summed, rtol=1e-4).findings
    assert (finding.cause, finding.step, "samerun locate" in finding.fix) == ("gradients", 1, True)


def test_sharded_weights_on_another_world_size_cannot_be_compared(tmp_path):
    def other_shard(record):
        record["rank"] = 1
        record["after"] = {name: "f" * 16 + summary[16:] for name, summary in record.get("weights", {}).items()}

    [file] = edited(tmp_path, other_shard).glob("*.jsonl")
    two = shutil.copytree(VERSION_1, tmp_path / "two")
    shutil.copy(file, two / "9.jsonl")
    report = samerun.diff(VERSION_1, two)
    assert (report.verdict, "samerun locate" in report.findings[0].fix) == ("inconclusive", True)


def test_an_option_that_traces_cannot_honour_is_refused():
    assert samerun.diff(VERSION_1, VERSION_1, atol=0.1).summary == "--atol does not apply to traces"
