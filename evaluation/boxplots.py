"""The geometry of a box plot, which the page's template draws as SVG."""

import math
from dataclasses import dataclass

from ptrt.evaluation.study import Measure

MAX_DOTS = 60  # with more subjects than this, only the outliers get a dot
WHISKER = 1.5  # interquartile ranges, after Tukey


@dataclass(frozen=True)
class Row:
    """Positions are in per cent of the axis."""

    method: str
    low: float
    q1: float
    median: float
    q3: float
    high: float
    dots: list[tuple[float, str, float]]
    """Position, subject and value."""


@dataclass(frozen=True)
class BoxPlot:
    ticks: list[tuple[float, str]]
    rows: list[Row]


def box_plot(measure: Measure) -> BoxPlot:
    summaries = measure.summaries.values()
    ticks = round_ticks(min(s.min for s in summaries), max(s.max for s in summaries))

    def at(value: float) -> float:
        return round(100 * (value - ticks[0]) / (ticks[-1] - ticks[0]), 2)

    rows = []
    for method, values in measure.values.items():
        summary = measure.summaries[method]
        reach = WHISKER * (summary.q3 - summary.q1)
        usual = [value for value in values.values() if summary.q1 - reach <= value <= summary.q3 + reach]
        low, high = min(*usual, summary.q1), max(*usual, summary.q3)
        dots = [(at(v), name, v) for name, v in values.items() if len(values) <= MAX_DOTS or not low <= v <= high]
        rows.append(Row(method, at(low), at(summary.q1), at(summary.median), at(summary.q3), at(high), dots))
    return BoxPlot([(at(tick), f"{tick:g}") for tick in ticks], rows)


def round_ticks(low: float, high: float) -> list[float]:
    """Evenly spaced round numbers that span `low` to `high`."""
    if high - low < 1e-4:
        low, high = round(low, 3) - 0.5, round(high, 3) + 0.5
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough or factor == 10)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
