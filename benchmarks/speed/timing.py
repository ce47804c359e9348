"""Two ways to do one job, timed in turn."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch


class Comparison(NamedTuple):
    baseline: np.ndarray  # seconds a call, for each round
    ours: np.ndarray

    def _summary(self, values: np.ndarray, style: str) -> str:
        low, middle, high = (format(each, style) for each in np.quantile(values, [0.25, 0.5, 0.75]))
        return (
            f"{1e3 * np.median(self.baseline):.4g} -> {1e3 * np.median(self.ours):.4g} ms, {middle} ({low} to {high})"
        )

    @property
    def speedup(self) -> str:
        return self._summary(self.baseline / self.ours, ".2f") + " times as fast"

    @property
    def overhead(self) -> str:
        return self._summary(self.ours / self.baseline - 1, "+.1%")


def seconds(job: Callable[[], object], calls: int = 1, clock: Callable[[], float] = time.process_time) -> float:
    """Processor time, of all threads, which other work on the machine disturbs less than it does the clock."""
    start = clock()
    for _ in range(calls):
        job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (clock() - start) / calls


def compare(
    baseline: Callable[[], object],
    ours: Callable[[], object],
    rounds: int,
    calls: int = 1,
    clock: Callable[[], float] = time.process_time,
) -> Comparison:
    """After a warm-up, and in alternating order. Brackets in the summaries hold the quartiles."""
    jobs, times = (baseline, ours), np.zeros((2, rounds))
    baseline(), ours()
    for index in range(rounds):
        for which in (index % 2, 1 - index % 2):
            times[which, index] = seconds(jobs[which], calls, clock)
    return Comparison(*times)
