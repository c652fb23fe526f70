"""Record good runs, to gate later ones against."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from samerun.core import words
from samerun.core.errors import DamageError, NotFoundError, UnsupportedError, UsageError
from samerun.core.report import Report, check
from samerun.core.series import Run, match_name
from samerun.gating import file as baseline_file
from samerun.gating import record
from samerun.gating.baseline import Baseline, Kind
from samerun.gating.inputs import Configurations, with_time
from samerun.gating.names import Names, named
from samerun.gating.review import review
from samerun.gating.rules import Rules
from samerun.gating.sheet import TIME, Sheet, merged
from samerun.logs import Reading, RunLike, read_run, runs_in
from samerun.storage import Location, display, is_url, join, open_store, parent, write

Seconds = float | Location


@check
def baseline(
    *runs: RunLike | Sequence[RunLike],
    output: Location | None = None,
    add: bool = False,
    loss: Names = (),
    step_time: Names = None,
    throughput: Names = None,
    e2e_time: Seconds | Sequence[Seconds] | None = (),
    alpha: float | None = None,
    min_slowdown: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_final_loss: float | None = None,
    speed_ratio: float | None = None,
    time_ratio: float | None = None,
    exact: bool | None = None,
    pattern: str | Sequence[str] = (),
    step: str | None = None,
    decimal: str | None = None,
    run_id: str | None = None,
) -> Report:
    """Record runs, given one by one or as a list. Each is a path, a URL or a dict of name to [[step, value], ...].

    `report.baseline` is the baseline's JSON, which `gate` takes in place of a file. Only `output` is written.
    """
    rules = Rules(
        alpha=alpha,
        min_slowdown=min_slowdown,
        rtol=rtol,
        atol=atol,
        max_final_loss=max_final_loss,
        speed_ratio=speed_ratio,
        time_ratio=time_ratio,
        exact=exact,
    )
    reading = Reading(pattern=pattern, step=step, decimal=decimal, run_id=run_id)
    kinds = named(loss, step_time, throughput)
    sources: list[Any] = [each for run in runs for each in (run if isinstance(run, list | tuple) else [run])]
    times: list[Any] = [] if e2e_time is None else list(e2e_time) if isinstance(e2e_time, list | tuple) else [e2e_time]
    if not sources:
        raise UsageError("a baseline needs at least one run")
    if add and output is None:
        raise UsageError("--add needs the baseline to add to, as -o")

    by_folder = output is not None and _is_folder(output, sources)
    plans = (
        _by_configuration(sources, output)
        if output is not None and by_folder
        else {None: (output, [(None, s) for s in sources])}
    )
    sheets, rows, documents = [], [], {}
    for name, (target, members) in plans.items():
        earlier = None if target is None else _earlier(target)
        if add and earlier is None and not by_folder:
            raise NotFoundError("there is no baseline to add to", file=display(target or ""), fix="Leave out --add.")
        kept = earlier if add else None
        own_reading = reading.over(kept.reading) if kept else reading
        good = _timed(_read(name, members, own_reading), times)
        made = _extend(kept, kinds, rules) if kept else record.start(good, kinds, rules, own_reading)
        made.time |= bool(times or time_ratio)
        record.add(made, good)
        sheets.append(sheet := Sheet(name))
        rows += review(sheet, made)
        _note_what_is_left(sheet, made, good, earlier)
        documents[name] = baseline_file.to_document(made)

    targets = {name: target for name, (target, _) in plans.items() if target is not None}
    for name, target in targets.items():
        if not is_url(target):
            os.makedirs(parent(target), exist_ok=True)
        write(target, baseline_file.encode(documents[name]))
    whole = merged(sheets)
    return Report(
        check="baseline",
        summary=_summary(documents, output, whole, chosen=not (kinds or add)),
        findings=whole.findings,
        covered=whole.covered,
        not_covered=whole.not_covered,
        details={
            "files": [display(target) for target in targets.values()],
            "sensitivity": rows,
            "baseline": documents if by_folder else documents[None],
        },
    )


_Member = tuple[Configurations | None, Any]
"""A run, or a folder of runs, and the folder of configurations that it is in."""


def _is_folder(output: Location, sources: list[Any]) -> bool:
    """Whether the runs are folders of configurations. The output's name says so, or else its being a folder."""
    text = os.fspath(output)
    if text.endswith("/") or os.path.isdir(text):
        return True
    if os.path.splitext(display(text))[1] or any(isinstance(source, Mapping) for source in sources):
        return False
    return all(not open_store(s).single and runs_in(s) != [s] and Configurations(s).folders for s in sources)


def _by_configuration(sources: list[Any], output: Location) -> dict[str | None, tuple[Location | None, list[_Member]]]:
    if any(isinstance(source, Mapping) or open_store(source).single for source in sources):
        raise UsageError(
            "a folder of baselines needs folders with a sub-folder for each configuration",
            file=display(output),
            fix="Give -o a file's name.",
        )
    members: dict[str, list[_Member]] = {}
    for folder in map(Configurations, sources):
        if not (names := folder.folders or folder.names()):
            raise UsageError("the folder holds no configuration", file=display(folder.location))
        for name in names:
            members.setdefault(name, []).append((folder, folder.locate(name)))
    return {name: (join(output, f"{name}.json"), members[name]) for name in sorted(members, key=words.natural)}


def _read(name: str | None, members: list[_Member], reading: Reading) -> list[Run]:
    runs = []
    for folder, source in members:
        is_location = isinstance(source, str | os.PathLike) and not reading.run_id
        parts = runs_in(source) if is_location else [source]
        for part in parts:
            runs.append(
                folder.read(name, part, reading) if folder and name and len(parts) == 1 else read_run(part, reading)
            )
            if isinstance(part, Mapping):
                runs[-1].location = f"run {len(runs)} in memory"
    return runs


def _timed(runs: list[Run], times: list[Seconds]) -> list[Run]:
    if times and len(times) != len(runs):
        raise UsageError(f"--e2e-time is given {words.count(len(times), 'time')} for {words.count(len(runs), 'run')}")
    return [with_time(run, time) for run, time in zip(runs, times or [None] * len(runs), strict=True)]


def _earlier(target: Location) -> Baseline | None:
    """The baseline that is to be replaced. Any other file there is the user's, and stays."""
    try:
        store = open_store(target)
    except NotFoundError:
        return None
    if store.single and not any(store.files().values()):
        return None
    try:
        document = baseline_file.load(store, next(iter(store.files()))) if store.single else None
    except (DamageError, UnsupportedError):
        document = None
    if document is None or not baseline_file.is_ours(document):
        raise UsageError(
            "it exists, and is not a samerun baseline", file=store.location, fix="Choose another -o, or delete it."
        )
    return baseline_file.from_document(document, store.location)


def _extend(earlier: Baseline, kinds: dict[str, Kind], rules: Rules) -> Baseline:
    recorded = {name: gated.kind for name, gated in earlier.gated.items()}
    if kinds and {match_name(name, recorded): kind for name, kind in kinds.items()} != recorded:
        raise UsageError(f"--add cannot change the series, which are {words.some(list(recorded), 10)}")
    earlier.rules = rules.over(earlier.rules)
    return earlier


def _note_what_is_left(sheet: Sheet, made: Baseline, runs: list[Run], earlier: Baseline | None) -> None:
    if others := [name for name in runs[0].series if match_name(name, made.gated) is None]:
        sheet.not_covered.append(f"other series ({words.some(others, 5)})")
    if not made.time:
        sheet.not_covered.append(TIME)
    sheet.not_covered += [f"{run.location}: {note}" for run in runs for note in run.notes]
    if earlier and (
        dropped := [
            n
            for n in Rules.__struct_fields__
            if getattr(earlier.rules, n) is not None and getattr(made.rules, n) is None
        ]
    ):
        flags = ", ".join("--" + name.replace("_", "-") for name in dropped)
        sheet.warn("baseline", flags, f"The baseline that this one replaces stored {flags}, and this one does not.")


def _summary(documents: dict[str | None, dict[str, Any]], output: Location | None, whole: Sheet, chosen: bool) -> str:
    runs = words.count(sum(len(document["runs"]) for document in documents.values()), "run")
    where = "" if output is None else f" in {display(output)}"
    if None not in documents:
        return f"recorded {runs} of {words.count(len(documents), 'configuration')}{where}"
    return f"recorded {runs}{where}, gating {words.some(whole.covered, 6)}" + (" (picked by name)" if chosen else "")
