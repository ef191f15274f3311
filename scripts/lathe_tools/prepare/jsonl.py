"""Takes one text field out of a block of JSON Lines."""

import contextlib
import json
import re

import pyarrow as pa
import pyarrow.json

from . import flaws
from .lines import Block
from .source import Documents

SUFFIXES = (".jsonl", ".ndjson", ".json")


def begins_with_text(block: Block, field: str) -> bool:
    """Whether the first line is a record whose field holds text or null."""
    try:
        record = json.loads(block.data.lstrip().partition(b"\n")[0])
    except ValueError:
        return False
    return isinstance(record, dict) and field in record and isinstance(record[field], str | None)


def parse_block(block: Block, field: str) -> Documents:
    # Arrow parses without Python's global lock, but cannot tell where a fault lies. So its result counts only
    # where every line gave one text.
    with contextlib.suppress(pa.ArrowInvalid):
        texts = pyarrow.json.read_json(
            pa.BufferReader(block.data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
            pyarrow.json.ParseOptions(pa.schema({field: pa.large_string()}), unexpected_field_behavior="ignore"),
        )[field]
        if len(texts) == block.line_count and texts.null_count == 0:
            texts.validate(full=True)
            return Documents(texts.chunk(0) if texts.num_chunks == 1 else texts.combine_chunks())
    return _parse_each_line(block, field)


def _parse_each_line(block: Block, field: str) -> Documents:
    texts = []
    found: flaws.Flaws = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", block.text())):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise block.fault(number, f"not one JSON object a line ({error.msg}: column {error.colno})") from error
        if not isinstance(record, dict):
            raise block.fault(number, "a record must be a JSON object, one to a line")
        if field not in record:
            raise block.fault(number, f"no field {field!r}; found {list(record)}. Name the text's with --field")
        if record[field] is None:
            flaws.count(found, flaws.NULL, block.place(number))
            continue
        if not isinstance(record[field], str):
            raise block.fault(number, f"field {field!r} holds {json.dumps(record[field]):.40}, which is no string")
        try:
            texts.append(record[field].encode())
        except UnicodeEncodeError:
            texts.append(flaws.mended(record[field], found, block.place(number)))
    return Documents(pa.array(texts, pa.large_string()), found)
