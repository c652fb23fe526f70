"""The records of a trace, as docs/traces.md describes them. Unknown fields are ignored."""

from typing import Any

from msgspec import Struct

Summaries = dict[str, str]
Streams = dict[str, str]


class Record(Struct, tag_field="kind", tag=str.lower, kw_only=True):
    pass


class Call(Struct):
    module: str
    rng: Streams
    buffers: Summaries
    evaluating: list[str]
    inputs: Summaries
    outputs: Summaries


class Batch(Struct):
    content: list[str]
    opened: int
    shuffled_by_torch: bool


class Event(Struct):
    event: str
    stream: str
    state: str | None = None
    site: str | None = None


class Fetch(Record):
    indices: list[int] | None
    content: list[str]
    drew: Streams


class Update(Record):
    """A field is missing only where the probe failed, which an `Error` then says."""

    number: int
    optimizer: str = ""
    weights: Summaries = {}
    copies: Summaries = {}
    ties: dict[str, str] = {}
    buffers: Summaries = {}
    evaluating: list[str] = []
    state: Summaries = {}
    settings: dict[str, Any] = {}
    scaler: Summaries = {}
    calls: list[Call] = []
    batch: Batch | None = None
    fetches: list[Fetch] = []
    losses: list[str] = []
    backwards: int = 0
    carried: Summaries | None = None
    gradients: Summaries = {}
    after: Summaries = {}
    state_after: Summaries = {}
    rng: Streams = {}
    events: list[Event] = []
    epoch: int | None = None
    numbers: dict[str, Any] = {}
    arrays: Summaries = {}
    models: dict[str, str] = {}
    foreign: list[str] = []
    partly_seen: list[str] = []
    replicated: bool = False
    snapshot: str | None = None
    precision: str = "full"
    framework: str = "torch"
    inner_steps: bool = False


class Process(Record):
    rank: int
    environment: dict[str, Any]


class Files(Record):
    update: int
    backwards: int
    changed: dict[str, tuple[int, int, int]]


class Read(Record):
    file: str


class Write(Record):
    op: str
    rank: int
    file: str | None
    to: str | None
    update: int
    background: bool


class Entropy(Record):
    text: str


class Error(Record):
    text: str
    stood_down: bool = False


class Op(Record):
    name: str
    outputs: list[str]
    site: str | None = None
    node: str | None = None


class Draw(Record):
    stream: str
    state: str
    site: str


AnyRecord = Update | Process | Fetch | Files | Read | Write | Entropy | Error | Op | Draw
