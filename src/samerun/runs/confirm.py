"""Proving causes: restart again with a suspect put back, and see whether the run now follows the uninterrupted one."""

import bisect
import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from samerun.probe import snapshots
from samerun.probe.plan import Plan, PutBack
from samerun.runs import naming, suspects
from samerun.runs.batches import OtherBatch
from samerun.runs.differences import Difference, Kind
from samerun.runs.observe import Observation, observe
from samerun.runs.pairs import RunPair
from samerun.runs.suspects import Remedy, Suspect, Theory
from samerun.traces.reader import Trace

_STEPS = 16
"""An experiment goes on for this many steps after the departure."""
_MOST_EXPERIMENTS = 10
_MOST_NARROWINGS = 3


class Runner(Protocol):
    """Further runs, each in a folder of its own and cut off after so many updates."""

    def restart(self, plan: Plan, updates: int) -> Trace: ...

    def straight(self, plan: Plan, updates: int) -> Trace: ...


class Result(NamedTuple):
    runs: RunPair
    observation: Observation

    @property
    def matched(self) -> range:
        """The steps that follow the uninterrupted run."""
        runs, parted = self.runs, self.observation.differences
        end = parted[0].pair.step if parted else runs.steps[runs.compared[-1]] + 1
        return range(runs.steps[runs.offset], end)


class Cures(NamedTuple):
    """`cured` were put back together in `result`. `open` are suspected of what was left then."""

    cured: list[Suspect]
    result: Result
    open: Theory


class Experiments:
    """Experiments on one restart. Our files go into `folder`."""

    def __init__(self, runs: RunPair, reruns: Runner, folder: str) -> None:
        self._runs, self._reruns, self._folder = runs, reruns, folder
        self._snapshot, self._snapshot_updates = "", 0
        self.count = 0

    def run(self, remedies: Sequence[Remedy], departure: int) -> Result | None:
        """None if the job does not get as far as it did without the remedies."""
        runs = self._runs
        end = min(bisect.bisect(runs.steps, runs.steps[departure] + _STEPS), runs.compared.stop)
        self.count += 1
        trace = self._reruns.restart(self.plan(remedies, end - runs.offset), end - runs.offset)
        again = dataclasses.replace(runs, b=trace.ranks, fetches=(runs.fetches[0], trace.fetches))
        if trace.errors or trace.ranks.keys() != runs.b.keys() or again.compared.stop < end:
            return None
        return Result(again, observe(again))

    def plan(self, remedies: Sequence[Remedy], updates: int = 1) -> Plan:
        runs = self._runs
        opening = runs.first[runs.offset]
        orders = []
        if any(remedy.part == "batch" and remedy.every_step for remedy in remedies):
            # The job's own loader still runs, and draws at its own epochs' ends, which a replay does not move.
            remedies = [Remedy("draws", r.names, every_step=True) if r.part == "streams" else r for r in remedies]
        for part, names, every_step in remedies:
            if part == "schedule":
                source = self._schedule(updates)
            elif opening.snapshot and not every_step:
                source = opening.snapshot
            else:
                source = self._straight_snapshot(updates if every_step else 1)
            orders.append(PutBack(part, source, names, updates if every_step else 1))
        theirs = naming.counterparts(opening, runs.b[min(runs.b)][0])
        return Plan(put_back=orders, renamed=[(there, here) for here, there in theirs.items()])

    def _schedule(self, updates: int) -> str:
        """The reference's trace holds every setting, so no run has to store them."""
        runs, folder = self._runs, os.path.join(self._folder, "schedule")
        for rank, own in runs.a.items():
            for number, update in enumerate(own[runs.offset : runs.offset + updates]):
                snapshots.store(folder, rank, number, "update", "schedule", update.settings)
        return folder

    def _straight_snapshot(self, updates: int) -> str:
        """A snapshot from a new straight run, for what the killed process did not live to store."""
        if self._snapshot_updates < updates:
            offset = self._runs.offset
            trace = self._reruns.straight(Plan(snapshot=offset + 1), offset + updates)
            self._snapshot = next((update.snapshot for update in trace.updates if update.snapshot), self._folder)
            self._snapshot_updates = updates
        return self._snapshot


def prove(experiments: Experiments, observed: Result) -> Cures:
    """Put back one theory after another. Where the cure is partial, keep it and go on to the next cause."""
    cured: Theory = []
    result = observed
    while result.observation.differences:
        theories = suspects.theories(result.observation)
        for theory in theories:
            if better := _cures(experiments, cured, theory, result):
                theory, result = _narrowed(experiments, cured, theory, result, better)
                cured += theory
                break
        else:
            # Results that differ in the very step of a suspect may only show that it was put back too late.
            first = result.observation.differences[0]
            too_late = first.kind >= Kind.FORWARD and any(s.found[0].pair.index == first.pair.index for s in cured)
            return Cures(cured, result, [] if too_late else theories[-1])
    return Cures(cured, result, [])


def _cures(experiments: Experiments, cured: Theory, theory: Theory, before: Result) -> Result | None:
    """The experiment's result, if the runs now part later, and in another way, or not at all."""
    if experiments.count >= _MOST_EXPERIMENTS or not all(suspect.remedies for suspect in theory):
        return None
    departure = before.observation.differences[0]
    result = experiments.run(
        [remedy for suspect in cured + theory for remedy in suspect.remedies], departure.pair.index
    )
    if result is None or not (left := result.observation.differences):
        return result
    treated = {_symptom(suspect.found[0]) for suspect in theory}
    later = (left[0].pair.index, left[0].kind) > (departure.pair.index, departure.kind)
    return result if later and treated.isdisjoint(map(_symptom, left)) else None


def _symptom(found: Difference) -> tuple[Kind, bool]:
    """The difference's kind, and whether it is the same samples with other contents."""
    return found.kind, found.kind is Kind.INPUTS and OtherBatch(found).same_samples


def _narrowed(
    experiments: Experiments, cured: Theory, theory: Theory, before: Result, best: Result
) -> tuple[Theory, Result]:
    """Where several variables were put back, see whether half of them will do as well."""
    *others, suspect = theory
    candidates = list(suspect.variables)
    for _ in range(_MOST_NARROWINGS):
        if len(suspect.variables) < 2 or not candidates:
            break
        half = candidates[: max(len(candidates) // 2, 1)]
        fewer = suspects.blaming(suspect, half)
        result = _cures(experiments, cured, [*others, fewer], before)
        if result and len(result.matched) >= len(best.matched):
            suspect, best, candidates = fewer, result, half
        else:
            candidates = candidates[len(half) :]
    return [*others, suspect], best
