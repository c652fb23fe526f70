"""Where the damage lies within each file."""

from typing import Any

_MOST_FILES = 2000
_WIDTH = 1000
_NARROWEST = 6  # a flipped bit in 100 GB must still show
_ORDER = ("damaged", "unreadable", "unchecked", "intact")
_INKS = {"corrupt": "bad", "unexpected": "doubt"}


def view(report: dict[str, Any]) -> dict[str, Any]:
    damage: dict[str, list[dict[str, Any]]] = {}
    for finding in report["findings"]:
        if finding["severity"] == "error" and "file" in finding:
            damage.setdefault(finding["file"], []).append(finding)
    files = sorted(report.get("files", ()), key=lambda file: _ORDER.index(file["status"]))
    rows = [(file, _bars(file, damage.get(file["name"], []))) for file in files[:_MOST_FILES]]
    return {"rows": rows}


def _bars(file: dict[str, Any], findings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A bar for each damaged range, the widest first so that the narrow ones are drawn on top."""
    ends = [finding.get("offset", 0) + finding.get("length", 0) for finding in findings]
    size = max(file["size"] or 0, file["actual_size"] or 0, 1, *ends)
    bars = {}
    for finding in findings:
        width = max(round(_WIDTH * finding.get("length", size) / size), _NARROWEST)
        x = min(round(_WIDTH * finding.get("offset", 0) / size), _WIDTH - width)
        ink = _INKS.get(finding["cause"], "odd")
        bars[x, width] = {"x": x, "width": width, "ink": ink, "text": finding["message"]}
    return sorted(bars.values(), key=lambda bar: -bar["width"])
