"""Turns the rounds' samples into Markdown tables of medians."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from bench.load import Sample
from bench.rows import TARGETS, Target

# The rounds of each row and number in flight.
Results = Mapping[tuple[str, int], Sequence[Sample]]


def report(results: Results) -> str:
    headings = ("Row", "In flight", "Tasks/s", "Range", "p50 ms", "p99 ms", "CPU µs a task")
    tables = [_table(headings, *_figures(results))]
    if verdicts := [verdict for target in TARGETS if (verdict := judge(target, results))]:
        tables.append(_table(("Row", "Figure", "Against", "Ratio", "Target", ""), *verdicts))
    return "\n\n".join(tables)


def judge(target: Target, results: Results) -> tuple[str, ...] | None:
    """None unless the row and all that it is held against were measured."""
    rows = (target.row, *target.against)
    if any((row, target.in_flight) not in results for row in rows):
        return None
    figures = {row: _median(results[row, target.in_flight], target.figure) for row in rows}
    more_is_better = target.figure == "tasks_per_s"
    best = (max if more_is_better else min)(target.against, key=figures.__getitem__)
    ratio = figures[target.row] / figures[best]
    met = ratio >= target.ratio if more_is_better else ratio <= target.ratio
    return (
        target.row,
        f"{'tasks/s' if more_is_better else 'p50'} at {target.in_flight}",
        best,
        f"{ratio:.2f}x",
        f"{'at least' if more_is_better else 'at most'} {target.ratio}x",
        "met" if met else "MISSED",
    )


def _figures(results: Results) -> Iterator[tuple[str, ...]]:
    for (row, in_flight), samples in sorted(results.items(), key=lambda item: item[0][1]):
        rates = [sample.tasks_per_s for sample in samples]
        cpu = {
            name: median(sample.cpu_us_per_task[name] for sample in samples)
            for name in samples[0].cpu_us_per_task
        }
        shares = ", ".join(f"{name} {spent:.0f}" for name, spent in cpu.items())
        yield (
            row,
            str(in_flight),
            f"{median(rates):,.0f}",
            f"{min(rates):,.0f} to {max(rates):,.0f}",
            f"{_median(samples, 'p50_ms'):.2f}",
            f"{_median(samples, 'p99_ms'):.2f}",
            f"{sum(cpu.values()):.0f}: {shares}",
        )


def _median(samples: Sequence[Sample], figure: str) -> float:
    return median(float(getattr(sample, figure)) for sample in samples)


def _table(headings: Sequence[str], *rows: Sequence[str]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = (headings, ["-" * width for width in widths], *rows)
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines
    )
