"""The period that a run learns: a day, `2026-03-31`, or an hour, `2026-03-31T05`, in the logs' time zone.

Commands and stored documents call either one a `day`. As text, periods sort in time order.
"""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from freshrank.errors import InputError

Period = str


def parse_period(text: str) -> Period:
    try:
        if "T" in text:
            return _name(datetime.strptime(text, "%Y-%m-%dT%H"), hourly=True)
        return date.fromisoformat(text).isoformat()
    except ValueError:
        raise InputError(f"{text!r} is not a day. Write it as YYYY-MM-DD, or an hour as YYYY-MM-DDTHH.") from None


def is_hour(period: Period) -> bool:
    return "T" in period


def check_kind(period: Period, hourly: bool) -> Period:
    if is_hour(period) != hourly:
        wanted = "hour, so name one as YYYY-MM-DDTHH" if hourly else "day, so name one as YYYY-MM-DD"
        raise InputError(f"{period} does not fit: these logs come by the {wanted}.")
    return period


def period_before(moment: datetime, timezone: str, hourly: bool) -> Period:
    """Return the last period that had ended at this moment."""
    zone = ZoneInfo(timezone)
    if hourly:
        return _name((moment.astimezone(UTC) - timedelta(hours=1)).astimezone(zone), hourly)
    return (moment.astimezone(zone).date() - timedelta(days=1)).isoformat()


def start_of(period: Period, timezone: str) -> datetime:
    return datetime.fromisoformat(period).replace(tzinfo=ZoneInfo(timezone))


def end_of(period: Period, timezone: str) -> datetime:
    return start_of(shifted(period, 1), timezone)


def shifted(period: Period, steps: int) -> Period:
    step = timedelta(hours=1) if is_hour(period) else timedelta(days=1)
    return _name(datetime.fromisoformat(period) + steps * step, is_hour(period))


def day_number(period: Period) -> float:
    """Return the days since 1970, with hours as fractions."""
    return (datetime.fromisoformat(period) - datetime(1970, 1, 1)) / timedelta(days=1)


def periods_between(first: str, last: str, hourly: bool) -> list[Period]:
    """List the periods from `first` to `last`, both included. For hourly logs, a day stands for all its hours."""
    start, stop = parse_period(first), parse_period(last)
    if hourly:
        start, stop = start if is_hour(start) else f"{start}T00", stop if is_hour(stop) else f"{stop}T23"
    span = day_number(check_kind(stop, hourly)) - day_number(check_kind(start, hourly))
    if span < 0:
        raise InputError(f"The last day, {last}, is before the first, {first}. Swap them.")
    return [shifted(start, steps) for steps in range(round(span * (24 if hourly else 1)) + 1)]


def _name(moment: datetime, hourly: bool) -> Period:
    return moment.isoformat()[: 13 if hourly else 10]
