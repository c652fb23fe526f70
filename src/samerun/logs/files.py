"""One log file: which format it has, by its contents and then by its name."""

import re
from dataclasses import replace
from typing import Any

from samerun.core.errors import DamageError, UnsupportedError
from samerun.core.series import MOST_SECONDS, Run
from samerun.logs import console, events, exports, golden, memory, mlflow, records, tables, wandb
from samerun.logs.events.framing import starts_with_record
from samerun.logs.points import timing_from
from samerun.logs.reading import Reading
from samerun.logs.text import decode, lines_of, read_whole
from samerun.storage import Store

_STARTS_AS_JSON = re.compile(r'\s*+(?:\{\s*+["}]|\[\s*+(?:[{\]]|\[\s*+\d[\d.e+]*+\s*+,))')
_STARTS_AS_ARRAY = re.compile(r"\s*+\[")
_TWO_RECORDS = re.compile(r"\s*+.*\}[^\S\n]*+\n\s*+\{")


def read_file(store: Store, name: str, reading: Reading) -> Run:
    file, head = store.describe(name), store.read(name, 0, min(store.size(name), 16))
    if not head:
        raise UnsupportedError("the file is empty", file=file)
    if events.is_event_file(name) or starts_with_record(head):
        return events.read(store, [name])
    if head.startswith(wandb.MAGIC):
        return wandb.read(store, name, reading)
    if head == mlflow.SQLITE_MAGIC:
        return mlflow.read_database(store, name, reading)
    notes: list[str] = []
    run = _read_text(decode(read_whole(store, name), file, notes), name.lower(), file, reading)
    run.notes += notes
    return run


def _read_text(text: str, name: str, file: str, reading: Reading) -> Run:
    if name.endswith(tables.SUFFIXES):
        return tables.read(text, file, reading)
    named_json = name.endswith((".json", *records.SUFFIXES))
    if reading.pattern and not named_json:
        return console.read(text, file, reading)
    if named_json or _STARTS_AS_JSON.match(text):
        try:
            return _read_json(text, name, file, reading)
        except DamageError:
            # A console log may well start with a dump of its settings.
            if named_json or all(line[0] in "{\n" for line in lines_of(text)):
                raise
    if tables.looks_like_table(text) and not re.search(r"loss['\"]?\s?[:=]", text, re.IGNORECASE):
        return tables.read(text, file, reading)
    return console.read(text, file, reading)


def _read_json(text: str, name: str, file: str, reading: Reading) -> Run:
    if not _STARTS_AS_ARRAY.match(text) and (name.endswith(records.SUFFIXES) or _TWO_RECORDS.match(text)):
        return records.read_lines(text, file, reading)
    return _read_document(records.load_document(text, file), name, file, reading)


def _read_document(document: Any, name: str, file: str, reading: Reading) -> Run:
    if isinstance(document, list):
        downloaded = exports.tensorboard_records(document, name)
        if downloaded:
            run = records.read_list(downloaded, file, "json", reading)
            times = run.series.pop("wall_time", None)
            return replace(run, **timing_from(*times)) if times else run
        return records.read_list(document, file, "json", reading)
    if not isinstance(document, dict):
        raise UnsupportedError("the JSON holds no series", file=file)
    if "log_history" in document:
        return records.read_trainer_state(document, file, reading)
    if golden.recognises(document):
        return golden.read(document, file)
    if document.get("format") == "samerun-baseline":
        raise UnsupportedError("this is a baseline, not a run", file=file, fix="The order is: samerun gate FILE RUN.")
    if isinstance(document.get("series"), dict):
        run = memory.read(document["series"], reading, file, "json")
        seconds = document.get("e2e_seconds")
        if isinstance(seconds, int | float) and 0 < seconds < MOST_SECONDS:
            run.seconds, run.timer = float(seconds), "given"
        return run
    rows = exports.pandas_records(document)
    if rows:
        return records.read_list(rows, file, "json", reading)
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    nested = [value for value in lists.values() if isinstance(value[0], dict)]
    if len(nested) == 1:
        return records.read_list(nested[0], file, "json", reading)
    if not lists and "step" in document:
        return records.read_list([document], file, "json", reading)
    columns = {key: value for key, value in lists.items() if not isinstance(value[0], str)}
    return memory.read(columns, reading, file, "json")
