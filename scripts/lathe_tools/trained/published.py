"""What a run remembers of the published model that it comes from."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..documents import FORMAT, read_document
from ..errors import BadInput

# It lies with the tokenizer's files, and so goes wherever train.init_from takes them.
FILE_NAME = "imported.json"


@dataclass(frozen=True)
class Published:
    bos: int | None  # the tokenizer's, whether or not it adds it to a text
    eos: list[int]  # every id that ends a generation
    length: int  # the longest context that the model was made for
    config: dict[str, Any]  # the token ids of config.json, which an export gives back

    def content(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2).encode() + b"\n"


def read_published(tokenizer_folder: Path) -> Published | None:
    path = tokenizer_folder / FILE_NAME
    if not path.exists():
        return None
    document = read_document(path)
    eos = document.field("eos", list)
    if not all(isinstance(token, int) for token in eos):
        raise BadInput(f'{path}: "eos" must hold only token ids')
    return Published(document.optional("bos", int), eos, document.field("length", int), document.field("config", dict))
