"""Tokenized documents, one to a row."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# `key` is the place in a shuffle. `text_bytes` is null where the document came as ids. `ids` holds the bytes of the
# token file, since Arrow needs 8 more bytes for each element to reorder a list.
SCHEMA = pa.schema({"key": pa.uint64(), "text_bytes": pa.int64(), "ids": pa.large_binary()})


def id_offsets(batch: pa.RecordBatch) -> NDArray[np.int64]:
    """Where each document starts in `id_buffer`, and then where the last one ends."""
    ids = batch["ids"]
    return np.frombuffer(ids.buffers()[1], np.int64, len(ids) + 1, 8 * ids.offset)


def id_buffer(batch: pa.RecordBatch) -> pa.Buffer:
    return batch["ids"].buffers()[2]
