"""Documents from tables, whose column holds either text or token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import BadInput
from . import flaws, lines
from .source import Documents

MOST_ROWS = 1024
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@dataclass(frozen=True)
class Column:
    """What to take from a table."""

    field: str | None
    vocab: int
    takes_text: bool

    def choose(self, source: str, names: Sequence[str]) -> str:
        usual = ["text", "input_ids"] if self.takes_text else ["input_ids", "text"]
        wanted = usual if self.field is None else [self.field]
        for name in wanted:
            if name in names:
                return name
        missing = " or ".join(map(repr, wanted))
        raise BadInput(f"{source}: no field {missing}; found {list(names)}. Name one with --field")

    def checked(self, source: str, name: str, first_row: int, values: pa.Array) -> Documents:
        """The values as large strings, or as large lists of ids that lie in the vocabulary."""

        def fault(row: int, cause: str) -> BadInput:
            return BadInput(f"{source}, row {first_row + row}: field {name!r} {cause}")

        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        found: flaws.Flaws = {}
        if values.null_count:
            row = first_row + pc.index(values.is_null(), True).as_py()
            flaws.count(found, flaws.NULL, f"{source}, row {row}", values.null_count)
        if pa.types.is_null(values.type):  # a writer that saw only nulls knew no better type
            return Documents(pa.array([], pa.large_string()), found)
        if values.type in (pa.string(), pa.large_string(), pa.string_view()):
            if not self.takes_text:
                raise BadInput(f"{source} holds text, which needs --tokenizer")
            values = values.cast(pa.large_string())
            try:
                values.validate(full=True)
            except pa.ArrowInvalid:
                values = _mended(values, found, source, first_row)
            return Documents(values.drop_null(), found)
        if not (isinstance(values.type, LIST_TYPES) and pa.types.is_integer(values.type.value_type)):
            raise BadInput(f"{source}: field {name!r} holds {values.type}, which is neither text nor lists of ids")
        values = values.cast(pa.large_list(pa.int64()))
        flat = values.flatten()
        ids = flat.fill_null(-1).to_numpy()
        if (outside := np.flatnonzero((ids < 0) | (ids >= self.vocab))).size:
            row = pc.list_parent_indices(values)[outside[0]].as_py()
            raise fault(row, f"holds id {flat[outside[0]]}, outside the vocabulary of {self.vocab}")
        return Documents(values.drop_null(), found)


def _mended(values: pa.Array, found: flaws.Flaws, source: str, first_row: int) -> pa.Array:
    """Writers whose own strings are UTF-16 store half of a surrogate pair as if it were a character."""
    texts = []
    for row, data in enumerate(values.view(pa.large_binary()).to_pylist(), first_row):
        try:
            texts.append(data and flaws.mended(data.decode(errors="surrogatepass"), found, f"{source}, row {row}"))
        except UnicodeDecodeError as error:
            raise BadInput(f"{source}, row {row}: byte 0x{data[error.start]:02x} is not UTF-8 text") from error
    return pa.array(texts, pa.large_string())


def read_parquet(path: Path, column: Column) -> Iterator[Documents]:
    row = 1
    try:
        # Unbuffered, a whole row group would be read at once, and one can be the whole file.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=lines.BLOCK_BYTES) as file:
            name = column.choose(str(path), file.schema_arrow.names)
            size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            rows = min(MOST_ROWS, 1 + file.metadata.num_rows * lines.BLOCK_BYTES // (size + 1))
            for batch in file.iter_batches(rows, columns=[name], use_threads=False):
                yield column.checked(str(path), name, row, batch[name])
                row += len(batch)
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None) is not None:
            raise
        raise BadInput(f"{path}, row {row} or later: not valid Parquet ({error})") from error
