"""Creating a folder whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from ..errors import BadInput
from .family import Array


def require_absent(out: Path) -> None:
    if os.path.lexists(out):
        raise BadInput(f"{out} exists, and is never overwritten; give another --out")


@contextmanager
def published_as(out: Path) -> Iterator[Path]:
    """A path that does not exist yet, beside which there is room for temporary files."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        aside = tempfile.TemporaryDirectory(prefix=f".{out.name[:100]}.partial-", dir=out.parent)
    except OSError as error:
        raise BadInput(f"cannot create {out}: {error.strerror}") from error
    with aside:
        yield Path(aside.name) / "whole"
        require_absent(out)
        (Path(aside.name) / "whole").rename(out)


def write_file(path: Path, content: bytes | dict[str, Array], shown_as: Path) -> None:
    """Bytes, or tensors as safetensors. An error names `shown_as`, since the temporary path means nothing to a user."""
    try:
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            save_file(content, path, metadata={"format": "pt"})
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {shown_as}: {getattr(error, 'strerror', None) or error}") from error
