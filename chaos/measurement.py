"""A figure beside its target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    what: str
    value: float
    at_most: float
    unit: str = ""

    @property
    def met(self) -> bool:
        return self.value <= self.at_most

    def __str__(self) -> str:
        value, target = (
            f"{round(n, 2):,g} {self.unit}".strip() for n in (self.value, self.at_most)
        )
        return f"{'met   ' if self.met else 'MISSED'} {self.what}: {value} (at most {target})"
