import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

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

def had(rank, name):
    before = name in sys.modules
    return before, getattr(__import__(name), "alive", bool)()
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
