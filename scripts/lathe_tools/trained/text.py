"""Text as a run's token ids, and back."""

import json
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from ..errors import BadInput
from ..prepare.tokenizer import Tokenizer, byte_level_definition
from ..prepare.tokenizer_config import CONFIG_FILES
from .published import FILE_NAME
from .run import StoredRun

# The most ids by which a vocabulary is rounded up beyond its tokenizer's.
MOST_PADDING = 1024


def definition_of_bytes() -> dict[str, Any]:
    """A tokenizer whose ids are the bytes, under the printable letters that byte-level BPE gives them."""
    stand_ins = iter(range(256, 512))
    letters = [chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(stand_ins)) for byte in range(256)]
    return byte_level_definition({letter: byte for byte, letter in enumerate(letters)}, [])


def tokenizer_of(run: StoredRun, named: str | None) -> Tokenizer | None:
    """The one that the run has kept, or else the one that the user names. A run that reads bytes has none."""
    kept = [
        path
        for path in sorted(run.directory.glob("tokenizer/*.json"), key=lambda path: (path.stem != "tokenizer", path))
        if path.name not in (*CONFIG_FILES, FILE_NAME) and not path.stem.endswith("added_tokens")
    ]
    own = Tokenizer(str(kept[0]), "the file") if kept else None
    if named is None:
        return own
    given = Tokenizer(named)
    refusal = f"--tokenizer {named} is not the tokenizer of {run.directory}"
    if run.reads_bytes:
        raise BadInput(f"{refusal}, which reads bytes")
    if own is None and not run.vocab - MOST_PADDING < given.vocab <= run.vocab:
        raise BadInput(f"{refusal}: it has {given.vocab} ids, and the run {run.vocab}")
    if own is not None and own.compiled.get_vocab() != given.compiled.get_vocab():
        raise BadInput(f"{refusal}: its tokens are not those of {kept[0]}")
    if own is not None and _merges(own) != _merges(given):
        raise BadInput(f"{refusal}: its merges are not those of {kept[0]}")
    return own or given


def _merges(tokenizer: Tokenizer) -> list[str]:
    merges = json.loads(tokenizer.definition)["model"].get("merges", [])
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]


class Split(NamedTuple):
    """A request as ids. "a hand" + "s" gives [a], [hands] and [hand]."""

    context: list[int]
    continuation: list[int]
    replaced: list[int]  # the last ids of the context on its own, where the continuation has merged with them


class RunText:
    def __init__(self, run: StoredRun, named: str | None = None) -> None:
        self.tokenizer = tokenizer_of(run, named)
        if self.tokenizer is None and not run.reads_bytes:
            raise BadInput(f"{run.directory} has kept no tokenizer; name it with --tokenizer")
        self.bos, self.eos = run.bos, run.eos  # what is added around a document
        if self.tokenizer and self.eos is None:
            with suppress(BadInput):
                self.eos = self.tokenizer.compiled.token_to_id(self.tokenizer.usual_mark("--eos"))
        published = run.published
        choices = (self.bos, published.bos if published else None, self.eos, ord("\n") if run.reads_bytes else 0)
        self.first_token = next(token for token in choices if token is not None)  # replaces an empty context
        self.stop_ids = {token for token in (self.eos, *(published.eos if published else ())) if token is not None}

    def encode(self, text: str, with_bos: bool = True) -> list[int]:
        if self.tokenizer is None:
            ids = list(text.encode())
        else:
            ids = self.tokenizer.compiled.encode(text, add_special_tokens=False, padding=None, truncation=None).ids
        return [self.bos, *ids] if with_bos and self.bos is not None and ids[:1] != [self.bos] else list(ids)

    def encode_pair(self, context: str, continuation: str) -> Split:
        """As lm-eval does: both are encoded together, and a space between them belongs to the continuation."""
        if not context:
            ids = self.encode(continuation, with_bos=False)
            spells_bos = self.tokenizer is not None and len(ids) > 1 and ids[0] == self.first_token
            return Split([self.first_token], ids[1:] if spells_bos else ids, [])
        alone, whole = self.encode(context.rstrip() if continuation else context), self.encode(context + continuation)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(alone, whole, strict=False))))
        return Split(whole[:shared] or [self.first_token], whole[shared:], alone[shared:])

    def decode(self, ids: list[int], after: list[int], with_special: bool = True) -> str:
        """The text that `ids` add to `after`. On their own, they would lose a leading space to some decoders."""
        if self.tokenizer is None:
            return bytes(ids).decode(errors="replace")
        if after == [self.first_token]:  # a text begins here, so that space is only the tokenizer's
            after = []
        before, whole = (
            str(self.tokenizer.compiled.decode(each, skip_special_tokens=not with_special))
            for each in (after, after + ids)
        )
        return whole[len(before) :]

    def definition(self) -> dict[str, Any]:
        """The content of a tokenizer.json."""
        return dict(json.loads(self.tokenizer.definition)) if self.tokenizer else definition_of_bytes()
