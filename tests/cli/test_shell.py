"""Help, colour, pipes and completion."""

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from samerun.cli.main import COMMANDS
from tests.support import cli

SAMERUN = [sys.executable, "-m", "samerun"]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example_and_the_exit_codes(samerun, command):
    done = samerun(f"{command} --help")
    assert done.status == 0
    assert "Example" in done.out
    assert "Exit status" in done.out
    if command not in ("", "run"):
        assert all(flag in done.out for flag in ("--json", "--junit", "--markdown", "--html", "--no-config"))


def imported(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *SAMERUN[1:], *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_start_up_imports_only_what_it_uses(project):
    heavy = {"torch", "jax", "scipy", "rich", "jinja2", "fsspec", "distributed", "tomllib", "xml", "yaml"}
    assert not imported("--help") & {*heavy, "numpy", "samerun.cli.output"}
    assert not imported("diff", "a.safetensors", "a.safetensors") & heavy


def test_wrong_usage_is_inconclusive_and_json_if_asked(samerun):
    done = samerun("dif a b")
    assert (done.status, done.out) == (2, "")
    assert "Did you mean 'diff'?" in done.err
    done = samerun("diff a.safetensors --json")
    assert (done.status, done.report["check"], done.report["verdict"]) == (2, "diff", "inconclusive")


@pytest.mark.parametrize("words", ["show a URL", "show a URL --json", "URL", "diff a b --rtol=URL"])
def test_wrong_usage_quotes_no_credentials(samerun, words):
    done = samerun(words.replace("URL", "https://me:hidden@127.0.0.1/a.pt?signature=hidden"))
    assert "https://127.0.0.1/a.pt" in done.out + done.err
    assert "hidden" not in done.out + done.err


@pytest.mark.parametrize("broken", ["samerun.checks.diff.diff", "samerun.render.terminal.body"])
def test_a_crash_of_ours_is_not_a_failure(samerun, monkeypatch, broken):
    def crash(report, *arguments, **options):
        if getattr(report, "verdict", None) != "inconclusive":
            raise KeyError("planted")

    monkeypatch.delenv("SAMERUN_DEBUG")
    monkeypatch.setattr(broken, crash)
    done = samerun("diff a.safetensors a.safetensors")
    assert done.status == 2
    assert "samerun itself failed: KeyError" in done.err


@pytest.mark.parametrize(("environment", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(project, environment, coloured):
    ours, theirs = pty.openpty()
    command = [*SAMERUN, "diff", "a.safetensors", "a.safetensors"]
    subprocess.run(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"} | environment, check=True)
    text = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert (b"PASS" in text, b"\x1b" in text) == (True, coloured)


def test_a_pipe_gets_plain_text_and_no_chatter(samerun, monkeypatch):
    done = samerun("diff a.safetensors b.safetensors")
    assert (done.out[:4], done.err, "\x1b" in done.out) == ("FAIL", "", False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b" in samerun("diff a.safetensors b.safetensors").out


def test_a_reader_that_left_changes_nothing(project):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*SAMERUN, "diff", "a.safetensors", "a.safetensors", "--junit", "r.xml"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr, (project / "r.xml").exists()) == (0, b"", True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
def test_a_full_disk_behind_standard_output_is_inconclusive(project):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*SAMERUN, "show", "a.safetensors", "--json"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert b"No space left" in done.stderr
    assert b"Traceback" not in done.stderr


def test_a_terminal_that_knows_only_latin_1(project):
    (project / "a.safetensors").rename("模型.safetensors")
    done = cli("show", "模型.safetensors", env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert (done.returncode, done.stderr) == (0, "")


def test_completion_in_bash(project):
    script = """
        eval "$(samerun --completion bash)"
        compopt() { echo compopt "$@"; }
        try() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            _samerun_completion samerun
            echo "${COMPREPLY[*]}"
        }
        try samerun re
        try samerun diff --ht
        try samerun diff a.saf
    """
    assert shell("bash", "-c", script) == ["repeat resume", "--html", "compopt -o default"]


def test_completion_in_fish(project):
    script = """
        samerun --completion fish | source
        for line in 'samerun ro' 'samerun diff --ht' 'samerun diff a.saf'; complete -C $line | cut -f1; end
    """
    assert shell("fish", "--no-config", "-c", script) == ["roundtrip", "--html", "a.safetensors"]


@pytest.mark.timeout(120)
def test_completion_in_zsh(project):
    """zsh completes only in its line editor, so keys are typed at a terminal: Tab, then one that saves the line."""
    script = r"""
        zmodload zsh/zpty
        zpty typed zsh -f -i
        zpty -w typed 'autoload -Uz compinit; compinit -u -D; eval "$(samerun --completion zsh)"'
        zpty -w typed 'save() { print -r -- $=BUFFER >> lines; BUFFER= }; zle -N save; bindkey "^T" save; echo $((6*7))'
        zpty -r typed screen '*42*'
        for line in 'samerun ro' 'samerun diff --ht' 'samerun diff a.saf'; zpty -w -n typed $line$'\t\C-t'
        zpty -w typed exit
        zpty -r typed > screen
        cat lines
    """
    assert shell("zsh", "-f", "-c", script) == [
        "samerun roundtrip",
        "samerun diff --html",
        "samerun diff a.safetensors",
    ]


def shell(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"no {name}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run([name, *arguments], capture_output=True, text=True, env=os.environ | {"PATH": path})
    return done.stdout.strip().splitlines()
