"""Cuts a plain text file into documents."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from .source import Chunk, Documents

LONGEST_PARAGRAPH = 100_000  # characters; it keeps memory bounded where a file has no blank line
BLANK_LINES = re.compile(r"\n(?:[ \t]*+\n)++")
VISIBLE = re.compile(r"\S")


def _pieces(blocks: Iterator[str]) -> Iterator[str]:
    """The text in whole lines, each ended by \\n, without the empty lines that lead the file."""
    started = False
    for text in blocks:
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if text := text if started else text.lstrip("\n"):
            started = True
            yield text if text.endswith("\n") else text + "\n"


def _last_document(text: str) -> list[str]:
    return [text.rstrip("\n") + "\n"] if VISIBLE.search(text) else []


def _paragraph_end(text: str, start: int) -> int:
    visible = VISIBLE.search(text, start)
    if visible is None:
        return len(text)
    limit = text.find("\n", visible.start() + LONGEST_PARAGRAPH) + 1 or len(text)
    blank = BLANK_LINES.search(text, visible.start(), limit)
    return blank.end() if blank else limit


def _paragraphs(blocks: Iterator[str]) -> Iterator[list[str]]:
    text = ""
    for piece in _pieces(blocks):
        text += piece
        paragraphs, start = [], 0
        # The paragraph that reaches the end may go on in the next piece.
        while (end := _paragraph_end(text, start)) < len(text):
            paragraphs.append(text[start:end])
            start = end
        text = text[start:]
        yield paragraphs
    yield _last_document(text)


def _lines(blocks: Iterator[str]) -> Iterator[list[str]]:
    for piece in _pieces(blocks):
        yield [line + "\n" for line in piece.split("\n") if VISIBLE.search(line)]


def _whole_file(blocks: Iterator[str]) -> Iterator[list[str]]:
    yield _last_document("".join(_pieces(blocks)))


CUTS: dict[str, Callable[[Iterator[str]], Iterator[list[str]]]] = {
    "paragraph": _paragraphs,
    "line": _lines,
    "file": _whole_file,
}


def chunks(blocks: Iterator[str], cut: str) -> Iterator[Chunk]:
    """`blocks` is the text of one file, in whole lines."""
    return (partial(_as_documents, texts) for texts in CUTS[cut](blocks))


def _as_documents(texts: list[str]) -> Documents:
    return Documents(pa.array(texts, pa.large_string()))
