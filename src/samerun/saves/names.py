"""What the words in a file's name suggest. Each function takes a name or a relative path."""

import re

from samerun.formats.unfinished import final_name

# `temp0.7` is a sampling temperature.
_UNFINISHED = r"unfinished|incomplete|in.?progress"
_TEMPORARY = re.compile(
    rf"(?<![a-z])(tmp|{_UNFINISHED}|(temp|partial)(?![a-z]|[-_=]?\d\.\d))|\.(part|new|writing)(?=/|$)|~$", re.I
)
_UNFINISHED_MARKER = re.compile(rf"(^|[-_.])({_UNFINISHED}|saving|writing)(\.(txt|flag|marker))?$", re.I)
_DONE_MARKER = re.compile(
    r"(^|[-_./])(done|success|completed?|finished|committed|ok|ready)(\.(txt|json|flag|marker))?$", re.I
)
_SIDE_PRODUCT = re.compile(
    r"export|cache|(?<![a-z])(eval(?![-_]?(loss|acc))|(sample|pred|prediction)s?(?![a-z]))|\.onnx$", re.I
)
_LABEL = re.compile(r"best|final|(?<![a-z])(last|latest)(?![a-z])", re.I)
_AUXILIARY = re.compile(
    r"(?<![a-z])(optim(izer)?|opt(?!-?[\d.]+[mb])|sched(uler)?|scaler|rng|ema|disc(riminator)?|critic|buffer)(?![a-z])"
    r"|(?<![a-z0-9])(net)?d(?![a-z0-9])",  # A GAN's discriminator.
    re.I,
)
_REPORT = re.compile(
    r"tfevents|\.(log|out|err|txt|md|jsonl|[ct]sv|py|sh|png|jpe?g|gif|mp4|wav|pdf|svg|html|wandb|lock)$"
    r"|(?<![a-z])(results?|scores?|metrics?|reports?)(?![a-z]).*\.(json|ya?ml)$",
    re.I,
)
_NOTES = re.compile(r"^\.|\d-of-\d|\.(json|ya?ml|toml|distcp|md5|sha\d+|crc|txt)$", re.I)
_RANK = re.compile(r"[-_.]?(?:rank|shard|(?:rng|random)_states?(?=_\d\d?\.))[-_]?(\d{1,9})", re.I)
_SHARD = re.compile(r"rank|shard|distcp|-of-|process|states?_\d|^[0-9a-f]{16,}$", re.I)


def is_temporary(name: str) -> bool:
    """True for a name that a file or folder has only while it is being written."""
    return _TEMPORARY.search(name) is not None


def without_temporary_mark(name: str) -> str:
    return _TEMPORARY.sub("", final_name(name))


def marked_unfinished(name: str) -> str | None:
    """For a marker such as `step=5-unfinished`, the name before the mark. None for any other name."""
    match = _UNFINISHED_MARKER.search(name)
    return name[: match.start()] if match else None


def is_done_marker(name: str) -> bool:
    """True for `_SUCCESS`, `step_5.done` and the like."""
    return _DONE_MARKER.search(name) is not None


def is_side_product(name: str) -> bool:
    """True for what a run writes besides its state: evaluations, samples, exports and caches."""
    return _SIDE_PRODUCT.search(name) is not None


def label_of(name: str) -> str:
    """Which extra copy of the state this is: "best", "final", "last", or "" for a regular save."""
    match = _LABEL.search(name)
    return match[0].lower().replace("latest", "last") if match else ""


def is_auxiliary(name: str) -> bool:
    """True for a part of a save that is not the model itself, such as the optimizer or a discriminator."""
    return _AUXILIARY.search(name) is not None and "model_optim" not in name


def is_shard(name: str) -> bool:
    """True if a number in the name counts ranks or shards."""
    return _SHARD.search(name) is not None


def is_report(name: str) -> bool:
    """True for logs, pictures and results, which no restart reads."""
    return _REPORT.search(name) is not None and not is_done_marker(name)


def is_notes(name: str) -> bool:
    """True for a file that cannot hold a save's tensors by itself, though it may belong to a save."""
    return _NOTES.search(name) is not None or is_done_marker(name)


def without_label(name: str) -> str:
    return _LABEL.sub("", name)


def names_a_part(name: str) -> bool:
    """True if the name says that it is only one part of a save: a rank's, the model's, the optimizer's."""
    return is_auxiliary(name) or rank_of(name) is not None or re.search(r"(?<![a-z])model", name, re.I) is not None


def rank_of(name: str) -> int | None:
    match = _RANK.search(name)
    return int(match[1]) if match else None


def without_rank(name: str) -> str:
    return _RANK.sub("", name)
