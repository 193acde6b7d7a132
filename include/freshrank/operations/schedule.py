"""A pipeline's schedule, and lengths of time in words."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from croniter import croniter

from freshrank.logs.arrival import QUIET_TIME
from freshrank.spec import Spec
from freshrank.spec.common import length_of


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


def refresh_crons(spec: Spec) -> list[str]:
    """Return when to refresh, in the logs' time zone: after each cutoff, once its labels and files can be complete."""
    step, wait = (
        each // timedelta(minutes=1)
        for each in (length_of(spec.features.refresh or "1d"), spec.logs.delay + QUIET_TIME)
    )
    hours: dict[int, list[int]] = {}
    for start in range(wait % step, 24 * 60, step):
        hours.setdefault(start % 60, []).append(start // 60)
    return [
        f"{minute} {'*' if len(own) == 24 else ','.join(map(str, own))} * * *" for minute, own in sorted(hours.items())
    ]
