"""Timing rivals against each other."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(rivals: Mapping[str, Callable[[], object]], *, rounds: int, calls: int = 3) -> dict[str, float]:
    """Return the median time of one call of each rival.

    The rivals take turns, so that a change in the machine's load hits them alike. A turn is ``calls`` timed calls after
    an untimed one, which pays for compilation and for the caches and threads that the rival before left behind.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            rival()
            for _ in range(calls):
                start = time.perf_counter()
                rival()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}
