"""The files of `lathe eval --data`, read and tokenized as `lathe prepare` does by default."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..errors import BadInput
from ..prepare.columns import Column
from ..prepare.inputs import FORMATS, Reader
from ..prepare.lines import COMPRESSIONS
from ..prepare.special_tokens import for_plain_text
from .text import RunText


def convert_files(text: RunText, names: list[str], out: Path) -> None:
    """Writes 32-bit ids, or plain text for a run that reads bytes."""
    documents = [document for name in names for document in _documents(Path(name))]
    if text.tokenizer is None:
        out.write_bytes("".join(document.removesuffix("\n") + "\n" for document in documents).encode())
        return
    try:
        encodings = for_plain_text(text.tokenizer, (text.bos, text.eos)).encode_batch(
            documents, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
        )
    except ValueError as error:
        raise BadInput(f"--data {names[0]}: the run's tokenizer cannot encode the text: {error}") from error
    ids = [token for each in encodings for token in (text.bos, *each.ids, text.eos) if token is not None]
    if len(ids) < 2:
        raise BadInput(f"--data {names[0]}: a single token gives nothing to predict")
    np.array(ids, "<i4").tofile(out)


def _documents(path: Path) -> Iterator[str]:
    """The field "text" of each record, or the whole of a text file."""
    if not path.is_file():
        raise BadInput(f"--data {path}: there is no such file")
    plain_name = Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path
    kind = FORMATS.get(plain_name.suffix.lower(), "text")
    [source] = Reader(kind, "file", Column("text", vocab=0, takes_text=True)).sources([str(path)])
    try:
        batches = [chunk() for chunk in source.chunks()]
    except BadInput as error:
        hint = "" if kind == "text" else "\n--data reads the field 'text'; `lathe prepare` takes other records"
        raise BadInput(f"--data {error}{hint}") from error
    documents = [each for batch in batches if batch.type == pa.large_string() for each in batch.to_pylist() if each]
    if not documents:
        raise BadInput(f"--data {path} holds no text")
    yield from documents
