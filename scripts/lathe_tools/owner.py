"""One writer for a folder, also on a network file system whose locks reach no further than one host."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import BadInput

CLAIMS = "owner.[0-9]*"
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 30.0


class BusyError(BadInput):
    """A live process owns the folder."""


@contextmanager
def owning(folder: Path) -> Iterator[Callable[[], None]]:
    """Gives a check to call before each write, which fails once another process has taken this one for dead."""
    busy = BusyError(f"another process is writing to {folder}")
    earlier = set(folder.glob(CLAIMS))
    if any(map(_alive, earlier)):
        raise busy
    # Those who saw the same claims compete for the same name.
    path = folder / f"owner.{max((int(claim.suffix[1:]) for claim in earlier), default=0) + 1}"
    try:
        file = path.open("x")
    except FileExistsError:
        raise busy from None
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(file.fileno())

    def still_ours() -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(file.fileno()))
        except FileNotFoundError:
            return False

    def check() -> None:
        if not still_ours():
            raise OSError(f"another process has taken over {folder}")

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    with file:
        try:
            with suppress(OSError):  # without locks the claim stays unsigned, and is judged by its heartbeat
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                print(socket.gethostname(), file=file, flush=True)
            if set(folder.glob(CLAIMS)) - earlier != {path}:
                raise busy
            for claim in earlier:
                claim.unlink(missing_ok=True)
            yield check
        finally:
            released.set()
            heart.join()
            if still_ours():
                path.unlink()


def _alive(claim: Path) -> bool:
    def last_beat() -> int:
        with claim.open() as file:  # opening it passes NFS's cache of attributes
            return os.fstat(file.fileno()).st_mtime_ns

    try:
        with claim.open() as file:
            if file.read().strip() == socket.gethostname():
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return False
        first, deadline = last_beat(), time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 4)
            if last_beat() != first:
                return True
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
