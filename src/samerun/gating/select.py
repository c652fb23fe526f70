"""From a baseline file, ours or another tool's, to the baseline that one run is judged by."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from samerun.core.errors import UnsupportedError, UsageError
from samerun.core.series import Run, require_name
from samerun.gating import file as baseline_file
from samerun.gating.baseline import Baseline, Kind
from samerun.gating.gate_results import TIME, GateResults
from samerun.gating.rules import Rules, option
from samerun.logs import golden


def understand(document: Any, file: str) -> Baseline | Run:
    """Our own file as a Baseline, or another tool's as the one run that it describes."""
    if baseline_file.is_ours(document):
        return baseline_file.from_document(document, file)
    if isinstance(document, Mapping) and golden.recognises(document):
        return golden.read(document, file)
    raise UnsupportedError(
        "not a baseline of samerun, JAX-Toolbox or Megatron-LM", file=file, fix="Make one with: samerun baseline"
    )


def narrow(
    results: GateResults, stored: Baseline, named: dict[str, Kind], rules: Rules, timed: bool, file: str
) -> Baseline:
    """The stored baseline under the given rules, and with only the named series if any are named."""
    gated = {} if named else stored.gated
    for name, kind in named.items():
        found = require_name(name, stored.gated, file)
        if stored.gated[found].kind != kind:
            recorded = option(stored.gated[found].kind)
            raise UsageError(f"{name!r} was recorded as {recorded}, not {option(kind)}", file=file)
        gated[found] = stored.gated[found]
    time = timed or (stored.time and not named)
    left_out = [name for name in stored.gated if name not in gated]
    if stored.time and not time:
        left_out.append(TIME)
    results.not_covered += [f"{name} (not named)" for name in left_out]
    results.not_covered += stored.ungated_kinds()
    return dataclasses.replace(stored, gated=gated, time=time, rules=rules.over(stored.rules))
