"""Synthetic runs with the two kinds of noise that real ones have."""

import functools

import numpy as np

import samerun

STEPS = np.arange(10, 1001, 10)
LATE = STEPS >= 500


def run(seed, loss=1.0, time=1.0, steps=STEPS, offset=0.001, jitter=0.001):
    """`loss` and `time` multiply a healthy run. Its first step holds compilation."""
    random = np.random.default_rng(seed)
    losses = (2 + 8 * np.exp(-steps / 200)) * (1 + random.normal(0, offset) + random.normal(0, jitter, len(steps)))
    times = 0.2 * (1 + random.normal(0, 0.001) + random.normal(0, 0.003, len(steps)))
    times[0] = random.uniform(20, 40)
    return {"loss": np.column_stack([steps, losses * loss]), "step_time": np.column_stack([steps, times * time])}


@functools.cache
def good(count=5, **options):
    report = samerun.baseline([run(seed) for seed in range(count)], **options)
    assert report, report
    return report.baseline


def at(step, factor, steps=STEPS):
    return np.where(steps == step, factor, 1.0)


def write_csv(path, series):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = [points[:, 1].tolist() for points in series.values()]
    rows = zip(next(iter(series.values()))[:, 0].astype(int).tolist(), *columns, strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in [("step", *series), *rows]) + "\n")
    return path


def outcome(report):
    """The verdict, then each finding's cause, with "?" after a warning's."""
    return " ".join(
        [report.verdict, *dict.fromkeys(f.cause + "?" * (f.severity == "warning") for f in report.findings)]
    )
