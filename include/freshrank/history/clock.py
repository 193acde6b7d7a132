"""Tells which snapshot was live when a row was shown. Times are microseconds since 1970."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np
from croniter import croniter

from freshrank.logs.times import DAY_MICROS, Micros
from freshrank.periods import Period, end_of, periods_between, start_of
from freshrank.spec import Schedule, Spec
from freshrank.spec.common import length_of

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MINUTE, HOUR = 60_000_000, 3_600_000_000
# The cutoff of the empty snapshot, in 1900.
NEVER = -25_567 * DAY_MICROS
# How far outside its period a row's time may be. A row that is earlier gets no history, and a later one is not counted.
SLACK = DAY_MICROS
# The start of 2026, after which no clocks change for two months.
_SOME_DAY = 20_454 * DAY_MICROS
REFRESH_LAG = "15m"
# Hourly runs have to keep up, so they are taken to end within this unless the spec gives a window of its own.
HOURLY_WINDOW = "50m"


def micros(length: str | timedelta) -> int:
    return (length_of(length) if isinstance(length, str) else length) // timedelta(microseconds=1)


def moment(time: int) -> datetime:
    return EPOCH + timedelta(microseconds=time)


@dataclass(frozen=True)
class Clock:
    """Snapshots are cut at the start of each period, and then after every `step` within it."""

    timezone: str
    hourly: bool
    step: int | None
    cron: str | None  # when a snapshot is begun; None if that is at its cutoff
    wait: int  # from then until it is live
    grain: int  # divides every cutoff and every window, so rows within one grain need not be told apart

    @classmethod
    def of(cls, spec: Spec) -> Self:
        logs, features = spec.logs, spec.features
        lag, window = features.refresh_lag or (features.refresh and REFRESH_LAG), spec.schedule.window
        window = HOURLY_WINDOW if logs.hourly and window == Schedule().window else window
        windows = [window for counter in features.counters.values() for window in counter.windows]
        # Every time zone's offset is a multiple of a quarter of an hour.
        grain = math.gcd(*map(micros, ["15m", features.refresh or "15m", *windows]))
        step = micros(features.refresh) if features.refresh else None
        wait = micros(logs.delay) + micros(lag or window)
        return cls(logs.timezone, logs.hourly, step, None if lag else spec.cron, wait, grain)

    @property
    def lag(self) -> int:
        """Return the longest time from a cutoff until its snapshot, or a later one, is live."""
        cutoffs, live = _timetable(self, _SOME_DAY, _SOME_DAY + (8 if self.hourly else 60) * DAY_MICROS)
        return int((live - cutoffs).max())

    def live_at(self, cutoffs: Micros) -> Micros:
        """Return when the snapshot of each of these rising cutoffs, or a later one, is live."""
        starts = cutoffs.tolist()
        for at, cutoff in enumerate(starts if self.cron else ()):
            if at and starts[at - 1] >= cutoff:
                starts[at] = starts[at - 1]
            else:
                just_before = moment(cutoff - MINUTE).astimezone(ZoneInfo(self.timezone))
                starts[at] = micros(croniter(self.cron or "", just_before).get_next(datetime) - EPOCH)
        return np.array(starts, np.int64) + self.wait

    def start(self, period: Period) -> int:
        return micros(start_of(period, self.timezone) - EPOCH)

    def end(self, period: Period) -> int:
        return micros(end_of(period, self.timezone) - EPOCH)

    def period_of(self, time: int) -> Period:
        local = moment(time).astimezone(ZoneInfo(self.timezone))
        return local.isoformat()[: 13 if self.hourly else 10]

    def last_cutoff(self, time: int) -> int:
        """Return the last cutoff that is not after this time."""
        grid = _grid(self, time, time)
        return int(grid[grid <= time][-1])

    def next_cutoff(self, time: int) -> int:
        grid = _grid(self, time, time)
        return int(grid[grid > time][0])

    def cutoffs_for(self, period: Period, times: Micros) -> Micros:
        """Return the cutoff of the snapshot that each of a period's rows sees."""
        earliest, latest = self.start(period) - SLACK, self.end(period) - 1
        cutoffs, live = _timetable(self, earliest - self.lag, latest)
        at = np.searchsorted(live, np.clip(times, earliest, latest), "right") - 1
        return np.where((times >= earliest) & (at >= 0), cutoffs[at], NEVER)

    def earliest_cutoff_for(self, period: Period, first_time: int = NEVER) -> int:
        """Return the oldest cutoff that the period's rows need, if none of them is before `first_time`."""
        return int(self.cutoffs_for(period, np.array([max(first_time, self.start(period) - SLACK)]))[0])


@lru_cache(256)
def _timetable(clock: Clock, first: int, last: int) -> tuple[Micros, Micros]:
    """List the cutoffs from before `first` until after `last`, and when each is live."""
    return (cutoffs := _grid(clock, first, last)), clock.live_at(cutoffs)


@lru_cache(256)
def _grid(clock: Clock, first: int, last: int) -> Micros:
    """List the cutoffs from before `first` until after `last`."""
    periods = periods_between(clock.period_of(first - 2 * HOUR), clock.period_of(last + 2 * DAY_MICROS), clock.hourly)
    spans = [(clock.start(period), clock.end(period)) for period in periods]
    return np.unique(np.concatenate([np.arange(*span, clock.step or 2 * DAY_MICROS) for span in spans]))
