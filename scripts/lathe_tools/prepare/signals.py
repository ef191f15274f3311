import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOPPED = 75
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


@contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    # Under nohup, a closed terminal is meant to change nothing.
    wanted = [number for number in SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """For stretches that have nothing to save. The folder is safe against a kill at any time."""
    with _handled_by(lambda *_: os._exit(STOPPED)):
        yield


@contextmanager
def stopping_on_request() -> Iterator[threading.Event]:
    """The first signal sets the event. A second SIGINT does not wait, since a download may be stalled."""
    requested = threading.Event()

    def request(number: int, _frame: object) -> None:
        if not requested.is_set():
            requested.set()
        elif number == signal.SIGINT:
            os._exit(STOPPED)

    with _handled_by(request):
        yield requested
