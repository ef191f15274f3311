"""Reads compressed files to their very end.

Parallel compressors and `cat` write several streams into one file. The libraries' own readers each go wrong on some of
those: they stop at padding, pass over a damaged later stream, or take a file that was cut short for a whole one.
"""

import bz2
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, BinaryIO

import zstandard

READ_BYTES = 1 << 14  # small, since each read is decompressed whole
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}


class DamagedError(Exception):
    """The bytes are not what their compression writes."""


def _decompressors(compression: str) -> Callable[[], Any]:
    """A function that gives a decompressor for one stream."""
    if compression == "zstd":
        # The default refuses the windows of `zstd --long=28` and above.
        return zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX).decompressobj
    if compression == "gzip":
        return lambda: zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    return bz2.BZ2Decompressor if compression == "bzip2" else lzma.LZMADecompressor


class _Streams(io.RawIOBase):
    def __init__(self, file: BinaryIO, compression: str) -> None:
        self._file = file
        self._compression = compression
        self._begin_stream = _decompressors(compression)
        self._stream: Any = None
        self._input = b""
        self._output = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            data = self._input or self._file.read(READ_BYTES)
            if not data and self._stream is not None:
                raise DamagedError(f"damaged {self._compression} data (the file ends before its last stream does)")
            if not data:
                return 0
            self._decompress(data)
        count = min(len(buffer), len(self._output))
        buffer[:count], self._output = self._output[:count], self._output[count:]
        return count

    def _decompress(self, data: bytes) -> None:
        self._input = b""
        if self._stream is None:
            if not (data := data.lstrip(b"\0")):  # padding, which gzip and xz allow
                return
            self._stream = self._begin_stream()
        try:
            self._output = memoryview(self._stream.decompress(data))
        except (zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError) as error:  # the last is bz2's
            raise DamagedError(f"damaged {self._compression} data ({error})") from error
        if self._stream.eof:
            self._input, self._stream = self._stream.unused_data, None


def decompressed(file: BinaryIO, name: str) -> BinaryIO:
    """The name's ending tells the compression."""
    compression = COMPRESSIONS.get(PurePath(name).suffix.lower())
    return file if compression is None else io.BufferedReader(_Streams(file, compression))


def plain_suffix(name: str) -> str:
    """The ending that the file has once it is decompressed, in lower case."""
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix
