"""Records that are left out or mended instead of ending the command, and how they are reported."""

import re
from typing import TypedDict

NULL = "null"
HALF_SURROGATE = "half_surrogate"
SPELLS_EOS = "spells_eos"

_WORDING = {
    NULL: "records that were left out because their text is null",
    HALF_SURROGATE: "records in which half of a surrogate pair was replaced by U+FFFD",
    SPELLS_EOS: "documents that spell the EOS token, which stays text unless you give --special-tokens",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tally(TypedDict):
    count: int
    first: str  # the place of the first such record


Flaws = dict[str, Tally]


def count(flaws: Flaws, kind: str, place: str, records: int = 1) -> None:
    if records > 0:
        flaws.setdefault(kind, {"count": 0, "first": place})["count"] += records


def add(flaws: Flaws, later: Flaws) -> None:
    for kind, tally in later.items():
        count(flaws, kind, tally["first"], tally["count"])


def mended(text: str, flaws: Flaws, place: str) -> bytes:
    """As UTF-8, which has no form for the half of an emoji that is left where a program cut UTF-16 text short."""
    text, halves = _SURROGATE.subn("\ufffd", text)
    count(flaws, HALF_SURROGATE, place, min(halves, 1))
    return text.encode()


def described(flaws: Flaws) -> list[str]:
    return [
        f"{wording}: {flaws[kind]['count']:,}, the first in {flaws[kind]['first']}"
        for kind, wording in _WORDING.items()
        if kind in flaws
    ]
