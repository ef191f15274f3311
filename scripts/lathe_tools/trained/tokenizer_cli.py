"""The helper that tokenizes for `lathe eval` and `lathe sample`."""

import argparse
import json
from pathlib import Path

from ..errors import exit_status_of
from .run import StoredRun
from .text import RunText


def main() -> int:
    parser = argparse.ArgumentParser(prog="lathe tokenizer", description=__doc__)
    parser.add_argument("run")
    parser.add_argument("request", type=Path, help='JSON: pairs to "encode" or "decode", or "files"')
    parser.add_argument("answer", type=Path)
    parser.add_argument("--tokenizer")
    options = parser.parse_args()
    return exit_status_of(
        lambda: _serve(RunText(StoredRun(options.run), options.tokenizer), options.request, options.answer)
    )


def _serve(text: RunText, request: Path, answer: Path) -> None:
    [(job, items)] = json.loads(request.read_bytes()).items()
    if job == "files":
        from .files import convert_files  # pyarrow is slow to import, and requests do not need it

        convert_files(text, items, answer)
    elif job == "encode":
        answer.write_text(json.dumps([text.encode_pair(*pair) for pair in items]))
    else:
        answer.write_text(json.dumps([text.decode(ids, after=context) for context, ids in items]))
