"""Checkpoints on an object store or a web server, and work done in other processes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp

import samerun
from samerun.torch import VerifyingReader, load
from tests.remote.fixtures import prefix, s3, web  # noqa: F401
from tests.remote.servers import short_body, upload
from tests.seal import samples
from tests.seal.samples import files_of, find, flip, seal_of, state
from tests.support import causes

# ruff: noqa: F811


def mixed():
    """Tensors that are checked whole, and one that is checked in parts."""
    return state(20_000) | {"big": torch.randn(6 << 20)}


@pytest.mark.parametrize("write", [samples.torch_zip, samples.dcp_two])
def test_s3_fetches_each_byte_about_once(tmp_path, s3, prefix, write):
    path = write(tmp_path, tensors := mixed())
    url, total = upload(s3, path, prefix), sum(file.stat().st_size for file in files_of(path))
    for check in (samerun.verify, samerun.seal, samerun.verify):
        s3.reset()
        assert (report := check(url))
        assert total * 0.99 < sum(s3.sent) < total * 1.1
    assert report.root == samerun.seal(path).root
    flip(*find(path, tensors["model.b"][0]))
    upload(s3, path, prefix)
    assert [finding.keys for finding in samerun.verify(url).findings] == [["model.b"]]


def test_latest_and_loads_on_s3(tmp_path, s3, prefix):
    for step in (1, 2):
        path = samples.dcp_one(tmp_path, state()).rename(tmp_path / f"step-{step}")
        samerun.seal(path)
        if step == 2:
            flip(*find(path, state()["model.a"]))
        upload(s3, path, prefix)
    url, into = samerun.latest(f"{s3.url}/{prefix}").path, {"model.a": torch.zeros(4, 3)}
    assert url.endswith("step-1") and samerun.validate(f"{url}/__0_0.distcp", [(0, 100)])
    dcp.load(into, storage_reader=VerifyingReader(url, require_seal=True), no_dist=True)
    assert torch.equal(into["model.a"], state()["model.a"])
    assert torch.equal(load(upload(s3, samples.torch_zip(tmp_path, state()), prefix))["model.a"], into["model.a"])
    s3.fault = short_body
    assert samerun.latest(f"{s3.url}/{prefix}").verdict == samerun.verify(url).verdict == "inconclusive"


def test_a_web_server_that_lists_no_hidden_files(tmp_path, web, prefix):
    path = samples.dcp_two(tmp_path, state())
    (path / ".gitattributes").write_text("* -text")
    assert samerun.seal(upload(web, path, prefix)).verdict == "inconclusive"
    samerun.seal(path)
    assert samerun.verify(url := upload(web, path, prefix), require_seal=True)
    web.delete(f"{prefix}/dcp/.gitattributes")
    assert causes(samerun.verify(url)) == ["missing"]


def same_as_here(folder, **where):
    path = samples.dcp_two(folder, tensors := mixed())
    root = samerun.seal(path, **where).root
    assert samerun.verify(path, **where) and samerun.seal(path, force=True).root == root
    for key in ("big", "model.a"):
        flip(*find(path, tensors[key][-16:]))
    for _ in ("sealed", "unsealed"):
        report = samerun.verify(path, **where)
        assert causes(report) == ["corrupt", "corrupt"] and report.to_dict() == samerun.verify(path).to_dict()
        seal_of(path).unlink(missing_ok=True)


def test_a_process_pool_gives_the_same_answers(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        same_as_here(tmp_path, executor=pool)


def test_dask_gives_the_same_answers(tmp_path):
    from distributed import LocalCluster

    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "scheduler_port": 0}
    with LocalCluster(dashboard_address="127.0.0.1:0", **options) as cluster:
        same_as_here(tmp_path, dask=cluster.scheduler_address)
