import pytest

from tests.render.schema import validate
from tests.resume.cases import JOBS, Case


def line_with(job, text):
    return next(n for n, line in enumerate((JOBS / job).read_text().splitlines(), 1) if text in line)


def repeat(warm, job, switches, **options):
    report = Case(job, switches).run(warm, "repeat", **options)
    validate(report)
    return report


@pytest.mark.parametrize("job", ["loader", "gan", "by_hand"])
def test_a_seeded_job_repeats(warm, job):
    report = repeat(warm, job, "")
    assert (report["verdict"], report["findings"]) == ("pass", [])


@pytest.mark.parametrize(
    ("job", "switch", "cause", "file", "text"),
    [
        ("manual", "unseeded-jitter", "rng", "manual.py", "jitter = np.random.default_rng"),
        ("manual", "unseeded-numpy", "rng", "manual.py", "np.random.seed()"),
        ("manual", "racy-op", "unknown", "manual.py", "the racy line"),
        ("stream", "unseeded-tokens", "rng", "stream.py", "np.random.default_rng"),
        ("stream", "racy-backward", "gradients", "stream.py", "the racy backward"),
        ("loader", "no-seeds", "weights", "common.py", "nn.Linear(6, 16)"),
    ],
)
def test_the_line_is_named(warm, job, switch, cause, file, text):
    first = repeat(warm, job, switch, steps=2)["findings"][0]
    assert (first["severity"], first["cause"], first["step"]) == ("error", cause, 1)
    assert (first["file"], first["line"]) == (str(JOBS / file), line_with(file, text)), first


def test_an_unseeded_number_that_reaches_an_op_is_not_blamed_on_the_op(warm):
    first = repeat(warm, "manual", "unseeded-mixup", steps=2)["findings"][0]
    assert first["cause"] == "rng"
    assert f"manual.py:{line_with('manual.py', 'mixup = ')}" in first["message"], first
    assert "kernel" not in first["fix"]


@pytest.mark.slow
def test_the_rank_is_named(warm):
    [finding] = repeat(warm, "ranks", "unseeded-rank", steps=2)["findings"]
    assert (finding["cause"], finding["rank"], finding["line"]) == ("rng", 1, line_with("ranks.py", "torch.seed()"))


@pytest.mark.slow
def test_the_line_is_named_in_a_loaders_worker(warm):
    first = repeat(warm, "loader", "unseeded-augmentation workers", steps=1)["findings"][0]
    assert (first["cause"], first["line"]) == ("rng", line_with("loader.py", "default_rng()")), first


def test_nothing_is_seeded_unless_asked(warm):
    assert repeat(warm, "loader", "no-seeds", deterministic=True, steps=3)["verdict"] == "pass"


@pytest.mark.parametrize(("exact", "verdict"), [(True, "fail"), (False, "pass")])
def test_rounding_fails_unless_allowed(warm, exact, verdict):
    report = repeat(warm, "manual", "noise", exact=exact, steps=3)
    assert (report["verdict"], [finding["cause"] for finding in report["findings"]]) == (verdict, ["rounding"])


@pytest.mark.parametrize(("switch", "verdict"), [("unseeded", "fail"), ("never-save", "inconclusive")])
def test_a_job_without_steps_is_judged_by_its_checkpoints(warm, switch, verdict):
    assert repeat(warm, "by_hand", switch)["verdict"] == verdict
