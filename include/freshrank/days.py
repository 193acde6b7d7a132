"""Which day of logs a run reads."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from freshrank.errors import InputError


def parse_day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise InputError(f"{text!r} is not a day. Write it as YYYY-MM-DD, such as 2026-03-31.") from None


def day_before(moment: datetime, timezone: str) -> date:
    """The last day that had ended at this moment."""
    return moment.astimezone(ZoneInfo(timezone)).date() - timedelta(days=1)


def end_of(day: date, timezone: str) -> datetime:
    return datetime.combine(day + timedelta(days=1), time(), ZoneInfo(timezone))


def days_between(first: date, last: date) -> list[date]:
    """Both ends included."""
    return [first + timedelta(days=offset) for offset in range((last - first).days + 1)]
