"""Each command at a URL: the same answer as on disk, few bytes fetched, and no verdict from a faulty server."""

import json
import random
import shutil
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import samerun
from tests.formats.samples import save_dcp
from tests.formats.support import description, path_of
from tests.remote import servers
from tests.remote.servers import upload
from tests.support import causes, cli

FORMATS = ["model.safetensors", "model.pt", "dcp"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """12 MB in each format, and `other.safetensors`, where one tensor is doubled."""
    folder, generator = tmp_path_factory.mktemp("saved"), torch.Generator().manual_seed(0)
    state = {f"layers.{i}.weight": torch.randn(500, 500, generator=generator) for i in range(12)}
    save_file(state, folder / "model.safetensors")
    torch.save(state, folder / "model.pt")
    with pytest.warns(UserWarning):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "dcp", thread_count=3), no_dist=True)
    save_file(state | {"layers.7.weight": 2 * state["layers.7.weight"]}, folder / "other.safetensors")
    return folder


def fetched(server):
    """As a share of one checkpoint, since the last call."""
    total = sum(server.sent)
    server.reset()
    return total / 12e6


@pytest.mark.parametrize("name", FORMATS)
def test_show_fetches_headers_and_diff_fetches_each_byte_once(server, prefix, saved, name):
    url = upload(server, saved / name, prefix)
    assert samerun.show(url).tensors == samerun.show(saved / name).tensors
    assert fetched(server) < 0.01
    assert samerun.diff(url, saved / "model.safetensors")
    assert 1 <= fetched(server) < 1.05
    remote, local = (samerun.diff(a, saved / "other.safetensors") for a in (url, saved / name))
    assert causes(remote) == ["scaled"]
    assert remote.tensors == local.tensors
    assert fetched(server) < 1.15


def test_a_column_major_tensor_is_fetched_once_and_in_few_requests(web, prefix, tmp_path):
    rows = np.random.default_rng(0).integers(0, 1 << 16, (3000, 3000), "u2")
    np.save(tmp_path / "columns.npy", np.asfortranarray(rows))
    url = upload(web, tmp_path / "columns.npy", prefix)
    np.save(tmp_path / "rows.npy", rows)
    assert samerun.diff(tmp_path / "rows.npy", url)
    assert len(web.sent) < 10 and sum(web.sent) < 1.05 * rows.nbytes
    rows[2999, 1234] ^= 4
    np.save(tmp_path / "rows.npy", rows)
    assert "one flipped bit at [2999, 1234]" in samerun.diff(tmp_path / "rows.npy", url).findings[0].message


def test_the_headers_in_a_folder_for_each_rank_are_fetched_side_by_side(web, prefix, tmp_path):
    for rank in range(8):
        (tmp_path / f"saved/rank{rank}").mkdir(parents=True)
        np.save(tmp_path / f"saved/rank{rank}/state.npy", np.full(9, rank))
    url = upload(web, tmp_path / "saved", prefix)
    all_asking = threading.Barrier(8, timeout=30)
    web.fault = lambda request, forward: (all_asking.wait(), forward())[1]
    assert samerun.show(url).tensors == samerun.show(tmp_path / "saved").tensors


@pytest.mark.parametrize("server", ["s3", pytest.param("seaweed", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize(("name", "file"), [("model.safetensors", ""), ("dcp", "/__0_1.distcp")])
def test_seal_verify_and_latest_in_a_bucket(server, prefix, saved, name, file):
    old, new = (upload(server, saved / name, f"{prefix}/step-{step}") for step in (9, 10))
    assert samerun.seal(old)
    assert samerun.seal(new)
    fetched(server)
    assert samerun.verify(new, require_seal=True)
    assert 1 <= fetched(server) < 1.15
    assert samerun.latest(f"{server.url}/{prefix}").step == 10

    data = bytearray((saved / f"{name}{file}").read_bytes())
    data[1_500_000] ^= 1
    server.put(f"{prefix}/step-10/{name}{file}", bytes(data))
    (finding,) = samerun.verify(new).findings
    assert (finding.cause, len(finding.keys)) == ("corrupt", 1)
    assert finding.offset <= 1_500_000 < finding.offset + finding.length
    assert samerun.latest(f"{server.url}/{prefix}").step == 9


@pytest.mark.parametrize("name", ["model.safetensors", "dcp"])
def test_a_seal_made_on_disk_is_found_on_a_web_server(web, prefix, saved, name):
    shutil.copytree(saved, web.root / prefix)
    assert samerun.seal(web.root / prefix / name)
    assert samerun.verify(f"{web.url}/{prefix}/{name}", require_seal=True)


def test_a_marker_that_the_index_page_hides_is_found(web, prefix):
    assert not samerun.open_checkpoint(upload(web, path_of("olmo_core"), prefix)).flaws


def test_the_files_of_a_folder_are_opened_side_by_side(web, prefix):
    """Each zip has an entry's header in its middle, and no request for one is answered until all have come."""
    (folder := web.root / prefix).mkdir()
    for rank in range(8):
        torch.save({"a": torch.full((50_000,), rank), "b": torch.ones(100_000)}, folder / f"rank{rank}.pt")
    middles = threading.Barrier(8, timeout=20)

    def wait_for_the_others(request, forward):
        if 300_000 < request.range.ranges[0][0] < 500_000:
            middles.wait()
        return forward()

    web.fault = wait_for_the_others
    checkpoint = samerun.open_checkpoint(f"{web.url}/{prefix}/")
    web.reset()
    assert not middles.broken
    assert description(checkpoint) == description(folder)


@pytest.mark.parametrize("fault", [servers.status(503), servers.short_body, servers.ignored_range])
def test_a_fault_at_any_request_is_inconclusive_and_never_damage(web, prefix, saved, fault):
    url = upload(web, saved / "model.pt", prefix)
    for check in (lambda: samerun.diff(url, saved / "model.pt"), lambda: samerun.verify(url)):
        web.fault = servers.failing(1, servers.status(500))
        assert check()
        needed = len(web.sent) - 1
        for good in sorted({0, 1, needed // 2, needed - 1}):
            web.reset()
            left = iter(range(good))
            web.fault = lambda request, forward, left=left: (
                fault(request, forward) if next(left, None) is None else forward()
            )
            report = check()
            assert (report.verdict, set(causes(report))) == ("inconclusive", {"unreadable"})
        web.reset()


def test_an_object_that_is_replaced_during_a_diff(server, prefix, saved):
    url = upload(server, saved / "model.safetensors", prefix)

    def replace(request, forward):
        response = forward()
        server.put(f"{prefix}/model.safetensors", (saved / "other.safetensors").read_bytes())
        return response

    server.fault = servers.failing(1, replace)
    report = samerun.diff(url, saved / "model.safetensors")
    assert report.verdict == "inconclusive"
    assert "changed while it was being read" in report.summary


def test_logs_and_a_baseline_in_a_bucket(s3, prefix):
    for seed, factor in enumerate([1, 1, 1, 1, 1, 1.3]):
        noise = random.Random(seed)
        rows = [{"step": step, "loss": factor * (2 + 50 / (step + 10)) + noise.gauss(0, 0.01)} for step in range(100)]
        s3.put(f"{prefix}/{seed}.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
    logs, baseline = [f"{s3.url}/{prefix}/{seed}.jsonl" for seed in range(6)], f"{s3.url}/{prefix}/baseline.json"
    assert len(samerun.metrics(logs[0]).series["loss"]) == 100
    assert samerun.baseline(*logs[:4], output=baseline)
    assert [samerun.gate(baseline, log).verdict for log in logs[4:]] == ["pass", "fail"]


def test_credentials_in_a_url_reach_no_report(web, prefix, saved):
    upload(web, saved / "model.pt", prefix)
    folder = web.url.replace("//", f"//me:{servers.SECRET}@") + f"/{prefix}"
    for url in (f"{folder}{name}?token={servers.SECRET}" for name in ("/model.pt", "/absent.pt", "/")):
        reports = [samerun.diff(url, saved / "other.safetensors")]
        reports += [check(url) for check in (samerun.show, samerun.verify, samerun.seal, samerun.latest)]
        reports += [samerun.metrics(url), samerun.gate(url, url), samerun.baseline(url, url, output=url)]
        assert [report for report in reports if servers.SECRET in json.dumps(report.to_dict())] == []


def test_the_command_line_reads_a_bucket_and_writes_a_report_there(s3, prefix, saved):
    url = upload(s3, saved / "model.pt", prefix)
    done = cli("diff", url, saved / "other.safetensors", "--html", f"{s3.url}/{prefix}/report.html")
    assert (done.returncode, done.stderr) == (1, "")
    assert b"layers.7.weight" in s3.client.get_object(Bucket="bucket", Key=f"{prefix}/report.html")["Body"].read()


def test_headers_that_are_read_side_by_side_leave_warnings_on(web, prefix, tmp_path):
    for i in range(8):
        np.savez(tmp_path / f"part{i}.npz", *[np.ones(2)] * 100)
    url = upload(web, tmp_path, prefix)
    assert samerun.show(f"{url}/part0.npz")  # Imports add filters of their own.
    filters, interval = list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        assert samerun.show(url)
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == filters


def test_a_presigned_url_is_verified_though_its_signature_opens_no_seal(web, prefix, tmp_path):
    torch.save({"weight": torch.arange(1000.0)}, tmp_path / "model.pt")
    data = (tmp_path / "model.pt").read_bytes()
    web.refuses = lambda request: not request.path.endswith("/model.pt")
    url = f"{web.url}/{prefix}/model.pt?X-Amz-Signature=dummy"
    web.put(f"{prefix}/model.pt", data)
    assert samerun.verify(url)
    web.put(f"{prefix}/model.pt", data[:3000] + b"damage" + data[3006:])
    assert samerun.verify(url).verdict == "fail"


def test_a_server_that_refuses_dotfiles(web, prefix, tmp_path):
    (tmp_path / "plain").mkdir()
    torch.save({"weight": torch.ones(8)}, tmp_path / "plain" / "model.pt")
    save_dcp({"weight": torch.ones(8)}, tmp_path / "dcp")
    plain, needs_one = (servers.upload(web, tmp_path / name, prefix) for name in ("plain", "dcp"))
    web.refuses = lambda request: "/." in request.path
    assert samerun.diff(plain, tmp_path / "plain")
    report = samerun.verify(needs_one)
    assert (report.verdict, ".metadata" in report.summary) == ("inconclusive", True)
