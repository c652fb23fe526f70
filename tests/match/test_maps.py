"""Map files: saving one, holding a conversion to one, and reading any bytes as one."""

import json
import os
import random
import re

import pytest

import samerun
from samerun.matching.conventions.limits import LARGEST_FILE_BYTES
from tests.match.models import as_gguf, as_megatron, as_unknown, configured, errors, llama, write_gguf
from tests.match.stored import MAP, pair

A = llama()
TOKENS = re.compile(rb'"[^"\n]*"|[0-9.]+|\w+|\S')
ODD = [
    b"0",
    b"-1",
    b"9" * 30,
    b"1e308",
    b"nan",
    b'""',
    b'"0:0"',
    b'"0 99999999x0"',
    b'"rotary(0)"',
    b'"{i}{i}"',
    b"[]",
    b"{}",
]


def test_a_file_of_version_1_holds_its_pair_and_no_other():
    a, b = pair()
    report = samerun.match(a, b, map=MAP)
    assert (report.verdict, report.convention) == ("pass", "every kind of rule")
    assert errors(samerun.match(a, b | {"n_head": 4}, map=MAP)) == {"config": {"n_head"}}
    assert errors(samerun.match(a, b | {"other": b["words"]}, map=MAP)) == {"layout": {"other"}}


def test_a_saved_map_is_short_and_catches_a_fault_in_every_layer_of_a_later_model(tmp_path):
    path = tmp_path / "map.toml"
    assert samerun.match(A, as_unknown(A), save_map=path)
    assert len(path.read_text().splitlines()) == 15
    later = llama(5, seed=1)
    assert samerun.match(later, as_unknown(later), map=path).summary.startswith("B is A, by the map map.toml")
    concatenated = as_megatron(later, groups=1, names=("h", ""))
    assert samerun.match(later, concatenated)
    assert len(errors(samerun.match(later, concatenated, map=path))["layout"]) == 10


def test_a_map_of_a_fresh_model_leaves_only_its_constants_open(tmp_path):
    fresh, path = llama(fresh=True), tmp_path / "map.toml"
    assert "no rules for constant tensors" in str(samerun.match(fresh, as_unknown(fresh), save_map=path).not_covered)
    later = llama(4)
    assert samerun.match(later, as_unknown(later), map=path).summary.endswith("layout not checked in 9")
    renamed = {key.replace("fc2", "out"): array for key, array in as_unknown(later).items()}
    assert len(errors(samerun.match(later, renamed, map=path))["layout"]) == 4


def test_a_saved_map_keeps_the_settings_of_its_convention(tmp_path):
    assert samerun.match(configured(A), write_gguf(tmp_path / "b.gguf", as_gguf(A)), save_map=tmp_path / "map")
    other = write_gguf(tmp_path / "c.gguf", as_gguf(A), rope_base=5.0)
    assert set(errors(samerun.match(configured(A), other, map=tmp_path / "map"))) == {"config"}


def test_odd_keys_survive_saving(tmp_path):
    a, b = {'a"\\\n\x7f\U0001f600': A["lm_head.weight"]}, {"# 'b'.007": A["lm_head.weight"].T}
    assert samerun.match(a, b, save_map=tmp_path / "map")
    assert samerun.match(a, b, map=tmp_path / "map")


def test_no_map_is_saved_of_a_faulty_conversion_or_over_another_file(tmp_path):
    assert samerun.match(A, llama(seed=1), save_map=tmp_path / "map").verdict == "fail"
    assert not os.listdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    assert samerun.match(A, A, save_map=tmp_path / "notes").verdict == "inconclusive"
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_map_as_an_editor_saves_it(tmp_path, resave):
    (tmp_path / "map").write_bytes(resave(MAP.read_text()))
    assert samerun.match(*pair(), map=tmp_path / "map")


@pytest.mark.parametrize(
    ("text", "wording"),
    [
        ("version = 2", "version is 2"),
        ("version = 1\nrules = [{ to = 'a', form = 'b' }]", "form"),
        ("version = 1\ninclude = '../secret'", "none of"),
        ("version = 1\nrules = [{ to = 'a', from = 'b', take = 'rotory(2)' }]", "no order of lines"),
        ("version = 1\nrules = [{ to = 'a', from = 'b', groups = 'heads' }]", "no setting"),
        ("version = 1\nrules = [{ to = 'a', from = 'b', take = '0 9999999x1 9999999x1' }]", "lines"),
        ("version = 1\nrules = [{ to = 'a', from = 'b' }]", "no rule of"),
        ("version = 1\nx = " + "[" * 100_000, "no map file"),
        ("#" * (LARGEST_FILE_BYTES + 1), "16 MiB"),
        ("version = 1\n" + "a." * 8 + "a = 1", "8 parts"),
        (
            "version = 1\nrules = [{ to = '" + "a." * 20 + "', from = \"" + "b." * 20 + '" }] # ' + "." * 20,
            "no rule of",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_map_that_cannot_be_used_is_refused(tmp_path, text, wording):
    (tmp_path / "map").write_text(text)
    report = samerun.match(*({key: A["lm_head.weight"]} for key in "xy"), map=tmp_path / "map")
    assert (report.verdict, wording in report.summary) == ("inconclusive", True), report.summary


def test_a_mutated_map_gives_a_report_and_hides_no_change(tmp_path):
    a, b = pair()
    b["h.1.kv"] = b["h.1.kv"] + (b["h.1.kv"] == b["h.1.kv"].max())
    chance, data = random.Random(0), MAP.read_bytes()
    spans = [token.span() for token in TOKENS.finditer(data, data.index(b"rules"))]
    for _ in range(10 * int(os.environ.get("SAMERUN_MUTATIONS", "10"))):
        (start, end), (first, last) = chance.choice(spans), chance.choice(spans)
        (tmp_path / "map").write_bytes(
            data[:start] + chance.choice([data[first:last], chance.choice(ODD)]) + data[end:]
        )
        report = samerun.match(a, b, map=tmp_path / "map")
        assert not report
        json.dumps(report.to_dict(), allow_nan=False)
