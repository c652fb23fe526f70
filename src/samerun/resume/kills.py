"""Choosing where to kill."""

import bisect
from dataclasses import dataclass, replace
from typing import TypeVar

from samerun.core import words
from samerun.core.errors import UsageError
from samerun.probe.plan import MidSaveKill, Plan
from samerun.resume.request import AFTER_SAVE, DURING_SAVE, SIGTERM, Request
from samerun.resume.saves import Save
from samerun.resume.writes import final_name
from samerun.traces.reader import Trace, epoch_starts, step_numbers
from samerun.traces.records import Write

T = TypeVar("T")
_MOST_BETWEEN = 5


@dataclass(frozen=True)
class Kill:
    mode: str
    update: int
    """The update after which the save is made, or the signal comes."""
    plan: Plan
    place: str = ""
    """Where in its epoch or its save, for messages."""

    def after_restart(self, offset: int) -> Plan:
        """The plan for a process that begins after update `offset`."""

        def shifted(update: int | None) -> int | None:
            return None if update is None else max(update - offset, 1)

        plan = self.plan
        return plan._replace(park=shifted(plan.park), terminate=shifted(plan.terminate), closely=shifted(plan.closely))


class Chooser:
    """`trace` and `saves` are the straight run's; `end` is the last update that a kill may come before."""

    def __init__(self, request: Request, trace: Trace, saves: list[Save], end: int) -> None:
        self._request, self._trace, self._end = request, trace, end
        self._steps, self._epochs = [0, *step_numbers(trace.updates)], epoch_starts(trace.updates)
        self._saves = {save.update: save for save in saves if save.update < end}
        if trace.background and saves and not any(self._saves):  # the steps outran every save
            self._saves = {end // 2: replace(saves[0], update=end // 2)}

    def series(self) -> list[list[Kill]]:
        """Each list is one trial's kills in a row."""
        request = self._request
        if request.kill == DURING_SAVE:
            periodic = [update for update in self._saves if update]
            chosen = self._asked(list(self._saves)) or periodic[1:2] or periodic
            return [[kill] for update in chosen for kill in self._tears(self._saves[update])]
        offered, make = list(self._saves), self._after_save
        if request.kill == SIGTERM:
            offered, make = [u for u in range(1, self._end - 2) if self._steps[u] != self._steps[u + 1]], self._sigterm
        spaced = offered if request.kill == AFTER_SAVE else offered[:: max(len(offered) // (3 * request.kills), 3)]
        series = []
        for first in self._asked(offered) or self._defaults([update for update in offered if update], spaced):
            following = [update for update in spaced if update > first + 2 * (request.kill == SIGTERM)]
            series.append([make(update) for update in [first, *following[: request.kills - 1]]])
        return series

    def _asked(self, offered: list[int]) -> list[int]:
        by_step = {self._steps[update]: update for update in offered}
        for step in self._request.after:
            if step not in by_step:
                steps = words.some([str(step) for step in by_step], 12) or "none"
                raise UsageError(f"--after {step}: the job cannot be killed there. Steps that it offers: {steps}")
        return [by_step[step] for step in dict.fromkeys(self._request.after)]

    def _defaults(self, offered: list[int], spaced: list[int]) -> list[int]:
        """An early kill leaves the most steps to compare, and a late one has the most behind it."""
        if self._request.kill == SIGTERM:  # after a periodic save if there is one, and not right at one
            offered = [u for u in offered if u > min(filter(None, self._saves), default=0)] or offered
            offered = [u for u in offered if u not in self._saves or u in self._epochs] or offered
        room = self._request.kills - 1
        offered = [u for u in offered if sum(later > u for later in spaced) >= room] or offered[:1]
        offered = [u for u in offered if self._steps[u] + 2 <= self._steps[self._end]] or offered
        if not self._epochs:
            third = len(offered) // 3
            return list(dict.fromkeys(offered[third : third + 2] + offered[-1:]))
        ends, middles = [u for u in offered if u in self._epochs], [u for u in offered if u not in self._epochs]
        later = [u for u in middles if u > self._epochs[1]]
        return list(dict.fromkeys(((later or middles or ends)[:1]) + (ends or middles)[-1:]))

    def _place(self, update: int) -> str:
        return "" if not self._epochs else "at an epoch's end" if update in self._epochs else "in mid-epoch"

    def _after_save(self, update: int) -> Kill:
        """The process goes on for two steps, to show what should follow, but stops before it saves again."""
        two_steps = bisect.bisect(self._steps, self._steps[update] + 2) - 1
        following = min((other for other in self._saves if other > update), default=self._end)
        plan = Plan(park=min(two_steps, following, self._end), closely=1 if self._trace.background else update + 1)
        return Kill(AFTER_SAVE, update, plan, self._place(update))

    def _sigterm(self, update: int) -> Kill:
        plan = Plan(terminate=update, park=self._end - 1, closely=self._previous(update + 1) or update)
        return Kill(SIGTERM, update, plan, self._place(update))

    def _previous(self, update: int) -> int:
        return max((other for other in self._saves if other < update), default=0)

    def _tears(self, save: Save) -> list[Kill]:
        writes = [[write for write in own if write.update == save.update] for own in self._trace.writes]
        closely = 1 if self._trace.background else self._previous(save.update) + 1
        found = tears([own for own in writes if own], save.files, save.update)
        return [
            Kill(DURING_SAVE, save.update, Plan(mid_save=mid_save, closely=closely), place) for mid_save, place in found
        ]


def tears(
    processes: list[list[Write]], sizes: dict[str, int], update: int, skip: int = 0
) -> list[tuple[MidSaveKill, str]]:
    """Places inside and between the files of one save. `skip` writes came before it, since the update."""
    processes = sorted(processes, key=lambda own: own[0].rank)
    inside, between = [], []
    for own in _spread(processes, 2):
        for place, write in enumerate(own):
            mid_save = MidSaveKill(update, write.rank, skip + place + 1)
            if write.op == "write" and write.file:
                size = sizes.get(final_name(own, place), min(sizes.values()))
                if size > 1:
                    inside.append((size, mid_save._replace(size=size // 2), f"halfway through {write.file}"))
            if place or own is not processes[0]:
                doing = {"write": "is written", "rename": "gets its name", "remove": "is removed"}[write.op]
                between.append((mid_save, f"before {write.to or write.file} {doing}"))
    if not inside:  # compiled code writes the files
        name = max(sizes, key=sizes.__getitem__)
        inside = [(0, MidSaveKill(update, 0, skip, sizes[name] // 2), f"halfway through {name}")]
    chosen = [max(inside, key=lambda entry: entry[0]), *_spread(inside, 2)]
    return list(dict.fromkeys([entry[1:] for entry in chosen] + _spread(between, _MOST_BETWEEN)))


def _spread(items: list[T], most: int) -> list[T]:
    """The first, the last, and evenly between."""
    if len(items) <= most:
        return items
    return [items[round(place * (len(items) - 1) / (most - 1))] for place in range(most)]
