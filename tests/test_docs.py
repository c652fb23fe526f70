"""The manual's commands run and print what it shows, and its links lead somewhere."""

import ast
import functools
import os
import re
import shutil
import subprocess
import sys

import pytest

import samerun
import samerun.testing
import samerun.torch
from tests.support import ROOT

README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
STATUS = {"PASS": 0, "FAIL": 1}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def console_steps(page):
    """Each command of the page, with the output that is shown for it."""
    for block in blocks(page, "console"):
        for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, shown = re.split(r"(?<!\\)\n", step, maxsplit=1)
            yield command, shown


def loosely(text):
    """Lines are wrapped for the page, and a trained model's figures depend on the processor."""
    return " ".join(re.sub(r"\d[\d.,]*|[▁-█]+", "#", text).split())


def run(command, folder):
    environment = {**os.environ, "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)


def assert_shows(done, shown):
    assert done.returncode == STATUS.get(shown[:4], 0), done.stdout + done.stderr
    for part in shown.split("...\n"):
        assert loosely(part) in loosely(done.stdout), done.args


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def test_the_examples_print_what_is_shown(folder):
    """The pages share the README's files, and a command that two of them show is run once."""
    steps = [step for page in PAGES if page != TUTORIAL for step in console_steps(page)]
    assert len(steps) >= 10
    run_once = functools.cache(run)
    for command, shown in steps:
        assert_shows(run_once(command, folder), shown)
    for code in blocks(README, "python"):
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_tutorial(folder, subtests):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")
    steps = list(console_steps(TUTORIAL))
    conversion = next(number for number, (command, _) in enumerate(steps) if "$LLAMA_CPP" in command)
    for command, shown in steps[:conversion]:
        assert_shows(run(command, folder), shown)
    with subtests.test("convert, quantize and match"):
        if "LLAMA_CPP" not in os.environ or not shutil.which("llama-quantize"):
            pytest.skip("needs a clone of llama.cpp in $LLAMA_CPP, and llama-quantize on PATH")
        for command, shown in steps[conversion:]:
            assert_shows(run(command, folder), shown)


def test_the_troubleshooting_page_quotes_real_messages():
    nodes = [node for file in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    first_cells = re.findall(r"^\|(.*?)\|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = re.findall(r"`(.*?)`", "".join(first_cells))
    parts = [part.strip() for quote in quotes for part in quote.split("…")]
    assert parts
    assert [part for part in parts if part not in texts] == []


def test_the_architecture_names_each_package_and_only_real_files():
    page = (ROOT / "docs/architecture.md").read_text()
    packages = [init.parent.name for init in ROOT.glob("src/samerun/*/__init__.py")]
    assert [package for package in packages if f"`{package}`" not in page] == []
    files = [file.as_posix() for folder in ("src", "tests") for file in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", page)
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert page == README or f"(docs/{page.name})" in README.read_text()
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("module", [samerun, samerun.torch, samerun.testing])
def test_every_public_name_is_in_the_manual(module):
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []
