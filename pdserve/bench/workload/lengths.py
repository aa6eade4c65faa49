"""A length in tokens: fixed, or drawn from a distribution."""

import math
import random
import re
from dataclasses import dataclass
from typing import Self

from pdserve.errors import UsageError
from pdserve.traces.request import MAX_TOKENS

_N = r"(\d{1,9})"
_FORMS = {
    "fixed": re.compile(_N),
    "uniform": re.compile(rf"(?:uniform:)?{_N}(?:-|\.\.|,){_N}"),
    "normal": re.compile(rf"normal:{_N},{_N}"),
    "lognormal": re.compile(rf"lognormal:{_N},{_N}"),
}
_FIX = "Write 1024, 256-2048 (uniform), normal:MEAN,SD or lognormal:MEAN,SD."


@dataclass(frozen=True)
class Lengths:
    first: int  # the length, the least, or the mean
    second: int = 0  # the most, or the standard deviation
    form: str = "fixed"

    @classmethod
    def parse(cls, text: str, flag: str) -> Self:
        tidy = text.lower().replace(" ", "")
        if re.fullmatch(r"\d+,\d{3}", tidy):  # 1,024 is not a range
            tidy = tidy.replace(",", "")
        for form, pattern in _FORMS.items():
            if match := pattern.fullmatch(tidy):
                first, second = (*map(int, match.groups()), 0)[:2]
                if not first or max(first, second) > MAX_TOKENS:
                    raise UsageError(f"{flag} {text}: a length is from 1 to {MAX_TOKENS:,}")
                if form == "uniform" and second < first:
                    raise UsageError(f"{flag} {text}: the range is backwards\n  {_FIX}")
                return cls(first, second, form)
        raise UsageError(f"{flag}: cannot read {text[:40]!r}\n  {_FIX}")

    def draw(self, rng: random.Random) -> int:
        if self.form == "fixed":
            return self.first
        if self.form == "uniform":
            return rng.randint(self.first, self.second)
        if self.form == "normal":
            drawn = rng.gauss(self.first, self.second)
        else:
            variance = math.log1p((self.second / self.first) ** 2)
            drawn = rng.lognormvariate(math.log(self.first) - variance / 2, math.sqrt(variance))
        return min(MAX_TOKENS, max(1, round(drawn)))
