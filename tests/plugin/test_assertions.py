import sys

import numpy as np
import pytest

from samerun.testing import assert_repeats, assert_resumes, assert_roundtrip, assert_same

TRAIN = """
import os, sys, torch
out, fault = sys.argv[1:]
torch.manual_seed(int.from_bytes(os.urandom(4)) if fault == "unseeded" else 0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
first = 0
if os.path.exists(f"{out}/last.pt"):
    saved = torch.load(f"{out}/last.pt")
    model.load_state_dict(saved["model"])
    first = saved["step"]
    if fault != "no_optimizer":
        optimizer.load_state_dict(saved["optimizer"])
for step in range(first, 8):
    model(torch.arange(3.0) + step / 8).square().sum().mul(0.1).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 3 == 2:
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(saved, f"{out}/last.pt")
"""


def test_assert_same_takes_paths_and_live_state(tmp_path):
    weights = np.linspace(1, 2, 12)
    np.savez(tmp_path / "a.npz", w=weights)
    assert assert_same(tmp_path / "a.npz", {"w": weights}).verdict == "pass"
    assert_same(tmp_path / "a.npz", {"w": weights + 1e-9}, atol=1e-6)
    with pytest.raises(AssertionError, match="FAIL") as caught:
        assert_same(tmp_path / "a.npz", {"w": weights + 1e-9})
    assert caught.value.report.findings[0].keys == ["w"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: assert_same({}, {}),
        lambda: assert_same("nowhere", "nowhere"),
        lambda: assert_roundtrip("nowhere.py"),
        lambda: assert_repeats(["no-such-program"]),
        lambda: assert_resumes(["no-such-program", "{out}"]),
    ],
)
def test_a_check_that_cannot_be_made_fails(call):
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        call()


@pytest.mark.parametrize("assertion", [assert_repeats, assert_resumes, assert_roundtrip])
def test_each_makes_its_own_check_with_the_options_given(assertion):
    with pytest.raises(AssertionError, match="--steps") as caught:
        assertion(__file__ if assertion is assert_roundtrip else ["true", "{out}"], steps=-1)
    assert assertion.__name__.startswith(f"assert_{caught.value.report.check}")


@pytest.mark.slow
@pytest.mark.parametrize(("check", "fault"), [(assert_repeats, "unseeded"), (assert_resumes, "no_optimizer")])
def test_assertions_on_a_training_command(tmp_path, check, fault):
    (tmp_path / "train.py").write_text(TRAIN)
    command = [sys.executable, tmp_path / "train.py", "{out}"]
    assert check([*command, "none"]).verdict == "pass"
    with pytest.raises(AssertionError, match="FAIL"):
        check([*command, fault])


@pytest.mark.slow
def test_assert_roundtrip(tmp_path):
    case = "import torch\ndef build(mesh): return {'w': torch.ones(2)}\ndef step(state): state['w'] += 1\n"
    (tmp_path / "case.py").write_text(case)
    assert assert_roundtrip(tmp_path / "case.py", save="dp=2", load="dp=1").verdict == "pass"
    (tmp_path / "case.py").write_text(case + "def load(state, path): pass")
    with pytest.raises(AssertionError, match="not_loaded"):
        assert_roundtrip(tmp_path / "case.py", save="dp=1", load="dp=1")
