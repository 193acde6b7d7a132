"""How the challenger has done against the live model on real clicks."""

import math
from typing import Literal

from freshrank.storage.documents import Value


class Readout(Value):
    """A trial so far. The gain and its bounds are differences in the click rate, and NaN while there is too little."""

    live: int
    challengers: list[int]
    looks: int  # the periods in which both had users
    rates: tuple[float, float]  # of the live model, and of the challengers
    gain: float
    low: float
    high: float
    sums: list[float]

    @property
    def call(self) -> Literal["better", "worse"] | None:
        return "better" if self.low > 0 else "worse" if self.high < 0 else None

    @property
    def sentence(self) -> str:
        call = f"clearly {self.call} than" if self.call else "not clearly better or worse than"
        bounds = (
            f"{self.low:+.2%} to {self.high:+.2%}" if math.isfinite(self.low) else "too few users or clicks to tell"
        )
        return (
            f"On real clicks the challenger is {call} version {self.live}: {self.rates[1]:.2%} against "
            f"{self.rates[0]:.2%}, and {self.gain:+.2%} at the same times of day ({bounds})."
        )
