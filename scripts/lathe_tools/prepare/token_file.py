import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from .disk import cut_back
from .progress import Counts


class TokenFile:
    """One split's ids. It takes documents up to `limit` tokens, and keeps `counts` up to date."""

    def __init__(self, path: Path, bits: int, counts: Counts, limit: int | None) -> None:
        self.path = path
        self.counts = counts
        self._limit = limit
        cut_back(path, counts.tokens * bits // 8)
        with path.open("rb") as file:
            self.digest = hashlib.file_digest(file, "sha256")

    @property
    def full(self) -> bool:
        return self.counts.tokens == self._limit

    def append(self, batch: pa.RecordBatch) -> None:
        if self.full or len(batch) == 0:
            return
        counts = self.counts
        ids = batch["ids"].flatten().to_numpy()
        share_of_last = 1.0
        if self._limit is not None and len(ids) >= (room := self._limit - counts.tokens):
            lengths = batch["ids"].value_lengths().to_numpy()
            last = int(np.searchsorted(np.cumsum(lengths), room))
            share_of_last = (room - lengths[:last].sum()) / lengths[last]
            batch, ids = batch[: last + 1], ids[:room]
        with self.path.open("ab") as file:
            file.write(ids.data)
        self.digest.update(ids.data)
        counts.tokens += len(ids)
        counts.documents += len(batch)
        if counts.text_bytes is None or batch["text_bytes"].null_count:
            counts.text_bytes = None
        else:
            sizes = batch["text_bytes"].to_numpy()
            counts.text_bytes += int(sizes[:-1].sum()) + round(sizes[-1] * share_of_last)
