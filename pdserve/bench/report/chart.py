"""The geometry of a chart. The page draws it as SVG, in the reader's light or dark colours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

WIDTH, HEIGHT = 480, 270
LEFT, RIGHT, TOP, BOTTOM = 62, 456, 16, 226


class Series(NamedTuple):
    name: str
    points: Sequence[Sequence[float]]
    style: Literal["line", "dots", "rings"] = "line"
    colour: int | str = 0


class Axis:
    """Linear from zero, or logarithmic if asked and the values span over two powers of ten."""

    def __init__(self, values: Sequence[float], start: int, end: int, *, may_log: bool) -> None:
        self._start, self._end = start, end
        top = max(values) or 1
        least = max(min((value for value in values if value > 0), default=top), top / 1e5)
        self.log = may_log and top > 100 * least
        if self.log:
            powers = range(math.floor(math.log10(least)), math.ceil(math.log10(top)) + 1)
            self._marks = [10.0**power for power in powers]
        else:
            unit = 10.0 ** math.floor(math.log10(top / 5))
            step = next(unit * each for each in (1, 2, 5, 10) if top / (unit * each) <= 6)
            self._marks = [step * index for index in range(math.ceil(top / step - 1e-9) + 1)]

    def __call__(self, value: float) -> float:
        low, high = self._marks[0], self._marks[-1]
        share = math.log(max(value, low) / low, high / low) if self.log else value / high
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        return [
            (self(mark), f"{mark:,.0f}" if mark >= 100 else f"{mark:.4g}") for mark in self._marks
        ]


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    x_limit: float | None = None  # an SLO
    y_limit: float | None = None

    def __post_init__(self) -> None:
        self.series = [each for each in self.series if each.points]
        points = [point for each in self.series for point in each.points] or [(0, 0)]
        xs = [x for x, _ in points] + [(self.x_limit or 0) * 1.02]
        ys = [y for _, y in points] + [(self.y_limit or 0) * 1.05]
        self.x = Axis(xs, LEFT, RIGHT, may_log=self.x_label.endswith("ms"))
        self.y = Axis(ys, BOTTOM, TOP, may_log=self.y_label.endswith("ms"))

    def path(self, series: Series) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in series.points)
