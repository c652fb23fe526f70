"""Choosing where to kill."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from samerun.core import words
from samerun.core.errors import UsageError
from samerun.probe.plan import MidSaveKill, Plan
from samerun.resume.request import AFTER_SAVE, DURING_SAVE, SIGTERM, Request
from samerun.resume.saves import CheckpointFiles, Save
from samerun.resume.stepless import Stepless
from samerun.resume.straight import Straight
from samerun.resume.writes import final_name, final_names
from samerun.traces.reader import epoch_starts
from samerun.traces.records import Write

T = TypeVar("T")
_MOST_BETWEEN = 5


@dataclass(frozen=True)
class Kill:
    mode: str
    update: int
    """The update after which the save is made, or the signal comes. Without steps, the save's number."""
    plan: Plan
    title: str

    @property
    def is_watched(self) -> bool:
        """True if the probe cannot stop the job, so that its folder is watched from outside."""
        return self.plan == Plan()

    def after_restart(self, offset: int) -> Plan:
        """The plan for a process that begins after update `offset`."""

        def shifted(update: int | None) -> int | None:
            return None if update is None else max(update - offset, 1)

        plan = self.plan
        places = {name: shifted(getattr(plan, name)) for name in ("park", "terminate", "in_full_from", "snapshot")}
        return plan._replace(**places)  # type: ignore[arg-type]


def chooser(straight: Straight) -> "ByStep | ByFile":
    return ByFile(straight.request, straight.stepless) if straight.stepless else ByStep(straight)


class ByStep:
    """Places that are counted in the straight run's updates."""

    def __init__(self, straight: Straight) -> None:
        self._request, self._trace, self._end = straight.request, straight.trace, straight.horizon()
        self._steps, self._epochs = straight.steps, epoch_starts(straight.trace.updates)
        self._background, self._layout = straight.background, straight.layout
        self._saves = {save.update: save for save in straight.saves if save.update < self._end}
        if self._background and straight.saves and not any(self._saves):  # the steps outran every save
            self._saves = {self._end // 2: replace(straight.saves[0], update=self._end // 2)}

    def first(self) -> Kill:
        return self._after_save(min(self._saves))

    def left_out(self, kills: list[Kill]) -> str:
        """The checkpoints at which none of these comes, in words."""
        steps = [str(self._steps[update]) for update in sorted(self._saves.keys() - {kill.update for kill in kills})]
        return f"step {words.some(steps, 6)}" if steps else ""

    def series(self) -> list[list[Kill]]:
        """Each list is one trial's kills in a row."""
        request = self._request
        if request.kill == DURING_SAVE:
            periodic = [update for update in self._saves if update]
            chosen = self._asked(list(self._saves)) or periodic[1:2] or periodic
            return [[kill] for update in chosen for kill in self._mid_save(self._saves[update])]
        offered, make = list(self._saves), self._after_save
        if request.kill == SIGTERM:
            offered, make = [u for u in range(1, self._end - 2) if self._steps[u] != self._steps[u + 1]], self._sigterm
        spaced = offered if request.kill == AFTER_SAVE else offered[:: max(len(offered) // (3 * request.kills), 3)]
        room = 2 if request.kill == SIGTERM else 0  # for the steps that the job makes before it heeds the signal
        series = []
        for first in self._asked(offered) or self._defaults([update for update in offered if update], spaced):
            following = [update for update in spaced if update > first + room]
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
        if self._request.kill == SIGTERM:  # after a periodic save if there is one, and not right at one
            offered = [u for u in offered if u > min(filter(None, self._saves), default=0)] or offered
            offered = [u for u in offered if u not in self._saves or u in self._epochs] or offered
        room = self._request.kills - 1
        offered = [u for u in offered if sum(later > u for later in spaced) >= room] or offered[:1]
        offered = [u for u in offered if self._steps[u] + 2 <= self._steps[self._end]] or offered
        if not self._epochs:
            return _without_epochs(offered)
        ends, middles = [u for u in offered if u in self._epochs], [u for u in offered if u not in self._epochs]
        later = [u for u in middles if u > self._epochs[1]]
        return list(dict.fromkeys(((later or middles or ends)[:1]) + (ends or middles)[-1:]))

    def _at(self, update: int) -> str:
        place = " (at an epoch's end)" if update in self._epochs else " (in mid-epoch)"
        return f"step {self._steps[update]}{place if self._epochs else ''}"

    def _after_save(self, update: int) -> Kill:
        """The process goes on for two steps, to show what should follow, but stops before it saves again."""
        two_steps = bisect.bisect(self._steps, self._steps[update] + 2) - 1
        following = min((other for other in self._saves if other > update), default=self._end)
        plan = Plan(park=min(two_steps, following, self._end), in_full_from=1 if self._background else update + 1)
        return Kill(
            AFTER_SAVE, update, self._storing(plan, update), f"killed after the checkpoint of {self._at(update)}"
        )

    def _sigterm(self, update: int) -> Kill:
        plan = Plan(terminate=update, park=self._end - 1, in_full_from=self._previous(update + 1) or update)
        plan = self._storing(plan, self._previous(update + 1))
        return Kill(SIGTERM, update, plan, f"sent SIGTERM after {self._at(update)}")

    def _storing(self, plan: Plan, saved_after: int) -> Plan:
        """Experiments need the state that the restart should begin with. Of a background save, that is not known."""
        wanted = self._request.confirm and not self._background
        return plan._replace(snapshot=saved_after + 1) if wanted else plan

    def _previous(self, update: int) -> int:
        return max((other for other in self._saves if other < update), default=0)

    def _mid_save(self, save: Save) -> list[Kill]:
        writes = [[write for write in own if write.update == save.update] for own in self._trace.writes]
        in_full_from = 1 if self._background else self._previous(save.update) + 1
        title = f"killed during the save of step {self._steps[save.update]}"
        plan = self._storing(Plan(in_full_from=in_full_from), self._previous(save.update))
        return [
            Kill(DURING_SAVE, save.update, plan._replace(mid_save=mid_save), f"{title} ({place})")
            for mid_save, place in _places_in_save(
                [own for own in writes if own], save.files, self._layout, save.update
            )
        ]


class ByFile:
    """Places that are counted in saves. Where Python writes them, the probe stops the job at an exact write."""

    def __init__(self, request: Request, saves: Stepless) -> None:
        if request.after or request.steps or request.kills > 1:
            raise UsageError("no optimizer step was seen, so --after, --steps and --kills cannot be used")
        self._mode, self._saves, self._offered = request.kill, saves, range(1, saves.total)

    def first(self) -> Kill:
        return self._after_save(1, AFTER_SAVE)

    def left_out(self, kills: list[Kill]) -> str:
        numbers = [str(number) for number in self._offered if all(kill.update != number for kill in kills)]
        return f"checkpoint {words.some(numbers, 6)} of {self._saves.total}" if numbers else ""

    def series(self) -> list[list[Kill]]:
        if self._mode == DURING_SAVE and self._offered:
            return [[kill] for kill in self._mid_save(self._saves.total // 2 + 1)]
        return [[self._after_save(number, self._mode)] for number in _without_epochs(self._offered)]

    def _after_save(self, number: int, mode: str) -> Kill:
        saves, plan = self._saves, Plan()
        if saves.starts and mode == AFTER_SAVE:
            plan = Plan(mid_save=MidSaveKill(0, saves.writes[0].rank, saves.starts[number] + 1))
        how = "sent SIGTERM" if mode == SIGTERM else "killed"
        return Kill(mode, number, plan, f"{how} after checkpoint {number} of {saves.total}")

    def _mid_save(self, number: int) -> list[Kill]:
        saves = self._saves
        if not saves.starts:
            raise UsageError("no optimizer step was seen, so --kill during-save needs saves made from Python")
        start, end = [*saves.starts, len(saves.writes)][number - 1 : number + 1]
        writes = saves.writes[start:end]
        sizes = {
            name: saves.sizes.get(name, 2) for name in final_names(writes) if name and not saves.layout.is_log(name)
        }
        title = f"killed in the save after checkpoint {number - 1} of {saves.total}"
        return [
            Kill(DURING_SAVE, number, Plan(mid_save=mid_save), f"{title} ({place})")
            for mid_save, place in _places_in_save([writes], sizes, saves.layout, 0, start)
        ]


def _without_epochs(offered: Sequence[int]) -> list[int]:
    """Two early places, of which one is likely in mid-epoch, and the last, which has the most behind it."""
    third = len(offered) // 3
    return list(dict.fromkeys([*offered[third : third + 2], *offered[-1:]]))


def _places_in_save(
    processes: list[list[Write]], sizes: dict[str, int], layout: CheckpointFiles, update: int, skip: int = 0
) -> list[tuple[MidSaveKill, str]]:
    """Places inside and between the files of one save. `skip` writes came before it, since the update."""
    processes = sorted(processes, key=lambda own: own[0].rank)
    inside, between = [], []
    for own in _spread(processes, 2):
        for place, write in enumerate(own):
            if layout.is_log(final_name(own, place)):
                continue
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
