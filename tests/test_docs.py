"""The README's commands run and print what it shows, and the manual's links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

import samerun
import samerun.testing
import samerun.torch
from tests.support import ROOT

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STATUS = {"PASS": 0, "FAIL": 1}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.M | re.S)


def loosely(text):
    """Lines are wrapped for the page, and a trained model's figures depend on the processor."""
    return " ".join(re.sub(r"\d[\d.,]*", "#", text).split())


def test_the_readme_runs(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = {**os.environ, "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    steps = [step.partition("\n") for block in blocks("console") for step in re.split(r"^\$ ", block, flags=re.M)[1:]]
    assert len(steps) >= 10
    for command, _, shown in steps:
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == STATUS.get(shown[:4], 0), done.stdout + done.stderr
        for part in shown.split("...\n"):
            assert loosely(part) in loosely(done.stdout)
    for code in blocks("python"):
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in README
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("module", [samerun, samerun.torch, samerun.testing])
def test_every_public_name_is_in_the_manual(module):
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []
