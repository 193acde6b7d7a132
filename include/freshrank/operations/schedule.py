"""A pipeline's schedule, and lengths of time in words."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from croniter import croniter

from freshrank.spec import Spec


def scheduled_before(spec: Spec, moment: datetime) -> datetime:
    found: datetime = croniter(spec.cron, moment.astimezone(ZoneInfo(spec.logs.timezone))).get_prev(datetime)
    return found.astimezone(UTC)


def span(seconds: float) -> str:
    """Write a length of time as a person would say it."""
    seconds = round(seconds)
    if seconds < 120:
        return f"{seconds} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24} days"
    return " ".join(f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count)
