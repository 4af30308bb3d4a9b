"""What a benchmark returns."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

MB = 1_000_000


@dataclass(frozen=True)
class Spread:
    unit: str
    samples: int
    lower_quartile: float
    median: float
    upper_quartile: float
    p99: float
    highest: float

    @staticmethod
    def of(samples: Sequence[float], unit: str) -> "Spread":
        if len(samples) == 1:
            lower = median = upper = samples[0]
        else:
            lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
        return Spread(
            unit, len(samples), lower, median, upper, sorted(samples)[len(samples) * 99 // 100], max(samples)
        )


@dataclass(frozen=True)
class Figure:
    """One headline number, and the measurements it was drawn from."""

    label: str
    value: float
    unit: str
    at_most: float | None = None
    spreads: dict[str, Spread] = field(default_factory=dict)
    at_least: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


@dataclass(frozen=True)
class Result:
    """One benchmark's figures, and what held the runs behind them."""

    name: str
    summary: str
    uid: int
    backend: str
    held_by: dict[str, list[str]]
    figures: list[Figure]
