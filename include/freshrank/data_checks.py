"""Compares each day of logs with recent ones, before anything learns from it.

A day is suspect when a figure lies well outside the range of recent days, and by more than chance allows. A range,
unlike a mean, covers weekends. And once a person readmits an unusual day, days like it pass too.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import Self

from pydantic import Field

from freshrank.logs.rejections import Reason, Rejection
from freshrank.periods import Period
from freshrank.records.manifest import Moments
from freshrank.spec import DataCheck
from freshrank.storage.documents import Document, Value

MIN_RECENT_DAYS = 3
STANDARD_ERRORS = 4
# A user's rows come in bursts, and have the same attributes. So this many rows count as one observation of a feature.
BURST_ROWS = 20
MAX_REJECTED, REJECTED_RISE = 0.1, 0.02
VOLUME_FALL, VOLUME_RISE = 3, 5
# The odds of a label among rejected rows differ clearly if they are off by this factor, and chance cannot explain it.
BIASED_ODDS, BIAS_BY_CHANCE = 1.25, 1e-4
# Labels that cannot be read may all be of the rarer class, so they may number no more than this share of it.
UNREADABLE_SHARE, FEW_UNREADABLE = 0.2, 10
_IF_MEANT = "; correct those rows, or list `biased` in checks.ignore if you mean to lose them"
# A label's odds may leave the range by the first factor if they have been steady, and by the second if not.
STEADY_ODDS_CHANGE, ODDS_CHANGE = 1.5, 2
MISSING_RISE, PRESENT_FALL = 0.2, 3
UNSEEN_RISE = 0.3
DRIFT_DEVIATIONS, SPREAD_FALL, ROWS_FOR_SPREAD, NONZERO_ROWS = 1, 10, 1000, 50
Shares = Callable[["Profile"], dict[str, float]]


class Spread(Value):
    """The count, mean and standard deviation of a numeric feature's finite values, on the signed-log scale."""

    count: float
    mean: float
    deviation: float

    @classmethod
    def of(cls, moments: Moments, at: int) -> Self:
        count = moments.count[at]
        mean = moments.total[at] / count
        return cls(count=count, mean=mean, deviation=math.sqrt(max(moments.squares[at] / count - mean**2, 0)))


class Profile(Value):
    """The statistics of one day that the checks compare."""

    rows: int
    rejected: dict[str, int]
    rates: dict[str, float] = {}  # of each label, where it is known
    unknown: dict[str, float] = {}  # the share of the rows in which each label is null
    rejected_labels: dict[str, dict[str, tuple[int, int]]] = {}  # as in the manifest
    suspected_copies: float = 0  # likewise
    missing: dict[str, float] = {}
    unseen: dict[str, float] = {}  # the share of a feature's values that earlier periods did not have
    numbers: dict[str, Spread] = {}

    @property
    def rejected_share(self) -> float:
        return sum(self.rejected.values()) / max(self.rows + sum(self.rejected.values()), 1)


class Finding(Value):
    check: DataCheck
    column: str | None
    passed: bool
    detail: str  # a clause, with the day's figure and that of recent days


class DataReport(Document):
    """What the checks found on one revision of one day."""

    KIND = "data_report"

    day: Period
    revision: str
    profile: Profile
    judged: bool  # False for the history that a pipeline starts with, which later days are only compared with
    findings: list[Finding]
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def failed(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]


def findings(day: Profile, recent: Sequence[Profile], ignore: Collection[str] = ()) -> list[Finding]:
    """Run the checks that are not ignored. With too few recent days, only the labels' rates are compared with them."""
    enough = recent if len(recent) >= MIN_RECENT_DAYS else []
    results = [*_rejected(day, enough), *_biased(day), *_copies(day), *(_volume(day, enough) if enough else ())]
    results += [*_label_rates(day, recent), *_missing(day, enough), *_unseen(day, enough), *_drift(day, enough)]
    return [finding for finding in results if finding.check not in ignore and finding.column not in ignore]


def _rejected(day: Profile, recent: Sequence[Profile]) -> Iterator[Finding]:
    share, usual = day.rejected_share, [other.rejected_share for other in recent]
    risen = bool(usual) and share > max(usual) + REJECTED_RISE and _beyond_chance(share, max(usual), day.rows)
    detail = f"{_percent(share)} of the rows are unusable"
    if day.rejected:
        detail += f" (most often, {max(day.rejected, key=day.rejected.__getitem__)})"
    detail += f", where the limit is {MAX_REJECTED:.0%}" if share > MAX_REJECTED or not usual else _against(usual)
    yield Finding(check="rejected", column=None, passed=share <= MAX_REJECTED and not risen, detail=detail)


def _biased(day: Profile) -> Iterator[Finding]:
    for label, rate in day.rates.items():
        counts = {reason: labels[label] for reason, labels in day.rejected_labels.items() if label in labels}
        bad = str(Rejection(Reason.BAD_LABEL, label))
        unreadable, rarer = day.rejected.get(bad, 0) - counts.get(bad, (0, 0))[1], min(rate, 1 - rate) * day.rows
        if unreadable > max(UNREADABLE_SHARE * rarer, FEW_UNREADABLE):
            detail = f"{bad} in {unreadable:,} rows, beside {rarer:,.0f} that have its rarer value{_IF_MEANT}"
            yield Finding(check="biased", column=label, passed=False, detail=detail)
        if not counts:
            continue
        together = sum(true for true, _ in counts.values()), sum(known for _, known in counts.values())
        groups = {f"rejected because {reason}": pair for reason, pair in counts.items()} | {"rejected": together}
        worst = next((name for name, pair in groups.items() if _differs(*pair, rate, day.rows)), None)
        true, known = groups[worst or "rejected"]
        detail = (
            f"the label {label} is true in {_percent(true / known)} of the {known:,} rows that were "
            f"{worst or 'rejected'}, and in {_percent(rate)} of the kept ones"
        )
        yield Finding(check="biased", column=label, passed=not worst, detail=detail + _IF_MEANT * bool(worst))


def _differs(true: int, known: int, rate: float, rows: int) -> bool:
    """Test the rejected rows against the rate of all rows together, which keeps a small day from raising alarms."""
    from scipy.special import bdtr, bdtrc

    pooled = (true + rate * rows) / (known + rows)
    low, high = (pooled * factor / (1 - pooled + pooled * factor) for factor in (1 / BIASED_ODDS, BIASED_ODDS))
    return bool(min(bdtr(true, known, low), bdtrc(true - 1, known, high)) < BIAS_BY_CHANCE)


def _copies(day: Profile) -> Iterator[Finding]:
    if day.suspected_copies:
        detail = (
            f"{_percent(day.suspected_copies)} of the rows come twice with the same label, which is more than chance "
            "allows, so the model would be judged on rows that it has learnt; remove the copies, or name each "
            "event's id in logs.id"
        )
        yield Finding(check="copies", column=None, passed=False, detail=detail)


def _volume(day: Profile, recent: Sequence[Profile]) -> Iterator[Finding]:
    usual = [other.rows for other in recent]
    edge = min(max(day.rows, min(usual)), max(usual))
    far = not edge / VOLUME_FALL <= day.rows <= edge * VOLUME_RISE
    failed = far and abs(day.rows - edge) > STANDARD_ERRORS * math.sqrt(day.rows + edge)
    detail = f"the volume is {day.rows:,} rows{_against(usual, '{:,}'.format)}"
    yield Finding(check="volume", column=None, passed=not failed, detail=detail)


def _label_rates(day: Profile, recent: Sequence[Profile]) -> Iterator[Finding]:
    for label, rate, usual in _by_column(day, recent, lambda profile: profile.rates, 1):
        edge = min(max(rate, min(usual)), max(usual))
        lower, higher = sorted([rate * (1 - edge), edge * (1 - rate)])  # Their ratio is that of the odds.
        # Users differ far more in a common label than in a rare one.
        known, *usually_known = (other.rows * (1 - other.unknown.get(label, 0)) for other in (day, *recent))
        observations = min(known, sum(usually_known)) / (1 + BURST_ROWS * edge * (1 - edge))
        high, low = max(usual) * (1 - min(usual)), min(usual) * (1 - max(usual))
        is_steady = len(usual) >= MIN_RECENT_DAYS and high <= STEADY_ODDS_CHANGE * low
        allowed = STEADY_ODDS_CHANGE if is_steady else ODDS_CHANGE
        failed = higher > allowed * lower and _beyond_chance(rate, edge, observations)
        detail = f"the label {label} is true in {_percent(rate)} of the rows{_against(usual)}"
        yield Finding(check="label_rate", column=label, passed=not failed, detail=detail)


def _missing(day: Profile, recent: Sequence[Profile]) -> Iterator[Finding]:
    for column, share, usual in _by_column(day, recent, lambda profile: profile.unknown | profile.missing):
        most = max(usual)
        far = share > most + MISSING_RISE or (1 - share) * PRESENT_FALL < 1 - most
        detail = f"{column} is missing in {_percent(share)} of the rows{_against(usual)}"
        failed = far and _beyond_chance(share, most, day.rows / BURST_ROWS)
        yield Finding(check="missing", column=column, passed=not failed, detail=detail)


def _unseen(day: Profile, recent: Sequence[Profile]) -> Iterator[Finding]:
    for column, share, usual in _by_column(day, recent, lambda profile: profile.unseen):
        failed = share > max(usual) + UNSEEN_RISE and _beyond_chance(share, max(usual), day.rows / BURST_ROWS)
        detail = f"{_percent(share)} of the values of {column} are unseen{_against(usual)}"
        yield Finding(check="unseen", column=column, passed=not failed, detail=detail)


def _drift(day: Profile, recent: Sequence[Profile]) -> Iterator[Finding]:
    for column, spread in day.numbers.items():
        usual = [other.numbers[column] for other in recent if column in other.numbers]
        # A column that is the same all day, such as the weekday, has no spread to measure a change by.
        if len(usual) < MIN_RECENT_DAYS or (deviation := fmean(other.deviation for other in usual)) < 1e-6:
            continue
        means, spreads = [other.mean for other in usual], [other.deviation for other in usual]
        # The range's own width is added for what grows day by day, such as a timestamp.
        noise = STANDARD_ERRORS / math.sqrt(max(spread.count / BURST_ROWS, 1))
        allowed = deviation * (DRIFT_DEVIATIONS + noise) + max(means) - min(means)
        passed = min(means) - allowed <= spread.mean <= max(means) + allowed
        detail = f"a typical value of {column} is {_unlogged(spread.mean)}{_against(means, _unlogged)}"
        if passed and spread.deviation * SPREAD_FALL < min(spreads) and _always_varies(usual, spread.count):
            passed = False
            detail = f"the spread of {column} is {spread.deviation:.2g}{_against(spreads, '{:.2g}'.format)}"
        yield Finding(check="drift", column=column, passed=passed, detail=detail)


def _always_varies(usual: Sequence[Spread], rows: float) -> bool:
    """Tell a column that varies every day from a rare flag, which may be 0 all day.

    A rare flag's mean is small beside its spread, and is never negative.
    """
    return rows >= ROWS_FOR_SPREAD and any(
        day.mean < 0 or rows * day.mean**2 > NONZERO_ROWS * (day.mean**2 + day.deviation**2) for day in usual
    )


def _by_column(
    day: Profile, recent: Sequence[Profile], shares: Shares, fewest: int = MIN_RECENT_DAYS
) -> Iterator[tuple[str, float, list[float]]]:
    for column, share in shares(day).items():
        if len(usual := [shares(other)[column] for other in recent if column in shares(other)]) >= fewest:
            yield column, share, usual


def _beyond_chance(share: float, usual: float, observations: float) -> bool:
    middle = (share + usual) / 2
    return (share - usual) ** 2 * observations > 2 * STANDARD_ERRORS**2 * middle * (1 - middle)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _unlogged(mean: float) -> str:
    return f"{math.copysign(math.expm1(abs(mean)), mean):.4g}"


def _against(usual: Sequence[float], show: Callable[[float], str] = _percent) -> str:
    span = " to ".join(dict.fromkeys([show(min(usual)), show(max(usual))]))
    return f", against {span} on {len(usual)} recent day" + "s" * (len(usual) > 1)
