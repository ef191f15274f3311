"""Reads, parses and tokenizes on all threads, and hands the results over in the order of the input."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from . import flaws
from .encode import Encoder, without_empty
from .parallel import in_order
from .source import Chunk, Documents, Source

# For a count of documents in a row: their keys, and for each split which of them it wants.
Selection = tuple[NDArray[np.uint64], dict[str, NDArray[np.bool_]]]


@dataclass(frozen=True)
class Step:
    fingerprint: str  # of the source, taken before any of it was read
    documents: int  # read, whether a split wanted them or not
    flaws: flaws.Flaws  # also among the documents that were passed over
    batches: dict[str, pa.RecordBatch]


def steps(
    sources: Sequence[Source], skip: int, select: Callable[[int], Selection], encode: Encoder, threads: int
) -> Generator[Step | None, None, None]:
    """None follows each source's last step. The first `skip` documents are passed over."""

    def parse(chunk: Chunk, label: str, fingerprint: str) -> tuple[Documents, str]:
        documents = chunk()
        flaws.count(documents.flaws, flaws.SPELLS_EOS, label, encode.count_spelling_eos(documents.values))
        return Documents(without_empty(documents.values), documents.flaws), fingerprint

    def parsing_jobs() -> Iterator[Callable[[], tuple[Documents, str] | None]]:
        for source in sources:
            fingerprint = source.content.fingerprint()
            yield from (partial(parse, chunk, source.label, fingerprint) for chunk in source.chunks())
            yield lambda: None

    def tokenize(fingerprint: str, values: pa.Array, found: flaws.Flaws, selection: Selection) -> Step:
        keys, wanted = selection
        batches = {split: encode(values.filter(mask), keys[mask]) for split, mask in wanted.items() if mask.any()}
        return Step(fingerprint, len(values), found, batches)

    # Two stages, since a document's number is known only when all before it are parsed.
    def tokenizing_jobs(skip: int) -> Iterator[Callable[[], Step | None]]:
        for parsed in in_order(pool, parsing_jobs(), threads + 1):
            if parsed is None:
                yield lambda: None
                continue
            documents, fingerprint = parsed
            values, skip = documents.values[skip:], max(0, skip - len(documents.values))
            yield partial(tokenize, fingerprint, values, documents.flaws, select(len(values)))

    pool = ThreadPoolExecutor(threads)
    try:
        yield from in_order(pool, tokenizing_jobs(skip), 2 * threads)
    finally:
        pool.shutdown(cancel_futures=True)
