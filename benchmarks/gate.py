"""False alarms and detection on real runs, for the learnt limits and for the fixed rules in use elsewhere.

A series is one configuration's metric, cut to the steps that all its runs share. For each, 20 baselines are drawn;
every other run is a candidate, as it is and with each regression multiplied in. Every series counts once.
"""

import argparse
import csv
import itertools
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

import samerun
from benchmarks.common import heading, row
from samerun.core.series import Series
from samerun.gating import record
from samerun.gating.align import Band
from samerun.gating.gate_results import GateResults
from samerun.gating.judge import judge
from samerun.gating.loss import LossGate
from samerun.gating.noise import TUNING
from samerun.gating.rules import Rules
from samerun.gating.timing import SpeedGate, limit_for
from samerun.logs import Reading, read_run

RUNS = Path(__file__).resolve().parents[2] / "shared" / "corpus" / "runs"
ALPHA = 0.01
DRAWS = 20

LOSS_CHANGES = {
    "false alarms": lambda u: 0 * u,
    "mid +0.25%": lambda u: 0.0025 * (u >= 0.5),
    "mid +0.5%": lambda u: 0.005 * (u >= 0.5),
    "mid +1%": lambda u: 0.01 * (u >= 0.5),
    "mid +3%": lambda u: 0.03 * (u >= 0.5),
    "last fifth +1%": lambda u: 0.01 * (u >= 0.8),
    "drift to +1%": lambda u: 0.01 * np.clip(4 * u - 3, 0, 1),
    "all +1%": lambda u: 0.01 + 0 * u,
}
TIME_CHANGES = {
    "false alarms": lambda u: 0 * u,
    "+1%": lambda u: 0.01 + 0 * u,
    "+2%": lambda u: 0.02 + 0 * u,
    "+5%": lambda u: 0.05 + 0 * u,
    "stalls": lambda u: 0.5 * (np.arange(len(u)) % 10 == 9),
}


def learnt_loss(band, tuning=TUNING):
    gate = LossGate(band, ALPHA, tuning=tuning)
    return lambda run: gate.examine(run).departs is not None or gate.burst(Series(band.steps, run)) is not None


def t_limit(band, alpha=ALPHA):
    late = band.steps >= band.steps[-1] / 2
    means = np.log(band.values[:, late]).mean(axis=1)
    limit = means.mean() - stdtrit(len(means) - 1, alpha) * means.std(ddof=1) * np.sqrt(1 + 1 / len(means))
    return lambda run: np.log(run[late]).mean() > limit


def fixed_loss(band):
    center = band.center
    return lambda run: (abs(run / center - 1) > 0.03).any()


def megatron_loss(band):
    spared = np.clip(len(band.steps) // 100, 1, 50)
    return lambda run: (abs(run / band.values[0] - 1) > 0.05).sum() > spared


def three_deviations(band):
    center, limit = band.center, 3 * band.values.std(axis=0, ddof=1)
    return lambda run: (abs(run - center) > limit).any()


def learnt_speed(band):
    gate = SpeedGate(band, "step_time", ALPHA, 0)
    return lambda run: gate.examine(run).departs is not None


def fixed_speed(band):
    limit = 0.95 * (1 / band.values).mean()
    return lambda run: (1 / run).mean() <= limit


def megatron_speed(band):
    window = np.flatnonzero((band.steps >= 30) & (band.steps <= 45))
    window = window if len(window) >= 4 else np.flatnonzero(band.steps >= 30)[:4]
    golden = np.median(band.values[0, window])
    return lambda run: abs(np.median(run[window]) / golden - 1) > 0.05


LOSS_GATES = {
    "samerun": learnt_loss,
    "t limit on the second half": t_limit,
    "the same at alpha 0.002, for about as few false alarms as samerun": lambda band: t_limit(band, 0.002),
    "fixed 3%": fixed_loss,
    "Megatron-LM": megatron_loss,
    "mean ± 3 sd": three_deviations,
}
SPEED_GATES = {"samerun": learnt_speed, "fixed 0.95": fixed_speed, "Megatron-LM": megatron_speed}


def load(root):
    """(configuration, column) to all its runs. Megatron-LM's files are not true repeats, and stay out."""
    series = {}
    for folder in sorted(path for path in root.glob("*/*") if path.is_dir() and path.parent.name != "megatron-lm"):
        runs = [read_run(path, Reading()).series for path in sorted(folder.glob("*.csv"))]
        for column in runs[0]:
            steps = np.array(sorted(set.intersection(*(set(run[column].steps.tolist()) for run in runs))))
            series[folder.name, column] = Band(steps, np.array([np.interp(steps, *run[column]) for run in runs]))
    return series


def draws(configuration, runs, size):
    """The same for each series of a configuration, so that they add up to whole runs."""
    random = np.random.default_rng(list(configuration.encode()))
    return [np.split(random.permutation(runs), [size]) for _ in range(DRAWS)]


def trial(series, make_gate, changes, size):
    """For each series, whether each candidate failed: changes by candidates."""
    failed = {}
    for key, (steps, values) in series.items():
        factors = [1 + change(steps / steps[-1]) for change in changes.values()]
        columns = []
        for good, others in draws(key[0], len(values), size):
            fails = make_gate(Band(steps, values[good]))
            columns += [[fails(run * factor) for factor in factors] for run in values[others]]
        failed[key] = np.array(columns).T
    return failed


def rates(failed):
    return 100 * np.mean([each.mean(axis=1) for each in failed.values()], axis=0)


def whole_runs(*trials):
    by_configuration = defaultdict(list)
    for failed in trials:
        for (configuration, _), each in failed.items():
            by_configuration[configuration].append(each[0])
    return 100 * np.mean([np.any(each, axis=0).mean() for each in by_configuration.values()])


def compare(title, series, gates, changes, size):
    print(f"\n## {title}: % of candidates failed, {len(series)} series, baselines of {size} runs\n")
    print(f"| gate | {' | '.join(changes)} | worst series |\n|{'---|' * (len(changes) + 2)}")
    trials = {}
    for name, make_gate in gates.items():
        trials[name] = trial(series, make_gate, changes, size)
        worst = max(100 * each[0].mean() for each in trials[name].values())
        print(f"| {name} | {' | '.join(f'{rate:.1f}' for rate in rates(trials[name]))} | {worst:.0f} |", flush=True)
    return trials


def cross_validate(series, size, folds=5):
    """Choose the constants on four fifths of the configurations, and score them on the fifth."""
    changes = {name: LOSS_CHANGES[name] for name in ("false alarms", "mid +0.5%", "mid +1%")}
    grid = itertools.product((0.25, 0.5, 1), (0.125, 0.25, 0.5))
    tunings = [TUNING._replace(trust=trust, freedom=freedom) for trust, freedom in grid]
    trials = [trial(series, lambda band, t=tuning: learnt_loss(band, t), changes, size) for tuning in tunings]
    configurations, held_out = sorted({key[0] for key in series}), {}
    for fold in range(folds):
        kept_back = configurations[fold::folds]
        seen = [rates({key: each for key, each in failed.items() if key[0] not in kept_back}) for failed in trials]
        best = max(range(len(seen)), key=lambda i: seen[i][1] if seen[i][0] <= 75 * ALPHA else -seen[i][0])
        held_out.update({key: each for key, each in trials[best].items() if key[0] in kept_back})
    return rates(held_out)


def end_to_end(root, size):
    totals = defaultdict(list)
    with open(root / "modded-nanogpt" / "index.csv") as index:
        for run in csv.DictReader(index):
            totals[run["config"], "time"].append([float(run["total_s"])])

    def learnt(band):
        limit = limit_for(np.log(band.values[:, 0]), ALPHA)
        return lambda run: limit.slowdown(np.log(run[0])) > limit.allowed(0)

    series = {key: Band(np.ones(1), np.array(values)) for key, values in totals.items()}
    return rates(trial(series, learnt, TIME_CHANGES, size))


def uncut(root, size):
    """% of good runs that fail, by cause, under the default rules: each at its own length, with its end-to-end time."""
    configurations, failed = defaultdict(list), Counter()
    for source in ("modded-nanogpt", "mlperf-v5.1"):
        with open(root / source / "index.csv") as index:
            for entry in csv.DictReader(index):
                run = read_run(root / source / entry["config"] / f"{entry['run']}.csv", Reading())
                run.seconds, run.timer = float(entry["total_s"]), "given"
                configurations[entry["config"]].append(run)
    for name, runs in configurations.items():
        for good, others in draws(name, len(runs), size):
            recorded = [runs[i] for i in good]
            record.add(baseline := record.start(recorded, {}, Rules(), Reading()), recorded)
            for i in others:
                judge(results := GateResults(), baseline, runs[i])
                causes = {finding.cause for finding in results.findings if finding.severity == "error"}
                for cause in causes and causes | {"any"}:
                    failed[cause] += 100 / (len(others) * DRAWS * len(configurations))
    return failed


def through_the_library(series, size):
    """The median time of `samerun.gate`, which must agree with the limits measured above."""
    seconds = []
    for (_, column), (steps, values) in series.items():
        runs = [{column: np.column_stack([steps, run]).tolist()} for run in values[: size + 1]]
        is_time = column == "step_ms"
        baseline = samerun.baseline(runs[:size], **{"step_time" if is_time else "loss": column}).baseline
        slower = values[size] * (1.01 if is_time else 1 + 0.005 * (steps >= steps[-1] / 2))
        candidate = {column: np.column_stack([steps, slower]).tolist()}
        started = time.perf_counter()
        report = samerun.gate(baseline, candidate, min_slowdown=0)
        seconds.append(time.perf_counter() - started)
        expected = (learnt_speed if is_time else learnt_loss)(Band(steps, values[:size]))(slower)
        assert (report.verdict == "fail") == expected, report
    return 1000 * np.median(seconds), 1000 * max(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=RUNS)
    parser.add_argument("--runs", type=int, default=5, help="runs in each baseline")
    parser.add_argument("--cross-validate", action="store_true", help="also choose the constants anew on each fold")
    options, _ = parser.parse_known_args()
    if not options.corpus.is_dir():
        print(f"Skipped: {options.corpus} is not there.")
        return
    series, size = load(options.corpus), options.runs
    losses = {key: band for key, band in series.items() if key[1] != "step_ms"}
    times = {key: band for key, band in series.items() if key[1] == "step_ms"}
    loss = compare("Loss", losses, LOSS_GATES, LOSS_CHANGES, size)
    speed = compare("Step time", times, SPEED_GATES, TIME_CHANGES, size)
    by_loss = dict(zip(LOSS_CHANGES, rates(loss["samerun"]), strict=True))
    by_speed = dict(zip(TIME_CHANGES, rates(speed["samerun"]), strict=True))

    heading(f"The gate, with baselines of {size} runs and --min-slowdown 0")
    row("false alarms, a loss series", f"{by_loss['false alarms']:.2f}%", "1% or less")
    row("false alarms, a step-time series", f"{by_speed['false alarms']:.2f}%", "1% or less")
    row("false alarms, a whole run", f"{whole_runs(loss['samerun'], speed['samerun']):.2f}%", "1.5% or less")
    row("the same under the fixed rules", f"{whole_runs(loss['fixed 3%'], speed['fixed 0.95']):.1f}%")
    failed = uncut(options.corpus, size)
    row("false alarms, an uncut run with its end-to-end time", f"{failed.pop('any', 0):.2f}%", "1.5% or less")
    row("the same, by cause", ", ".join(f"{cause} {rate:.2f}%" for cause, rate in failed.most_common()))
    row("loss +0.5% from mid-run found", f"{by_loss['mid +0.5%']:.1f}%", "48%, aim 60%")
    row("loss +1% from mid-run found", f"{by_loss['mid +1%']:.1f}%", "61%, aim 70%")
    row("step time +2% found", f"{by_speed['+2%']:.1f}%", "92%, aim 97%")
    total = end_to_end(options.corpus, size)
    row("end-to-end time of fixed-length runs: false alarms, +2% found", f"{total[0]:.2f}%, {total[2]:.1f}%")
    row(
        "one call on a loaded baseline: median, slowest",
        "{:.1f} ms, {:.1f} ms".format(*through_the_library(series, size)),
        "milliseconds",
    )
    if options.cross_validate:
        held_out = "{:.2f}%, {:.1f}%, {:.1f}%".format(*cross_validate(losses, size))
        row("on configurations kept back: false alarms, +0.5% and +1% found", held_out, "1%, 48%, 61%")


if __name__ == "__main__":
    main()
