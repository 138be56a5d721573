"""A straight-line forecast of the weekly sales in sales.csv, whose figures are made up."""

import csv
import random
import statistics
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class Trend:
    latest: float
    per_week: float
    # How far each past week lay from the line.
    errors: tuple[float, ...]

    def ahead(self, weeks: int) -> list[float]:
        return [self.latest + self.per_week * week for week in range(1, weeks + 1)]

    def simulate_total(self, weeks: int) -> float:
        """One possible future, in which each week misses the line as some past week did."""
        return sum(self.ahead(weeks)) + sum(random.choices(self.errors, k=weeks))


def fit(region: str) -> Trend:
    rows = csv.DictReader((files("reach_cli.demo") / "sales.csv").read_text().splitlines())
    units = [int(row["units"]) for row in rows if row["region"] == region]
    if not units:
        raise ValueError(f"there are no sales for the region {region!r}")
    slope, start = statistics.linear_regression(range(len(units)), units)
    line = [start + slope * week for week in range(len(units))]
    errors = (sold - expected for sold, expected in zip(units, line, strict=True))
    return Trend(line[-1], slope, tuple(errors))
