"""Unusable rows: kept aside with their reasons, and too many of them refused."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from freshrank.errors import InputError
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.storage import staged_file
from freshrank_jobs.stages.extract.columns import AS_LOGGED, REJECTED, SIGNED_LABELS
from freshrank_jobs.stages.extract.frames import PATH, from_url
from freshrank_jobs.stages.extract.shaping import FILTERED
from freshrank_jobs.stages.extract.survey import DAY, DaySurvey

# Past these, the spec does not fit the logs. Fewer rejected rows are for the data checks, which see no undated ones.
MAX_REJECTED_SHARE, MAX_UNDATED_SHARE = 0.5, 0.1
KEPT_ROWS, KEPT_CHARACTERS = 20_000, 5000
_AMBIGUOUS = "may or may not be a decimal mark"
_REMEDIES = {
    "is not a time": "Set logs.time_format, to dd/MM/yyyy HH:mm or MM/dd/yyyy HH:mm, say",
    _AMBIGUOUS: 'Set logs.decimal to "," if it is, and to "." if it groups thousands',
    "is not a number": "Correct the logs, or list the column under features.categorical",
    "is malformed": "Correct the logs, or `delimiter` and `columns`",
    "is not true or false": "Correct the logs, or make the label a condition, such as `clicks > 0`",
}


@dataclass(frozen=True)
class Reject:
    day: Period | None
    reason: str
    file: str
    row: str  # the line if it is malformed, and else the columns that the spec uses, in JSON

    @classmethod
    def of(cls, day: Period | None, reason: str, url: str, row: str) -> "Reject":
        return cls(day, reason, str(from_url(url)) if url else "the query's result", row)

    @property
    def example(self) -> str:
        """The value that is to blame, if the reason names its column."""
        with suppress(ValueError, AttributeError):
            for name, value in json.loads(self.row).items():
                if self.reason.startswith(f"{name} "):
                    return f"{self.file} has {value!r:.100} in {name}"
        return f"{self.file} has {self.row!r:.200}"


def collect(rows: DataFrame, found: Mapping[Period | None, DaySurvey], own_day: Period) -> list[Reject]:
    """The run's own day, and rows of no day, have first call on the room."""
    rejected, kept = rows.where(sql.col(REJECTED) != FILTERED), list[Reject]()
    days = [day for day, content in found.items() if content.rejected]
    for group in ([day for day in days if (day in (own_day, None)) == first] for first in (True, False)):
        if group:
            wanted = sql.coalesce(DAY, sql.lit("")).isin([day or "" for day in group])
            some = rejected.where(wanted).select(DAY, REJECTED, PATH, sql.substring(AS_LOGGED, 1, KEPT_CHARACTERS))
            for day, reason, url, row in some.limit(KEPT_ROWS - len(kept)).collect():
                kept.append(Reject.of(day, reason, url, row))
    return kept


def keep(rejects: list[Reject], path: Path) -> None:
    with staged_file(path) as attempt:
        attempt.write_text("".join(json.dumps(asdict(reject)) + "\n" for reject in rejects), encoding="utf-8")


def require_fit(content: DaySurvey, total: int, most: float, what: str, rejects: list[Reject]) -> None:
    """A number that could be read in two ways is never just dropped."""
    rejected = content.rejected.total()
    ambiguous = [reason for reason in content.rejected if reason.endswith(_AMBIGUOUS)]
    if rejected <= most * total and not ambiguous:
        return
    reasons = "; ".join(f"{reason} in {rows:,}" for reason, rows in content.rejected.most_common(3))
    worst = (ambiguous or [content.rejected.most_common(1)[0][0]])[0]
    example = next((f" For example, {reject.example}." for reject in rejects if reject.reason == worst), "")
    remedy = next((text for end, text in _REMEDIES.items() if worst.endswith(end)), "Correct the logs, or the spec")
    share = f", which is over {most:.0%}" if rejected > most * total else ""
    raise InputError(f"{rejected:,} of the {total:,} {what} are unusable{share}: {reasons}.{example} {remedy}.")


def require_plain_labels(spec: Spec, content: DaySurvey, what: str) -> None:
    for at, (name, source) in enumerate(list(spec.labels.items())[:SIGNED_LABELS]):
        if content.signs >> 2 * at & 3 == 3:
            raise InputError(
                f"The label {name} is 0 in some {what} and -1 in others, so -1 may mean unknown. "
                f"Make the label `{source} > 0`, or drop those rows with logs.where."
            )
