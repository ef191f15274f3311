"""Reads, parses and tokenizes on all threads, and hands the results over in the order of the input."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .encode import Encoder, without_empty
from .parallel import in_order
from .source import Chunk, Source

# For a count of documents in a row: their keys, and for each split which of them it wants.
Selection = tuple[NDArray[np.uint64], dict[str, NDArray[np.bool_]]]


@dataclass(frozen=True)
class Step:
    documents: int  # read, whether a split wanted them or not
    batches: dict[str, pa.RecordBatch]


def steps(
    sources: Sequence[Source], skip: int, select: Callable[[int], Selection], encode: Encoder, threads: int
) -> Generator[Step | None, None, None]:
    """None follows each source's last step. The first `skip` documents are passed over."""

    def parse(chunk: Chunk) -> pa.Array:
        return without_empty(chunk())

    def parsing_jobs() -> Iterator[Callable[[], pa.Array | None]]:
        for source in sources:
            yield from (partial(parse, chunk) for chunk in source.chunks())
            yield lambda: None

    def tokenize(documents: pa.Array, selection: Selection) -> Step:
        keys, wanted = selection
        batches = {split: encode(documents.filter(mask), keys[mask]) for split, mask in wanted.items() if mask.any()}
        return Step(len(documents), batches)

    # Two stages, since a document's number is known only when all before it are parsed.
    def tokenizing_jobs(skip: int) -> Iterator[Callable[[], Step | None]]:
        for documents in in_order(pool, parsing_jobs(), threads + 1):
            if documents is None:
                yield lambda: None
                continue
            documents, skip = documents[skip:], max(0, skip - len(documents))
            yield partial(tokenize, documents, select(len(documents)))

    pool = ThreadPoolExecutor(threads)
    try:
        yield from in_order(pool, tokenizing_jobs(skip), 2 * threads)
    finally:
        pool.shutdown(cancel_futures=True)
