"""Which format a file or folder has. A format's module is imported only once it is needed."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from samerun.core.errors import DamageError, UnsupportedError, UsageError
from samerun.formats.base.fetching import side_by_side
from samerun.formats.base.files import MALFORMED, File, Folder, ForeignError
from samerun.formats.base.part import Part

_ENTRY_POINTS = "samerun.formats"
COMPRESSED_SUFFIX = r"(\.(gz|bz2|xz|lzma|zst|lz4))?"
_LFS_POINTER = b"version https://git-lfs"

# What a file's first bytes look like, and the module whose `describe(file)` reads it. The first match wins.
_FILES = [
    (rb"(?s).{4}\0\0\0\0[ \t\r\n]*\{", "safetensors"),
    (rb"(?s)PK\x03\x04", "zipped"),
    (rb"(?s)\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46|L119547037146038801333356L", "pytorch.legacy"),
    (rb"\x93NUMPY", "numpy"),
    (rb"GGUF", "gguf"),
    (rb"\x89HDF\r\n\x1a\n", "hdf5"),
    (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", "onnx"),
    (rb"(?s).{257}ustar", "tar"),
    (rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ\0|\x5d\0\0|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18", "compressed"),
    (rb"(?s)\x50\x2a\x4d\x18\x04\0\0\0.{4}\x28\xb5\x2f\xfd", "compressed"),  # pzstd
    (rb"\x80[\x02-\x05][\x95\x28\x29\x5d\x63\x7d\x43\x47\x4a\x4b\x4d\x4e\x58\x88\x89\x8a\x8c]", "pytorch.plain"),
    (rb"(?s)([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[\x20-\x7e]", "flax"),
    (rb'(?s)(?![\s\x20-\x7e]{8}).{8}\{"[\x20-\x7e]{4}', "safetensors"),
    # Flax with any other root or first key is told by its first array: extension 1, a shape and a dtype.
    (rb"(?s)[\x81-\x9f\xc7-\xc9\xd8\xdc-\xdf].*?\x01\x93[\x90-\x9f].{0,40}?(float|int|bool|complex)", "flax"),
]
# These first bytes also start files that are no checkpoints, unless one of the words comes with them.
_ALSO_FOREIGN = ("zipped", "pytorch.plain", "flax", "onnx")
_TELLING_WORDS = rb"data\.pkl|\.npy|torch|numpy|(float|int)(8|16|32|64)"
# Damage to a file's first bytes hides its format. With one of these names it is still no foreign file.
_PART_NAME = (
    rf".*\.(safetensors|pt|pth|ckpt|npy|npz|gguf|onnx|h5|hdf5|keras|msgpack|distcp|tar|tgz){COMPRESSED_SUFFIX}"
    r"|(random_states|custom_checkpoint)_\d+\.pkl|lr_scheduler"
    r"|((diffusion_)?pytorch_(model|optim)|adapter_model|optimizer|scheduler|sampler|training_args).*\.bin"
)
# A file or subfolder/ that marks a folder, and the module whose `claim(folder)` takes its files. All are tried.
_FOLDERS = [
    (r"_METADATA|_CHECKPOINT_METADATA|manifest\.ocdbt|ocdbt\.process_0/", "orbax"),
    (r"latest|.*_(optim|model)_states\.pt", "layouts.deepspeed"),
    (r"\.metadata\.json|rank\d+\.pt|model/|model_and_optim/", "layouts.olmo"),
    (r"common\.pt|metadata\.json", "layouts.megatron"),
    (r"(__\d+)?\.metadata(\.tmp)?|.*\.distcp", "dcp"),
    (r"shard-\d+-model-\d+-of-\d+\.safetensors", "dcp.huggingface"),
    (r".*\.index(\.\w+)?\.json|.*-\d{5,6}(-of-\d{5,6})?\.(safetensors|bin|msgpack|gguf)", "layouts.indexed"),
    (r".*\.onnx", "onnx"),
]


def describe_file(file: File) -> Part:
    """Raises ForeignError for a file of no format that we know."""
    head = file.head()
    if is_placeholder(head):
        raise unrecognised(file, "a checkpoint")
    with file.parsing("the file"):
        if plugin := plugin_for(file):
            return plugin.describe(file)  # type: ignore[no-any-return]
        if module := module_for(head):
            return import_module(f"samerun.formats.{module}").describe(file)  # type: ignore[no-any-return]
    raise file.foreign("not a checkpoint of any format that samerun knows")


def describe_part(file: File, name: str) -> Part:
    """A file that an index or a layout counts on: if it is of no format, it is damaged."""
    try:
        return describe_file(file)
    except ForeignError:
        if module_for(file.head()) in (None, "flax"):
            raise unrecognised(file, f"a {os.path.splitext(name)[1] or name} file") from None
        raise


def describe_parts(whole: Part, files: dict[str, File]) -> Iterator[tuple[str, File, Part]]:
    """The shards that can be described. Each of the others is a flaw of the whole."""

    def describe(file: File, name: str) -> Part | DamageError:
        try:
            return describe_part(file, name)
        except DamageError as flaw:
            return flaw

    for name, file, shard in side_by_side(files, describe):
        if isinstance(shard, DamageError):
            whole.flaws.append(shard)
        else:
            yield name, file, shard


def describe_named(file: File, name: str) -> Part:
    """A file that may be anything. Its name only helps to tell a damaged checkpoint from a foreign file."""
    head = file.head()
    try:
        return describe_file(file)
    except ForeignError:
        has_zip_ending = b"PK\5\6" in file.read(max(file.size - 22, 0))
        lost_its_start = len(head) < 10 or not any(head[:10]) or has_zip_ending
        if is_part_name(name) and not module_for(head) and lost_its_start:
            raise unrecognised(file, "a checkpoint") from None
        raise
    except DamageError as error:
        if module_for(head) in _ALSO_FOREIGN and not (is_part_name(name) or re.search(_TELLING_WORDS, head)):
            raise file.foreign(f"not a checkpoint that can be read ({error.reason})") from None
        raise


def is_part_name(name: str) -> bool:
    return re.fullmatch(_PART_NAME, name) is not None


def is_placeholder(head: bytes) -> bool:
    """Whether a file is empty or a Git LFS pointer."""
    return not head or head.startswith(_LFS_POINTER)


def unrecognised(file: File, expected: str) -> DamageError:
    """Why a file that must be a checkpoint's part does not start like one."""
    if not file.size:
        return file.damaged("the file is empty", kind="truncated")
    if file.head().startswith(_LFS_POINTER):
        reason = "a Git LFS pointer, not the file that it stands for"
        return DamageError(reason, kind="missing", file=file.store.describe(file.name), fix="Run: git lfs pull")
    if file.size < 10:
        return file.damaged(f"the file is cut short: it has only {file.size} bytes", kind="truncated")
    return file.damaged(f"the file does not start as {expected} does", 0, 10)


def module_for(head: bytes) -> str | None:
    return next((module for pattern, module in _FILES if re.match(pattern, head)), None)


def plugin_for(file: File) -> Any:
    """Another package's module for this file, or None. Each is shown every file, so failing to parse one means no."""
    for plugin in _plugins():
        with suppress(DamageError, UnsupportedError, *MALFORMED):
            if hasattr(plugin, "detect") and plugin.detect(file):
                return plugin
    return None


def claimants(folder: Folder) -> Iterator[Callable[[Folder], Iterator[Part]]]:
    """The `claim` of each format that the folder's remaining files suggest."""
    yield from (plugin.claim for plugin in _plugins() if hasattr(plugin, "claim"))
    for pattern, module in _FOLDERS:
        if any(map(re.compile(pattern).fullmatch, [*folder.files, *(name + "/" for name in folder.folders)])):
            yield import_module(f"samerun.formats.{module}").claim


@functools.cache
def _plugins() -> list[Any]:
    if not any(map(_declares_formats, sys.path)):
        return []
    from importlib.metadata import entry_points

    plugins = []
    for entry in entry_points(group=_ENTRY_POINTS):
        try:
            plugin = entry.load()
            plugins.append(plugin)
            if hasattr(plugin, "detect") != hasattr(plugin, "describe") or not {"detect", "claim"} & {*dir(plugin)}:
                raise TypeError("it must define detect and describe, or claim")
        except Exception as error:
            reason = f"the format {entry.name!r} ({entry.value}) cannot be loaded: {error}"
            raise UsageError(reason, fix="Mend or uninstall the package that adds it.") from error
    return plugins


def _declares_formats(folder: str) -> bool:
    """True if a package in this folder adds a format. importlib.metadata would take a tenth of a 2 GB diff's time."""
    try:
        names = os.listdir(folder or ".")
    except OSError:
        return False
    for name in names:
        if name.endswith((".dist-info", ".egg-info")):
            try:
                with open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                    if f"[{_ENTRY_POINTS}]".encode() in file.read():
                        return True
            except OSError:
                continue
    return False
