"""Each way of installing gives a working tool. The slow tests let pip fetch the dependencies from its usual index."""

import fnmatch
import importlib.util
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT

needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_git
def test_every_data_file_is_packaged():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    patterns += ["*.py", "*.c", "*.h"]
    names = [os.path.basename(path) for path in run("git", "ls-files", "src/samerun", cwd=ROOT).splitlines()]
    assert [name for name in names if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns)] == []


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_workflows_and_the_recipes_in_the_docs_pass_actionlint():
    run("actionlint", *(ROOT / ".github/workflows").glob("*.yml"))
    blocks = [part.partition("```")[0] for part in (ROOT / "docs/ci.md").read_text().split("```yaml\n")[1:]]
    workflows = [block for block in blocks if "runs-on" in block]
    assert workflows
    for workflow in workflows:
        run("actionlint", "-", input=workflow)


@pytest.mark.slow
@needs_git
def test_what_is_committed_installs_and_works_without_torch(tmp_path, subtests):
    clone, python = tmp_path / "clone", tmp_path / "venv/bin/python"
    run("git", "clone", "-q", ROOT, clone)
    run(sys.executable, "-m", "build", "--outdir", tmp_path, clone)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    (wheel,), (sdist,) = tmp_path.glob("*-cp311-abi3-*.whl"), tmp_path.glob("*.tar.gz")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent.parent
    for name, source, compiler, kernel in [
        ("wheel", wheel, {"CC": "no-such-compiler"}, "C kernel"),
        ("sdist", sdist, {}, "C kernel"),
        ("git", f"git+file://{clone}", {}, "C kernel"),
        ("no compiler", sdist, {"CC": "no-such-compiler"}, "NumPy kernel"),
    ]:
        with subtests.test(name):
            run(python, "-m", "pip", "uninstall", "-y", "samerun", env=environment)
            run(python, "-m", "pip", "install", "--no-compile", "--no-cache-dir", source, env=environment | compiler)
            for_jobs = [torch_folder] if name in ("wheel", "git") else []
            run(python, clone / "tests/packaging/smoke.py", kernel, *for_jobs, env=environment, cwd=tmp_path)
