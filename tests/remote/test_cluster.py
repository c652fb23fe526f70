"""A real dask cluster on loopback gives the report that one machine gives, whatever happens to its workers."""

import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import dask
import distributed
import numpy as np
import pytest
from safetensors.numpy import save_file

import samerun
from samerun.core import cluster as our_cluster
from tests.support import causes


class Cluster:
    """The scheduler runs in this process, and each worker in its own, with no nanny to restart it."""

    def __init__(self, folder):
        self._folder, self.workers = folder, []
        options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "silence_logs": 50}
        self.local = distributed.LocalCluster(
            n_workers=0, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
        )
        self.address = self.local.scheduler_address

    def add_workers(self, count):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", self.address, "--host=127.0.0.1"]
        command += ["--nthreads=1", "--no-nanny", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        for _ in range(count):
            self.workers.append(subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL))
        self.local.wait_for_workers(len(self.workers), timeout=120)

    def kill_worker(self):
        worker = self.workers.pop()
        worker.kill()
        worker.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        while self.workers:
            self.kill_worker()
        self.local.close()


@pytest.fixture
def cluster(tmp_path_factory, web):
    with Cluster(tmp_path_factory.mktemp("workers")) as started:
        yield started


@pytest.fixture
def pair(web, prefix, monkeypatch):
    """Two files of several work units, named from the current folder, which is not the workers'."""
    (web.root / prefix).mkdir()
    monkeypatch.chdir(web.root / prefix)
    rng = np.random.default_rng(0)
    state = {
        name: rng.random((rows, 1000), "f4") for name, rows in {"large": 9000, "x": 3000, "y": 10, "z": 10}.items()
    }
    save_file(state, "a.safetensors")
    state["large"][8000:] += rng.random(1000, "f4")
    save_file(state | {"x": state["x"] * 2, "y": state["z"], "z": state["y"]}, "b.safetensors")
    return "a.safetensors", "b.safetensors"


def same_as_here(pair, **where):
    report = samerun.diff(*pair, maps=True, **where)
    assert causes(report) == ["swapped", "scaled", "changed"]
    assert report.to_dict() == samerun.diff(*pair, maps=True).to_dict()
    assert samerun.seal(pair[0], **where).root == samerun.seal(pair[0], output="other.seal").root
    assert samerun.verify(pair[0], **where)
    with open(pair[0], "r+b") as file:
        file.seek(40_000_000)
        file.write(b"damage")
    report = samerun.verify(pair[0], **where)
    assert causes(report) == ["corrupt"]
    assert report.to_dict() == samerun.verify(pair[0]).to_dict()


def with_a_worker_killed(cluster, web, check, *arguments, **options):
    """The report of a check of files on `web`, during which one of two workers dies."""
    cluster.add_workers(2 - len(cluster.workers))
    scheduler, killed, lock = cluster.local.scheduler, [], threading.Lock()

    def kill_a_busy_worker(request, forward):
        with lock:  # holds back every answer, so both workers are in the middle of a unit
            if not killed and any(worker.processing for worker in list(scheduler.workers.values())):
                while not all(worker.processing for worker in list(scheduler.workers.values())):
                    time.sleep(0.01)
                cluster.kill_worker()
                killed.append(True)
        return forward()

    web.fault = kill_a_busy_worker
    report = check(*arguments, dask=cluster.address, **options)
    assert (killed, len(scheduler.workers)) == ([True], 1)
    return report


def test_seal_and_verify_outlive_a_worker(cluster, pair, web, prefix, tmp_path):
    url, seal = f"{web.url}/{prefix}/{pair[0]}", tmp_path / "seal"
    root = samerun.seal(pair[0], output=tmp_path / "here").root
    assert with_a_worker_killed(cluster, web, samerun.seal, url, output=seal).root == root
    with open(pair[0], "r+b") as file:
        for offset in (1_000_000, 20_000_000, 40_000_000):  # one in each unit, so that losing any would show
            file.seek(offset)
            file.write(b"damage")
    expected = samerun.verify(url, seal=seal)
    assert causes(expected) == ["corrupt"] * 3
    assert with_a_worker_killed(cluster, web, samerun.verify, url, seal=seal).to_dict() == expected.to_dict()


def test_a_cluster_gives_the_same_reports_also_when_a_worker_is_killed(cluster, pair, web, prefix):
    urls = [f"{web.url}/{prefix}/{name}" for name in pair]
    expected = samerun.diff(*urls).to_dict()
    assert with_a_worker_killed(cluster, web, samerun.diff, *urls).to_dict() == expected

    same_as_here(pair, dask=cluster.address)
    returned = sum(prefix.nbytes_total for prefix in cluster.local.scheduler.task_prefixes.values())
    assert returned < 1e6


def test_any_executor_will_do(pair):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        same_as_here(pair, executor=executor)
        executor.submit(os._exit, 1).exception()
        report = samerun.diff(*pair, executor=executor)
    assert (report.verdict, "broke down" in report.summary) == ("inconclusive", True)


def test_a_cluster_with_no_worker_is_given_up(cluster, pair, monkeypatch):
    monkeypatch.setattr(our_cluster, "WORKERLESS_SECONDS", 0.2)
    monkeypatch.setattr(our_cluster, "_POLL_SECONDS", 0.05)
    for report in (samerun.diff(*pair, dask=cluster.address), samerun.seal(pair[0], dask=cluster.address)):
        assert (report.verdict, "had no worker" in report.summary) == ("inconclusive", True)
    assert sorted(os.listdir()) == list(pair)


def test_a_scheduler_that_goes_away(cluster, pair):
    with ThreadPoolExecutor(1) as background:
        report = background.submit(samerun.diff, *pair, dask=cluster.address)
        while not cluster.local.scheduler.tasks and not report.done():
            time.sleep(0.01)
        cluster.local.close()
        assert (report.result().verdict, "was lost" in report.result().summary) == ("inconclusive", True)


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_a_scheduler_that_is_killed_in_mid_work(pair, web, prefix, tmp_path):
    file = tmp_path / "scheduler.json"
    quiet = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0", f"--scheduler-file={file}"]
    commands = (["distributed.cli.dask_scheduler", "--port=0"], ["distributed.cli.dask_worker", "--no-nanny"])
    scheduler, worker = (
        subprocess.Popen([sys.executable, "-m", *command, *quiet], stderr=subprocess.DEVNULL) for command in commands
    )

    def kill_at_the_second_unit(request, forward):
        if request.range.ranges[0][0] > 20_000_000:
            scheduler.kill()
        return forward()

    try:
        with distributed.Client(scheduler_file=str(file)) as client:
            client.wait_for_workers(1, timeout=60)
            address = client.scheduler.address
        web.fault = kill_at_the_second_unit
        report = samerun.diff(*(f"{web.url}/{prefix}/{name}" for name in pair), dask=address)
        assert (report.verdict, "was lost" in report.summary) == ("inconclusive", True)
    finally:
        for process in (scheduler, worker):
            process.kill()
            process.wait()


def test_no_scheduler_at_the_address(pair):
    with socket.socket() as reserved, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        reserved.bind(("127.0.0.1", 0))
        report = samerun.diff(*pair, dask=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
    assert (report.verdict, "no dask scheduler answers" in report.summary) == ("inconclusive", True)
