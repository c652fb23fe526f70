import pytest

from tests.plugin.conftest import run_pytest

CONFTEST = """
import os, pytest

def pytest_addoption(parser):
    parser.addoption("--colour-of-the-day")

@pytest.fixture(scope="module")
def in_rank(request):
    return int(os.environ["RANK"]), request.config.getoption("--colour-of-the-day")
"""

TESTS = """
import os, sys, time, unittest
import pytest
import torch
import torch.distributed as dist
from samerun.testing import assert_same

two = pytest.mark.ranks(2)

@pytest.mark.parametrize("world", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (1, 3)])
def test_sum(world, in_rank, tmp_path):
    assert in_rank == (dist.get_rank(), "red")
    assert not hasattr(sys, "touched")
    sys.touched = True
    (tmp_path / str(dist.get_rank())).touch()
    dist.all_reduce(total := torch.ones(()))
    assert total == world == len(list(tmp_path.iterdir()))

@pytest.mark.ranks(2, backend=None)
def test_own_init():
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    dist.all_gather_object(ranks := [None, None], dist.get_rank())
    assert ranks == [0, 1]

class TestInClass:
    @two
    def test_fails(self):
        print("hello from", dist.get_rank())
        mine = dist.get_rank()
        assert mine + 40 == 40
        dist.barrier()

@two
def test_dies():
    if dist.get_rank():
        os.abort()
    dist.barrier()

@pytest.mark.ranks(1, timeout=3)
def test_hangs():
    time.sleep(3600)

@pytest.mark.ranks(1)
def test_skips():
    pytest.skip("not today")

@pytest.mark.ranks(1)
@pytest.mark.xfail(strict=True)
@pytest.mark.parametrize("ok", [False, True])
def test_xfail(ok):
    assert ok

@pytest.fixture
def broken():
    yield
    raise KeyError("in teardown")

@pytest.mark.ranks(1)
def test_teardown(broken):
    pass

@pytest.mark.ranks(1)
@pytest.mark.parametrize("pid", [os.getpid()], ids=lambda pid: "there" if "RANK" in os.environ else "here")
def test_unstable_id(pid):
    pass

@pytest.mark.ranks(1)
def test_exits():
    pytest.exit("enough", returncode=0)

@pytest.mark.ranks(1)
def test_xfails_itself():
    pytest.xfail("known")

class TestUnit(unittest.TestCase):
    @pytest.mark.ranks(1)
    def test_unit_passes(self):
        self.assertTrue(dist.is_initialized())

    @pytest.mark.ranks(1)
    def test_unit_fails(self):
        self.assertFalse(dist.is_initialized())

@pytest.mark.ranks(0)
def test_no_ranks():
    pass

@pytest.mark.ranks("two")
def test_wrong_marker():
    pass

@two
def test_sharded_state():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    whole = torch.arange(5.0)
    sharded = {"w": distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])}
    assert_same(sharded, {"w": whole})
    assert_same([torch.nn.ParameterDict(sharded)], [{"w": whole}])
    with pytest.raises(AssertionError, match="permuted|changed"):
        assert_same(sharded, {"w": whole.flip(0)})

def test_here():
    assert not dist.is_initialized() and not hasattr(sys, "touched")
"""

OUTCOMES = {
    **dict.fromkeys(["test_sum[1]", "test_sum[3]", "test_own_init", "test_sharded_state", "test_here"], "passed"),
    **dict.fromkeys(["test_fails", "test_dies", "test_hangs", "test_teardown", "test_xfail[True]"], "failure"),
    **dict.fromkeys(["test_unstable_id[here]", "test_wrong_marker", "test_no_ranks", "test_exits"], "failure"),
    "test_unit_passes": "passed",
    "test_unit_fails": "failure",
    "test_xfails_itself": "xfail",
    "test_skips": "skipped",
    "test_xfail[False]": "xfail",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return run_pytest(folder, "--colour-of-the-day=red", "--strict-markers", conftest=CONFTEST, test_it=TESTS)


def test_ranks_pass_fail_skip_and_say_where(run):
    assert run.outcomes == OUTCOMES, run.output
    failed, died, hung = (run.texts[f"test_{name}"] for name in ("fails", "dies", "hangs"))
    assert "Rank 1 failed: assert (1 + 40) == 40" in failed and ">       assert mine + 40 == 40" in failed
    assert "Rank 1 died with signal 6" in died and "os.abort()" in died
    assert "Rank 0 hung" in hung and "time.sleep(3600)" in hung
    assert not any(harness in failed + died + hung for harness in ("pluggy", "_pytest/", "samerun/testing"))
    assert "not today" in run.texts["test_skips"] and "in teardown" in run.texts["test_teardown"]
    assert "found no test" in run.texts["test_unstable_id[here]"] and "enough" in run.texts["test_exits"]
    assert "Wrong use" in run.texts["test_no_ranks"]
    assert "output of rank 1" in run.output and "hello from 1" in run.output


@pytest.mark.slow
def test_ranks_under_xdist_and_in_deterministic_mode(suite):
    more = "@two\ndef test_mode():\n    assert torch.are_deterministic_algorithms_enabled()\n"
    arguments = ["-n2", "--samerun-deterministic", "--colour-of-the-day=red", "-Werror::pytest.PytestWarning"]
    plugins = ("_samerun_pytest", "xdist.plugin", "pytest_timeout")
    run = suite(*arguments, plugins=plugins, conftest=CONFTEST, test_it=TESTS + more)
    assert run.outcomes == {**OUTCOMES, "test_mode": "passed"}, run.output
