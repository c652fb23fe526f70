"""Logs from the real writers, against what was logged."""

import json
import shutil
import sqlite3
import struct
import subprocess
import sys
import zlib

import pytest

import samerun
from tests.logs.support import DATA, refusal, series_of
from tests.support import CORPUS, cli, cli_json

TRUTHS = {path.name: path for folder in (CORPUS / "logs", DATA) for path in sorted(folder.glob("*.truth.json"))}


@pytest.mark.parametrize("whole_folder", [False, True])
@pytest.mark.parametrize("name", TRUTHS)
def test_matches_its_truth(name, whole_folder):
    truth = json.loads(TRUTHS[name].read_text())
    report = samerun.metrics(TRUTHS[name].parent / (truth["path"].split("/")[0] if whole_folder else truth["path"]))
    found = series_of(report)
    assert {tag: found[tag] for tag in truth["series"]} == truth["series"]
    if "e2e_seconds" in truth:
        assert report.e2e_seconds == truth["e2e_seconds"]


def test_the_command_prints_a_table_or_every_point():
    text = cli("metrics", DATA / "clu_t5x").stdout
    assert "timing/steps_per_second" in text and "10 to 120" in text and "!" in text
    status, report = cli_json("metrics", DATA / "clu_t5x", "--series", "LOSS")
    assert status == 0 and list(report["series"]) == ["loss"] and report["series"]["loss"][6] == [70, "nan"]


def test_an_unknown_name_lists_those_that_exist():
    assert "'loss', 'steps_per_sec'" in refusal(samerun.metrics(DATA / "tf2_summary", series="los"))


def test_event_files_need_no_framework():
    code = (
        f"import samerun, sys; assert samerun.metrics({str(DATA / 'tf2_summary')!r});"
        "assert not {'torch', 'tensorboard', 'tensorflow', 'google.protobuf', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_url_reads_like_a_path():
    import fsspec

    fsspec.filesystem("memory").put(str(DATA / "clu_t5x"), "/logs/clu_t5x", recursive=True)
    assert series_of(samerun.metrics("memory://logs/clu_t5x")) == series_of(samerun.metrics(DATA / "clu_t5x"))


def test_a_database_with_several_runs_needs_a_choice(tmp_path):
    path = shutil.copy(DATA / "mlflow_sqlite" / "mlflow.db", tmp_path)
    database = sqlite3.connect(path)
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("INSERT INTO runs (run_uuid, name, lifecycle_stage) VALUES ('b', 'other', 'active')")
    database.execute("INSERT INTO metrics VALUES ('loss', 1.7976931348623157e308, 5, 'b', 1, 0)")
    database.commit()
    assert "2 runs" in refusal(samerun.metrics(tmp_path))
    assert series_of(samerun.metrics(tmp_path, run_id="other")) == {"loss": [[1, "inf"]]}
    assert "b (other)" in refusal(samerun.metrics(tmp_path, run_id="c"))
    database.close()


def test_wandb_damage_is_refused_and_a_cut_is_not(tmp_path):
    data = next((DATA / "wandb_offline").rglob("*.wandb")).read_bytes()
    path = tmp_path / "run.wandb"
    path.write_bytes(data.replace(b"8.25", b"8.26", 1))
    assert "checksum" in refusal(samerun.metrics(path))
    path.write_bytes(data[: data.index(b"4.3125")])
    assert series_of(samerun.metrics(path))["loss"][-1][0] == 100


@pytest.mark.parametrize(("steps", "warns"), [([1, 1, 2, 2], False), ([1, 2, 3, 2, 3], True)])
def test_wandb_notes_a_restart_and_not_its_own_counters(tmp_path, steps, warns):
    from wandb.proto.wandb_internal_pb2 import Record

    data = b":W&B\xe1\xbe\x00"
    for call, step in enumerate(steps):
        record = Record()
        record.history.step.num = call
        for key, value in {"_runtime": call, "trainer/global_step": step, "loss": 1 / step}.items():
            record.history.item.add(key=key, value_json=str(value))
        payload = record.SerializeToString()
        data += struct.pack("<IHB", zlib.crc32(b"\x01" + payload), len(payload), 1) + payload
    (tmp_path / "run.wandb").write_bytes(data)
    messages = [finding.message for finding in samerun.metrics(tmp_path / "run.wandb").findings]
    assert len(messages) == warns
    assert all("steps go back" in message and "(loss: " in message for message in messages)


def test_wandb_without_its_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb.proto.wandb_internal_pb2", None)
    assert "'wandb' extra" in refusal(samerun.metrics(DATA / "wandb_offline"))


@pytest.mark.slow
def test_a_long_run_from_wandb_itself(tmp_path):
    code = (
        "import wandb; run = wandb.init(mode='offline', dir='.');"
        "[run.log({'loss': 1 / i, 'text': 'x' * (40_000 if i == 7 else 1)}, step=i) for i in range(1, 2001)];"
        "run.finish()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path, capture_output=True)
    assert series_of(samerun.metrics(tmp_path))["loss"] == [[i, 1 / i] for i in range(1, 2001)]
