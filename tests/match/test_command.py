"""The command, the assertion and the reports."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import samerun
from samerun.core.progress import listener
from samerun.render import html, terminal
from samerun.testing import assert_matches
from tests.faults import each_failure
from tests.match.models import as_unknown, errors, llama, randn
from tests.render.schema import validate
from tests.render.test_text import MARKUP, assert_inert
from tests.support import cli, cli_json

A = llama(2)


@pytest.fixture
def paths(tmp_path):
    for name, state in (("a", A), ("b", as_unknown(A))):
        save_file(state, tmp_path / f"{name}.safetensors")
    return tmp_path / "a.safetensors", tmp_path / "b.safetensors"


def test_the_rules_are_printed_folded(paths):
    done = cli("match", *paths)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert (done.returncode, lines[0]) == (0, "PASS the same numbers; layout not checked; 17 tensors by 10 rules")
    assert "h.{0..1}.mlp.fc1.weight <- model.layers.{0..1}.mlp.{gate_proj,up_proj}.weight concatenated" in lines


def test_json_follows_the_schema(paths):
    status, report = cli_json("match", *paths, "--ignore", "lm_head", "--map", paths[0].with_name("missing"))
    assert (status, report["verdict"]) == (2, "inconclusive")
    validate(report)
    validate(samerun.match(*paths).to_dict())


def test_no_torch_is_imported(paths):
    code = "import samerun, sys; assert samerun.match(*sys.argv[1:]) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, *paths], check=True)


def test_the_assertion_raises_with_the_report(paths):
    assert assert_matches(*paths).check == "match"
    with pytest.raises(AssertionError, match="nowhere in B"):
        assert_matches(A | {"extra": randn(9, seed=5000)}, paths[1])


def test_the_page_has_the_rules_and_the_error_by_layer_and_keeps_text_as_text():
    b = {f"<i>{key}": array.astype("f2") for key, array in as_unknown(A).items()}
    b["<i>h.1.mlp.fc2.weight"][0, 0] = np.nan
    page = html.render(samerun.match(A, b))
    assert ["interleaved in 2 groups" in page, 'class="heat1" x=' in page, 'class="odd" x=' in page] == [True] * 3
    assert "<i>h" not in page


def test_progress_reaches_its_total(paths):
    done = []

    class Bar:
        def __init__(self, label, total):
            done.append(-total)

        def __enter__(self):
            return done.append

        def __exit__(self, *error):
            pass

    token = listener.set(Bar)
    samerun.match(*paths)
    listener.reset(token)
    assert (len(done), sum(done)) == (18, 0)


def test_a_failed_read_is_never_a_verdict(tmp_path):
    weight = randn(16, 8)
    save_file({"w": weight}, tmp_path / "a.safetensors")
    save_file({"k": weight.T.copy()}, tmp_path / "b.safetensors")
    paths = sorted(tmp_path.iterdir())
    reports = list(each_failure(lambda: samerun.match(*paths), tmp_path, for_good=True))
    assert {report.verdict for report in reports} == {"inconclusive"}


def test_a_truncated_file_is_inconclusive(paths):
    paths[1].write_bytes(paths[1].read_bytes()[:-10])
    assert samerun.match(*paths).verdict == "inconclusive"


def test_keys_config_values_and_a_maps_name_stay_text_in_every_report(tmp_path):
    a = {f"{MARKUP}.{key}": array for key, array in A.items()} | {"hidden_act": MARKUP}
    b = {f"{key}{MARKUP}": array for key, array in as_unknown(A).items()} | {"hidden_act": f"{MARKUP}!"}
    rule = f"{{ to = {json.dumps(f'output_layer.weight{MARKUP}')}, from = {json.dumps(f'{MARKUP}.lm_head.weight')} }}"
    (tmp_path / "map").write_text(f"version = 1\nname = {json.dumps(MARKUP)}\nrules = [{rule}]")
    b[f"h.1.mlp.fc2.weight{MARKUP}"][0, 0] += 1
    report = samerun.match(a, b, map=tmp_path / "map")
    assert ({"changed", "config"} <= errors(report).keys(), report.convention) == (True, MARKUP)
    assert_inert(report)
    assert "\x1b[2J" not in terminal.render(report, verbose=True)
