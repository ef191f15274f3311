"""Sorts documents by their random keys on disk: into buckets by the first byte, then each bucket in memory."""

import shutil
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .batch import SCHEMA, id_offsets
from .disk import cut_back, sync
from .progress import BUCKETS, Spilled

MEMORY_BYTES = 16 << 20  # of documents that wait to be written, and of a bucket that is sorted whole
KEY_BYTES = 8


class Buckets:
    """Files of documents, told apart by byte `depth` of their keys. It keeps `spilled` up to date."""

    def __init__(self, folder: Path, width: int, spilled: Spilled, depth: int = 0) -> None:
        self._folder = folder
        self._width = width
        self._spilled = spilled
        self._depth = depth
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0
        self._unsynced: set[Path] = set()
        folder.mkdir(exist_ok=True)
        for bucket in range(spilled.drained, BUCKETS):
            if spilled.sizes[bucket] or self._path(bucket).exists():
                cut_back(self._path(bucket), spilled.sizes[bucket])

    def among_first(self, tokens: int, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Which documents can still fall in the first `tokens` of the shuffle. The rest need no tokenizing."""
        last_needed = np.searchsorted(np.cumsum(self._spilled.tokens), tokens)
        return self._buckets_of(keys) <= last_needed

    def add(self, batch: pa.RecordBatch) -> None:
        if len(batch) == 0:
            return
        self._waiting.append(batch)
        self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= MEMORY_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        batch = _sorted(self._waiting)
        self._waiting, self._waiting_bytes = [], 0
        starts = np.searchsorted(self._buckets_of(batch["key"].to_numpy()), np.arange(BUCKETS + 1)).tolist()
        offsets = id_offsets(batch)
        for bucket, (start, end) in enumerate(pairwise(starts)):
            if start < end:
                with self._path(bucket).open("ab") as file:
                    self._spilled.sizes[bucket] += file.write(batch[start:end].serialize())
                self._spilled.tokens[bucket] += int(offsets[end] - offsets[start]) // self._width
                self._unsynced.add(self._path(bucket))

    def sync(self) -> None:
        """Makes the buckets durable."""
        self.flush()
        for path in [*self._unsynced, self._folder]:
            sync(path)
        self._unsynced.clear()

    def delete_drained(self) -> None:
        for bucket in range(self._spilled.drained):
            self._path(bucket).unlink(missing_ok=True)

    def in_key_order(self, bucket: int) -> Iterator[pa.RecordBatch]:
        size = self._spilled.sizes[bucket]
        if size == 0:
            return
        if size <= MEMORY_BYTES or self._depth == KEY_BYTES - 1:
            yield _sorted(list(self._read(bucket)))
            return
        folder = self._folder / "finer"
        shutil.rmtree(folder, ignore_errors=True)
        finer = Buckets(folder, self._width, Spilled(), self._depth + 1)
        for batch in self._read(bucket):
            finer.add(batch)
        finer.flush()
        for part in range(BUCKETS):
            yield from finer.in_key_order(part)
        shutil.rmtree(folder)

    def _path(self, bucket: int) -> Path:
        return self._folder / f"{bucket:02x}"

    def _buckets_of(self, keys: NDArray[np.uint64]) -> NDArray[np.uint8]:
        return (keys >> np.uint64(8 * (KEY_BYTES - 1 - self._depth))).astype(np.uint8)

    def _read(self, bucket: int) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self._path(bucket))) as file:
            for message in pa.ipc.MessageReader.open_stream(file):
                yield pa.ipc.read_record_batch(message, SCHEMA)


def _sorted(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.concat_batches(batches).sort_by("key")
