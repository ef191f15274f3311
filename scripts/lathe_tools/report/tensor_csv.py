"""Every tensor statistic of every run, one to a row."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from io import StringIO

from .metrics import read_tensor_lines
from .runs import Run
from .to_csv import inert

TENSOR_CSV = "tensor_stats.csv"


def tensor_csv(runs: list[Run]) -> Iterator[bytes]:
    """In pieces, as a large grid has more values than memory holds."""
    text = cache(inert)
    yield _encoded([("run", "step", "layer", "tensor", "statistic", "value")])
    for run in runs:
        for step, keys, values in read_tensor_lines(run.history):
            yield _encoded(
                (text(run.name), step, text(key.layer), key.tensor, key.statistic, value)
                for key, value in zip(keys, values, strict=True)
            )


def _encoded(rows: Iterable[Sequence[object]]) -> bytes:
    text = StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
