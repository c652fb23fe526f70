import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import samerun
from samerun.render import terminal
from tests.diff.states import model, randn
from tests.sharding import evenly, save_sharded
from tests.support import cli, cli_json


@pytest.fixture
def good(tmp_path):
    save_file(model(), tmp_path / "good.safetensors")
    return tmp_path / "good.safetensors"


def test_exit_status_and_json(tmp_path, good):
    torch.save(model(), tmp_path / "same.pt")
    torch.save({**model(), "embed.weight": torch.full((20, 8), torch.nan)}, tmp_path / "other.pt")
    status, report = cli_json("diff", good, tmp_path / "same.pt")
    assert (status, report["verdict"], report["findings"], report["tensors"]) == (0, "pass", [], [])
    status, report = cli_json("diff", good, tmp_path / "other.pt")
    assert (status, report["findings"][0]["cause"], report["tensors"][0]["max_abs"]) == (1, "nonfinite", "nan")


def test_a_thousand_differences_fit_a_screen(tmp_path):
    for seed in (0, 5000):
        state = {f"part{i}": randn(4, 4, seed=seed + i) for i in range(1000)}
        torch.save({**state, "config": {f"v{i}": seed + i for i in range(50)}}, tmp_path / f"{seed}.pt")
    short = cli("diff", tmp_path / "0.pt", tmp_path / "5000.pt").stdout
    assert len(short.splitlines()) <= 24
    assert "1,000 of 1,000 tensors differ" in short
    assert len(cli("diff", tmp_path / "0.pt", tmp_path / "5000.pt", "--verbose").stdout.splitlines()) > 1050


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 440473133\n"


@pytest.mark.parametrize(
    ("contents", "wording"),
    [
        (None, "no such file"),
        (lambda whole: b"", "empty"),
        (lambda whole: whole[:-10], "cut short"),
        (lambda whole: b"\x89PNG\r\n\x1a\n" + bytes(100), "format"),
        (lambda whole: LFS, "Git LFS"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, good, contents, wording):
    bad = tmp_path / "bad.safetensors"
    if contents:
        bad.write_bytes(contents(good.read_bytes()))
    for done in (cli("diff", good, bad), cli("show", bad)):
        (line,) = (done.stdout + done.stderr).splitlines()
        assert done.returncode == 2
        assert str(bad) in line
        assert wording in line


def test_no_framework_is_imported(tmp_path, good):
    torch.save(model(), tmp_path / "same.pt")
    code = (
        f"import sys, samerun; assert samerun.diff({str(good)!r}, {str(tmp_path / 'same.pt')!r});"
        f"assert samerun.show({str(good)!r}, stats=True, fingerprint=True);"
        "print({'torch', 'jax', 'tensorflow', 'scipy', 'fsspec'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_scattered_layers_fit_a_screen():
    a = {f"layers.{i}.weight": randn(4, seed=i) for i in range(1000)}
    b = {key: tensor * (1 + i % 2) for i, (key, tensor) in enumerate(a.items())}
    assert max(map(len, terminal.render(samerun.diff(a, b), width=10**6).splitlines())) < 160


def test_headers_and_bytes_need_no_numpy(tmp_path, good):
    torch.save(model(), tmp_path / "same.pt")
    save_sharded(model(), tmp_path / "dcp", evenly(0, 2))
    code = (
        "import sys, samerun;"
        "assert all(check(path) for path in sys.argv[1:] for check in (samerun.show, samerun.seal, samerun.verify));"
        "assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, good, tmp_path / "same.pt", tmp_path / "dcp"], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_usual_diff_needs_no_numpy(tmp_path, dtype):
    for seed in (0, 1):
        state = {"large": randn(1200, 1000, seed=seed), "small": randn(64, seed=seed), "ones": torch.ones(8)}
        torch.save({key: tensor.to(dtype) for key, tensor in state.items()}, tmp_path / f"{seed}.pt")
    code = (
        "import sys, samerun;"
        "assert samerun.diff('0.pt', '0.pt') and len(samerun.diff('0.pt', '1.pt').tensors) == 2;"
        "assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
