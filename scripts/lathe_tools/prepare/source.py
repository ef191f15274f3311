import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

STRETCHES = 32
STRETCH_BYTES = 1 << 16

# Gives the next documents, as large strings or as large lists of ids. Any thread may call it.
Chunk = Callable[[], pa.Array]


@dataclass(frozen=True)
class Source:
    """A file, or a shard of a streamed data set: the unit at which reading can start."""

    label: str  # for messages
    name: str  # stays the same when the corpus is moved
    format: str
    chunks: Callable[[], Iterator[Chunk]]
    fingerprint: Callable[[], str]


def ready(documents: pa.Array) -> Chunk:
    return lambda: documents


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def file_fingerprint(path: Path) -> str:
    """From the size and evenly spread stretches, which cover all of a small file."""
    size = path.stat().st_size
    digest = hashlib.sha256(b"%d " % size)
    with path.open("rb") as file:
        for stretch in range(min(STRETCHES, -(-size // STRETCH_BYTES))):
            file.seek(max(stretch * STRETCH_BYTES, stretch * (size - STRETCH_BYTES) // (STRETCHES - 1)))
            digest.update(file.read(STRETCH_BYTES))
    return digest.hexdigest()[:16]
