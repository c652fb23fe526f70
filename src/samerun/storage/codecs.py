"""Compressed bytes, expanded a bounded chunk at a time."""

import codecs
from collections.abc import Callable, Iterator
from typing import Any

from zlib_ng import zlib_ng

from samerun.core.errors import DamageError, UnsupportedError, missing_extra
from samerun.core.source import Range, Source

_CHUNK = 1 << 20
_LARGEST_WINDOW = 256 << 20
_MAGIC = {
    b"\x1f\x8b\x08": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\x00": "xz",
    b"\x5d\x00\x00": "lzma",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}


def codec_of(head: bytes) -> str | None:
    """The compression that a file's first bytes announce."""
    return next((codec for magic, codec in _MAGIC.items() if head.startswith(magic)), None)


def expand(source: Source, span: Range, codec: str, *, step: int = _CHUNK) -> Iterator[bytes]:
    """Reads `step` bytes at a time. Raises DamageError for a stream that is malformed, cut or fails its checksum."""
    file = source.describe(span.file)
    chunks = _CODECS[codec](_Input(source, span, step))
    try:
        yield from filter(None, chunks)
    except EOFError:
        reason = f"the {codec} stream is cut short"
        raise DamageError(reason, kind="truncated", file=file, offset=span.offset, length=span.length) from None
    except _WindowError:
        raise UnsupportedError(f"the {codec} stream needs a window of over 256 MiB", file=file) from None
    except _MalformedError as error:
        reason = f"the {codec} stream is damaged ({error})"
        raise DamageError(reason, file=file, offset=span.offset, length=span.length) from None


class _MalformedError(Exception):
    """A decompressor refused its input."""


class _WindowError(Exception):
    """The stream needs more memory than we allow."""


class _Input:
    def __init__(self, source: Source, span: Range, step: int) -> None:
        self._source, self.step = source, step
        self._file, self._offset, self.left = span

    def read(self, size: int = 0) -> bytes:
        size = min(size or self.step, self.left)
        data = self._source.read(self._file, self._offset, size)
        self._offset, self.left = self._offset + size, self.left - size
        return data

    def exactly(self, size: int) -> bytes:
        if size > self.left:
            raise EOFError
        return self.read(size)


def _members(stream: _Input, start: Callable[[], Any], errors: type[Exception]) -> Iterator[bytes]:
    """The bytes of one stream after another. Parallel compressors join several, and tape tools pad with zeros."""
    data = stream.read()
    while True:
        decoder = start()
        while not decoder.eof:
            try:
                chunk = decoder.decompress(data, stream.step)
            except errors as error:
                raise _MalformedError(error) from None
            yield chunk
            data = getattr(decoder, "unconsumed_tail", b"")
            if chunk or data or decoder.eof:
                continue
            data = stream.read()
            if not data:
                raise EOFError
        data = (decoder.unused_data or b"").lstrip(b"\0")
        while not data and stream.left:
            data = stream.read().lstrip(b"\0")
        if not data:
            return


def _zlib(stream: _Input, window_bits: int) -> Iterator[bytes]:
    error: Any = zlib_ng.error
    return _members(stream, lambda: zlib_ng.decompressobj(window_bits), error)


def _bzip2(stream: _Input) -> Iterator[bytes]:
    import bz2

    return _members(stream, bz2.BZ2Decompressor, OSError)


def _lzma(stream: _Input) -> Iterator[bytes]:
    import lzma

    try:
        yield from _members(stream, lambda: lzma.LZMADecompressor(memlimit=_LARGEST_WINDOW), lzma.LZMAError)
    except _MalformedError as error:
        # lzma has one class of error, and keeps no code.
        if str(error).startswith("Memory usage limit"):
            raise _WindowError from None
        raise


def _lz4(stream: _Input) -> Iterator[bytes]:
    try:
        import lz4.frame
    except ImportError:
        raise missing_extra("lz4", "Reading an lz4 file") from None
    return _members(stream, lz4.frame.LZ4FrameDecompressor, RuntimeError)


def _zstd(stream: _Input) -> Iterator[bytes]:
    """zstandard cannot bound its output and also tell a cut frame, so it is fed one block (128 KiB) at a time."""
    import zstandard

    context = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
    decoder, pending = None, memoryview(b"")

    def take(size: int) -> memoryview:
        nonlocal pending
        if len(pending) < size:
            wanted = max(size - len(pending), min(stream.step, stream.left))
            pending = memoryview(bytes(pending) + stream.exactly(wanted))
        taken, pending = pending[:size], pending[size:]
        return taken

    try:
        while decoder is None or pending or stream.left:
            decoder, head = context.decompressobj(), bytes(take(5))
            if head[1:4] == b"\x2a\x4d\x18":  # A skippable frame, which pzstd writes.
                take(int.from_bytes(head[4:] + take(3), "little"))
                continue
            head += take(zstandard.frame_header_size(head) - 5)
            if zstandard.get_frame_parameters(head).window_size > _LARGEST_WINDOW:
                raise _WindowError
            decoder.decompress(head)
            is_last = False
            while not is_last:
                head = bytes(take(3))
                fields = int.from_bytes(head, "little")
                is_last, is_one_byte_repeated = bool(fields & 1), fields & 6 == 2
                yield decoder.decompress(head + take(1 if is_one_byte_repeated else fields >> 3))
            if not decoder.eof:
                decoder.decompress(take(4))
    except zstandard.ZstdError as error:
        raise _MalformedError(error) from None


def _latin1(stream: _Input) -> Iterator[bytes]:
    """Pickle protocol 2 writes bytes as the UTF-8 of their Latin-1 text."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while stream.left:
            yield decoder.decode(stream.read(), not stream.left).encode("latin1")
    except UnicodeError as error:
        raise _MalformedError(type(error).__name__) from None


_CODECS: dict[str, Callable[[_Input], Iterator[bytes]]] = {
    "gzip": lambda stream: _zlib(stream, 31),
    "zlib": lambda stream: _zlib(stream, 15),
    "deflate": lambda stream: _zlib(stream, -15),
    "bzip2": _bzip2,
    "xz": _lzma,
    "lzma": _lzma,
    "lz4": _lz4,
    "zstd": _zstd,
    "latin1": _latin1,
}
