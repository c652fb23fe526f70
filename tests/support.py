"""What tests of every part share."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
CORPUS = ROOT.parent / "shared" / "corpus"

needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="../shared/corpus is not beside this checkout")


def cli(*arguments, **options):
    """Run the real command in a fresh process."""
    command = [sys.executable, "-m", "samerun", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def cli_json(name, *arguments, **options):
    """The exit status and the report, which must be strict JSON."""
    done = cli(name, "--json", *arguments, **options)
    return done.returncode, json.loads(done.stdout, parse_constant=pytest.fail)


def causes(report):
    return [finding.cause for finding in report.findings]


def limit_to_one_gigabyte_and_ten_seconds():
    """For the rest of this process: of memory, and of further CPU time."""
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    spent = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 1
    resource.setrlimit(resource.RLIMIT_CPU, (spent + 10, spent + 10))
