import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from .flaws import Flaws


@dataclass(frozen=True)
class Documents:
    values: pa.Array  # large strings, or large lists of ids
    flaws: Flaws = field(default_factory=dict)


# Gives the next documents. Any thread may call it.
Chunk = Callable[[], Documents]


class Content(Protocol):
    """Recognises a source's content when the command is run again."""

    def fingerprint(self) -> str: ...

    def change_since(self, fingerprint: str) -> str | None:
        """None if it is unchanged. Otherwise how to get the earlier content back, or "" if there is no telling."""


@dataclass(frozen=True)
class Source:
    """A file, or a shard of a streamed data set: the unit at which reading can start."""

    label: str  # for messages
    name: str  # stays the same when the corpus is moved
    format: str
    chunks: Callable[[], Iterator[Chunk]]
    content: Content
    place: Hashable  # equal for two names of one file


def ready(documents: Documents) -> Chunk:
    return lambda: documents


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
