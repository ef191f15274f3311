"""Choices that depend on a document's number alone, so that no batch size, thread or resume can change them."""

import numpy as np
from numpy.typing import NDArray

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # its fraction, times 2^64


def held_out(numbers: NDArray[np.uint64], share: float) -> NDArray[np.bool_]:
    """Multiples of the golden ratio spread evenly and never repeat: any stretch gives its share, in no fixed stride."""
    return (numbers + np.uint64(1)) * GOLDEN_RATIO < np.uint64(int(share * 2**64))


def shuffle_keys(numbers: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """SplitMix64. It is one-to-one, so sorting by these keys leaves no tie."""
    return _mix(_mix(np.array([seed], np.uint64)) + (numbers + np.uint64(1)) * GOLDEN_RATIO)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
