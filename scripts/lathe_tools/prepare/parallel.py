from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")


def in_order(pool: Executor, jobs: Iterator[Callable[[], T]], ahead: int) -> Iterator[T]:
    """The results of `jobs`, of which at most `ahead` are under way.

    A fault in `jobs` itself also waits for its turn. Otherwise the thread count would decide whether one that lies
    past the last document needed is met.
    """
    pending: deque[Future[T]] = deque()
    while True:
        try:
            pending.append(pool.submit(next(jobs)))
        except StopIteration:
            break
        except Exception as error:
            pending.append(Future())
            pending[-1].set_exception(error)
            break
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
