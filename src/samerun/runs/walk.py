"""Going through two runs step by step, and telling causes from their consequences.

While the runs are *exact*, any state that differs is a cause. Once they have parted, by a fault or by rounding, only
what does not depend on arithmetic can still be judged: batches, random states and hyperparameters.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs import batches, drift, randomness, results, settings, state
from samerun.runs.pairs import Pair, Runs
from samerun.traces import summaries

ORDER = (
    "checkpoint", "weights", "buffers", "optimizer", "hyperparameters", "scaler", "mode", "rng", "data", "gradients",
    "rounding", "unknown",
)  # fmt: skip
# These act only in the update, so they cannot explain a step's loss or gradients.
_AFTER_BACKWARD = {"optimizer", "hyperparameters"}
_OTHER_BATCH = 0.3


@dataclass
class Outcome:
    errors: list[Finding] = field(default_factory=list)
    rounding: Pair | None = None
    """The first update whose results differ by rounding alone."""
    drift: float = 0.0
    """The furthest that outputs and gradients came apart by rounding."""
    harmless: list[str] = field(default_factory=list)
    muted: set[str] = field(default_factory=set)
    compared: range = range(0)


def compare(runs: Runs) -> Outcome:
    return _Walk(runs).run()


class _Walk:
    def __init__(self, runs: Runs) -> None:
        self._runs, self._outcome, self._state = runs, Outcome(), state.StateCheck()
        self._drifting = False
        self._closed: set[str] = set()
        """Causes that can no longer be told from consequences."""
        self._closing: set[str] = set()
        """Those that will be closed once every rank has had its say on this update."""
        self._innocent: set[tuple[int, str]] = set()
        """Each rank's streams that differed, and were drawn from, with no effect."""
        self._displaced: set[tuple[int, str]] = set()
        """Those that were in step until another mode or batch drew another count of numbers."""
        self._idle_modes: set[str] = set()

    def run(self) -> Outcome:
        runs, outcome = self._runs, self._outcome
        for index in itertools.count(runs.offset):
            if not (pairs := runs.pairs(index)):
                break
            found = self._causes(pairs)
            # With several ranks, one's fault changes every other's gradients, so results wait for all the causes.
            if not outcome.errors and {finding.cause for finding in found} <= _AFTER_BACKWARD:
                found += self._results(pairs, update=not found)
            known = self._closed | {finding.cause for finding in outcome.errors if not pairs[0].is_first}
            told = {finding.message for finding in outcome.errors}
            outcome.errors += _merged(f for f in found if f.cause not in known and f.message not in told)
            self._close(found)
        outcome.compared = range(runs.offset, index)
        outcome.muted = set(self._state.muted)
        if not outcome.errors:
            for reason in dict.fromkeys(self._state.muted.values()):
                names = words.fold(name for name, why in self._state.muted.items() if why == reason)
                outcome.harmless.append(f"{words.some(list(names))} differed, but {reason}")
            streams = sorted({randomness.label(stream) for _, stream in self._innocent})
            outcome.harmless += [f"{stream} differed, but its draws had no effect" for stream in streams]
        return outcome

    def _causes(self, pairs: list[Pair]) -> list[Finding]:
        runs, found = self._runs, []
        if runs.handover and pairs[0].index >= runs.handover[0]:
            self._drifting, self._outcome.drift = True, max(self._outcome.drift, runs.handover[1])
        exact = not self._drifting and not self._outcome.errors
        for pair in pairs:
            own = []
            if exact or pair.index == runs.offset:
                own = list(self._state.findings(pair))
                own = own if pair.is_first else self._blame_stream(pair, own)
            elif pair.is_first or pair.is_optimizers_first:
                own = list(state.optimizer(pair))
            if settings.follows_from_lost_optimizer(pair):
                self._closed.add("hyperparameters")
            own += settings.hyperparameters(pair, exact=exact or pair.is_first)
            if pair.index == runs.offset and not own and (lost := list(results.accumulation(pair))):
                own += lost
                if pair.b.backwards + runs.pending != pair.a.backwards:  # its batches are out of phase for good
                    self._closed |= {"data", "rng", "mode"}
            sound = exact and not {"weights", "buffers"} & {finding.cause for finding in own}
            if (exact or pair.is_first or not self._outcome.errors) and (
                modes := list(settings.mode(pair, self._idle_modes))
            ):
                own += modes
                self._displace(pair)
            own += self._inputs(pair, exact=sound and not (pair.is_first and pair.rank in self._state.suspects))
            if exact and not {finding.cause for finding in own} & {"rng", "data", "mode"} and (sound or pair.a.calls):
                own += self._state.tensors(pair, state.OTHER_BUFFERS)
            found += own
        return found

    def _inputs(self, pair: Pair, *, exact: bool) -> list[Finding]:
        """Causes `data` and `rng`, the more upstream first."""
        if {"data", "rng"} <= self._closed:
            return []
        tolerance = self._runs.tolerance
        if not exact:
            drifted = max(tolerance, 100 * self._outcome.drift)
            tolerance = min(drifted, _OTHER_BATCH) if self._drifting and not self._outcome.errors else _OTHER_BATCH
        differing = None if "data" in self._closed else batches.mismatch(pair, tolerance, exact=exact)
        batch = batches.Batches(pair, differing) if differing else None
        found = [batch.finding()] if batch else []
        if found:
            self._displace(pair)
        for stream in randomness.differing_streams(pair):
            if (pair.rank, stream) in self._displaced:
                continue
            if not randomness.drawn_within(pair, stream) or (not exact and (pair.rank, stream) in self._innocent):
                continue
            if batch and found[0].cause == "data" and (batch.explains(stream) or randomness.restored(pair, stream)):
                continue  # it would be in step, were the data
            if not self._has_effect(pair):
                self._innocent.add((pair.rank, stream))
            elif not any(list(finding.keys) == [stream.removeprefix("var ")] for finding in found):
                found.insert(0, randomness.finding(pair, stream, "the step draws other numbers"))
        if batch and not batch.same_samples:
            self._closing = {"data", "rng"}
        return found

    def _displace(self, pair: Pair) -> None:
        self._displaced |= {(pair.rank, stream) for stream in randomness.parting_streams(pair)}

    def _has_effect(self, pair: Pair) -> bool:
        if self._runs.repeats and not self._drifting:
            return not (pair.forward_same and summaries.all_same(pair.a.gradients, pair.b.gradients))
        limit = max(self._runs.tolerance, min(10 * self._outcome.drift, 0.01))
        return max(pair.forward_distance, pair.gradient_distance) > limit

    def _close(self, found: list[Finding]) -> None:
        self._closed |= self._closing
        if any(finding.cause == "mode" for finding in found):
            self._closed.add("rng")

    def _results(self, pairs: list[Pair], *, update: bool) -> list[Finding]:
        outcome = self._outcome
        if self._drifting:
            found = [finding for pair in pairs for finding in self._beyond_drift(pair)]
        else:
            found = self._first_departure(pairs, update=update)
        if not found and update:
            parted = [pair for pair in pairs if not pair.results_same or _weights_differ(pair)]
            outcome.drift = max([outcome.drift, *(max(p.forward_distance, p.gradient_distance) for p in parted)])
            if parted and not outcome.rounding:
                outcome.rounding, self._drifting = parted[0], True
        return found

    def _beyond_drift(self, pair: Pair) -> list[Finding]:
        runs, outcome = self._runs, self._outcome
        found = list(drift.frozen(pair))
        if not found and (leaps := list(drift.leap(pair, outcome.drift))):
            found = self._last_resort(pair, leaps)
        # Across a handover, the reference's two updates come from different runs.
        if (before := runs.pair(pair.rank, pair.index - 1)) and pair.index != (runs.handover or [None])[0]:
            found += drift.averages(before, pair, self._state.muted)
        return found

    def _first_departure(self, pairs: list[Pair], *, update: bool) -> list[Finding]:
        for check in (results.forward, results.gradients, results.update)[: 2 + update]:
            found = []
            for pair in pairs:
                if own := list(check(pair)):
                    found += (
                        self._last_resort(pair, own) if own[0].cause == "unknown" else self._blame_stream(pair, own)
                    )
            if found:
                return found
        return []

    def _last_resort(self, pair: Pair, unknown: list[Finding]) -> list[Finding]:
        """The results differ, so a difference that seemed harmless may not be."""
        if (blamed := self._blame_stream(pair, unknown)) is not unknown:
            return blamed
        if carried := list(results.carried(pair)):
            return carried
        suspect = self._state.suspects.get(pair.rank)
        if suspect and (pair.is_first or set(suspect.keys) & set(summaries.differing(pair.a.weights, pair.b.weights))):
            return [suspect]
        return list(settings.other_modes(pair)) or unknown

    def _blame_stream(self, pair: Pair, found: list[Finding]) -> list[Finding]:
        """A difference that nothing else explains is put down to a stream that differs and was just drawn from."""
        if not pair.index or not {finding.cause for finding in found} & {"weights", "unknown", "optimizer"}:
            return found
        for stream in randomness.differing_streams(pair):
            busy = randomness.drawn_within(pair, stream) or randomness.drawn_before(pair.timeline, pair.index, stream)
            if busy and (not pair.is_first or randomness.drawn_every_step(pair, stream)):
                return [randomness.finding(pair, stream, "the step's results differ")]
        return found


def _weights_differ(pair: Pair) -> bool:
    return any(name in pair.runs.held for name in summaries.differing(pair.a.weights, pair.b.weights))


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for all the ranks that have the same to say, in order of cause."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.cause, finding.message), []).append(finding)
    merged = []
    for first, *others in groups.values():
        ranks = list(dict.fromkeys(finding.rank for finding in (first, *others)))
        keys = list(dict.fromkeys(key for finding in (first, *others) for key in finding.keys))
        first = replace(first, keys=keys, details={**first.details, **({"ranks": ranks} if len(ranks) > 1 else {})})
        merged.append(first)
    return sorted(merged, key=lambda finding: ORDER.index(finding.cause))
