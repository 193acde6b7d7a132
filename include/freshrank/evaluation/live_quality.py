"""How the live model and its challenger did on a day that they had not learnt, and when that pages someone."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Literal, Self

from freshrank.labels.metrics import Scores
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.storage.documents import Document, Value

RECENT_DAYS, FEWEST_DAYS = 7, 3
STANDARD_ERRORS = 3
FEWEST_DIFFERING_ROWS = 20
SKEW, RISE_IN_SKEW, MOST_USUAL_SKEW = 0.05, 0.1, 0.5
# No snapshot goes live at its cutoff, so at most this part of its lag is mistimed.
MISTIMED = 0.75


class Readout(Value):
    """A canary so far. The gain and its bounds are differences in the click rate, and NaN while there is too little."""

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


class Skew(Value):
    """The logged scores of one version, against those that it gives the same rows as they were logged."""

    version: int
    rows: int
    differing: int
    logged_mean: float
    recomputed_mean: float
    steady_share: float = 0  # of the rows that differ even at the times of day when the fewest do
    lag_share: float = 0.25  # of the time that lies between a snapshot's cutoff and its expected release

    @property
    def share(self) -> float:
        return self.differing / self.rows

    @property
    def sentence(self) -> str:
        return (
            f"In {self.share:.1%} of {self.rows:,} rows, version {self.version} served another score than it gives the "
            f"logged features: {self.logged_mean:.4f} on average, against {self.recomputed_mean:.4f}."
        )


class LiveQuality(Document):
    KIND = "live_quality"

    day: Period
    revision: str
    version: int
    scores: Scores | None  # on the main label; None if it could not be scored
    skews: list[Skew] = []
    readout: Readout | None = None
    notes: list[str] = []  # on what could not be measured
    fall: str | None = None  # why its AUC pages
    skew: str | None = None  # why its logged scores do

    @property
    def auc(self) -> float:
        return self.scores.auc if self.scores else math.nan

    @property
    def skew_share(self) -> float:
        return max((skew.share for skew in self.skews), default=math.nan)

    @property
    def sentences(self) -> list[str]:
        scored = f"On {self.day}, which it had not learnt, version {self.version} had an AUC of {self.auc:.4f}."
        findings = [self.fall or (self.scores and scored), self.skew, self.readout and self.readout.sentence]
        return [*(finding for finding in findings if finding), *self.notes]

    @property
    def metrics(self) -> dict[str, float]:
        values = {name: self.scores[name] for name in ("auc", "log_loss", "calibration", "rate") if self.scores}
        values |= {"version": self.version, "skew": self.skew_share}
        values |= {
            f"challenger_{name}": getattr(self.readout, name) for name in ("gain", "low", "high") if self.readout
        }
        return {f"live.{name}": value for name, value in values.items() if math.isfinite(value)}

    def judged(self, earlier: Sequence["LiveQuality"], spec: Spec) -> Self:
        """Fill in what pages, given the days before."""
        recent, skewed = earlier[-RECENT_DAYS:], [skew.sentence for skew in self.skews if _pages(skew, earlier, spec)]
        return self.model_copy(update={"fall": self._fall(recent, spec), "skew": " ".join(skewed) or None})

    def _fall(self, recent: Sequence["LiveQuality"], spec: Spec) -> str | None:
        aucs = [day.auc for day in recent if math.isfinite(day.auc)]
        if self.scores is None or len(aucs) < FEWEST_DAYS:
            return None
        usual = median(aucs)
        noise = max(self.scores.auc_error, 1.48 * median(abs(auc - usual) for auc in aucs))
        if not usual - self.auc > max(spec.monitoring.max_auc_drop, STANDARD_ERRORS * noise):
            return None
        return f"On {self.day}, version {self.version} had an AUC of {self.auc:.4f}, where {usual:.4f} is usual."


def _pages(skew: Skew, earlier: Sequence[LiveQuality], spec: Spec) -> bool:
    """Training only estimates when each snapshot went live, so around that time rows differ every day.

    A caller's mistake shows at all times. If snapshots follow each other so closely that no time is safe from them,
    only the share of all rows can tell.
    """
    if skew.differing < FEWEST_DIFFERING_ROWS:
        return False
    if spec.monitoring.max_skew or not (spec.features.history_keys or spec.logs.joins):
        return skew.share > (spec.monitoring.max_skew or SKEW)
    if skew.steady_share > SKEW and skew.lag_share <= 0.5:
        return True
    shares = [day.skew_share for day in earlier if day.skews and not day.skew][-RECENT_DAYS:]
    usual = median(shares) + RISE_IN_SKEW if len(shares) >= FEWEST_DAYS else SKEW + MISTIMED * skew.lag_share
    return skew.share > min(usual, MOST_USUAL_SKEW)
