"""The cells of a matrix, as one report."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from samerun.core import words
from samerun.core.checkpoint import KeyPath
from samerun.core.report import BLOCKING_CAUSES, Finding, Report, blocked
from samerun.roundtrip.matrix import Cell, Matrix
from samerun.roundtrip.results import Saver
from samerun.roundtrip.task import Task
from samerun.roundtrip.wording import keys_of


def summarise(matrix: Matrix, cells: list[Cell], task: Task, case: str) -> Report:
    findings = _merged(matrix, cells)
    verdicts = [cell.verdict for cell in cells]
    if not findings and "pass" not in verdicts:
        findings.append(blocked("The case supports none of these pairs of layouts."))
    savers = [save.saver for save in matrix.saves.values() if save.files]
    tensors: dict[str, dict[str, Any]] = {}
    for cell in cells:
        for tensor in cell.tensors:
            tensors.setdefault(tensor["key"], {**tensor, **_where(cell)})
    return Report(
        check="roundtrip",
        summary=_summary(verdicts),
        findings=findings,
        covered=_covered(matrix, cells, savers, task),
        not_covered=_not_covered(matrix, cells, savers, task),
        details={
            "case": case,
            "steps": task.steps,
            "device": " and ".join(sorted(matrix.devices)),
            "saves": list(dict.fromkeys(str(cell.save) for cell in cells)),
            "loads": list(dict.fromkeys(str(cell.load) for cell in cells)),
            "cells": [_cell_details(cell) for cell in cells],
            "tensors": list(tensors.values()),
        },
    )


def _cell_details(cell: Cell) -> dict[str, Any]:
    causes = list(dict.fromkeys(finding.cause for finding in cell.findings))
    return {**_where(cell), "verdict": cell.verdict, "causes": causes, "seconds": round(cell.seconds, 2)}


def _where(cell: Cell) -> dict[str, str]:
    return {"save": str(cell.save), "load": str(cell.load)}


def _summary(verdicts: list[str]) -> str:
    tried = words.count(len(verdicts) - verdicts.count("skipped"), "pair")
    failed = verdicts.count("fail")
    unknown = verdicts.count("inconclusive") + verdicts.count("not_run")
    if failed:
        return f"Save and load do not keep the state in {failed:,} of {tried} of layouts."
    if unknown:
        return f"Save and load could not be checked in {unknown:,} of {tried} of layouts."
    return f"Save and load keep the state in {tried} of layouts." if "pass" in verdicts else "Nothing was checked."


def _merged(matrix: Matrix, cells: list[Cell]) -> list[Finding]:
    """One finding for the same trouble in several cells. It is worded as in the first."""
    groups: dict[Hashable, tuple[Finding, list[Cell]]] = {}
    for cell in cells:
        for finding in cell.findings:
            # The same fault in another layout is worded with other numbers.
            what = frozenset(finding.keys) or finding.message
            kind = finding.cause, finding.severity, what, finding.details.get("at_fault")
            groups.setdefault(kind, (finding, []))[1].append(cell)
    merged = []
    for finding, members in groups.values():
        first = members[0]
        pairs = {(cell.save, cell.load): _where(cell) for cell in members}
        if finding in matrix.saves[first.save].findings:
            where = "At " + "; ".join(dict.fromkeys(str(cell.save) for cell in members))
        else:
            others = f", and in {words.count(len(pairs) - 1, 'more pair')}" if len(pairs) > 1 else ""
            where = f"Saved at {first.save} and loaded at {first.load}{others}"
        details = {name: value for name, value in finding.details.items() if value is not None}
        details["cells"] = list(pairs.values())
        merged.append(dataclasses.replace(finding, message=f"{finding.message} ({where}.)", details=details))
    return sorted(merged, key=lambda finding: (finding.severity != "error", finding.cause not in BLOCKING_CAUSES))


def _covered(matrix: Matrix, cells: list[Cell], savers: list[Saver], task: Task) -> list[str]:
    compared = [cell for cell in cells if cell.compared]
    if not compared:
        return []
    record = savers[0].trained
    leaves = [record.first(path) for path in savers[0].declared]
    tensors = sum(bool(leaf.dtype) for leaf in leaves)
    covered = [
        f"every bit of {words.count(tensors, 'tensor')} and {words.count(len(leaves) - tensors, 'value')} "
        f"after {words.count(task.steps, 'step')}, on every rank"
    ]
    if any(cell.verdict == "pass" for cell in compared):
        alike = any(cell.save == cell.load and cell.verdict == "pass" for cell in matrix.cells.values())
        result = ", and gives the same result in the same layout" if alike else ""
        covered.append(f"that the next step runs{result}")
    return covered


def _not_covered(matrix: Matrix, cells: list[Cell], savers: list[Saver], task: Task) -> list[str]:
    notes = []
    for layout, why in matrix.unsupported.items():
        note = f"{layout}, which the case does not support"
        notes.append(f"{note} ({why})" if why else note)
    unrun = sum(cell.verdict == "not_run" for cell in cells)
    if unrun:
        notes.append(f"{words.count(unrun, 'pair')} of layouts, not run after that")
    if not savers:
        return notes
    for layout in dict.fromkeys(cell.save for cell in cells if cell.verdict == "pass"):
        if matrix.cells[layout, layout].verdict != "pass":
            notes.append(f"the result of the next step after a save at {layout}, which takes a sound load at {layout}")
    saver = savers[0]
    if task.steps and not any(map(saver.changed_in_training, saver.declared)):
        notes.append("anything that training makes, since step() changed nothing")
    per_rank, opaque, uniform = [], [], []
    for cell in cells:
        per_rank += cell.per_rank
    for each in savers:
        for state in each.trained.ranks:
            opaque += state.opaque
    for path in saver.declared:
        if all(leaf.uniform for leaf in saver.trained.copies[path].values()):
            uniform.append(path)
    lists: dict[str, list[KeyPath]] = {
        "in another layout, what each rank has its own of": per_rank,
        "what we cannot look into": opaque,
        "the order within tensors whose elements are all equal": uniform,
    }
    for label, paths in lists.items():
        if paths:
            notes.append(f"{label}: {words.some(list(words.fold(keys_of(paths))))}")
    if task.ignore:
        notes.append(f"keys that match {', '.join(task.ignore)}")
    return notes
