import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from samerun.launch.ranks import Launcher, imports_of

WORK = """
import os, sys
import torch, torch.distributed as dist

def total(rank):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    dist.all_reduce(count := torch.ones(()))
    return count.item()

def descriptors(rank):
    os.system("sleep 600 &")
    return len(os.listdir("/dev/fd"))

def forks(rank, status):
    if not (child := os.fork()):
        sys.exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def had(rank, name):
    before = name in sys.modules
    return before, getattr(__import__(name), "alive", bool)()
"""

DAEMON = """
import os, time
if child := os.fork():
    print(child)
else:
    os.setsid(), os.close(1), time.sleep(600)
"""

LEAKS = """
import os, signal, subprocess, sys
import pytest
from tests.roundtrip.leaks import nothing_left

with pytest.raises(AssertionError, match="descriptors were left"), nothing_left():
    os.open(os.devnull, os.O_RDONLY)
with pytest.raises(AssertionError, match="processes were left"), nothing_left(patience=0):
    daemon = subprocess.check_output([sys.executable, "-c", sys.argv[1]])
os.kill(int(daemon), signal.SIGKILL)
"""

THREADED = """
import threading
thread = threading.Thread(target=threading.Event().wait, daemon=True)
thread.start()
alive = thread.is_alive
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    (tmp_path / "rank_work.py").write_text(WORK)
    (tmp_path / "own_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)


def results(outcome):
    assert not outcome.failure, outcome.failure
    return list(map(pickle.loads, outcome.results))


def test_imports_are_followed_into_the_files_beside_a_case(tmp_path):
    (tmp_path / "case.py").write_text("import json, helper\nfrom os import path\ndef late():\n    import csv")
    (tmp_path / "helper.py").write_text("import case\nfrom email.mime import text")
    assert imports_of(tmp_path / "case.py") == ["json", "os:path", "email.mime:text"]


@pytest.mark.parametrize("backend", ["auto", None])
def test_jobs_side_by_side_do_not_meet(hosts, work, backend):
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(host.run, "rank_work:total", world=2, timeout=300, backend=backend) for host in hosts]
        assert [results(job.result()) for job in jobs] == [[2, 2], [2, 2]]


def test_a_job_leaves_the_host_no_descriptor_and_no_child_of_a_rank(hosts, work):
    counts = [results(hosts.saving.run("rank_work:descriptors", world=1, timeout=300)) for _ in range(3)]
    assert counts[1] == counts[2]


@pytest.mark.parametrize("status", [0, 3])
def test_the_exit_of_a_ranks_own_fork_is_not_the_ranks(hosts, work, status):
    assert results(hosts.saving.run("rank_work:forks", status, world=1, timeout=300)) == [status]


def test_these_tests_would_notice_a_daemon_or_a_descriptor():
    # In a new process: here, what an earlier test gives back meanwhile would cancel the planted leak.
    subprocess.run([sys.executable, "-c", LEAKS, DAEMON], cwd=Path(__file__).parents[2], check=True)


def test_the_host_learns_installed_imports_and_never_the_users_own(hosts, work):
    def had(name):
        return results(hosts.saving.run("rank_work:had", name, world=1, timeout=300))[0][0]

    assert [had("tabnanny"), had("tabnanny")] == [False, True]
    assert [had("own_module"), had("own_module")] == [False, False]


@pytest.mark.slow
def test_a_library_that_starts_a_thread_is_not_forked(work, tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "threaded.py").write_text(THREADED)
    monkeypatch.setattr(sys, "path", [*sys.path, str(packages)])
    with Launcher(["threaded"]) as launcher:
        for _ in range(2):
            assert results(launcher.run("rank_work:had", "threaded", world=1, timeout=300)) == [(False, True)]
