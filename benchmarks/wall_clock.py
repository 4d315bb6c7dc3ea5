"""The time of a call as its caller sees it, dispatch and gaps between kernels included."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

ROUNDS, ROUND_SECONDS = 9, 0.02


def _stream(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / count


def seconds_per_call(calls: dict[str, Callable[[], Any]], turns: int = ROUNDS) -> dict[str, float]:
    """For each contender the median of so many streams of calls, of which only the last is awaited.

    The contenders take turns, so that they share the noise.
    """
    for call in calls.values():
        _stream(call, 2)
    counts = {name: 1 + int(ROUND_SECONDS / _stream(call, 2)) for name, call in calls.items()}
    rounds = [{name: _stream(calls[name], counts[name]) for name in calls} for _ in range(turns)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}
