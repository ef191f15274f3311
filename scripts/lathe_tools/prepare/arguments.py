import argparse
import os
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from pathlib import Path

from .inputs import FORMATS
from .text import CUTS

DEFAULT_VAL_SHARE = 0.01
DEFAULT_DOCUMENTS = "paragraph"


def _whole_number(least: int, most: int = 2**63 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            value = Decimal(text)
            if least <= value <= most and value == int(value):
                return int(value)
        except InvalidOperation:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")

    return parse


def _share(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and below 1, such as 0.01")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lathe prepare",
        description="Tokenizes a corpus into train.bin, val.bin and a manifest. The same command resumes it.",
        epilog="Protein alignments are packed instead, by `lathe prepare EXPERIMENT.toml --out FILE`.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="text or JSON Lines (also compressed), Parquet, a glob of them, or hf:NAME[@REVISION][:CONFIG[:SPLIT]]",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to fill")

    ids = parser.add_mutually_exclusive_group(required=True).add_argument
    ids("--tokenizer", metavar="NAME_OR_FILE", help="a Hub name, tokenizer.json, vocab.json, or a folder of them")
    ids("--vocab", type=_whole_number(1, 2**31 - 1), metavar="N", help="the vocabulary, for inputs that hold ids")
    for role, place, default in (("bos", "before", "BOS, if it adds that by itself"), ("eos", "after", "EOS")):
        mark = parser.add_mutually_exclusive_group().add_argument
        meaning = f"put this token or id {place} each document (default: the tokenizer's {default})"
        mark(f"--{role}", nargs="?", const=True, metavar="TOKEN", help=meaning)
        mark(f"--no-{role}", dest=role, action="store_const", const=False, help=f"add no {role.upper()}")
    add("--special-tokens", action="store_true", help="turn text that spells a special token, such as </s>, into it")

    validation = parser.add_mutually_exclusive_group().add_argument
    validation("--val-share", type=_share, metavar="SHARE", help=f"of the documents (default {DEFAULT_VAL_SHARE})")
    validation("--val-files", nargs="+", action="extend", metavar="INPUT", help="validation inputs, instead of a share")
    add("--val-tokens", type=_whole_number(1), default=10**8, metavar="N", help="end val.bin here (default 1e8)")
    add("--tokens", type=_whole_number(1), metavar="N", help="end train.bin here, such as 3e9 (default: take all)")
    add("--shuffle", type=_whole_number(0), metavar="SEED", help="shuffle all training documents")

    add("--format", choices=sorted(set(FORMATS.values())), help="of all files (default: by their names)")
    add("--field", metavar="NAME", help="the field or column to read (default: text, or else input_ids)")
    add("--documents", choices=list(CUTS), help=f"what is one document in plain text (default {DEFAULT_DOCUMENTS})")
    cores = len(os.sched_getaffinity(0))
    add("--threads", type=_whole_number(1, 4096), default=cores, metavar="N", help="default: all usable cores")
    return parser
