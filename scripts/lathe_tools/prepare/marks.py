"""Chooses the BOS and EOS ids that go around each document."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import BadInput
from .tokenizer import Tokenizer
from .tokenizer_config import TokenizerConfig

# What --bos or --eos says: a token or an id, True where it stands bare, False for --no-bos or --no-eos, or nothing.
Choice = str | bool | None


@dataclass(frozen=True)
class Marks:
    tokenizer: Tokenizer | None
    config: TokenizerConfig | None  # None for a folder that release 1.0 began, which adds only what is asked for
    vocab: int
    rows: pa.Array | None  # the first documents, where the inputs hold ids

    def id_of(self, role: str, choice: Choice) -> int | None:
        """`role` is "bos" or "eos"."""
        if choice is None:
            return self._default(role)
        if choice is False:
            return None
        if choice is not True and choice.isdecimal():
            if int(choice) >= self.vocab:
                raise BadInput(f"--{role} {choice} is outside the vocabulary of {self.vocab}")
            return int(choice)
        if self.tokenizer is None:
            raise BadInput(f"without --tokenizer, --{role} needs an id")
        if choice is True:
            return self._own(self.tokenizer, role)
        return _look_up(self.tokenizer, choice, f"--{role} {choice}: the tokenizer has no such token")

    def _default(self, role: str) -> int | None:
        tokenizer, rows = self.tokenizer, self.rows
        if tokenizer is None or self.config is None:
            return None
        # Rows of one length are packed or padded samples, which another id would shift.
        if rows is not None and len(rows) > 1 and len(rows.value_lengths().unique()) == 1:
            return None
        if role == "eos":
            mark: int | None = self._own(tokenizer, role)
        else:
            mark = _added_by_itself(tokenizer, role)
            # As in transformers, add_bos_token counts only where no tokenizer.json says what is added.
            if tokenizer.from_vocab_and_merges and self.config.asks_for_bos:
                mark = self._own(tokenizer, role)
        already_there = rows is not None and mark is not None and pc.index(rows.flatten(), mark).as_py() >= 0
        return None if already_there else mark

    def _own(self, tokenizer: Tokenizer, role: str) -> int:
        if self.config is not None:
            if named := self.config.token(role):
                refusal = f"--tokenizer {tokenizer.source} names {named} as its {role}_token, but has no such token"
                return _look_up(tokenizer, named, f"{refusal}. Give --{role} TOKEN or --no-{role}")
            if (added := _added_by_itself(tokenizer, role)) is not None:
                return added
        try:
            usual = tokenizer.usual_mark(f"--{role}")
        except BadInput as error:
            raise BadInput(f"{error}. Give --{role} TOKEN, or --no-{role} to add no {role.upper()}") from error
        return _look_up(tokenizer, usual, f"the tokenizer has no token {usual}")


def _look_up(tokenizer: Tokenizer, token: str, refusal: str) -> int:
    found = tokenizer.compiled.token_to_id(token)
    if found is None:
        raise BadInput(refusal)
    return found


def _added_by_itself(tokenizer: Tokenizer, role: str) -> int | None:
    """The first id that its post-processor puts before a text, or the last that it puts after one."""
    # Any text would do that gives an id. Of the tokens in the vocabulary, ordinary ones do.
    for text in ("a", *map(tokenizer.compiled.id_to_token, range(tokenizer.vocab - 1, -1, -1))):
        try:
            bare, marked = (
                list(tokenizer.compiled.encode(text or "", add_special_tokens=add, padding=None, truncation=None).ids)
                for add in (False, True)
            )
        except ValueError:  # it has neither this token nor one for unknown text
            continue
        if bare:
            end = 0 if role == "bos" else -1
            return None if marked[end] == bare[end] else int(marked[end])
    return None
